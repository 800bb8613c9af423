"""Read cells of a contiguous dataset with positioned reads, into the batch where possible."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crossfeed.loaders.arrays.geometry import (
    Geometry,
    HyperslabReader,
    Indices,
    Request,
    pick,
    span,
)
from crossfeed.loaders.arrays.storage.chunks import byte_view
from crossfeed.loaders.arrays.storage.layouts import DatasetLayout
from crossfeed.loaders.files.base import SourceFile

Runs = Sequence[tuple[int, int, int]]
"""Runs of consecutive cells, each as (first cell, first row of the output, number of cells)."""

CellReader = Callable[[Runs, NDArray[Any]], None]
"""Fills the rows that the runs name, in an array that is contiguous and has the stored dtype."""

CALL_BYTES = 8 * 1024  # One read call costs about as much as copying this.
_SMALL_BYTES = 64 * 1024
_MAX_WASTE = 4
_SCRATCH_BYTES = 4 * 2**20


def each_cell(runs: Runs) -> Iterator[tuple[int, int]]:
    """Yields each cell of the runs, with its row of the output."""
    for cell, row, count in runs:
        for step in range(count):
            yield cell + step, row + step


def cheapest_split(layout: DatasetLayout, geometry: Geometry) -> int | None:
    """Returns `n` such that a cell is best read as one range for each index of the first `n` axes.

    Returns None if a cell is too scattered to be read on its own.
    """
    slab = geometry.hyperslab([range(1)] * len(geometry.varying))
    strides = _strides(layout)
    costs = {len(slab): geometry.cell_size * (CALL_BYTES + layout.dtype.itemsize)}
    for split in range(len(slab)):
        reads, size = math.prod(map(len, slab[:split])), len(span(slab[split])) * strides[split]
        costs[split] = reads * (CALL_BYTES + size)
    best = min(costs, key=costs.__getitem__)
    wanted = geometry.cell_size * layout.dtype.itemsize
    # With the frames on the first axis, no cell's bytes are of use to another cell.
    alone = geometry.varying == tuple(range(len(geometry.varying)))
    return best if alone or costs[best] <= _MAX_WASTE * wanted + _SMALL_BYTES else None


def is_one_block(layout: DatasetLayout, geometry: Geometry) -> bool:
    """Says whether the file holds the cells just as a batch does, one after another."""
    in_order = geometry.varying + geometry.fixed == tuple(range(len(layout.shape)))
    sizes = layout.shape[len(geometry.varying) :]
    return in_order and all(
        isinstance(indices, range) and len(indices) == size
        for indices, size in zip(geometry.selection, sizes, strict=True)
    )


def block_reader(layout: DatasetLayout, geometry: Geometry, source: SourceFile) -> CellReader:
    """Returns a reader that reads each run of cells at once, straight into the output."""
    start, size = layout.offset, geometry.cell_size * layout.dtype.itemsize

    def read(runs: Runs, out: NDArray[Any]) -> None:
        view = byte_view(out)
        source.read_ranges(
            [(start + cell * size, view[row * size : (row + n) * size]) for cell, row, n in runs]
        )

    return read


def scattered_reader(
    layout: DatasetLayout, geometry: Geometry, source: SourceFile, split: int
) -> CellReader:
    """Returns a reader that reads a few ranges for each cell, and picks the cell out of them."""
    strides = _strides(layout)

    def read(runs: Runs, out: NDArray[Any]) -> None:
        for cell, row in each_cell(runs):
            slab = geometry.hyperslab([range(i, i + 1) for i in geometry.coordinates(cell)])
            covered = [span(indices) for indices in slab[split : split + 1]]
            covered += [range(size) for size in layout.shape[split + 1 :]]
            scratch = np.empty([*map(len, slab[:split]), *map(len, covered)], layout.dtype)
            start = layout.offset + (covered[0].start * strides[split] if covered else 0)
            size, view = math.prod(map(len, covered)) * layout.dtype.itemsize, byte_view(scratch)
            outer = [[int(i) * strides[axis] for i in slab[axis]] for axis in range(split)]
            offsets = (start + sum(parts) for parts in itertools.product(*outer))
            source.read_ranges(
                [(offset, view[n * size : (n + 1) * size]) for n, offset in enumerate(offsets)]
            )
            rest = [*(range(len(indices)) for indices in slab[:split]), *slab[split:]]
            origin = [0] * split + [run.start for run in covered]
            target = geometry.stored_view(out[row : row + 1], [1] * len(geometry.varying))
            target[...] = pick(scratch, rest, origin)

    return read


def hyperslab_reader(layout: DatasetLayout, source: SourceFile) -> HyperslabReader:
    """Returns a reader of any hyperslab, for a format that has no library to fall back on."""
    strides = _strides(layout)

    def fill(slab: Sequence[Indices], offset: int, out: NDArray[Any]) -> None:
        if not slab:
            out[...] = np.frombuffer(source.read_bytes(offset, out.nbytes), layout.dtype)[0]
            return
        axis, covered = len(strides) - len(slab), span(slab[0])
        inner = len(span(slab[1])) * strides[axis + 1] if slab[1:] else strides[axis]
        size = len(covered) * strides[axis]
        if size <= min(len(slab[0]) * (inner + CALL_BYTES), _SCRATCH_BYTES):
            scratch = np.empty((len(covered), *layout.shape[axis + 1 :]), layout.dtype)
            source.read_ranges([(offset + covered.start * strides[axis], byte_view(scratch))])
            out[...] = pick(scratch, slab, [covered.start, *[0] * len(slab[1:])])
        elif half := len(slab[0]) // 2:
            fill([slab[0][:half], *slab[1:]], offset, out[:half])
            fill([slab[0][half:], *slab[1:]], offset, out[half:])
        else:
            fill(slab[1:], offset + covered.start * strides[axis], out[0, ...])

    def read(requests: Sequence[Request]) -> None:
        for slab, out in requests:
            if out.size:
                fill(slab, layout.offset, out)

    return read


def _strides(layout: DatasetLayout) -> list[int]:
    shape = layout.shape
    return [math.prod(shape[axis + 1 :]) * layout.dtype.itemsize for axis in range(len(shape))]
