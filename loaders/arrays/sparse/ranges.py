"""Read many ranges of a one-dimensional array at once, end to end."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crossfeed.loaders.arrays import geometry
from crossfeed.loaders.arrays.compiled import loop
from crossfeed.loaders.arrays.compiled.slabs import SlabReader, can_read, read_ranges
from crossfeed.loaders.arrays.fields import Field
from crossfeed.loaders.arrays.indexing.indexed_file import IndexedFile
from crossfeed.loaders.arrays.storage.cells import Resources, cached_tile, open_cells
from crossfeed.loaders.arrays.storage.kept_chunks import KeptChunks, chunks_at_once
from crossfeed.loaders.arrays.storage.layouts import DatasetLayout
from crossfeed.loaders.core.ordering.order import SampleIds

_BYTES: Any = loop.kernel_for(np.dtype(np.uint8))


def spread(starts: SampleIds, counts: SampleIds) -> SampleIds:
    """Lists every index of these ranges."""
    ends = counts.cumsum()
    shifts: SampleIds = (starts - ends + counts).repeat(counts)
    return shifts + np.arange(len(shifts))


def is_uncompressed(layout: DatasetLayout) -> bool:
    """Says whether any range of an array can be read from its file without a whole chunk."""
    if layout.access != "chunked" or layout.table is None or layout.chunks is None:
        return layout.access == "contiguous"
    whole = layout.chunks[0] * layout.dtype.itemsize
    return not layout.filters and bool((layout.table["size"] == whole).all())


class RangeReader:
    """Reads an array straight from its file if it is not compressed, or else through the cache."""

    def __init__(self, layout: DatasetLayout, file: IndexedFile, resources: Resources) -> None:
        self._layout, self._source = layout, file.source_of(layout)
        self._is_direct = is_uncompressed(layout)
        values = geometry.cut(Field("values"), layout.shape, False)
        self._cells: Any = open_cells(layout, values, file, resources, reused=False)
        self._tile = cached_tile(layout, values, resources, reused=False)
        self._tiles_at_once = max(1, chunks_at_once(layout, resources.tiles.budget))
        self._slabs: SlabReader | None = None
        if layout.access == "chunked" and can_read(self._source, layout):
            kept = KeptChunks(layout, resources.tiles)
            is_kept = self._tile and kept.at_once
            self._slabs = (
                SlabReader([(self._source, layout)], [range(1)], [kept]) if is_kept else None
            )

    def read(self, starts: SampleIds, counts: SampleIds) -> NDArray[Any]:
        """Returns the ranges, which must lie within the array, in its stored type."""
        if not counts.all():
            starts, counts = starts[counts > 0], counts[counts > 0]
        if not len(counts):
            return np.empty(0, self._layout.dtype)
        targets = counts.cumsum() - counts
        out = np.empty(targets[-1] + counts[-1], self._layout.dtype)
        if self._is_direct and self._read_directly(starts, targets, counts, out):
            return out
        if self._tile and loop.is_on:
            self._copy_from_tiles(_pieces(starts, counts, self._tile[0]), out)
        else:
            runs = zip(starts.tolist(), targets.tolist(), counts.tolist(), strict=True)
            self._cells(list(runs), out)
        return out

    def watch(self) -> None:
        """Notes that the caller will keep what it reads, so that a later change is noticed."""
        if self._layout.files and self._layout.shape[0]:
            self._layout.files.watch([range(self._layout.shape[0])])

    def _read_directly(
        self, starts: SampleIds, targets: SampleIds, counts: SampleIds, out: NDArray[Any]
    ) -> bool:
        layout, size = self._layout, out.itemsize
        if layout.table is None or layout.chunks is None:
            offsets = layout.offset + starts * size
        else:
            chunks, within, targets, counts = _pieces(starts, counts, layout.chunks[0])
            offsets = layout.table["offset"][chunks] + within * size
        as_bytes, targets, counts = out.view(np.uint8), targets * size, counts * size
        if read_ranges(self._source, offsets, targets, counts, as_bytes):
            return True
        if layout.chunks and self._source.local_path is None:
            return False  # A request for a whole chunk takes hardly longer, and serves many rows.
        view = as_bytes.data
        places = zip(offsets.tolist(), targets.tolist(), (targets + counts).tolist(), strict=True)
        self._source.read_ranges([(offset, view[start:stop]) for offset, start, stop in places])
        return True

    def _copy_from_tiles(self, pieces: tuple[SampleIds, ...], out: NDArray[Any]) -> None:
        """Copies with one call for many tiles. NumPy would hand the GIL over for each range."""
        tiles, starts, *parts = pieces
        starts, places = starts * out.itemsize, np.stack(parts, axis=1) * out.itemsize
        is_new = np.concatenate([[True], tiles[1:] != tiles[:-1]])
        which, edges = is_new.cumsum() - 1, [*np.flatnonzero(is_new).tolist(), len(tiles)]
        numbers, at_once = tiles[is_new].tolist(), self._tiles_at_once
        for first in range(0, len(numbers), at_once):
            wanted = numbers[first : first + at_once]
            # The loop decodes many chunks in one call. Where it gives up, NumPy names the cause.
            held = self._slabs and self._slabs.kept_chunks(itertools.repeat(0), wanted)
            held = held or list(map(self._cells.tile, wanted))
            some = slice(edges[first], edges[first + len(held)])
            boxes = which[some] - first, starts[some], (1,)
            into = np.zeros(some.stop - some.start, np.int64), places[some], None, None
            if not loop.extension.copy(held, {}, *boxes, out.view(np.uint8), _BYTES, *into):
                raise AssertionError("Copying bytes within memory cannot fail.")


def _pieces(starts: SampleIds, counts: SampleIds, size: int) -> tuple[SampleIds, ...]:
    """Cuts ranges at the borders of chunks.

    Returns each piece's chunk, its start in that and in the output, and its length.
    """
    stops, firsts = starts + counts, starts // size
    touched = (stops - 1) // size - firsts + 1
    chunks = spread(firsts, touched)
    borders = chunks * size
    starts = np.maximum(starts.repeat(touched), borders)
    counts = np.minimum(stops.repeat(touched), borders + size) - starts
    return chunks, starts - borders, counts.cumsum() - counts, counts
