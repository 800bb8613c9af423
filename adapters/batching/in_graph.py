"""Applies `BatchOptions` to any dataset, as graph operations. `on_host` is the NumPy twin."""

from typing import Any

import tensorflow as tf

from crossfeed.adapters.backends.tensorflow import structure_of
from crossfeed.adapters.batching.channels import (
    Shape,
    channel_orders,
    warn_of_windows,
    window_shapes,
)
from crossfeed.adapters.batching.equal_batches import equal_batches
from crossfeed.adapters.batching.last_batch import ReadOnce, apply_policy
from crossfeed.adapters.batching.options import BatchOptions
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
    structure, is_batched = structure_of(spec), batching.is_batched(dataset) is not False
    orders = channel_orders(structure, which, is_batched)
    warn_of_windows(structure, which, is_batched, _window_shapes(dataset))

    @plain_function
    def transpose(*element: Any) -> Any:
        pairs = zip(tf.nest.flatten(element), orders, strict=True)
        leaves = [tf.transpose(leaf, order) if order else leaf for leaf, order in pairs]
        return tf.nest.pack_sequence_as(spec, leaves)

    return dataset.map(transpose)


def _window_shapes(dataset: tf.data.Dataset) -> set[Shape]:
    """A window that leaves a `map` in the shape that it had is taken to be a window still."""
    stages = list(lineage.ancestors(dataset))
    shapes = window_shapes(filter(None, map(lineage.plan_of, stages)))
    if any(lineage.operation(stage) == "Map" for stage in stages):
        return {shape for shape in shapes if len(set(shape)) > 1}  # A cube may have been turned.
    return shapes
