"""Read cells of a contiguous dataset with positioned reads, into the batch where possible."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crossfeed.loaders.arrays.geometry import Geometry, pick, span
from crossfeed.loaders.arrays.storage.chunks import byte_view
from crossfeed.loaders.arrays.storage.layouts import DatasetLayout
from crossfeed.loaders.files.base import SourceFile

Runs = Sequence[tuple[int, int, int]]
"""Runs of consecutive cells, each as (first cell, first row of the output, number of cells)."""

CALL_BYTES = 8 * 1024  # One read call costs about as much as copying this.
_SMALL_BYTES = 64 * 1024
_MAX_WASTE = 4


@dataclass(frozen=True)
class ReadPlan:
    """A cell is read as one range for each index of the stored axes before `split`."""

    split: int
    cost: int


def plan_reads(layout: DatasetLayout, geometry: Geometry) -> ReadPlan | None:
    """Returns the cheapest plan, or None if a cell is too scattered to be read on its own."""
    slab = geometry.hyperslab([range(1)] * len(geometry.varying))
    strides = _strides(layout)
    plans = [ReadPlan(len(slab), geometry.cell_size * (CALL_BYTES + layout.dtype.itemsize))]
    for split in range(len(slab)):
        reads, size = math.prod(map(len, slab[:split])), len(span(slab[split])) * strides[split]
        plans.append(ReadPlan(split, reads * (CALL_BYTES + size)))
    best = min(plans, key=lambda plan: plan.cost)
    wanted = geometry.cell_size * layout.dtype.itemsize
    # With the frames on the first axis, no cell's bytes are of use to another cell.
    alone = geometry.varying == tuple(range(len(geometry.varying)))
    return best if alone or best.cost <= _MAX_WASTE * wanted + _SMALL_BYTES else None


def is_one_block(layout: DatasetLayout, geometry: Geometry) -> bool:
    """Says whether the file holds the cells just as a batch does, one after another."""
    in_order = geometry.varying + geometry.fixed == tuple(range(len(layout.shape)))
    sizes = layout.shape[len(geometry.varying) :]
    return in_order and all(
        isinstance(indices, range) and len(indices) == size
        for indices, size in zip(geometry.selection, sizes, strict=True)
    )


class BlockCells:
    """Reads each run of cells with one read, straight into the output."""

    def __init__(self, layout: DatasetLayout, geometry: Geometry, source: SourceFile) -> None:
        self._start, self._source = layout.offset, source
        self._size = geometry.cell_size * layout.dtype.itemsize

    def read(self, runs: Runs, out: NDArray[Any]) -> None:
        view, start, size = byte_view(out), self._start, self._size
        self._source.read_ranges(
            [(start + cell * size, view[row * size : (row + n) * size]) for cell, row, n in runs]
        )


class ScatteredCells:
    """Reads a few ranges for each cell into a scratch array, and picks the cell from there."""

    def __init__(
        self, layout: DatasetLayout, geometry: Geometry, source: SourceFile, plan: ReadPlan
    ) -> None:
        self._layout, self._geometry, self._source = layout, geometry, source
        self._split = plan.split
        self._strides = _strides(layout)

    def read(self, runs: Runs, out: NDArray[Any]) -> None:
        for first, row, count in runs:
            for step in range(count):
                self._read_cell(first + step, out[row + step : row + step + 1])

    def _read_cell(self, cell: int, out: NDArray[Any]) -> None:
        layout, split, strides = self._layout, self._split, self._strides
        slab = self._geometry.hyperslab([range(i, i + 1) for i in self._geometry.coordinates(cell)])
        covered = [span(indices) for indices in slab[split : split + 1]]
        covered += [range(size) for size in layout.shape[split + 1 :]]
        scratch = np.empty([*map(len, slab[:split]), *map(len, covered)], layout.dtype)
        start = layout.offset + (covered[0].start * strides[split] if covered else 0)
        size = math.prod(map(len, covered)) * layout.dtype.itemsize
        outer = [
            [int(i) * stride for i in slab[axis]] for axis, stride in enumerate(strides[:split])
        ]
        view = byte_view(scratch)
        self._source.read_ranges(
            [
                (start + sum(parts), view[number * size : (number + 1) * size])
                for number, parts in enumerate(itertools.product(*outer))
            ]
        )
        rest = [*(range(len(indices)) for indices in slab[:split]), *slab[split:]]
        origin = [0] * split + [run.start for run in covered]
        target = self._geometry.stored_view(out, [1] * len(self._geometry.varying))
        target[...] = pick(scratch, rest, origin)


def _strides(layout: DatasetLayout) -> list[int]:
    shape = layout.shape
    return [math.prod(shape[axis + 1 :]) * layout.dtype.itemsize for axis in range(len(shape))]
