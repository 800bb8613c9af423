"""Cuts many hyperslabs at the borders of chunks, with no loop over them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crossfeed.loaders.arrays.compiled import loop
from crossfeed.loaders.arrays.storage.layouts import DatasetLayout
from crossfeed.loaders.core.ordering.order import SampleIds

MAX_BOXES = 2**16  # Planned at once. Each takes some hundred bytes meanwhile.

Moves = Sequence[tuple[int, SampleIds]]
"""Pairs of an axis and the offset of each hyperslab along it."""


def filters_of(layout: DatasetLayout) -> tuple[int, ...]:
    return layout.filters + (layout.files.checks if layout.files else ())


def strides_of(shape: Sequence[int], itemsize: int = 1) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape)))


def strides_in_block(layout: DatasetLayout) -> tuple[int, ...]:
    """Returns the strides within a chunk, or within a dataset that has none."""
    block = layout.chunks or layout.shape
    order = list(layout.chunk_order or range(len(block)))
    strides = strides_of([block[axis] for axis in order], layout.dtype.itemsize)
    return layout.strides or tuple(strides[order.index(axis)] for axis in range(len(block)))


class ChunkGrid:
    """Cuts hyperslabs at the borders of chunks, and looks the chunks up."""

    def __init__(self, layouts: list[DatasetLayout], slab: Sequence[range]) -> None:
        first: Any = layouts[0]
        self._chunk = np.array(first.chunks)
        chunk_bytes = math.prod(first.chunks) * first.dtype.itemsize
        self.encoding = loop.filters_for(filters_of(first)) or b"", chunk_bytes, first.fill
        self._strides = np.array(strides_in_block(first))
        self._corner, self._steps, self._shape = np.array(
            [(run.start, run.step, len(run)) for run in slab]
        ).T
        grids = -(-np.array([layout.shape for layout in layouts]) // self._chunk)
        totals = np.cumprod(grids[:, ::-1], axis=1)[:, ::-1]
        self._grid_strides = totals // grids
        if first.files:
            self.firsts = np.zeros(len(layouts), np.int64)
        else:
            self._table, self.firsts = _joined_tables(layouts)

        # A hyperslab touches at most this many chunks along each axis, wherever it lies.
        spans = (self._shape - 1) * self._steps
        most = np.minimum(-(-spans // self._chunk) + 1, np.minimum(self._shape, grids.max(axis=0)))
        self.boxes_per_slab = math.prod(most.tolist())
        probes = np.indices(most if self.boxes_per_slab <= MAX_BOXES else most * 0)
        self._probes = probes.reshape(len(most), -1).T * np.maximum(self._chunk, self._steps)
        self._flat_axes = set(np.flatnonzero(self._chunk == 1).tolist())
        self._first_places = self.firsts + self._grid_strides @ (self._corner // self._chunk)
        self._first_start = int(self._corner % self._chunk @ self._strides)

    def within_one_chunk(
        self, datasets: SampleIds, moves: Moves
    ) -> tuple[SampleIds, SampleIds] | None:
        """Does the work of `split` in a few steps, if all lie at one place of a single chunk."""
        if self.boxes_per_slab > 1 or not all(axis in self._flat_axes for axis, _ in moves):
            return None
        places = self._first_places[datasets]
        for axis, distances in moves:
            places += distances * self._grid_strides[datasets, axis]
        return np.full(len(places), self._first_start), places

    def split(
        self, datasets: SampleIds, moves: Moves, some: slice
    ) -> tuple[SampleIds, SampleIds, SampleIds | None, SampleIds]:
        """Returns each box's hyperslab, start in its chunk, part of the output, and place."""
        datasets = datasets[some]
        corners = np.empty((len(datasets), 1, len(self._corner)), np.int64)
        corners[...] = self._corner
        for axis, distances in moves:
            corners[:, 0, axis] += distances[some]
        chunks = (corners + self._probes) // self._chunk
        borders = corners - chunks * self._chunk  # From each chunk's corner to the hyperslab's.
        firsts = np.maximum(-(borders // self._steps), 0)
        counts = np.minimum(-((borders - self._chunk) // self._steps), self._shape) - firsts
        places = (chunks * self._grid_strides[datasets, None]).sum(axis=2)
        places += self.firsts[datasets, None]
        starts = (borders + firsts * self._steps) @ self._strides
        parts = np.concatenate([firsts, counts], axis=2).reshape(starts.size, -1)

        boxes = np.flatnonzero(counts.min(axis=2) > 0)
        places = places.ravel()[boxes]
        order = places.argsort()  # The loop then decodes each chunk once, and joins reads.
        boxes, slabs = boxes[order], boxes[order] // self.boxes_per_slab + some.start
        return slabs, starts.ravel()[boxes], parts[boxes], places[order]

    def chunks_at(self, places: SampleIds) -> SampleIds:
        found, table = self._table[places], np.empty((len(places), 3), np.int64)
        table[:, 0], table[:, 1], table[:, 2] = found["offset"], found["size"], found["mask"]
        return table


def _joined_tables(layouts: list[Any]) -> tuple[NDArray[Any], SampleIds]:
    """Joins the tables of chunks, and says where each begins. They are held only once."""
    distinct, firsts, first = {id(layout): layout for layout in layouts}, {}, 0
    tables = [layout.table for layout in distinct.values()]
    joined = tables[0] if len(tables) == 1 else np.frombuffer(b"".join(tables), tables[0].dtype)
    for key, layout in distinct.items():
        firsts[key], first = first, first + len(layout.table)
        layout.table = joined[firsts[key] : first]
    return joined, np.array([firsts[id(layout)] for layout in layouts])
