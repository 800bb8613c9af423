"""Describe bytes that hold an array, but do not say its type or shape."""

from collections.abc import Sequence
from dataclasses import dataclass

import ml_dtypes  # noqa: F401  It teaches NumPy the name "bfloat16".
import numpy as np
from numpy.typing import DTypeLike

from crossfeed.loaders import arguments
from crossfeed.loaders.arrays.fields import is_number


@dataclass(frozen=True, init=False)
class RawArray:
    """Describes an array as `ndarray.tobytes` gives it: little-endian, in C order.

    It describes each bytes value of a TFRecord feature, or each frame of a headerless file.

        load_tfrecord(paths, features={"depth": RawArray("float32", (480, 640))})
        open_npy("tokens.bin", raw=RawArray("uint16", ()), frames=1025)

    Args:
        dtype: A NumPy or TensorFlow dtype.
        shape: In TFRecord the first size may be None, for arrays of differing lengths.
    """

    dtype: str
    shape: tuple[int | None, ...]

    def __init__(self, dtype: DTypeLike, shape: Sequence[int | None]) -> None:
        given = np.dtype(getattr(dtype, "as_numpy_dtype", dtype))
        if dtype is None or not is_number(given) or given.byteorder == ">":
            raise ValueError(f"dtype must be a little-endian number type or bool, got {dtype!r}")
        varies = isinstance(shape, Sequence) and len(shape) > 0 and shape[0] is None
        sizes = arguments.integers("shape", shape[1:] if varies else shape, int(varies))
        object.__setattr__(self, "dtype", given.name)
        object.__setattr__(self, "shape", (None, *sizes) if varies else sizes)
