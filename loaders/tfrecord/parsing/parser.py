"""Turn a dataset of serialized records into one of dicts."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from crossfeed.loaders.tfdata.epoch_variable import plain_function
from crossfeed.loaders.tfrecord.parsing.columns import Column, Parsed
from crossfeed.loaders.tfrecord.parsing.survey import Key


def parse_batches(
    batches: tf.data.Dataset, columns: Mapping[str, Column], threads: int
) -> tf.data.Dataset:
    """Elements are `(records,)` or `(records, places)`."""

    @plain_function
    def parse(records: tf.Tensor, places: tf.Tensor | None = None) -> dict[str, Any]:
        parsed = _parse(columns, records, places)
        return {name: column.batch(parsed) for name, column in columns.items()}

    return batches.map(parse, num_parallel_calls=threads, deterministic=True)


def parse_samples(
    samples: tf.data.Dataset, columns: Mapping[str, Column], threads: int, group: int
) -> tf.data.Dataset:
    if all(column.is_dense for column in columns.values()):
        return parse_batches(samples.batch(group), columns, threads).unbatch()

    # A batch would pad each sample to the size of its neighbours, or lose its empty axes.
    @plain_function
    def parse(record: tf.Tensor, place: tf.Tensor | None = None) -> dict[str, Any]:
        parsed = _parse(columns, record[None], None if place is None else place[None])
        return {name: column.sample(parsed) for name, column in columns.items()}

    return samples.map(parse, num_parallel_calls=threads, deterministic=True)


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
