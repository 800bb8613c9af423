"""Write TFRecord features as HDF5 datasets with a row per record, and read them back."""

import collections
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

import crossfeed as cf
from crossfeed.cli.commands.convert import Plan, Request
from crossfeed.cli.data import Data
from crossfeed.cli.digests import digest_of
from crossfeed.cli.hdf5 import writing
from crossfeed.cli.isolation import isolated_consumer
from crossfeed.cli.terminal import RefusalError, counted, import_tensorflow
from crossfeed.cli.tfrecord.contents import read_records
from crossfeed.errors import listing, report_all
from crossfeed.loaders.progress import progress_bar

COMPRESSIONS = tuple(writing.CODECS)
_BATCH_BYTES, _MAX_RECORDS_AT_ONCE = 2**24, 1024


@dataclass
class _Column:
    name: str
    dtype: str
    shape: tuple[int | None, ...]
    largest: list[int] = field(default_factory=list)  # The largest size on each axis of a sample.
    is_text: bool = True  # Whether its bytes fit HDF5's strings, which end at the first zero.

    @property
    def needs_padding(self) -> bool:
        """Whether it is more ragged than HDF5's variable-length rows of numbers allow."""
        return None in (self.shape if self.dtype == "string" else self.shape[:-1])

    @property
    def names(self) -> list[str]:
        axes = [axis for axis, size in enumerate(self.shape, 1) if size is None]
        return [self.name, *(f"{self.name}.lengths{axis}" for axis in axes * self.needs_padding)]

    def measure(self, batch: Any) -> None:
        is_ragged = None in self.shape
        sizes = (batch.bounding_shape().numpy().tolist() if is_ragged else list(batch.shape))[1:]
        self.largest = [*map(max, zip(sizes, self.largest or sizes, strict=True))]
        if self.dtype == "string" and self.is_text:
            strings = (batch.flat_values if is_ragged else batch).numpy()
            self.is_text = all(map(_is_text, strings.flat))

    def arrays(self, batch: Any) -> Iterator[NDArray[Any]]:
        """Yields the arrays to store for a batch, one for each of `names`."""
        if None not in self.shape:
            yield self._storable(batch.numpy())
        elif not self.needs_padding:
            splits = batch.nested_row_splits[-1].numpy()[1:-1]
            rows = np.split(self._storable(batch.flat_values.numpy()), splits)
            yield _rows(rows, rows[0].dtype, (int(batch.nrows()), *self.shape[:-1]))
        else:
            yield self._storable(batch.to_tensor(shape=[None, *self.largest]).numpy())
            for axis in (axis for axis, size in enumerate(self.shape, 1) if size is None):
                lengths = batch.row_lengths(axis)
                if axis > 1:
                    lengths = lengths.to_tensor(shape=[None, *self.largest[: axis - 1]])
                yield lengths.numpy()

    def _storable(self, values: NDArray[Any]) -> NDArray[Any]:
        if self.dtype == "bfloat16":  # h5py lacks it, and float32 holds it exactly.
            return values.astype(np.float32)
        if self.dtype != "string":
            return values
        if self.is_text:
            return values.astype(h5py.string_dtype())
        rows = [np.frombuffer(each, np.uint8) for each in values.flat]
        return _rows(rows, np.uint8, values.shape)


def plan(data: Data, request: Request) -> Plan:
    return Plan({"draft": request.target}, lambda folder: _write(data, folder / "draft", request))


def _write(data: Data, draft: Path, request: Request) -> list[str]:
    records, compression = read_records(data), request.compression
    if records.damaged:
        raise report_all(records.damaged)
    if not records.features:
        raise RefusalError("The records are no Examples, or have no features to convert.")
    features = records.choose(data.wanted or list(records.features))
    columns = [_Column(each.name, *each.type[:2]) for each in features if each.type]
    _check_names(stored_names := [name for column in columns for name in column.names])
    if (ragged := [repr(each.name) for each in columns if each.needs_padding]) and not request.pad:
        raise RefusalError(
            f"No HDF5 dataset holds the ragged {listing(ragged)}. Pass --pad to fill them up and "
            "store their lengths, or choose the other features with --key."
        )
    size = max(1, min(_MAX_RECORDS_AT_ONCE, _BATCH_BYTES // max(records.largest, 1)))
    names = [column.name for column in columns]
    import_tensorflow()
    loader = cf.Loader(cf.load_tfrecord(data.paths, features=names, batch_size=size), "tensorflow")
    unknown = [column for column in columns if column.needs_padding or column.dtype == "string"]
    if unknown:
        with progress_bar("Measuring", len(loader), "batches", at_once=True) as bar:
            for batch in loader:
                for column in unknown:
                    column.measure(batch[column.name])
                bar.update()

    def arrays(batch: Any) -> dict[str, NDArray[Any]]:
        values = (each for column in columns for each in column.arrays(batch[column.name]))
        return dict(zip(stored_names, values, strict=True))

    # TensorFlow reads here, and libhdf5 writes in a child.
    store = functools.partial(_store, draft, records.count, compression)
    isolated_consumer(store, map(arrays, loader))
    return [f"{counted(records.count, 'row')} of {listing(names)}."]


def _store(
    draft: Path, count: int, compression: str | None, batches: Iterator[dict[str, NDArray[Any]]]
) -> None:
    """Writes the batches, which have `count` rows in all, and reads them back."""
    written: writing.Written = collections.defaultdict(dict)
    datasets, start = {}, 0
    with progress_bar("Converting", 2 * count, "rows", at_once=True) as bar:
        with writing.created(draft) as file:
            writing.mark(file, "tfrecord")
            for batch in batches:
                for name, values in batch.items():
                    if name not in datasets:
                        datasets[name] = _create(file, name, count, values, compression)
                    piece = range(start, start + len(values)), *map(range, values.shape[1:])
                    writing.write(datasets[name], piece, values)
                    written[name][piece] = digest_of(values)
                start += len(values)
                bar.update(len(values))
        pieces = sum(map(len, written.values()))
        for _ in writing.read_back(draft, written):
            bar.update(count / pieces)


def _create(
    file: h5py.File, name: str, count: int, first: NDArray[Any], compression: str | None
) -> h5py.Dataset:
    shape, options = (count, *first.shape[1:]), {}
    if compression not in (None, "none") and first.size and not first.dtype.hasobject:
        options = dict(writing.CODECS[str(compression)])
        options["chunks"] = writing.chunks_for(shape, first.itemsize, 0)
    return file.create_dataset(name, shape, first.dtype, **options)


def _rows(rows: Sequence[NDArray[Any]], dtype: Any, shape: Sequence[Any]) -> NDArray[Any]:
    values = np.empty(shape, h5py.vlen_dtype(dtype))
    for index, row in zip(np.ndindex(values.shape), rows, strict=False):
        values[index] = row
    return values


def _is_text(data: bytes) -> bool:
    try:
        return "\0" not in data.decode()
    except UnicodeDecodeError:
        return False


def _check_names(names: list[str]) -> None:
    counts = collections.Counter(names)
    for name in names:
        parts = name.split("/")
        groups = ["/".join(parts[:depth]) for depth in range(1, len(parts))]
        if "\0" in name or {"", "."} & set(parts):
            problem = "is no name of a dataset"
        elif counts[name] > 1:
            problem = "would name both a feature and another's lengths"
        elif clash := next((group for group in groups if group in counts), None):
            problem = f"would lie in a group that has the name of the feature {clash!r}"
        else:
            continue
        raise RefusalError(f"In HDF5, {name!r} {problem}. Choose the other features with --key.")
