"""Aligned arrays whose memory is reused once nothing refers to them.

TensorFlow adopts a 64-byte-aligned array without a copy. Reusing the memory matters as much:
the page faults of a fresh batch buffer cost more than reading into it.
"""

import collections
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

ALIGNMENT = 64
_MAX_WASTED_BYTES = 2**24  # A small array must not keep the block of a huge one alive.


class BufferPool:
    """Hands out arrays of about one size, keeping at most `spare` idle buffers. Thread-safe."""

    def __init__(self, spare: int) -> None:
        self._idle: collections.deque[NDArray[np.uint8]] = collections.deque(maxlen=spare)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        size = math.prod(shape) * dtype.itemsize
        if dtype.hasobject or size == 0:
            return np.empty(shape, dtype)
        try:
            block = self._idle.pop()
        except IndexError:
            block = _aligned_bytes(size)
        if not size <= len(block) <= max(2 * size, _MAX_WASTED_BYTES):
            block = _aligned_bytes(size)
        return np.asarray(_Loan(block, self._idle))[:size].view(dtype).reshape(shape)


def _aligned_bytes(size: int) -> NDArray[np.uint8]:
    padded = np.empty(size + ALIGNMENT, np.uint8)
    start = -padded.__array_interface__["data"][0] % ALIGNMENT
    return padded[start : start + size]


class _Loan:
    """Lends a block as an array's base, and returns it when the last array or tensor on it goes."""

    def __init__(self, block: NDArray[np.uint8], idle: collections.deque[Any]) -> None:
        self.__array_interface__ = block.__array_interface__
        self._block, self._idle = block, idle

    def __del__(self) -> None:
        self._idle.append(self._block)
