"""Collect cells from many files and groups into one array."""

import copy
import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crossfeed.loaders.arrays.compiled.samples import CompiledSamples, Dataset
from crossfeed.loaders.arrays.cutting.table import Places, SampleTable
from crossfeed.loaders.arrays.geometry import Geometry
from crossfeed.loaders.arrays.indexing.indexed_file import IndexedFile
from crossfeed.loaders.arrays.storage.cells import (
    Resources,
    cached_tile,
    open_cells,
    open_hyperslabs,
    read_as_hyperslabs,
)
from crossfeed.loaders.arrays.storage.contiguous import CellReader, Runs
from crossfeed.loaders.arrays.storage.kept_chunks import KeptChunks
from crossfeed.loaders.arrays.storage.layouts import DatasetLayout, Decoder
from crossfeed.loaders.core.ordering.order import SampleIds


class Gatherer:
    """Reads the cells of `table.fields[index]` as `dtype`, in NumPy or through `compiled`.

    A `single_use` gatherer reads single cells, and caches none for a later sample. Its caller
    caches results instead.
    """

    def __init__(
        self,
        table: SampleTable,
        index: int,
        dtype: np.dtype[Any],
        resources: Resources,
        single_use: bool = False,
    ) -> None:
        self._table, self._index, self._dtype, self._resources = table, index, dtype, resources
        field, self._lookup = table.fields[index]
        self._frames = range(1 if single_use else field.reach - field.offset)[:: field.stride]
        self._iterates = bool(field.iterate)
        self._cells = _OpenCells(table, index, resources, single_use)
        self._compiled: tuple[int, CompiledSamples | None] = -1, None
        self._key, self._planning = object(), threading.Lock()

    def singly(self) -> "Gatherer":
        """Returns a gatherer whose samples are single cells, and which shares this one's tiles."""
        other = copy.copy(self)
        other._frames, other._compiled = range(1), (-1, None)
        return other

    def for_single_use(self) -> "Gatherer":
        return Gatherer(self._table, self._index, self._dtype, self._resources, single_use=True)

    def cached(
        self,
        segments: SampleIds,
        cells: SampleIds,
        make: Callable[[SampleIds, SampleIds], Iterable[NDArray[Any]]],
    ) -> list[NDArray[Any]]:
        """Returns what `make` yields for these cells. Each is cached until its file changes."""
        owners, all_segments = segments.tolist(), self._table.segments
        versions = [all_segments[owner].file.version for owner in owners]
        keys = list(zip(itertools.repeat(self._key), versions, owners, cells.tolist()))
        return self._resources.tiles.get_many(
            keys, lambda missing: make(*np.array([key[2:] for key in missing]).T)
        )

    def read_once(self, segments: SampleIds, cells: SampleIds, out: NDArray[Any]) -> None:
        """Works like `read` for a `single_use` gatherer, with the compiled loop if it can."""
        inner = self._table.inner[segments] if self._iterates else 1
        places, compiled = Places(segments, *np.divmod(cells, inner)), self.compiled()
        if not (compiled and compiled.read(places, None, out[:, None], compiled.kernels_for(None))):
            self.read(segments, cells, out)

    def read(self, segments: SampleIds, cells: SampleIds, out: NDArray[Any]) -> None:
        """Fill row `i` of `out` with cell `cells[i]` of segment `segments[i]`."""
        for segment, runs in _runs_by_segment(segments, cells):
            self._retyped(segment, self._layout(segment))(runs, out)

    def read_crops(
        self, segments: SampleIds, cells: SampleIds, corners: SampleIds, out: NDArray[Any]
    ) -> None:
        """Works like `read`, but fills row `i` with the crop that starts at `corners[i]`."""
        places = zip(segments.tolist(), cells.tolist(), corners.tolist(), strict=True)
        for row, (number, cell, corner) in enumerate(places):
            layout = self._layout(number)
            geometry = self._table.segments[number].parts[self._index].geometry
            size = out.shape[1 : 1 + len(corner)]
            if self._cells.tile_of(number, layout) is None:
                stored = self._cells.of_crop(number, layout, geometry.cropped(corner, size))
                self._retyped(number, layout, stored)([(cell, row, 1)], out)
            else:
                whole = np.empty((1, *geometry.cell_shape), out.dtype)
                self._retyped(number, layout)([(cell, 0, 1)], whole)
                out[row] = whole[0][tuple(map(slice, corner, np.add(corner, size)))]

    def compiled(self) -> CompiledSamples | None:
        """Returns the compiled reader of samples, if it suits every dataset."""
        if self._compiled[0] != (changes := IndexedFile.changes):
            with self._planning:  # The threads of a new pass all arrive here at once.
                if self._compiled[0] != changes:
                    self._compiled = changes, self._open_compiled()
        return self._compiled[1]

    def _open_compiled(self) -> CompiledSamples | None:
        datasets = []
        tiles: dict[Any, tuple[int, ...] | None] = {}
        for number, segment in enumerate(self._table.segments):
            layout, (meaning, geometry) = segment.found(self._lookup), segment.parts[self._index]
            source, reused = segment.file.source_of(layout), self._cells.are_reused(number)
            stored = layout.access, layout.chunks, layout.filters, layout.dtype, type(source)
            if is_new := (key := (stored, id(geometry), reused)) not in tiles:
                tiles[key] = self._cells.tile_of(number, layout)
            cached = tiles[key], self._cells.kept(number, layout)
            datasets.append(Dataset(number, source, layout, geometry, meaning.decode, *cached))
            if is_new and not datasets[-1].suits_the_loop():
                return None
        tile, budget = self._cells.tiles, self._resources.tiles.budget
        is_patched = bool(self._table.volumes and self._table.volumes.axes[self._index])
        return CompiledSamples(self._frames, datasets, self._dtype, tile, budget, is_patched)

    def _layout(self, number: int) -> Any:
        return self._table.segments[number].found(self._lookup)

    def _retyped(
        self, number: int, layout: DatasetLayout, cells: CellReader | None = None
    ) -> CellReader:
        cells = cells or self._cells.of(number, layout)
        decode = self._table.segments[number].parts[self._index].meaning.decode
        if layout.dtype != self._dtype or decode:
            return functools.partial(_read_retyped, cells, layout.dtype, decode)
        return cells


class _OpenCells:
    """Keeps each segment's reader of stored cells, until a changed file gives it a new layout."""

    def __init__(
        self, table: SampleTable, index: int, resources: Resources, single_use: bool
    ) -> None:
        self._table, self._index, self._resources = table, index, resources
        self._uses = 0 if single_use else table.fields[index][0].frame_count
        self._opened: dict[int, tuple[DatasetLayout, Any]] = {}
        self._kept: dict[int, tuple[DatasetLayout, KeptChunks]] = {}
        self._opening = threading.Lock()  # A second reader would decode the same tiles again.

    def are_reused(self, number: int) -> bool:
        samples = int(self._table.counts[number])
        counts = self._table.segments[number].parts[self._index].geometry.counts
        return samples * self._uses > math.prod(counts)

    def tile_of(self, number: int, layout: DatasetLayout) -> tuple[int, ...] | None:
        """Returns the extents of a tile, if the segment's cells go through the cache."""
        if self._is_tiled(number, layout):
            return None
        geometry = self._table.segments[number].parts[self._index].geometry
        return cached_tile(layout, geometry, self._resources, self.are_reused(number))

    def kept(self, number: int, layout: DatasetLayout) -> KeptChunks | None:
        """Returns the segment's cached chunks, if patches touch only some and decoding costs."""
        if not self._is_tiled(number, layout):
            return None
        is_far = self._table.segments[number].file.source.local_path is None
        costs = layout.access == "library" or (
            layout.access == "chunked" and (layout.filters or is_far)
        )
        if not (costs and layout.chunks) or layout.dtype.hasobject:
            return None
        with self._opening:
            if (found := self._kept.get(number)) is None or found[0] is not layout:
                found = self._kept[number] = layout, KeptChunks(layout, self._resources.tiles)
        return found[1] if found[1].at_once else None

    def of_crop(self, number: int, layout: DatasetLayout, crop: Geometry) -> CellReader:
        """Returns a reader of one box of the segment's cells, which reads no more than it must."""
        file = self._table.segments[number].file
        if kept := self.kept(number, layout):
            read = functools.partial(kept.read, open_hyperslabs(layout, file))
            return functools.partial(read_as_hyperslabs, crop, read)
        return open_cells(layout, crop, file, self._resources.uncached, False)

    def _is_tiled(self, number: int, layout: DatasetLayout) -> bool:
        geometry, volumes = (
            self._table.segments[number].parts[self._index].geometry,
            self._table.volumes,
        )
        return volumes is not None and volumes.is_tiled(self._index, layout, geometry)

    def of(self, number: int, layout: DatasetLayout) -> Any:
        if (found := self._opened.get(number)) is None or found[0] is not layout:
            segment, reused = self._table.segments[number], self.are_reused(number)
            geometry = segment.parts[self._index].geometry
            cells = open_cells(layout, geometry, segment.file, self._resources, reused)
            with self._opening:
                if (found := self._opened.get(number)) is None or found[0] is not layout:
                    found = self._opened[number] = layout, cells
        return found[1]

    def tiles(self, datasets: list[Dataset], owners: list[int], numbers: list[int]) -> list[Any]:
        """Returns a tile of each owner. A batch of small samples has hundreds, mostly cached."""
        cells = {n: self.of(datasets[n].segment, datasets[n].layout) for n in set(owners)}
        pairs = list(zip(map(cells.__getitem__, owners), numbers, strict=True))
        found = self._resources.tiles.present([(each.key, number) for each, number in pairs])
        return [
            each.tile(number) if tile is None else tile
            for tile, (each, number) in zip(found, pairs, strict=True)
        ]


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
    cells, firsts, counts = np.array(runs).T
    starts = counts.cumsum() - counts
    packed = list(zip(cells.tolist(), starts.tolist(), counts.tolist(), strict=True))
    rows = np.arange(counts.sum()) + (firsts - starts).repeat(counts)
    values = np.empty((len(rows), *out.shape[1:]), dtype)
    read(packed, values)
    out[rows] = decode(values) if decode else values
