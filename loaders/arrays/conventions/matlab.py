"""The conventions of MATLAB 7.3, which stores axes in reverse and objects as handles."""

import numpy as np

from crossfeed.loaders.arrays.conventions import nodes
from crossfeed.loaders.arrays.conventions.convention import Convention
from crossfeed.loaders.arrays.conventions.nodes import Node

NAME = "MATLAB"
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_PLAIN_CLASSES = ("double", "single", "logical", "char", *_INTEGERS)


def describe(array: Node) -> Convention | None:
    if not (kind := nodes.text(array, "MATLAB_class")):
        return None
    if "MATLAB_empty" in array.attrs:  # The dataset then holds a shape, and no values.
        return Convention(name=NAME, reversed_axes=True, is_empty=True, dtype="float64")
    is_handle = kind not in _PLAIN_CLASSES and array.dtype.kind == "u"
    if is_handle or "MATLAB_object_decode" in array.attrs:
        refusal = f"holds handles to MATLAB {kind!r} objects. Save their values as plain arrays"
        return Convention(name=NAME, refusal=refusal)
    dtype = "bool" if kind == "logical" else ""
    if array.dtype.names == ("real", "imag"):
        dtype = np.promote_types(array.dtype["real"], np.complex64).name
    return Convention(name=NAME, reversed_axes=True, dtype=dtype)
