"""Move image channels ahead of height and width, as torch models expect."""

from typing import Any

import tensorflow as tf

from crossfeed.adapters.backends.structure import leaf_names, spread
from crossfeed.loaders.tfdata.analysis import batching
from crossfeed.loaders.tfdata.epoch_variable import plain_function


def to_channels_first(dataset: tf.data.Dataset, which: Any) -> tf.data.Dataset:
    """Turn (..., H, W, C) into (..., C, H, W).

    `which` is True for every leaf that has those three axes besides the batch axis, or a tree of
    booleans that picks the leaves.
    """
    spec = dataset.element_spec
    ranks = [
        (leaf.shape.rank or 0) if isinstance(leaf, tf.TensorSpec) else 0
        for leaf in tf.nest.flatten(spec)
    ]
    if which is True:
        least = 3 if batching.is_batched(dataset) is False else 4
        chosen = [rank >= least for rank in ranks]
        if not any(chosen):
            raise ValueError(
                f"channels_first=True found no images in {spec}. Add a channel axis, or pick the "
                "leaves with a tree of booleans, such as (True, False)."
            )
    else:
        chosen = spread(spec, "channels_first", which)
        for pick, rank, name in zip(chosen, ranks, leaf_names(spec), strict=True):
            if not isinstance(pick, bool):
                raise TypeError(f"channels_first must hold booleans, got {which!r}")
            if pick and rank < 3:
                raise ValueError(f"channels_first needs three known axes in {name}, not {rank}.")

    @plain_function
    def transpose(*element: Any) -> Any:
        leaves = [
            tf.transpose(leaf, [*range(rank - 3), rank - 1, rank - 3, rank - 2]) if pick else leaf
            for leaf, rank, pick in zip(tf.nest.flatten(element), ranks, chosen, strict=True)
        ]
        return tf.nest.pack_sequence_as(spec, leaves)

    return dataset.map(transpose)
