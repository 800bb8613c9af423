"""Declare how many elements a dataset has."""

from typing import Any

import tensorflow as tf

from crossfeed.loaders.tfdata import annotations, lineage
from crossfeed.loaders.tfdata.epoch_variable import plain_function
from crossfeed.loaders.tfdata.raw_ops import is_dense, map_directly


def with_length(dataset: tf.data.Dataset, length: int) -> tf.data.Dataset:
    """States a length, so that a pass of another one raises. An unknown length changes nothing."""
    if length == tf.data.UNKNOWN_CARDINALITY:
        return dataset
    checked = dataset.apply(tf.data.experimental.assert_cardinality(length))
    if length == tf.data.INFINITE_CARDINALITY:
        return checked
    # A pass that has lost elements raises at its end as often as it is asked, which would hang a
    # later `ignore_errors`. Failed requests use up the range too, and so end the pass.
    attempts = tf.data.Dataset.range(2 * length + 1)
    pairs = tf.data.Dataset.zip(checked, attempts)
    if is_dense(dataset.element_spec):
        ending = map_directly(pairs, lambda pair: pair[0])
    else:  # Synchronous, or the optimiser would hand each element to another thread.
        ending = pairs.map(plain_function(lambda element, _: element), synchronous=True)
    return lineage.annotate(ending, annotations.StatedLength(dataset))


def with_length_unchecked(ds: tf.data.Dataset, length: int) -> tf.data.Dataset:
    """States a length that a pass may fall short of, if elements fail or it is a resumed one.

    Unlike `with_length`, such a pass ends without a second error. This adds a part that is endless
    on paper and empty in fact, and takes `length` elements of the whole.
    """
    if length in (tf.data.UNKNOWN_CARDINALITY, ds.cardinality()):
        return ds
    nothing = tf.data.Dataset.range(0).unique()  # It hides the length, and needs no tracing.
    filler = posing_as(ds.element_spec, nothing).repeat()
    taken = ds.concatenate(lineage.annotate(filler, annotations.FreshBuffers())).take(length)
    return lineage.annotate(taken, annotations.StatedLength(ds, checked=False))


def posing_as(spec: Any, numbers: tf.data.Dataset) -> tf.data.Dataset:
    """Returns a dataset with the structure `spec`, which raises in place of each of `numbers`."""

    def missing(_: tf.Tensor) -> Any:
        return tf.experimental.Optional.empty(spec).get_value()

    return (
        map_directly(numbers, missing) if is_dense(spec) else numbers.map(plain_function(missing))
    )
