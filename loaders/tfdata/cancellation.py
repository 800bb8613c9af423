"""Cancels a tf.data iterator while another thread is waiting for its next element.

TensorFlow has no public call for that. But an iterator is cancelled as a whole when any one request
to it is, and a function cancels its requests when one of its other operations fails.
"""

import contextlib
import functools
from typing import Any

import tensorflow as tf

from crossfeed.loaders.tfdata import lineage
from crossfeed.loaders.tfdata.raw_ops import map_directly, raw_types

_HEAD_START_MICROSECONDS = 20_000
_STORES = "Cache", "Snapshot"


def cancel(iterator: Any) -> None:
    """Makes the iterator's requests end at their next call of a function. It is spent afterwards.

    This does nothing if its own request has not begun in time, so repeat it until it has worked.
    """

    @tf.function(autograph=False)
    def request_and_fail() -> Any:
        one = tf.data.Dataset.range(1)
        late = tf.raw_ops.SleepDataset(
            input_dataset=tf.data.experimental.to_variant(one),
            sleep_microseconds=_HEAD_START_MICROSECONDS,
            **raw_types(one),
        )
        # Of all failures, only running out of elements is not logged as a warning.
        empty = tf.data.experimental.from_variant(late, one.element_spec).skip(1)
        return iter(empty).get_next(), iterator.get_next()

    with contextlib.suppress(tf.errors.OpError):
        request_and_fail()


class Cancellable:
    """Holds a dataset, and the form of it to iterate so that `cancel` does no harm."""

    def __init__(self, dataset: tf.data.Dataset) -> None:
        self.dataset = dataset

    @functools.cached_property
    def is_safe(self) -> bool:
        """Whether `cancel` leaves the dataset whole for later passes.

        A cancelled `prefetch` reports the end of its data, and a later `cache` would keep a part.
        """
        stores = (n for n in lineage.ancestors(self.dataset) if lineage.operation(n) in _STORES)
        earlier = (node for store in stores for node in lineage.ancestors(store))
        return not any(lineage.operation(node) == "Prefetch" for node in earlier)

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
