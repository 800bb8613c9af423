"""Plans many hyperslabs of one shape as byte ranges and boxes, with no loop over them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from crossfeed.loaders.arrays import dtypes
from crossfeed.loaders.arrays.compiled import loop
from crossfeed.loaders.arrays.compiled.chunk_grid import (
    MAX_BOXES,
    ChunkGrid,
    Moves,
    filters_of,
    strides_in_block,
)
from crossfeed.loaders.arrays.geometry import HyperslabReader, Request
from crossfeed.loaders.arrays.storage.chunk_files import locate_all
from crossfeed.loaders.arrays.storage.kept_chunks import KeptChunks
from crossfeed.loaders.arrays.storage.layouts import DatasetLayout
from crossfeed.loaders.core.ordering.order import SampleIds
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.files.local import LocalFile

_MAX_CHUNK_BYTES = 2**29  # The codecs count in 32 bits.
_DECODED_AT_ONCE = 2**20  # In bytes. They are copied while still in the CPU's cache.
_FEW_CHUNKS = 4  # Planning a single hyperslab takes as long as this many calls of a codec.


def can_read(source: SourceFile, layout: DatasetLayout) -> bool:
    """Says whether the loop can reach and decode a dataset's bytes."""
    if layout.access == "memory":
        return loop.is_on
    is_local = layout.files.is_local if layout.files else isinstance(source, LocalFile)
    if not (loop.is_on and is_local):
        return False
    if layout.access != "chunked":
        return layout.access == "contiguous"
    fits = math.prod(layout.chunks or ()) * layout.dtype.itemsize <= _MAX_CHUNK_BYTES
    return fits and loop.filters_for(filters_of(layout)) is not None


def kind_of(layout: DatasetLayout) -> tuple[Any, ...]:
    """Returns what datasets must have in common to share a `SlabReader`."""
    block = layout.chunks or layout.strides or layout.shape[1:]
    found = layout.files and layout.files.is_local, layout.chunk_order
    return layout.access, layout.dtype, block, filters_of(layout), layout.fill, found


class _Boxes(NamedTuple):
    """Lists boxes within chunks, as `Job` in loop.h describes them."""

    owners: SampleIds
    starts: SampleIds
    places: SampleIds
    steps: tuple[int, ...]
    rows: SampleIds | None
    parts: SampleIds | None


class _GaveUpError(Exception):
    """The loop could not decode a chunk."""


class SlabReader:
    """Reads hyperslabs like `slab`, but moved, from datasets of one kind that pass `can_read`.

    With a `KeptChunks` for each dataset, their chunks go through the cache.
    """

    def __init__(
        self,
        datasets: Sequence[tuple[Any, DatasetLayout]],
        slab: Sequence[range],
        kept: Sequence[KeptChunks] = (),
    ) -> None:
        self._files: list[Any] = [source for source, _ in datasets]
        numbers = {file: number for number, file in enumerate(dict.fromkeys(self._files))}
        self._file_of = np.array([numbers[file] for file in self._files])
        layouts = [layout for _, layout in datasets]
        first = layouts[0]
        self._kept, self._number_of = kept, {each: number for number, each in enumerate(kept)}
        self._dtype, self._as_stored = first.dtype, np.dtype((np.void, first.dtype.itemsize))
        self._paths = [file.local_path or file.memory for file in numbers]
        self._open_files = getattr(self._files[0], "open_files", None)
        self._chunk_files: list[Any] = [each.files for each in layouts] if first.files else []
        slab = [run if len(run) > 1 else range(run.start, run.start + 1) for run in slab]
        self._strides = strides_in_block(first)
        self._steps = tuple(run.step * step for run, step in zip(slab, self._strides, strict=True))
        if first.access == "chunked":
            self._chunks: ChunkGrid | None = ChunkGrid(layouts, slab)
        else:
            corner = sum(run.start * step for run, step in zip(slab, self._strides, strict=True))
            self._chunks, self._offsets = None, np.array([each.offset for each in layouts]) + corner

    def read(
        self,
        datasets: SampleIds,
        moves: Moves,
        out: NDArray[Any],
        kernel: loop.Kernel,
        rows: SampleIds | None = None,
    ) -> bool:
        """Fills each row of `out`, or these `rows`, from a dataset. Returns False at any fault."""
        if (grid := self._chunks) is None:
            starts = self._offsets[datasets]
            for axis, distances in moves:
                starts += distances * self._strides[axis]
            sources = *self._sources(datasets), starts, self._steps
            return loop.extension.copy(*sources, out, kernel, rows, None, None, None)

        copy = self._copy_kept if self._kept else self._copy_stored
        if (found := grid.within_one_chunk(datasets, moves)) is not None:
            targets = np.arange(len(datasets)) if rows is None and self._kept else rows
            return copy(grid, _Boxes(datasets, *found, self._steps, targets, None), out, kernel)
        if not (at_once := MAX_BOXES // grid.boxes_per_slab):
            return False
        for first in range(0, len(datasets), at_once):
            some = slice(first, first + at_once)
            slabs, starts, parts, places = grid.split(datasets, moves, some)
            targets = slabs if rows is None else rows[slabs]
            boxes = _Boxes(datasets[slabs], starts, places, self._steps, targets, parts)
            if not copy(grid, boxes, out, kernel):
                return False
        return True

    def kept_chunks(self, datasets: Iterable[int], places: list[int]) -> list[NDArray[Any]] | None:
        """Returns chunks from the cache, and decodes those that it lacks. None is a fault."""
        keys = list(zip(map(self._kept.__getitem__, datasets), places, strict=False))
        try:
            return self._kept[0].cache.get_many(keys, self._decoded)
        except _GaveUpError:
            return None

    def _decoded(self, keys: list[Any]) -> Iterator[NDArray[Any]]:
        grid: Any = self._chunks
        datasets = np.array([self._number_of[kept] for kept, _ in keys])
        places = np.array([place for _, place in keys]) + grid.firsts[datasets]
        for kept, place in keys:
            kept.watch(place)
        size, unchanged = self._kept[0].size, cast(loop.Kernel, loop.kernel_for(self._as_stored))
        step = max(1, _DECODED_AT_ONCE // (size * self._as_stored.itemsize))
        for start in range(0, len(keys), step):
            owners, wanted = datasets[start : start + step], places[start : start + step]
            chunks = np.empty((len(wanted), size), self._as_stored)
            whole = _Boxes(owners, np.zeros_like(wanted), wanted, chunks.strides[1:], None, None)
            if not self._copy_stored(grid, whole, chunks, unchanged):
                raise _GaveUpError
            # Each gets memory of its own. NumPy's copy would hand the GIL over for every one.
            yield from (np.frombuffer(chunk.tobytes(), self._dtype) for chunk in chunks)

    def _copy_stored(
        self, grid: ChunkGrid, boxes: _Boxes, out: NDArray[Any], kernel: loop.Kernel
    ) -> bool:
        def run(sources: tuple[list[Any], Any, SampleIds], table: SampleIds) -> bool:
            _, starts, _, steps, rows, parts = boxes
            return loop.extension.copy(
                *sources, starts, steps, out, kernel, rows, parts, table, grid.encoding
            )

        if not self._chunk_files:
            return run(self._sources(boxes.owners), grid.chunks_at(boxes.places))
        if (located := locate_all(self._chunk_files, boxes.owners, boxes.places)) is None:
            return False
        is_read = run((located.sources, {}, located.which), located.table)
        for note in located.after_reading:
            note()
        return is_read

    def _copy_kept(
        self, grid: ChunkGrid, boxes: _Boxes, out: NDArray[Any], kernel: loop.Kernel
    ) -> bool:
        """Copies the boxes out of cached chunks."""
        order = np.lexsort((boxes.places, boxes.owners))
        owners, places, is_new = boxes.owners[order], boxes.places[order], np.ones(len(order), bool)
        is_new[1:] = (np.diff(owners) != 0) | (np.diff(places) != 0)
        which, edges = is_new.cumsum() - 1, [*np.flatnonzero(is_new).tolist(), len(order)]
        owners, places, step = owners[is_new], places[is_new], self._kept[0].at_once
        places -= grid.firsts[owners]
        for start in range(0, len(owners), step):
            some = slice(start, start + step)
            if (held := self.kept_chunks(owners[some].tolist(), places[some].tolist())) is None:
                return False
            run = slice(edges[start], edges[start + len(held)])
            rows, parts = (x if x is None else x[order[run]] for x in (boxes.rows, boxes.parts))
            within = which[run] - start, boxes.starts[order[run]], boxes.steps
            if not loop.extension.copy(held, {}, *within, out, kernel, rows, parts, None, None):
                return False
        return True

    def _sources(self, datasets: SampleIds) -> tuple[list[Any], Any, SampleIds]:
        """Returns all files, those of them that are open, and the file of each dataset."""
        files = self._file_of[datasets]
        opened = {} if self._open_files is None else self._open_files.topped_up(self._paths, files)
        return self._paths, opened, files


def compiled_first(
    layout: DatasetLayout, source: SourceFile, plain: HyperslabReader
) -> HyperslabReader:
    """Returns a reader that tries the loop, and leaves to `plain` whatever that cannot read."""
    if not (can_read(source, layout) and (kernel := loop.kernel_for(dtypes.native(layout.dtype)))):
        return plain
    only = np.zeros(1, np.int64)

    def is_read(slab: Any, out: NDArray[Any]) -> bool:
        if not (out.size and all(isinstance(indices, range) for indices in slab)):
            return False
        if layout.chunks and out.size <= _FEW_CHUNKS * math.prod(layout.chunks):
            return False
        return SlabReader([(source, layout)], slab).read(only, (), out[None], kernel)

    def read(requests: Sequence[Request]) -> None:
        if rest := [request for request in requests if not is_read(*request)]:
            plain(rest)

    return read


def read_ranges(
    source: SourceFile, offsets: SampleIds, starts: SampleIds, sizes: SampleIds, out: NDArray[Any]
) -> bool:
    """Fills each `out[start:start + size]` with bytes of a file. Returns False if it could not."""
    if not (loop.is_on and isinstance(source, LocalFile)):
        return False
    paths, only = [source.local_path], np.zeros(len(offsets), np.int64)
    opened, parts = source.open_files.topped_up(paths, only), np.stack([starts, sizes], axis=1)
    kernel: Any = loop.kernel_for(out.dtype)
    places = only, parts, None, None
    return loop.extension.copy(paths, opened, only, offsets, (1,), out, kernel, *places)
