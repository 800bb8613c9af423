"""Ask h5py where a dataset's bytes lie. Whatever is not fully understood is left to h5py."""

import array
import dataclasses
import math
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from crossfeed.errors import DataError, printable
from crossfeed.loaders.arrays import dtypes
from crossfeed.loaders.arrays.storage import codecs
from crossfeed.loaders.arrays.storage.layouts import CHUNK_TABLE, DatasetLayout
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.hdf5 import conventions, linked
from crossfeed.loaders.hdf5.written import written_part

# The table has a row for every chunk of the grid, which a huge sparse dataset cannot afford.
_MAX_UNWRITTEN_CHUNKS = 2**20


def describe(
    dataset: h5py.Dataset,
    name: str,
    source: SourceFile,
    being_written: bool,
    *,
    list_chunks: bool = True,
) -> DatasetLayout:
    """Returns a dataset's layout. Without `list_chunks` that is quick, but unfit for reading."""
    where = f"{name!r} in {source.name!r}"
    if dataset.shape is None:
        raise DataError(f"{where} has a null dataspace, so it holds no values. Use another key.")
    try:
        dtype = dataset.dtype
    except (TypeError, ValueError) as error:
        raise DataError(
            f"{where} has a type that h5py cannot read ({printable(error)}). Store it as a "
            "standard integer, float or compound type."
        ) from error
    layout = DatasetLayout(
        name,
        dataset.shape + dtype.shape,
        dtypes.from_text(dtypes.to_text(dtype.base)),
        "library",
        conventions.convention_of(dataset, name, dtype),
        chunks=dataset.chunks and dataset.chunks + dtype.shape,
    )
    creation = dataset.id.get_create_plist()
    storage = creation.get_layout()
    if storage == h5py.h5d.VIRTUAL or creation.get_external_count():
        largest = 0
        for mapping, inner in linked.checked_sources(dataset, source, where):
            _check_filters_exist(inner, linked.described(mapping, where))
            largest = max(largest, math.prod(inner.chunks or [0]) * inner.dtype.itemsize)
        layout = dataclasses.replace(layout, access="linked", source_chunk_bytes=largest)
        return _with_written(layout, dataset) if list_chunks else layout

    pipeline = _pipeline(creation)
    if pipeline:
        _check_filters_exist(dataset, where)
    if being_written:
        return dataclasses.replace(layout, access="linked")
    layout = _with_direct_access(layout, dataset, storage, pipeline, source, list_chunks)
    has_all_chunks = layout.table is not None and layout.table["size"].all()
    is_complete = has_all_chunks or layout.access == "contiguous"
    return _with_written(layout, dataset) if list_chunks and not is_complete else layout


def _with_written(layout: DatasetLayout, dataset: h5py.Dataset) -> DatasetLayout:
    if part := written_part(dataset):
        layout.written, layout.declares_fill = part
    return layout


def _with_direct_access(
    layout: DatasetLayout,
    dataset: h5py.Dataset,
    storage: int,
    pipeline: list[Any],
    source: SourceFile,
    list_chunks: bool,
) -> DatasetLayout:
    """Returns the layout with the place of its bytes, if they can be read without h5py."""
    dtype = dataset.dtype
    if dtype.hasobject or not dataset.size or not _is_stored_as_read(dataset, dtype):
        return layout
    if storage == h5py.h5d.CONTIGUOUS and dataset.id.get_storage_size() >= dataset.nbytes:
        return dataclasses.replace(layout, access="contiguous", offset=dataset.id.get_offset())
    if storage == h5py.h5d.CHUNKED and not dtype.shape and _can_decode(pipeline, dtype):
        if not list_chunks:
            return dataclasses.replace(layout, access="chunked")
        return _with_chunk_table(layout, dataset, tuple(step[0] for step in pipeline), source)
    return layout


def _is_stored_as_read(dataset: h5py.Dataset, dtype: np.dtype[Any]) -> bool:
    """Says whether the file's bytes are NumPy's already, unlike 12-bit or padded types."""
    return bool(dataset.id.get_type() == h5py.h5t.py_create(dtype, logical=True))


def _can_decode(pipeline: list[Any], dtype: np.dtype[Any]) -> bool:
    shuffles = [tuple(step[2]) for step in pipeline if step[0] == codecs.SHUFFLE]
    codes = [step[0] for step in pipeline]
    return codecs.can_decode(codes) and all(size == (dtype.itemsize,) for size in shuffles)


def _pipeline(creation: h5py.h5p.PropDCID) -> list[Any]:
    return [creation.get_filter(place) for place in range(creation.get_nfilters())]


def _check_filters_exist(dataset: h5py.Dataset, where: str) -> None:
    for place, (code, _, _, name) in enumerate(_pipeline(dataset.id.get_create_plist())):
        if h5py.h5z.filter_avail(code):
            continue
        # An optional filter does no harm if the writer skipped it for every chunk.
        if dataset.id.chunk_iter(lambda chunk, bit=1 << place: not chunk.filter_mask & bit or None):
            raise DataError(
                f"{where} needs HDF5 filter {code} ({name.decode(errors='replace')!r}), which is "
                "not installed. Put its plugin on HDF5_PLUGIN_PATH, or rewrite it with `h5repack`."
            )


def _with_chunk_table(
    layout: DatasetLayout, dataset: h5py.Dataset, codes: tuple[int, ...], source: SourceFile
) -> DatasetLayout:
    shape, chunks = np.array(dataset.shape), np.array(dataset.chunks)
    grid = tuple(-(-shape // chunks))
    if math.prod(map(int, grid)) - dataset.id.get_num_chunks() > _MAX_UNWRITTEN_CHUNKS:
        return layout
    table = _chunk_table(dataset, grid)
    if table is None:
        return layout

    written = np.flatnonzero(table["size"])
    # Some writers leave partial edge chunks unfiltered, without saying so in the mask.
    raw_sized = written[table["size"][written] == chunks.prod() * dataset.dtype.itemsize]
    raw_sized = raw_sized[table["mask"][raw_sized] == 0]
    if codes and ((np.array(np.unravel_index(raw_sized, grid)).T + 1) * chunks > shape).any():
        return layout
    if len(written) and not _addresses_hold(dataset, table, written, grid, source):
        return layout

    fill = b""
    if len(written) < len(table):  # Ask h5py, since the fill time can override the fill value.
        corner = np.array(np.unravel_index(np.argmin(table["size"]), grid)) * chunks
        fill = dataset[tuple(slice(start, start + 1) for start in corner)].tobytes()
    return dataclasses.replace(layout, access="chunked", filters=codes, fill=fill, table=table)


def _chunk_table(dataset: h5py.Dataset, grid: tuple[int, ...]) -> NDArray[Any] | None:
    """Returns the chunk table, or None if HDF5's account of the chunks does not add up."""
    numbers = array.array("Q")
    chunks = dataset.chunks

    def add(chunk: Any) -> None:
        place = 0
        for start, size, count in zip(chunk.chunk_offset, chunks, grid, strict=True):
            if start >= size * count:
                raise IndexError
            place = place * int(count) + start // size
        numbers.extend((place, chunk.byte_offset, chunk.size, chunk.filter_mask))

    try:
        dataset.id.chunk_iter(add)
    except IndexError:
        return None
    places, offsets, sizes, masks = np.frombuffer(numbers, np.uint64).reshape(-1, 4).T
    table = np.zeros(math.prod(grid), CHUNK_TABLE)
    table["offset"][places], table["size"][places], table["mask"][places] = offsets, sizes, masks
    sound = np.count_nonzero(table["size"]) == len(places) and not (sizes >> np.uint64(32)).any()
    return table if sound and not (table["offset"] < 0).any() else None


def _addresses_hold(
    dataset: h5py.Dataset,
    table: NDArray[Any],
    written: NDArray[np.intp],
    grid: tuple[int, ...],
    source: SourceFile,
) -> bool:
    """Compare some chunks with HDF5's own reading of them.

    Releases of HDF5 differ on whether addresses count the user block, and some misplace the
    chunks of a dataset whose one unlimited axis is not its first.
    """
    unlimited = [axis for axis, size in enumerate(dataset.maxshape) if size is None]
    file_size = source.identity().size
    for place in {int(written[0]), int(written[len(written) // 2]), int(written[-1])}:
        corner = tuple(int(n) for n in np.array(np.unravel_index(place, grid)) * dataset.chunks)
        offset, size, mask = table[place].tolist()
        if offset + size > file_size:
            return False
        if not (dataset.file.userblock_size or unlimited[:1] not in ([], [0])):
            continue
        try:
            if dataset.id.read_direct_chunk(corner) != (mask, source.read_bytes(offset, size)):
                return False
        except (OSError, RuntimeError):
            return False
    return True
