"""`open_tfrecord`: uncompressed TFRecord files as a `Source`."""

import copy
import functools
import os
import pickle
from collections.abc import Iterable, Mapping
from functools import partial
from types import EllipsisType
from typing import Any, Literal

import tensorflow as tf

from crossfeed.errors import DataError, listing
from crossfeed.loaders.core import worker_server
from crossfeed.loaders.core.collate import Leaves
from crossfeed.loaders.core.conversion import Rescale
from crossfeed.loaders.core.fingerprint import Call, Fingerprint
from crossfeed.loaders.core.ordering.order import Order, SampleIds
from crossfeed.loaders.core.plan import Plan, Reading
from crossfeed.loaders.core.provenance import Series, Spans
from crossfeed.loaders.core.rescaling import Rescaling
from crossfeed.loaders.core.source import Recipe, Source, rescaled_again
from crossfeed.loaders.files.finding.find import Paths, as_list, local_names
from crossfeed.loaders.files.options import Remote
from crossfeed.loaders.limits import Limits, checked_limits
from crossfeed.loaders.tfrecord.parsing.as_arrays import parsed_reading
from crossfeed.loaders.tfrecord.parsing.rescaled_column import RescaledColumn
from crossfeed.loaders.tfrecord.records import ReadOptions, Records

Features = Mapping[str | EllipsisType, Any] | Iterable[str] | Literal["raw"] | None


def open_tfrecord(
    paths: Paths,
    *,
    features: Features = None,
    skip_damaged: bool = False,
    limits: Limits | None = None,
    remote: Remote | None = None,
) -> Source:
    """Opens uncompressed TFRecord files as a source of dicts. TensorFlow parses the records.

    The arguments are those of `load_tfrecord`.

        source = open_tfrecord("train.tfrecord@8", features=["image", "label"])

    Raises:
        DataError: For damaged or unfit data; or for compressed files, which have no random access.
        FileNotFoundError: If a path, or a shard of a set, is missing.
    """
    listed, limits = as_list(paths), checked_limits(limits)
    options = {"skip_damaged": skip_damaged, "limits": limits, "remote": remote}
    records = Records(listed, features, ReadOptions(**options))  # type: ignore[arg-type]
    features = "raw" if records.requests is None else records.requests
    found = local_names(records.sources) or listed
    return RecordSource(records, partial(open_tfrecord, found, features=features, **options))  # type: ignore[arg-type]


class RecordSource(Source):
    """Serves parsed records. `calls` are the methods that have changed the columns since."""

    def __init__(self, records: Records, recipe: Recipe, calls: tuple[Call, ...] = ()) -> None:
        if (reading := records.reading()) is None:
            pairs = zip(records.files, records.index.scans if records.index else (), strict=True)
            names = [repr(file.source.name) for file, scan in pairs if scan.compression]
            raise DataError(
                f"Compressed files can only be read from their start: {listing(names)}. Stream "
                "them with load_tfrecord, or unpack them."
            )
        super().__init__(reading, recipe)
        self._records, self._calls = records, calls
        self._parent = _parent()

    def _fingerprint(self, order: Order) -> Fingerprint:
        fingerprint = self._records.fingerprint(order)
        for call in self._calls:
            fingerprint = fingerprint.then(call)
        return fingerprint

    def _as_dataset(self, plan: Plan) -> tf.data.Dataset:
        return self._records.dataset(plan, is_whole=plan.reading is self._reading)

    def _of_arrays(self) -> Reading:
        return parsed_reading(self._reading, self._read)

    def _only(self, leaves: list[int]) -> Reading:
        names, records = sorted(self._records.columns), copy.copy(self._records)
        if len(names) in (0, len(leaves)) or not self._parent.is_here:
            return super()._only(leaves)
        records.columns = {names[leaf]: records.columns[names[leaf]] for leaf in leaves}
        return RecordSource(records, self._recipe)._only(list(range(len(leaves))))

    def _spans(self, ids: SampleIds) -> list[Spans]:
        series = [Series(file.source.name, ()) for file in self._records.files]
        return [Spans.of_rows(series, self._counts(), ids)]

    def _rescaled(self, rescaling: Rescaling) -> Source:
        if not isinstance(rescaling.conversion, Rescale):
            return super()._rescaled(rescaling)
        records, names = copy.copy(self._records), [f.source.name for f in self._records.files]
        records.columns = columns = dict(records.columns)
        for name in (sorted(columns)[leaf] for leaf in rescaling.leaves):
            columns[name] = RescaledColumn(columns[name], name, rescaling.conversion, names)
        recipe = partial(rescaled_again, self._recipe, rescaling)
        return RecordSource(records, recipe, (*self._calls, rescaling.call))

    def _counts(self) -> list[int]:
        return self._records.index.counts if self._records.index else []

    def _read(self, ids: SampleIds, batched: bool) -> list[Leaves]:
        if self._parent.is_here:
            return super()._read(ids, batched)
        ticket = worker_server.ticket(self._parent.number, forked=True)
        return list(worker_server.ask(ticket, "read", (pickle.dumps(self), ids, batched)))

    def _here(self) -> Source:
        return self

    def _check_order(self, order: Order) -> None:
        if not self._parent.is_here:
            raise RuntimeError(
                "TensorFlow cannot parse records in a forked process. Index or read the source "
                "there, or start the process with 'spawn'."
            )


class _Parent:
    """Reads for forked children, where TensorFlow would hang. They send their source's pickle."""

    def __init__(self) -> None:
        self._process = os.getpid()
        self._unpickled = functools.lru_cache(maxsize=8)(pickle.loads)
        self.number = worker_server.offer(self._answer, to_any_child=True)

    @property
    def is_here(self) -> bool:
        return self._process == os.getpid()

    def _answer(self, request: worker_server.Request, argument: Any) -> Any:
        pickled, ids, batched = argument
        return self._unpickled(pickled)._read(ids, batched)


_parent = functools.cache(_Parent)
