"""How an image is cut into the blocks that are whitened separately, and what that costs."""

import math
from dataclasses import dataclass, replace
from typing import Any

from crossfeed.loaders import arguments
from crossfeed.zca.arrays import Operations

DEFAULT_MEMORY_BYTES = 8 * 2**30


@dataclass(frozen=True)
class BlockLayout:
    image_shape: tuple[int, ...]
    block_size: int | None
    checkerboard: bool
    shared: bool

    def __post_init__(self) -> None:
        check_block_options(self.block_size, self.checkerboard, self.shared)
        if not self.image_shape or min(self.image_shape) < 1:
            raise ValueError(f"Expected batches of images, got images of shape {self.image_shape}")
        if self.block_size is None:
            return
        if len(self.image_shape) not in (2, 3):
            raise ValueError(
                f"block_size needs images of (height, width, channels), got {self.image_shape}"
            )
        if self.block_size not in self._divisors():
            raise ValueError(
                f"block_size={self.block_size} does not divide the height and width of images of "
                f"shape {self.image_shape}. These do: {', '.join(map(str, self._divisors()))}."
            )

    @property
    def count(self) -> int:
        return math.prod(self.image_shape) // self.dimension

    @property
    def transforms(self) -> int:
        return 1 if self.shared else self.count

    @property
    def dimension(self) -> int:
        if self.block_size is None:
            return math.prod(self.image_shape)
        return self.block_size**2 * math.prod(self.image_shape[2:])

    @property
    def needed_bytes(self) -> int:
        """Count three float64 matrices for each transform, and two for the eigensolver."""
        return 8 * self.dimension**2 * (3 * self.transforms + 2)

    def check_fits(self, memory_bytes: int) -> None:
        if self.needed_bytes <= memory_bytes:
            return
        smaller = (replace(self, block_size=size) for size in reversed(self._divisors()))
        fitting = next((each for each in smaller if each.needed_bytes <= memory_bytes), None)
        remedy = f"Pass block_size={fitting.block_size}" if fitting else "Use smaller images"
        raise ValueError(
            f"Whitening images of shape {self.image_shape} in {self.dimension} dimensions needs "
            f"{self.needed_bytes / 1e9:,.3f} GB, and memory_bytes allows "
            f"{memory_bytes / 1e9:,.3f} GB. {remedy}, or raise memory_bytes."
        )

    def split(self, ops: Operations, images: Any) -> Any:
        """Reshape images to (transforms, rows, dimension), with a row for each block."""
        if self.block_size is not None:
            images = ops.transpose(ops.reshape(images, self._grid), self._axes)
        return ops.reshape(images, (self.transforms, -1, self.dimension))

    def join(self, ops: Operations, rows: Any) -> Any:
        """Put the blocks of `split` back in place. The caller restores the images' shape."""
        if self.block_size is None:
            return rows
        blocks = ops.reshape(rows, [self._grid[axis] for axis in self._axes])
        return ops.transpose(blocks, [self._axes.index(axis) for axis in range(6)])

    @property
    def _grid(self) -> tuple[int, ...]:
        """Give each side of an image two axes: one picks the block, and one the pixel in it."""
        size = self.block_size or 1
        sides = [(side // size, size) for side in self.image_shape[:2]]
        height, width = (pair[::-1] if self.checkerboard else pair for pair in sides)
        return (-1, *height, *width, math.prod(self.image_shape[2:]))

    @property
    def _axes(self) -> tuple[int, ...]:
        return (2, 4, 0, 1, 3, 5) if self.checkerboard else (1, 3, 0, 2, 4, 5)

    def _divisors(self) -> list[int]:
        common = math.gcd(*self.image_shape[:2]) if len(self.image_shape) in (2, 3) else 0
        return [size for size in range(1, common + 1) if common % size == 0]


def check_block_options(block_size: int | None, checkerboard: bool, shared: bool) -> None:
    arguments.optional_integer("block_size", block_size, 1)
    for name, value in (("checkerboard", checkerboard), ("shared_block", shared)):
        if arguments.flag(name, value) and block_size is None:
            raise ValueError(f"{name}=True needs a block_size")
