"""Read a whole dataset, of any shape and type, in pieces and with the loader's own checks."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crossfeed.cli.watchdog import working_on
from crossfeed.errors import DataError
from crossfeed.loaders.arrays.geometry import HyperslabReader, Request
from crossfeed.loaders.arrays.indexing.unwritten import Boxes
from crossfeed.loaders.arrays.storage.layouts import DatasetLayout
from crossfeed.loaders.limits import Limits

PIECE_BYTES = 2**26
_VALUES_OF_UNKNOWN_SIZE = 256  # Variable-length ones, in a piece.

Piece = tuple[range, ...]


def pieces(
    stored: DatasetLayout, unit: Sequence[int] | None, written: Boxes | None
) -> Iterator[Piece]:
    """Yields hyperslabs of whole `unit`s that cover the `written` boxes, or else the dataset."""
    if not math.prod(stored.shape):
        return
    most = (
        _VALUES_OF_UNKNOWN_SIZE if stored.dtype.hasobject else PIECE_BYTES // stored.dtype.itemsize
    )
    extents = list(unit or (1,) * len(stored.shape))
    for axis in reversed(range(len(extents))):
        extents[axis] *= max(1, most // math.prod(extents))
        extents[axis] = min(extents[axis], stored.shape[axis])
    for corner in _corners(stored.shape, extents, written):
        yield tuple(
            range(start, min(start + extent, size))
            for start, extent, size in zip(corner, extents, stored.shape, strict=True)
        )


def _corners(
    shape: Sequence[int], extents: Sequence[int], written: Boxes | None
) -> Iterable[Sequence[int]]:
    whole = [*map(range, itertools.repeat(0), shape, extents)]
    if written is None:
        return itertools.product(*whole)
    corners = set[tuple[int, ...]]()
    for box in written:
        axes = zip(*box.tolist(), extents, strict=False)
        touched = [range(start - start % step, stop, step) for start, stop, step in axes]
        corners.update(itertools.product(*touched, *whole[len(touched) :]))  # An array type's axes.
    return sorted(corners)


class PieceReader:
    """Reads pieces of one dataset through `read`, and tells the watchdog how large they are."""

    def __init__(self, stored: DatasetLayout, file: str, read: HyperslabReader) -> None:
        self._dtype, self._chunk_bytes = stored.dtype, chunk_bytes(stored)
        self._file, self._name, self._read = file, stored.name, read

    def read(self, piece: Piece) -> NDArray[Any]:
        out = np.zeros([len(run) for run in piece], self._dtype)
        self.fill([(list(piece), out)])
        return out

    def fill(self, requests: Sequence[Request]) -> None:
        size = sum(out.nbytes for _, out in requests) + self._chunk_bytes
        with working_on(self._file, self._name, size):
            self._read(requests)


def chunk_bytes(stored: DatasetLayout) -> int:
    return max(math.prod(stored.chunks or ()) * stored.dtype.itemsize, stored.source_chunk_bytes)


def refuse_large_chunks(stored: DatasetLayout, file: str, how: str = "") -> None:
    if (size := chunk_bytes(stored)) > (limit := Limits().item_bytes):
        raise DataError(
            f"{stored.name!r} in {file!r} has chunks of {size} bytes, past the limit of {limit}. "
            f"Rewrite it with smaller ones{how}."
        )
