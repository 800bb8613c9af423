"""Cancels a tf.data iterator while another thread is waiting for its next element.

TensorFlow has no public call for that. But an iterator is cancelled as a whole when any one request
to it is, and a function cancels its requests when one of its other operations fails.
"""

import contextlib
import functools
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from crossfeed.loaders.tfdata import annotations, lineage
from crossfeed.loaders.tfdata.epoch_variable import plain_function
from crossfeed.loaders.tfdata.length import posing_as, with_length_unchecked
from crossfeed.loaders.tfdata.raw_ops import map_directly, raw_types

_HEAD_START_MICROSECONDS = 20_000
STORING_METHODS = "cache", "snapshot"


@dataclass(frozen=True)
class _EndingChecked:
    """This dataset fails if it is cancelled, and so ends only at its true end."""


def ending_checked(ds: tf.data.Dataset) -> tf.data.Dataset:
    """Makes a cancelled `prefetch` fail. It reports an end, up to which a cache would be kept."""
    if not _may_end_falsely(ds):
        return ds
    nothing = tf.data.Dataset.range(1).filter(plain_function(lambda number: number < 0))
    checked = ds.concatenate(posing_as(ds.element_spec, nothing))
    lineage.annotate(checked, annotations.StatedLength(ds, checked=False))
    return with_length_unchecked(lineage.annotate(checked, _EndingChecked()), int(ds.cardinality()))


def may_keep_a_part(ds: tf.data.Dataset) -> bool:
    """Says whether a pass that is broken off can leave a cache that takes a part for the whole."""
    return any(map(_may_end_falsely, filter(is_store, lineage.ancestors(ds))))


def is_store(ds: tf.data.Dataset) -> bool:
    return lineage.operation(ds).lower() in STORING_METHODS


def _may_end_falsely(ds: tf.data.Dataset) -> bool:
    def unchecked_inputs(node: tf.data.Dataset) -> list[tf.data.Dataset]:
        return [] if lineage.annotation(node, _EndingChecked) else lineage.all_inputs(node)

    return any(lineage.operation(n) == "Prefetch" for n in lineage.ancestors(ds, unchecked_inputs))


def cancel(iterator: Any) -> None:
    """Makes the iterator's requests end at their next call of a function. It is spent afterwards.

    This does nothing if its own request has not begun in time, so repeat it until it has worked.
    """

    @tf.function(autograph=False)
    def request_and_fail(cancelled: Any) -> Any:
        one = tf.data.Dataset.range(1)
        late = tf.raw_ops.SleepDataset(
            input_dataset=tf.data.experimental.to_variant(one),
            sleep_microseconds=_HEAD_START_MICROSECONDS,
            **raw_types(one),
        )
        # Of all failures, only running out of elements is not logged as a warning.
        empty = tf.data.experimental.from_variant(late, one.element_spec).skip(1)
        return iter(empty).get_next(), cancelled.get_next()

    with contextlib.suppress(tf.errors.OpError):
        # Captured, it would live until the next collection, and keep a file cache locked.
        request_and_fail(iterator)


class Cancellable:
    """Holds a dataset, and the form of it to iterate so that `cancel` does no harm."""

    def __init__(self, dataset: tf.data.Dataset) -> None:
        self.dataset = dataset

    @functools.cached_property
    def is_safe(self) -> bool:
        """Whether `cancel` leaves the dataset whole for later passes."""
        return not may_keep_a_part(self.dataset)

    @functools.cached_property
    def guarded(self) -> tf.data.Dataset:
        """The same elements, behind a stage that keeps the request of `cancel` out.

        In the pipeline, it would call a sequential `map`'s function twice at once, or lead a
        `cache` to its end past the element that was cancelled.
        """
        options = self.dataset.options()
        injects = options.autotune.enabled, options.experimental_optimization.inject_prefetch
        if False not in injects:  # TensorFlow ends it with a buffer, which is all that is reached.
            return self.dataset
        # This serves one request at a time, and begins each with a call that fails once cancelled.
        return tf.data.Dataset.choose_from_datasets([self.dataset], _zeros())


@functools.cache
def _zeros() -> tf.data.Dataset:
    with tf.device("CPU:0"):
        return map_directly(tf.data.Dataset.range(2**62), lambda number: number - number)
