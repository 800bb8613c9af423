"""Read a whole dataset, of any shape and type, in pieces and with the loader's own checks."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from crossfeed.cli.watchdog import working_on
from crossfeed.errors import DataError
from crossfeed.loaders.arrays.compiled.slabs import compiled_first
from crossfeed.loaders.arrays.storage.chunks import Chunks
from crossfeed.loaders.arrays.storage.layouts import DatasetLayout
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.hdf5.h5py_fallback import Handles, open_fallback
from crossfeed.loaders.hdf5.written import visit_written_chunks
from crossfeed.loaders.limits import Limits

PIECE_BYTES = 2**26
_VALUES_OF_UNKNOWN_SIZE = 256  # Variable-length ones, in a piece.

Piece = tuple[range, ...]


def pieces(
    dataset: h5py.Dataset, stored: DatasetLayout, unit: Sequence[int] | None
) -> Iterator[Piece]:
    """Yields hyperslabs of whole `unit`s that cover the written part of the dataset."""
    if not math.prod(stored.shape):
        return
    most = (
        _VALUES_OF_UNKNOWN_SIZE if stored.dtype.hasobject else PIECE_BYTES // stored.dtype.itemsize
    )
    extents = list(unit or (1,) * dataset.ndim + stored.shape[dataset.ndim :])
    for axis in reversed(range(len(extents))):
        extents[axis] *= max(1, most // math.prod(extents))
        extents[axis] = min(extents[axis], stored.shape[axis])
    for corner in _corners(dataset, stored, extents):
        yield tuple(
            range(start, min(start + extent, size))
            for start, extent, size in zip(corner, extents, stored.shape, strict=True)
        )


def _corners(
    dataset: h5py.Dataset, stored: DatasetLayout, extents: list[int]
) -> Iterator[Sequence[int]]:
    chunks, corners = stored.chunks, set[tuple[int, ...]]()
    grid = math.prod(-(-size // n) for size, n in zip(stored.shape, chunks or (), strict=False))
    if chunks is None or dataset.id.get_num_chunks() >= grid:
        if chunks or stored.access == "linked" or dataset.id.get_storage_size():
            yield from itertools.product(*map(range, itertools.repeat(0), stored.shape, extents))
        return

    def add(corner: Sequence[int]) -> None:
        starts = (*corner, *[0] * (len(extents) - dataset.ndim))
        axes = zip(starts, chunks, extents, stored.shape, strict=True)
        touched = [
            range(at - at % step, min(at + deep, size), step) for at, deep, step, size in axes
        ]
        corners.update(itertools.product(*touched))

    visit_written_chunks(dataset, add)
    yield from sorted(corners)


class DatasetReader:
    def __init__(self, stored: DatasetLayout, source: SourceFile) -> None:
        chunk_bytes = math.prod(stored.chunks or ()) * stored.dtype.itemsize
        if (size := max(chunk_bytes, stored.source_chunk_bytes)) > (limit := Limits().item_bytes):
            raise DataError(
                f"{stored.name!r} in {source.name!r} has chunks of {size} bytes, past the limit of "
                f"{limit}. Rewrite it with smaller ones, with `h5repack`."
            )
        self._dtype, self._chunk_bytes = stored.dtype, size
        self._file, self._name = source.name, stored.name
        if stored.table is None:
            self._read = open_fallback(stored, source, Handles())
        else:
            self._read = compiled_first(stored, source, Chunks(stored, source).read)

    def read(self, piece: Piece) -> NDArray[Any]:
        out = np.zeros([len(run) for run in piece], self._dtype)
        with working_on(self._file, self._name, out.nbytes + self._chunk_bytes):
            self._read([(list(piece), out)])
        return out
