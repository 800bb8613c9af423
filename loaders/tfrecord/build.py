"""Join the parts of a TFRecord pipeline: files, index, columns, one of three readers, parser."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import tensorflow as tf

from crossfeed.loaders import arguments
from crossfeed.loaders.core.order import Order
from crossfeed.loaders.files.find import Paths
from crossfeed.loaders.files.local import OpenFiles
from crossfeed.loaders.files.options import Remote
from crossfeed.loaders.limits import Limits
from crossfeed.loaders.tfdata import annotations, lineage
from crossfeed.loaders.tfdata.dataset import dataset_from_reader, with_known_facts
from crossfeed.loaders.tfdata.epoch_variable import plain_function
from crossfeed.loaders.tfrecord.index import Index, RecordFile, build_index
from crossfeed.loaders.tfrecord.names import find_record_files
from crossfeed.loaders.tfrecord.parsing.columns import Column
from crossfeed.loaders.tfrecord.parsing.identity import described
from crossfeed.loaders.tfrecord.parsing.parser import parse_batches, parse_samples
from crossfeed.loaders.tfrecord.parsing.schema import Schema, check_columns, requests_from
from crossfeed.loaders.tfrecord.parsing.survey import Survey
from crossfeed.loaders.tfrecord.random_access import SMALL_RECORD_BYTES, RecordReader
from crossfeed.loaders.tfrecord.streams.graph_dataset import batched, dataset_from_graph_ops
from crossfeed.loaders.tfrecord.streams.parts import RecordParts
from crossfeed.loaders.tfrecord.streams.stream_dataset import dataset_from_stream
from crossfeed.loaders.tfrecord.streams.streaming import RecordStream

# Single samples are parsed in groups of about this size.
_GROUP_BYTES, _GROUP_RECORDS, _UNSCANNED_GROUP_RECORDS = 2**20, 256, 16


@dataclass(frozen=True, kw_only=True)
class Reading:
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
        if not isinstance(self.limits, Limits):
            raise TypeError(f"limits must be a crossfeed.Limits, got {self.limits!r}")
        if self.graph_only and self.skip_damaged:
            raise ValueError("graph_only cannot be used with skip_damaged, which needs Python.")

    def effects_on(self, order: Order) -> tuple[object, ...]:
        """The options that decide which records come, and in which order."""
        buffer = (self.shuffle_buffer, self.limits.cache_bytes) if order.shuffle else None
        return bool(self.scan), bool(self.graph_only), bool(self.skip_damaged), buffer


def build_dataset(
    paths: Paths, features: Any, order: Order, reading: Reading, repeats: int = 1
) -> tf.data.Dataset:
    """`repeats` is as in `dataset_from_reader`. It needs a scan, and the Python readers."""
    limits, threads = reading.limits, reading.limits.thread_count
    requests = requests_from(features, reading.scan)
    sources = find_record_files(paths, OpenFiles(limits.open_files), reading.remote)
    files = [RecordFile(source, source.identity()) for source in sources]
    index = None
    if reading.scan:
        index = build_index(
            files, limits, with_survey=requests is not None, skip_damaged=reading.skip_damaged
        )
    columns = {}
    if requests is not None:
        names = [file.source.name for file in (index and index.files) or files]
        survey = index.survey if index else Survey()
        columns = Schema(survey, names, limits.item_bytes).columns(requests)
    if reading.graph_only and index is None:
        _check_first_records(files, columns, limits.item_bytes)
    total = sum(index.counts) if index else 0
    # TensorFlow enforces a declared length, and a worker of tf.data service reads only a part.
    exact = reading.scan and not reading.graph_only

    def parsed(records: tf.data.Dataset) -> tf.data.Dataset:
        if not columns:
            return records.map(plain_function(lambda records: records))
        if order.batch_size is not None:
            return parse_batches(records, columns, threads)
        return parse_samples(records, columns, threads, _group_size(index))

    with tf.device("CPU:0"):
        dataset = parsed(_records(files, index, columns, order, reading, repeats))
        dataset = with_known_facts(dataset, order, total, repeats, exact=exact)
    if reading.skip_damaged:
        reason = "skips damaged records, which needs Python. Pass skip_damaged=False"
        lineage.annotate(dataset, annotations.Indivisible(reason))
    elif repeats == 1:
        parts = RecordParts(
            files=index.files if index else files,
            index=index,
            order=order,
            shuffle_buffer=reading.shuffle_buffer,
        )
        lineage.annotate(dataset, parts.note(lambda records: parsed(batched(records, order))))
    settings = "tfrecord", described(requests), reading.effects_on(order), repeats
    return lineage.annotate(dataset, annotations.SourceIdentity(sources, order, settings))


def _records(
    files: list[RecordFile],
    index: Index | None,
    columns: Mapping[str, Column],
    order: Order,
    reading: Reading,
    repeats: int,
) -> tf.data.Dataset:
    threads = reading.limits.thread_count
    located = any(column.needs_places for column in columns.values())
    files, counts = (index.files, index.counts) if index else (files, None)
    if reading.graph_only and files:
        return dataset_from_graph_ops(files, counts, order, reading.shuffle_buffer, threads)
    if index and not any(scan.compression for scan in index.scans):
        all_local = all(file.source.local_path for file in files)
        if all_local and index.record_bytes < SMALL_RECORD_BYTES:
            threads = reading.limits.threads or 1
        reader = RecordReader(index, located)
        return dataset_from_reader(reader, order, threads=threads, repeats=repeats)
    if counts and not order.shard_size(sum(counts)):
        repeats = 1  # Repeating nothing would never end.
    stream = RecordStream(
        files=files,
        counts=counts,
        order=order,
        limits=reading.limits,
        shuffle_buffer=reading.shuffle_buffer,
        skip_damaged=reading.skip_damaged,
        check=partial(check_columns, columns) if columns and not index else None,
    )
    return dataset_from_stream(stream, located, repeats)


def _check_first_records(
    files: list[RecordFile], columns: Mapping[str, Column], most_bytes: int
) -> None:
    """TensorFlow's reader names no record in its errors, and takes foreign ones for empty."""
    for file in files:
        for record in itertools.islice(file.records(most_bytes), 1):
            if columns:
                survey = Survey()
                survey.add(record)
                check_columns(columns, survey)


def _group_size(index: Index | None) -> int:
    if index is None:
        return _UNSCANNED_GROUP_RECORDS
    return max(1, min(_GROUP_RECORDS, _GROUP_BYTES // max(index.record_bytes, 1)))
