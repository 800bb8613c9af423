"""Copies and converts arrays that are in memory already, with the loop if it can and else NumPy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from crossfeed.loaders.arrays.compiled import loop
from crossfeed.loaders.core.conversion import Conversion


def convert(values: NDArray[Any], out: NDArray[Any], conversion: Conversion) -> None:
    """Does what `conversion(values, out)` does, for two separate arrays of one shape."""
    if not _copied([values], out[None], conversion):
        conversion(values, out)


def stack(arrays: list[NDArray[Any]], out: NDArray[Any]) -> None:
    """Copies arrays of one shape and type into the last axes of `out`, in row-major order."""
    if not _copied(arrays, out, None):
        places = np.ndindex(out.shape[: out.ndim - arrays[0].ndim])
        for place, array in zip(places, arrays, strict=True):
            out[place] = array


def _copied(arrays: list[NDArray[Any]], out: NDArray[Any], conversion: Conversion | None) -> bool:
    if not arrays:
        return True
    first, which = arrays[0], np.arange(len(arrays))
    kernel = loop.is_on and first.flags.c_contiguous and loop.kernel_for(first.dtype, conversion)
    if not kernel:
        return False
    boxes = which, np.zeros_like(which), first.strides
    return loop.extension.copy(arrays, {}, *boxes, out, kernel, None, None, None, None)
