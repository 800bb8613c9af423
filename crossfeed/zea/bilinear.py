"""Repeat TensorFlow's bilinear resize step for step in NumPy, so that readers can cache it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Bilinear:
    """Brings the first two axes of arrays of one `shape` to `size`, as float32."""

    def __init__(self, shape: Sequence[int], size: Sequence[int]) -> None:
        (rows, down), (columns, across) = map(_neighbours, shape[:2], size)
        # Left and right, then upper and lower, then the pixels of the result.
        self._pixels = rows[None, :, :, None] * shape[1] + columns[:, None, None, :]
        channels = (1,) * len(shape[2:])
        self._down, self._across = down.reshape(-1, 1, *channels), across.reshape(-1, *channels)

    def each(self, images: NDArray[Any]) -> NDArray[np.float32]:
        """Resizes the arrays that lie along the first axis."""
        corners = images.reshape(len(images), -1, *images.shape[3:]).take(self._pixels, axis=1)
        with np.errstate(over="ignore", invalid="ignore"):
            return _between(_between(corners.astype(np.float32), self._across), self._down)


def _neighbours(have: int, want: int) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
    """Returns the pixels before and after each new pixel's centre, and the latter's weight."""
    scale = np.float32(have) / np.float32(want)
    centres = (np.arange(want, dtype=np.float32) + 0.5) * scale - 0.5
    both = np.stack([np.floor(centres), np.ceil(centres)])
    return both.clip(0, have - 1).astype(np.intp), centres - both[0]


def _between(pair: NDArray[np.float32], weights: NDArray[np.float32]) -> NDArray[np.float32]:
    result: NDArray[np.float32] = pair[:, 1] - pair[:, 0]
    result *= weights
    result += pair[:, 0]
    return result
