"""Read an open HDF5 dataset in pieces, and tell which of its rows were never written."""

from collections.abc import Iterator, Sequence

import h5py

from crossfeed.cli.arrays import reading
from crossfeed.cli.arrays.unwritten import Unwritten, rows_outside
from crossfeed.loaders.arrays.compiled.slabs import compiled_first
from crossfeed.loaders.arrays.storage.chunks import Chunks
from crossfeed.loaders.arrays.storage.layouts import DatasetLayout
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.hdf5.conventions import is_bare_dimension
from crossfeed.loaders.hdf5.h5py_fallback import Handles, open_fallback
from crossfeed.loaders.hdf5.written import written_part


def pieces(
    dataset: h5py.Dataset, stored: DatasetLayout, unit: Sequence[int] | None
) -> Iterator[reading.Piece]:
    """Yields hyperslabs of whole `unit`s that cover the written part of the dataset."""
    part = None if stored.access == "linked" else written_part(dataset)
    one_value = (1,) * dataset.ndim + stored.shape[dataset.ndim :]
    return reading.pieces(stored, unit or one_value, part.boxes if part else None)


def open_pieces(stored: DatasetLayout, source: SourceFile) -> reading.PieceReader:
    reading.refuse_large_chunks(stored, source.name, ", with `h5repack`")
    if stored.table is None:
        read = open_fallback(stored, source, Handles())
    else:
        read = compiled_first(stored, source, Chunks(stored, source).read)
    return reading.PieceReader(stored, source.name, read)


def unwritten_rows(
    dataset: h5py.Dataset, file: str, key: str, axis: int | None = 0
) -> Unwritten | None:
    """Returns the rows along `axis` that lack any of their values, or None if there are none."""
    # netCDF leaves dimensions and scalars unwritten on purpose, as holders of attributes.
    if not dataset.shape or not (part := written_part(dataset)) or is_bare_dimension(dataset):
        return None
    return rows_outside(part.boxes, dataset.shape, file, key, axis)
