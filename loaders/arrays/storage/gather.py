"""Collect cells from many files and groups into one array."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from crossfeed.loaders.arrays.indexed_file import IndexedFile
from crossfeed.loaders.arrays.storage.cells import Resources, open_cells
from crossfeed.loaders.arrays.storage.contiguous import CellReader, Runs
from crossfeed.loaders.arrays.storage.crops import ReadCrop, crops_of_whole, open_crops, read_bands
from crossfeed.loaders.arrays.storage.fast_path import ContiguousFastPath, open_fast_path
from crossfeed.loaders.arrays.storage.layouts import Decoder
from crossfeed.loaders.arrays.table import Places, SampleTable
from crossfeed.loaders.core.order import SampleIds

T = TypeVar("T")


class Gatherer:
    """Reads the cells of `table.fields[index]` as `dtype`."""

    def __init__(
        self, table: SampleTable, index: int, dtype: np.dtype[Any], resources: Resources
    ) -> None:
        self._table, self._index, self._dtype, self._resources = table, index, dtype, resources
        self._field, self._lookup = table.fields[index]
        self._cells: dict[int, tuple[int, CellReader]] = {}
        self._crops: dict[int, tuple[int, ReadCrop]] = {}
        self._fast_path: tuple[int, Any] = -1, None
        self._single_use, self._key = False, object()

    def for_single_use(self) -> "Gatherer":
        """Returns a gatherer that caches no cells, for a caller that caches results in `cached`."""
        other = Gatherer(self._table, self._index, self._dtype, self._resources)
        other._single_use = True
        return other

    def cached(
        self, segment: int, cell: int, make: Callable[[tuple[int, int]], NDArray[Any]]
    ) -> NDArray[Any]:
        """Returns `make((segment, cell))`, which is cached until the cell's file changes."""
        key = self._key, self._table.segments[segment].file.version, segment, cell
        return self._resources.tiles.get(key, make, (segment, cell))

    def read(self, segments: SampleIds, cells: SampleIds, out: NDArray[Any]) -> None:
        """Fill row `i` of `out` with cell `cells[i]` of segment `segments[i]`."""
        fast_path = self._current_fast_path()
        if fast_path is None or not fast_path.read(segments, cells, out):
            for segment, runs in _runs_by_segment(segments, cells):
                self._cells_of(segment)(runs, out)

    def read_runs(self, places: Places, out: NDArray[Any]) -> bool:
        """Fills `out` with one run of cells for each sample. Returns False if `read` must."""
        fast_path = self._current_fast_path()
        if not isinstance(fast_path, ContiguousFastPath):
            return False
        skips = (places.starts + self._field.offset) * (out.nbytes // len(out))
        return fast_path.read_at(places.segments, skips, out.reshape(len(skips), -1))

    def read_crops(
        self, segments: SampleIds, cells: SampleIds, corners: SampleIds, out: NDArray[Any]
    ) -> None:
        """Works like `read`, but fills row `i` with the crop that starts at `corners[i]`."""
        fast_path = self._current_fast_path()
        shape = self._table.segments[0].parts[self._index].geometry.cell_shape
        if isinstance(fast_path, ContiguousFastPath) and read_bands(
            fast_path, shape, segments, cells, corners, out
        ):
            return
        for segment, cell, corner, row in zip(
            segments.tolist(), cells.tolist(), corners.tolist(), out, strict=True
        ):
            self._current(self._crops, segment, self._open_crops)(cell, corner[0], corner[1], row)

    def _current(
        self, opened: dict[int, tuple[int, T]], number: int, open_: Callable[[int], T]
    ) -> T:
        """Returns `open_(number)`, which is kept in `opened` until the segment's file changes."""
        version = self._table.segments[number].file.version
        if (found := opened.get(number)) is None or found[0] != version:
            found = opened[number] = version, open_(number)
        return found[1]

    def _open_crops(self, number: int) -> ReadCrop:
        segment = self._table.segments[number]
        layout, (meaning, geometry) = segment.found(self._lookup), segment.parts[self._index]
        cached = self._resources.keep_samples or (layout.chunks and self._reuses_cells(number))
        read = None
        if layout.dtype == self._dtype and not (meaning.decode or cached):
            read = open_crops(layout, geometry, segment.file.source_of(layout))
        return read or crops_of_whole(self._cells_of(number), geometry)

    def _current_fast_path(self) -> Any:
        changes, fast_path = self._fast_path
        if changes != IndexedFile.changes:
            changes, fast_path = self._fast_path = IndexedFile.changes, self._open_fast_path()
        return fast_path

    def _open_fast_path(self) -> Any:
        datasets = []
        for segment in self._table.segments:
            layout, (meaning, geometry) = segment.found(self._lookup), segment.parts[self._index]
            if layout.dtype != self._dtype or meaning.decode or self._resources.keep_samples:
                return None
            datasets.append((segment.file.source_of(layout), layout, geometry))
        return open_fast_path(datasets, any(map(self._reuses_cells, range(len(datasets)))))

    def _reuses_cells(self, number: int) -> bool:
        samples = self._table.blocks[number] * self._table.inner[number]
        counts = self._table.segments[number].parts[self._index].geometry.counts
        return not self._single_use and bool(samples * self._field.frame_count > math.prod(counts))

    def _cells_of(self, number: int) -> CellReader:
        return self._current(self._cells, number, self._open_cells)

    def _open_cells(self, number: int) -> CellReader:
        segment = self._table.segments[number]
        layout, (meaning, geometry) = segment.found(self._lookup), segment.parts[self._index]
        reused = self._reuses_cells(number)
        cells = open_cells(layout, geometry, segment.file, self._resources, reused)
        if layout.dtype != self._dtype or meaning.decode:
            cells = functools.partial(_read_retyped, cells, layout.dtype, meaning.decode)
        return cells


def _runs_by_segment(segments: SampleIds, cells: SampleIds) -> Iterator[tuple[int, Runs]]:
    """Groups consecutive cells into runs, sorted as they lie in each segment."""
    rows = _starts((np.diff(cells) != 1) | (np.diff(segments) != 0))
    counts = np.diff(rows, append=len(cells))
    order = np.lexsort((cells[rows], segments[rows]))
    rows, counts = rows[order], counts[order]
    runs = list(zip(cells[rows].tolist(), rows.tolist(), counts.tolist(), strict=True))
    edges = _starts(np.diff(segments[rows]) != 0)
    pieces = [runs[a:b] for a, b in itertools.pairwise([*edges.tolist(), len(runs)])]
    return zip(segments[rows[edges]].tolist(), pieces, strict=True)


def _starts(breaks: NDArray[np.bool_]) -> SampleIds:
    """Returns the first index of each run, given where the runs break."""
    return np.flatnonzero(np.concatenate(([True], breaks)))


def _read_retyped(
    read: CellReader, dtype: np.dtype[Any], decode: Decoder | None, runs: Runs, out: NDArray[Any]
) -> None:
    """Reads cells that are stored in another type or byte order than `out`, or need decoding."""
    packed = []
    rows: list[int] = []
    for cell, row, count in runs:
        packed.append((cell, len(rows), count))
        rows.extend(range(row, row + count))
    values = np.empty((len(rows), *out.shape[1:]), dtype)
    read(packed, values)
    out[rows] = decode(values) if decode else values
