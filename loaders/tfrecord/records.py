"""Opens TFRecord files, and reads them by number, as a stream, or with TensorFlow's reader."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import tensorflow as tf

from crossfeed.loaders import arguments
from crossfeed.loaders.core.fingerprint import Call, Fingerprint
from crossfeed.loaders.core.ordering.order import Order
from crossfeed.loaders.core.plan import Plan, Reading
from crossfeed.loaders.files.finding.find import Paths
from crossfeed.loaders.files.local import OpenFiles
from crossfeed.loaders.files.options import Remote
from crossfeed.loaders.limits import Limits
from crossfeed.loaders.tfdata import annotations
from crossfeed.loaders.tfdata.dataset import NEEDS_PYTHON, Division, Stage, plan_dataset, with_plan
from crossfeed.loaders.tfrecord.framing import Record
from crossfeed.loaders.tfrecord.index import RecordFile, build_index
from crossfeed.loaders.tfrecord.names import find_record_files
from crossfeed.loaders.tfrecord.parsing.columns import Column
from crossfeed.loaders.tfrecord.parsing.identity import described
from crossfeed.loaders.tfrecord.parsing.parser import RecordParser
from crossfeed.loaders.tfrecord.parsing.schema import Schema, check_columns, requests_from
from crossfeed.loaders.tfrecord.parsing.survey import Survey
from crossfeed.loaders.tfrecord.random_access import SMALL_RECORD_BYTES, RecordReader
from crossfeed.loaders.tfrecord.streams.graph_dataset import batched, dataset_from_graph_ops
from crossfeed.loaders.tfrecord.streams.parts import RecordParts
from crossfeed.loaders.tfrecord.streams.stream_dataset import dataset_from_stream
from crossfeed.loaders.tfrecord.streams.streaming import RecordStream

# Single samples are parsed in groups of about this size.
_GROUP_BYTES, _GROUP_RECORDS, _UNSCANNED_GROUP_RECORDS = 2**20, 256, 16
_SKIPS = annotations.Indivisible(
    "skips damaged records, which needs Python. Pass skip_damaged=False"
)


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The options of `load_tfrecord` that say how to read, checked."""

    shuffle_buffer: int = 10_000
    scan: bool = True
    graph_only: bool = False
    skip_damaged: bool = False
    limits: Limits = field(default_factory=Limits)
    remote: Remote | None = None

    def __post_init__(self) -> None:
        arguments.integer("shuffle_buffer", self.shuffle_buffer, 1)
        for name in ("scan", "graph_only", "skip_damaged"):
            arguments.flag(name, getattr(self, name))
        if self.graph_only and self.skip_damaged:
            raise ValueError("graph_only cannot be used with skip_damaged, which needs Python.")


class Records:
    """A set of TFRecord files, found and indexed, with the columns to parse from them."""

    def __init__(self, paths: Paths, features: Any, options: ReadOptions) -> None:
        self.options, limits = options, options.limits
        self.requests = requests = requests_from(features, options.scan)
        self.sources = find_record_files(paths, OpenFiles(limits.open_files), options.remote)
        files = [RecordFile(source, source.identity()) for source in self.sources]
        self.index = index = None
        if options.scan:
            self.index = index = build_index(
                files, limits, with_survey=requests is not None, skip_damaged=options.skip_damaged
            )
        self.files = index.files if index else files
        self.columns: Mapping[str, Column] = {}
        if requests is not None:
            names = [file.source.name for file in self.files or files]
            survey = index.survey if index else Survey()
            self.columns = Schema(survey, names, limits.item_bytes).columns(requests)
        if options.graph_only and index is None:
            self._check_first_records()
        may_run_in_graph = not options.skip_damaged  # A graph cannot warn, so look now.
        for column in self.columns.values() if may_run_in_graph else ():
            column.check_contents(self._first_records(self.files[:1]))

    def reading(self) -> Reading | None:
        """Returns how to read records by their numbers, or None if the files are a stream."""
        index, limits = self.index, self.options.limits
        in_graph = self.options.graph_only and self.files
        if index is None or in_graph or any(scan.compression for scan in index.scans):
            return None
        threads = limits.thread_count
        all_local = all(file.source.local_path for file in self.files)
        if all_local and index.record_bytes < SMALL_RECORD_BYTES:
            threads = limits.threads or 1
        parser = RecordParser(self.columns)
        return Reading(RecordReader(index, parser.needs_places), parser, threads)

    def fingerprint(self, order: Order, repeats: int = 1) -> Fingerprint:
        options, features = self.options, described(self.requests)
        flags = bool(options.scan), bool(options.graph_only), bool(options.skip_damaged)
        buffer = (options.shuffle_buffer, options.limits.cache_bytes) if order.shuffle else None
        given = dict(zip(("scan", "graph_only", "skip_damaged"), flags, strict=True))
        call = Call("tfrecord", {"features": features, **given, "shuffle_buffer": buffer})
        version_1 = "tfrecord", features, (*flags, buffer), repeats
        return Fingerprint(self.sources, (call,), version_1)

    def plan(self, fingerprint: Fingerprint, order: Order, repeats: int = 1) -> Plan:
        """Repeats need a scan, and the readers that call Python."""
        # TensorFlow enforces a declared length, and a worker of tf.data service reads only a part.
        total = sum(self.index.counts) if self.index and not self.options.graph_only else None
        return Plan(fingerprint, order, total, repeats, self.reading())

    def dataset(
        self, plan: Plan, then: Stage | None = None, is_whole: bool = True
    ) -> tf.data.Dataset:
        """Returns the plan's dataset of parsed records, with the stage `then` as a part of it.

        Only a plan of all records in their stored numbering `is_whole`.
        """
        order, options, parser = plan.order, self.options, RecordParser(self.columns)
        group = _UNSCANNED_GROUP_RECORDS
        if self.index is not None:
            group = max(1, min(_GROUP_RECORDS, _GROUP_BYTES // max(self.index.record_bytes, 1)))

        def parsed(records: tf.data.Dataset) -> tf.data.Dataset:
            singly = None if order.batch_size else group
            found = parser.in_graph(records, options.limits.thread_count, singly)
            return then(found) if then else found

        division: Division = _SKIPS if options.skip_damaged else NEEDS_PYTHON
        if is_whole and plan.repeats == 1 and not options.skip_damaged:
            parts = RecordParts(
                files=self.files,
                index=self.index,
                order=order,
                shuffle_buffer=options.shuffle_buffer,
            )
            division = parts.division(lambda records: parsed(batched(records, order)))
        if plan.reading is not None:
            # Features that vary are parsed a batch at a time, which a graph does with less delay.
            on_threads = parser.is_dense and not then
            return plan_dataset(plan, parsed, stage_collates=on_threads, division=division)
        with tf.device("CPU:0"):
            return with_plan(parsed(self._stream(plan, parser.needs_places)), plan, division)

    def _stream(self, plan: Plan, located: bool) -> tf.data.Dataset:
        order, options, index = plan.order, self.options, self.index
        counts, buffer = index.counts if index else None, options.shuffle_buffer
        if options.graph_only:
            threads = options.limits.thread_count
            return dataset_from_graph_ops(self.files, counts, order, buffer, threads)
        stream = RecordStream(
            files=self.files,
            counts=counts,
            order=order,
            limits=options.limits,
            shuffle_buffer=buffer,
            skip_damaged=options.skip_damaged,
            check=partial(check_columns, self.columns) if self.columns and not index else None,
        )
        is_empty = counts and not order.shard_size(sum(counts))  # Repeating it would never end.
        return dataset_from_stream(stream, located, 1 if is_empty else plan.repeats)

    def _check_first_records(self) -> None:
        """TensorFlow's reader names no record in its errors, and takes foreign ones for empty."""
        for record in self._first_records(self.files):
            if self.columns:
                survey = Survey()
                survey.add(record)
                check_columns(self.columns, survey)

    def _first_records(self, files: Iterable[RecordFile]) -> Iterator[Record]:
        for file in files:
            yield from itertools.islice(file.records(self.options.limits.item_bytes), 1)
