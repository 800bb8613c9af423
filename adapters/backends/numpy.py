"""Batches as NumPy arrays."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from crossfeed.adapters.backends.placement import Slot, Wrap


class NumpyPlacement:
    """Host arrays are the result already."""

    writable = True
    is_global = False
    wrap: Wrap | None = None

    def batch_divisor(self) -> int:
        return 1

    def converter(self, slots: Sequence[Slot], single_batch: bool) -> "NumpyPlacement":
        return self

    def stage(self, arrays: list[NDArray[Any]]) -> list[NDArray[Any]]:
        return arrays

    def deliver(self, staged: list[NDArray[Any]]) -> list[NDArray[Any]]:
        return staged
