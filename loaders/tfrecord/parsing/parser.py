"""Parses serialized records into dicts, with the same operations in a graph and on threads."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import optree
import tensorflow as tf

from crossfeed.loaders.core.collate import ArraySpec, Collator, Leaves
from crossfeed.loaders.core.reader import Leaf, LeafValues
from crossfeed.loaders.tfdata import exceptions
from crossfeed.loaders.tfdata.epoch_variable import plain_function
from crossfeed.loaders.tfdata.values import array_spec, to_host
from crossfeed.loaders.tfrecord.parsing.columns import Column, Parsed
from crossfeed.loaders.tfrecord.parsing.survey import Key
from crossfeed.loaders.tfrecord.random_access import RECORD


class RecordParser(Collator):
    """Collates `(records,)` or `(records, places)` by parsing. With no columns, they stay bytes."""

    def __init__(self, columns: Mapping[str, Column]) -> None:
        super().__init__(dict.fromkeys(columns, RECORD) or RECORD)
        self._columns = columns
        self.is_dense = all(column.is_dense for column in columns.values())
        self.needs_places = any(column.needs_places for column in columns.values())

    def in_graph(
        self, records: tf.data.Dataset, threads: int, group: int | None
    ) -> tf.data.Dataset:
        """Parses batches; or single records, of which `group` may be parsed at once."""
        if not self._columns:
            return records.map(plain_function(lambda records: records))
        options = {"num_parallel_calls": threads, "deterministic": True}
        parse_batch = plain_function(lambda *parts: self._batch(*parts))
        if group is None:
            return records.map(parse_batch, **options)
        if self.is_dense:
            return records.batch(group).map(parse_batch, **options).unbatch()
        # A batch would pad each sample to the size of its neighbours, or lose its empty axes.
        return records.map(plain_function(lambda *parts: self._sample(*parts)), **options)

    def specs(self, batched: bool) -> list[ArraySpec]:
        if self.is_dense and not batched:
            return self._of_dense.specs(batched)
        traced = self._traced_batch if batched else self._traced_sample
        outputs = optree.tree_leaves(traced.structured_outputs)
        return [array_spec(_spec_of(output)) for output in outputs]

    def batch(self, values: Sequence[LeafValues]) -> Leaves:
        return _called(self._traced_batch, values)

    def batches(self, values: Sequence[LeafValues], size: int) -> list[Leaves]:
        if self.is_dense:
            return self._of_dense.batches(self.batch(values), size)
        return super().batches(values, size)

    def samples(self, values: Sequence[LeafValues]) -> list[Leaves]:
        if self.is_dense:
            return self._of_dense.samples(self.batch(values))
        return [_called(self._traced_sample, sample) for sample in zip(*values, strict=True)]

    def _batch(self, records: tf.Tensor, places: tf.Tensor | None = None) -> Any:
        parsed = _parse(self._columns, records, places)
        return {name: column.batch(parsed) for name, column in self._columns.items()} or records

    def _sample(self, record: tf.Tensor, place: tf.Tensor | None = None) -> Any:
        parsed = _parse(self._columns, record[None], None if place is None else place[None])
        return {name: column.sample(parsed) for name, column in self._columns.items()}

    @functools.cached_property
    def _of_dense(self) -> Collator:
        return Collator([Leaf(spec.dtype, spec.shape[1:]) for spec in self.specs(batched=True)])

    @functools.cached_property
    def _traced_batch(self) -> Any:
        return self._traced(self._batch, [None])

    @functools.cached_property
    def _traced_sample(self) -> Any:
        return self._traced(self._sample, [])

    def _traced(self, parse: Any, rows: list[None]) -> Any:
        specs = tf.TensorSpec(rows, tf.string), tf.TensorSpec([*rows, 3], tf.int64)
        with tf.init_scope(), tf.device("CPU:0"):
            # With a default in the signature, each call would format all records for an error.
            function = tf.function(lambda *parts: parse(*parts), autograph=False)
            return function.get_concrete_function(*specs[: 1 + self.needs_places])


def _spec_of(output: Any) -> Any:
    return output if isinstance(output, tf.TypeSpec) else tf.type_spec_from_value(output)


def _called(traced: Any, values: Sequence[Any]) -> Leaves:
    try:
        with tf.device("CPU:0"):
            parsed = traced(tf.constant(values[0], tf.string), *map(tf.constant, values[1:]))
    except tf.errors.OpError as error:
        found = exceptions.original(error)
        raise found from found.__cause__
    return list(map(to_host, optree.tree_leaves(parsed)))


def _parse(columns: Mapping[str, Column], records: tf.Tensor, places: tf.Tensor | None) -> Parsed:
    specs = {key: spec for column in columns.values() for key, spec in column.specs().items()}
    values: dict[Key, Any] = {}
    # `parse_example` reads the context of a SequenceExample too, and is the quicker of the two.
    if features := {key.name: spec for key, spec in specs.items() if not key.in_lists}:
        parsed = tf.io.parse_example(records, features)
        values |= {Key(name): value for name, value in parsed.items()}
    if lists := {key.name: spec for key, spec in specs.items() if key.in_lists}:
        _, parsed, _ = tf.io.parse_sequence_example(records, sequence_features=lists)
        values |= {Key(name, True): value for name, value in parsed.items()}
    return Parsed(values, records.shape[0] or tf.shape(records)[0], places)
