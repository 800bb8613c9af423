"""Applies `BatchOptions` to any dataset, as graph operations. `on_host` is the NumPy twin."""

from typing import Any

import tensorflow as tf

from crossfeed.adapters.backends.tensorflow import structure_of
from crossfeed.adapters.batching.equal_batches import equal_batches
from crossfeed.adapters.batching.last_batch import ReadOnce, apply_policy
from crossfeed.adapters.batching.options import BatchOptions, channel_orders
from crossfeed.loaders.tfdata import lineage
from crossfeed.loaders.tfdata.analysis import batching
from crossfeed.loaders.tfdata.epoch_variable import plain_function


def with_options(
    dataset: tf.data.Dataset, options: BatchOptions, read_once: ReadOnce
) -> tf.data.Dataset:
    policy, channels_first, ranks, divisor = options
    if channels_first is not False:
        sizes, dataset = batching.stated_batching(dataset), _channels_first(dataset, channels_first)
        if sizes and policy != "keep":  # It saves reading a batch to see if the map kept its rows.
            lineage.annotate(dataset, sizes)
    if ranks > 1:
        return equal_batches(dataset, ranks, policy, divisor, read_once)
    return apply_policy(dataset, policy, divisor, read_once)


def _channels_first(dataset: tf.data.Dataset, which: Any) -> tf.data.Dataset:
    spec = dataset.element_spec
    orders = channel_orders(structure_of(spec), which, batching.is_batched(dataset) is not False)

    @plain_function
    def transpose(*element: Any) -> Any:
        pairs = zip(tf.nest.flatten(element), orders, strict=True)
        leaves = [tf.transpose(leaf, order) if order else leaf for leaf, order in pairs]
        return tf.nest.pack_sequence_as(spec, leaves)

    return dataset.map(transpose)
