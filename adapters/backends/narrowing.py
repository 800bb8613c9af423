"""Narrow 64-bit arrays to 32 bits, refusing values that JAX and Keras would silently wrap."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from crossfeed.errors import DataError

_NARROWER: dict[np.dtype[Any], np.dtype[Any]] = {
    np.dtype(wide): np.dtype(narrow)
    for wide, narrow in [("i8", "i4"), ("u8", "u4"), ("f8", "f4"), ("c16", "c8")]
}


def narrowed(array: NDArray[Any], name: str, framework: str) -> NDArray[Any]:
    """Returns the array's 32-bit form. Floats may lose precision, but must stay finite."""
    dtype = _NARROWER.get(array.dtype)
    if dtype is None:
        return array
    if dtype.kind in "iu":
        narrow = array.astype(dtype)
        lost = narrow != array
    else:
        with np.errstate(over="ignore"):
            narrow = array.astype(dtype)
        lost = np.isfinite(array) & ~np.isfinite(narrow)
    if lost.any():
        switch = "Set JAX_ENABLE_X64=1" if framework == "JAX" else "Change Keras's x64 mode"
        raise DataError(
            f"{name} is {array.dtype} and holds {array[lost].flat[0]}, which does not fit "
            f"{framework}'s {dtype}. {switch}, or bring the values into range in the pipeline."
        )
    return narrow
