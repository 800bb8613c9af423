"""Read hyperslabs through h5py, for every dataset that cannot be read directly."""

import collections
import contextlib
import functools
import io
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from crossfeed.errors import DamageError, printable
from crossfeed.loaders.arrays import dtypes
from crossfeed.loaders.arrays.geometry import Hyperslab, HyperslabReader, Request, pick, span
from crossfeed.loaders.arrays.storage.chunks import damaged_chunk
from crossfeed.loaders.arrays.storage.layouts import DatasetLayout
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.hdf5 import linked
from crossfeed.loaders.hdf5.chunk_guard import BadChunkError, ChunkGuard
from crossfeed.loaders.hdf5.opening import H5PY_ERRORS, open_by_bytes, open_by_name

_MAX_HANDLES = 32  # Each costs about a megabyte of HDF5's caches, but no descriptor.
_MAX_VIRTUAL_SOURCES = 16  # HDF5 keeps sources open until their virtual dataset closes.

# h5py lets one thread in at a time anyway. This lock also keeps a handle from being closed, and
# the spare descriptor of `linked.holding` from being taken, in the middle of a read.
_lock = threading.RLock()
# A worker that is forked during a read must not inherit the lock from a thread that it lacks.
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


class Handles:
    """Keeps the most recently used h5py datasets of one loader open."""

    def __init__(self) -> None:
        self._open: collections.OrderedDict[object, tuple[Any, Any]] = collections.OrderedDict()
        # HDF5 would otherwise close them after Python has gone, and call into it.
        weakref.finalize(self, _close_all, self._open, os.getpid())

    def dataset(self, key: object, source: SourceFile, name: str) -> h5py.Dataset:
        if key not in self._open:
            with contextlib.ExitStack() as stack:
                file = stack.enter_context(open_by_bytes(source))
                self._open[key] = file, file[_encoded(name)]
                stack.pop_all()
            if len(self._open) > _MAX_HANDLES:
                self._open.popitem(last=False)[1][0].close()
        self._open.move_to_end(key)
        return self._open[key][1]


def _close_all(handles: dict[object, tuple[Any, Any]], pid: int) -> None:
    while handles and os.getpid() == pid:
        handles.popitem()[1][0].close()


def open_fallback(layout: DatasetLayout, source: SourceFile, handles: Handles) -> HyperslabReader:
    """Returns a reader that goes through h5py, which can read any dataset."""
    if layout.access == "linked":
        return _LinkedDataset(layout, source).read
    return _OwnDataset(layout, source, handles).read


class _OwnDataset:
    """Reads a dataset that lies wholly in its own file."""

    def __init__(self, layout: DatasetLayout, source: SourceFile, handles: Handles) -> None:
        self._layout, self._source, self._handles = layout, source, handles
        self._key = object()
        self._guard: ChunkGuard | None = None

    def read(self, requests: Sequence[Request]) -> None:
        source = self._source
        for slab, out in requests:
            with source.read_under_lock(), _lock, _naming_failures(self._layout, source, slab):
                dataset = self._handles.dataset(self._key, source, self._layout.name)
                self._guard = self._guard or ChunkGuard(dataset)
                self._guard.check(dataset, _runs(slab, dataset.ndim))
                _read(dataset, slab, out)


class _LinkedDataset:
    """Reads a dataset that HDF5 must open by name. Nothing stays open between batches."""

    def __init__(self, layout: DatasetLayout, source: SourceFile) -> None:
        self._layout, self._source = layout, source
        self._where = f"{layout.name!r} in {source.name!r}"
        self._mappings: list[linked.Mapping] | None = None
        self._guards: dict[tuple[Any, ...], ChunkGuard] = {}

    def read(self, requests: Sequence[Request]) -> None:
        pending = list(reversed(requests))
        while pending:
            with _lock, open_by_name(self._source) as file, contextlib.ExitStack() as sources:
                with _naming_failures(self._layout, self._source, pending[-1][0]):
                    dataset = self._open(file)
                held: dict[linked.Mapping, h5py.Dataset] = {}
                while pending:
                    slab, out = pending[-1]
                    touched = _touching(self._mappings or [], slab)
                    if len(touched) > _MAX_VIRTUAL_SOURCES and (two := _halves(slab, out, touched)):
                        pending[-1:] = two[::-1]
                        continue
                    new = [mapping for mapping in touched if mapping not in held]
                    if held and new and len(held) + len(new) > _MAX_VIRTUAL_SOURCES:
                        break
                    pending.pop()
                    inner = sources.enter_context(linked.holding(dataset, new, self._where))
                    held.update(zip(new, inner, strict=True))
                    with _naming_failures(self._layout, self._source, slab):
                        for mapping in touched:
                            self._check_chunks(mapping, held[mapping], slab)
                        _read(dataset, slab, out)

    def _check_chunks(self, mapping: linked.Mapping, inner: h5py.Dataset, slab: Hyperslab) -> None:
        runs = inner.chunks and mapping.source_runs(_bounds(slab), inner.shape)
        if not runs:
            return
        key = mapping.file_name, mapping.dataset_name, inner.shape, inner.chunks
        if key not in self._guards:
            self._guards[key] = ChunkGuard(inner)
        try:
            self._guards[key].check(inner, runs)
        except BadChunkError as error:
            raise damaged_chunk(linked.described(mapping, self._where), *error.args) from error

    def _open(self, file: h5py.File) -> h5py.Dataset:
        name = _encoded(self._layout.name)
        dataset = file[name]
        if self._mappings is None:
            self._mappings = linked.mappings(dataset)
        if dataset.shape != self._layout.shape[: dataset.ndim]:
            raise ValueError(f"its shape is now {dataset.shape}; a source is missing or changed")
        if not dataset.external:
            return dataset
        access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
        access.set_efile_prefix(os.fsencode(linked.storage_prefix(dataset, self._where)))
        dataset.id.close()  # HDF5 refuses two handles whose prefixes differ.
        return h5py.Dataset(h5py.h5d.open(file.id, name, access))


def _touching(mappings: list[linked.Mapping], slab: Hyperslab) -> list[linked.Mapping]:
    return linked.touching(mappings, _bounds(slab))


def _bounds(slab: Hyperslab) -> linked.Bounds:
    return [(run.start, run.stop - 1) for run in map(span, slab)]


def _halves(slab: Hyperslab, out: NDArray[Any], touched: list[linked.Mapping]) -> list[Request]:
    """Cuts a request in two where that best separates its sources. Returns [] if no cut does."""
    best, fewest = [], 2 * len(touched)
    for axis, indices in enumerate(slab):
        if middle := len(indices) // 2:
            halves = [
                (
                    [*slab[:axis], indices[half], *slab[axis + 1 :]],
                    out[(slice(None),) * axis + (half,)],
                )
                for half in (slice(middle), slice(middle, None))
            ]
            if (count := sum(len(_touching(touched, half)) for half, _ in halves)) < fewest:
                best, fewest = halves, count
    return best


def _runs(slab: Hyperslab, rank: int) -> list[range]:
    """Returns the range to ask h5py for on each axis, which covers any list of indices."""
    return [indices if isinstance(indices, range) else span(indices) for indices in slab[:rank]]


def _read(dataset: h5py.Dataset, slab: Hyperslab, out: NDArray[Any]) -> None:
    # h5py takes slices quickly, and only on the dataspace's axes, not on an array type's.
    sliced = [
        isinstance(indices, range) and axis < dataset.ndim for axis, indices in enumerate(slab)
    ]
    runs = _runs(slab, dataset.ndim)
    values = dataset[(*(slice(run.start, run.stop, run.step) for run in runs), ...)]
    rest = [range(len(i)) if done else i for i, done in zip(slab, sliced, strict=True)]
    origin = [0 if done else run.start for run, done in zip(runs, sliced, strict=False)]
    if not dataset.ndim and not slab and dataset.dtype.kind == "O":
        out[()] = dataset[()]
    else:
        out[...] = pick(values, rest, origin + [0] * (len(slab) - len(origin)))
    if out.dtype.hasobject:
        _relabel_rows(out, dataset.dtype.base)


def _relabel_rows(values: NDArray[Any], dtype: np.dtype[Any]) -> None:
    """Give variable-length rows the byte order that their bytes have."""
    for name in dtype.names or ():
        _relabel_rows(values[name], dtype[name].base)
    row = dtypes.row_dtype(dtype)
    if row is not None and not row.isnative and _mislabels_rows():
        for index, each in np.ndenumerate(values):
            values[index] = each.view(row)


@functools.cache
def _mislabels_rows() -> bool:
    """Says whether h5py labels rows as native whatever their byte order, as 3.14 does."""
    foreign = np.dtype(np.int16).newbyteorder()
    with h5py.File(io.BytesIO(), "w") as file:
        rows = file.create_dataset("rows", (1,), h5py.vlen_dtype(foreign))
        rows[0] = np.array([1, 1], foreign)
        return bool(rows[0][0] != 1)


def _encoded(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


@contextlib.contextmanager
def _naming_failures(layout: DatasetLayout, source: SourceFile, slab: Hyperslab) -> Iterator[None]:
    try:
        yield
    except BadChunkError as error:
        raise damaged_chunk(f"{layout.name!r} in {source.name!r}", *error.args) from error
    except H5PY_ERRORS as error:
        part = ", ".join(f"{run.start}:{run.stop}" for run in map(span, slab))
        raise DamageError(
            f"h5py cannot read [{part}] of {layout.name!r} in {source.name!r}: {printable(error)}. "
            "If a chunk is damaged, restore the file, or pass skip_damaged='samples'."
        ) from error
