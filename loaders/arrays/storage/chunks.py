"""Read hyperslabs of a chunked dataset from its chunk table, decoding without the GIL."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crossfeed.errors import DamageError
from crossfeed.loaders.arrays.geometry import Indices, Request, chunk_runs
from crossfeed.loaders.arrays.storage import codecs
from crossfeed.loaders.arrays.storage.layouts import DatasetLayout
from crossfeed.loaders.files.base import SourceFile

_READ_BYTES = 2 * 2**20  # Stored chunks held at once by one thread.
_REMOTE_READ_BYTES = 2**24  # Their requests wait side by side.
_MAX_PARTS_AT_ONCE = 4096

Piece = tuple[int, Any, slice]
"""Along one axis: a chunk's index, what to take from it, and where that goes."""


class Chunks:
    """Reads a chunked dataset. `decode` replaces the layout's filters, and raises `ChunkError`."""

    def __init__(
        self,
        layout: DatasetLayout,
        source: SourceFile,
        decode: Callable[[memoryview | None], NDArray[Any]] | None = None,
    ) -> None:
        if layout.chunks is None or (layout.table is None and layout.files is None):
            raise ValueError(f"{layout.name!r} has no chunk table")
        self._layout, self._source, self._decode_chunk = layout, source, decode
        self._shape = layout.chunks
        self._table: Any = layout.table
        self._grid = [-(-a // b) for a, b in zip(layout.shape, layout.chunks, strict=True)]
        self._bytes = math.prod(layout.chunks) * layout.dtype.itemsize
        is_far = layout.files and source.local_path is None
        held = (_REMOTE_READ_BYTES if is_far else _READ_BYTES) // max(1, self._bytes)
        self._at_once = min(max(1, held), _MAX_PARTS_AT_ONCE)

    def read(self, requests: Sequence[Request]) -> None:
        """Fills the requests. Those that follow each other in one chunk share its decoding."""
        order = self._layout.chunk_order or range(len(self._shape))
        stored = np.empty([self._shape[axis] for axis in order], self._layout.dtype)
        chunk = stored.transpose(np.argsort(order).tolist())
        parts = (
            (self._place(part), part, out)
            for slab, out in requests
            for part in itertools.product(*map(pieces_of, slab, self._shape))
        )
        runs = ((place, list(run)) for place, run in itertools.groupby(parts, lambda part: part[0]))
        while some := list(itertools.islice(runs, self._at_once)):
            fetched = self._fetch([place for place, _ in some])
            for (place, run), (data, mask) in zip(some, fetched, strict=True):
                try:
                    if self._decode_chunk:
                        chunk = self._decode_chunk(data)
                    else:
                        self._decode(data, mask, byte_view(stored))
                except codecs.ChunkError as error:
                    raise self._damaged(place, str(error)) from error
                for _, part, out in run:
                    copy_piece(chunk, part, out)

    def _place(self, part: Sequence[Piece]) -> int:
        place = 0
        for (index, _, _), count in zip(part, self._grid, strict=True):
            place = place * count + index
        return place

    def _fetch(self, places: Sequence[int]) -> list[tuple[memoryview | None, int]]:
        """Reads the bytes and filter mask of each chunk. Neighbours in the file share a read."""
        if self._layout.files:
            return [(data, 0) for data in self._layout.files.fetch(places)]
        rows = [self._table.item(place) for place in places]
        for place, (_, size, _) in zip(places, rows, strict=True):
            if size > codecs.max_stored_bytes(self._bytes):
                raise self._damaged(place, f"it claims to take {size} bytes")
        buffer = np.empty(sum(row[1] for row in rows), np.uint8).data
        fetched: list[tuple[memoryview | None, int]] = []
        reads: list[list[int]] = []  # An offset in the file; a start and a stop in the buffer.
        position = 0
        for offset, size, mask in rows:
            fetched.append((buffer[position : position + size] if size else None, mask))
            if reads and reads[-1][0] + position - reads[-1][1] == offset:
                reads[-1][2] += size
            elif size:
                reads.append([offset, position, position + size])
            position += size
        self._source.read_ranges([(offset, buffer[start:stop]) for offset, start, stop in reads])
        return fetched

    def _decode(self, data: memoryview | None, mask: int, out: memoryview) -> None:
        layout = self._layout
        if data is None:
            out[:] = layout.fill * math.prod(self._shape)
        else:
            codecs.decode(data, layout.filters, mask, layout.dtype.itemsize, out)

    def _damaged(self, place: int, reason: str) -> DamageError:
        corner = np.array(np.unravel_index(place, self._grid), np.int64) * self._shape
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


def copy_piece(chunk: NDArray[Any], part: Sequence[Piece], out: NDArray[Any]) -> None:
    for axis, (_, taken, _) in enumerate(part):
        if taken is not None:
            chunk = chunk[(slice(None),) * axis + (taken,)]
    target: Any = (*(piece[2] for piece in part), ...)
    out[target] = chunk


def pieces_of(indices: Indices, size: int) -> list[Piece]:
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
