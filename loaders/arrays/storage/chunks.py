"""Read hyperslabs of a chunked dataset from its chunk table, decoding without the GIL."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crossfeed.errors import DamageError
from crossfeed.loaders.arrays.geometry import Hyperslab, Indices, Request, chunk_runs
from crossfeed.loaders.arrays.storage import codecs
from crossfeed.loaders.arrays.storage.layouts import DatasetLayout
from crossfeed.loaders.files.base import SourceFile

_READ_BYTES = 2 * 2**20  # Stored chunks held at once by one thread.

Piece = tuple[int, Any, slice]
"""Along one axis: a chunk's index, what to take from it, and where that goes."""


class Chunks:
    def __init__(self, layout: DatasetLayout, source: SourceFile) -> None:
        if layout.chunks is None or layout.table is None:
            raise ValueError(f"{layout.name!r} has no chunk table")
        self._layout, self._source = layout, source
        self._shape, self._table = layout.chunks, layout.table
        self._grid = [-(-a // b) for a, b in zip(layout.shape, layout.chunks, strict=True)]
        self._bytes = math.prod(layout.chunks) * layout.dtype.itemsize

    def read(self, requests: Sequence[Request]) -> None:
        for slab, out in requests:
            self._read_chunk_by_chunk(slab, out)

    def _read_chunk_by_chunk(self, slab: Hyperslab, out: NDArray[Any]) -> None:
        chunk = np.empty(self._shape, self._layout.dtype)
        view = byte_view(chunk)
        axes = [_pieces(indices, size) for indices, size in zip(slab, self._shape, strict=True)]
        parts = itertools.product(*axes)
        while some := list(itertools.islice(parts, max(1, _READ_BYTES // self._bytes))):
            places = [self._place(part) for part in some]
            for part, place, entry in zip(some, places, self._fetch(places), strict=True):
                self._decode(place, *entry, view)
                values = chunk
                for axis, (_, taken, _) in enumerate(part):
                    if taken is not None:
                        values = values[(slice(None),) * axis + (taken,)]
                out[tuple(piece[2] for piece in part)] = values

    def _place(self, part: Sequence[Piece]) -> int:
        place = 0
        for (index, _, _), count in zip(part, self._grid, strict=True):
            place = place * count + index
        return place

    def _fetch(self, places: Sequence[int]) -> list[tuple[memoryview, int]]:
        """Reads the bytes and filter mask of each chunk. Neighbours in the file share a read."""
        rows = [self._table.item(place) for place in places]
        for place, (_, size, _) in zip(places, rows, strict=True):
            if size > codecs.max_stored_bytes(self._bytes):
                raise self._damaged(place, f"it claims to take {size} bytes")
        buffer = np.empty(sum(row[1] for row in rows), np.uint8).data
        fetched = []
        reads: list[list[int]] = []  # An offset in the file; a start and a stop in the buffer.
        position = 0
        for offset, size, mask in rows:
            fetched.append((buffer[position : position + size], mask))
            if reads and reads[-1][0] + position - reads[-1][1] == offset:
                reads[-1][2] += size
            elif size:
                reads.append([offset, position, position + size])
            position += size
        self._source.read_ranges([(offset, buffer[start:stop]) for offset, start, stop in reads])
        return fetched

    def _decode(self, place: int, data: memoryview, mask: int, out: memoryview) -> None:
        layout = self._layout
        if not data:
            out[:] = layout.fill * math.prod(self._shape)
            return
        try:
            codecs.decode(data, layout.filters, mask, layout.dtype.itemsize, out)
        except codecs.ChunkError as error:
            raise self._damaged(place, str(error)) from error

    def _damaged(self, place: int, reason: str) -> DamageError:
        corner = np.array(np.unravel_index(place, self._grid)) * self._shape
        where = f"{self._layout.name!r} in {self._source.name!r}"
        return damaged_chunk(where, tuple(corner.tolist()), reason)


def damaged_chunk(where: str, corner: tuple[int, ...], reason: str) -> DamageError:
    return DamageError(
        f"The chunk at {corner} of {where} is damaged: {reason}. Restore the file, or pass "
        "skip_damaged='samples'."
    )


def byte_view(array: NDArray[Any]) -> memoryview:
    """Returns a view of the bytes of a contiguous array, of any dtype."""
    return array.reshape(-1).view(np.uint8).data


def _pieces(indices: Indices, size: int) -> list[Piece]:
    """Split indices at chunk boundaries. None stands for a chunk's whole extent."""
    if not isinstance(indices, range):
        runs = itertools.pairwise([*chunk_runs(indices, size).tolist(), len(indices)])
        return [(int(indices[a]) // size, indices[a:b] % size, slice(a, b)) for a, b in runs]
    pieces: list[Piece] = []
    done = 0
    while done < len(indices):
        chunk, first = divmod(indices[done], size)
        count = min(len(indices) - done, -(-(size - first) // indices.step))
        stop = first + (count - 1) * indices.step + 1
        taken = None if count == size else slice(first, stop, indices.step)
        pieces.append((chunk, taken, slice(done, done + count)))
        done += count
    return pieces
