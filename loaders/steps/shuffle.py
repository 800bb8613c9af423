"""A shuffle buffer whose order follows the seed and the epoch."""

import tensorflow as tf

from crossfeed.loaders.steps import base
from crossfeed.loaders.tfdata import annotations, lineage
from crossfeed.loaders.tfdata.epoch_variable import EpochVariable, key_of_pass
from crossfeed.loaders.tfdata.raw_ops import flat_map_directly, shuffle_directly
from crossfeed.loaders.tfdata.stateless_random import Stream

EVERYTHING = int(tf.data.UNKNOWN_CARDINALITY)

_BUFFER_BYTES = 2**28
_MAX_ELEMENTS = 2**20  # Each costs some hundred bytes beside its values.
_SEQUENCES, _IMAGES = 10_000, 1_000


def default_buffer(spec: object) -> int:
    weight = base.element_bytes(spec)
    if weight is not None:
        return min(max(_BUFFER_BYTES // max(weight, 1), 2), _MAX_ELEMENTS)
    leaves = tf.nest.flatten(spec)
    if any(leaf.shape.rank is None or leaf.shape.rank > 2 for leaf in leaves):
        return _IMAGES
    fixed = sum(base.element_bytes(leaf) or 0 for leaf in leaves)
    return min(max(_BUFFER_BYTES // max(fixed, 1), 2), _SEQUENCES)


def shuffled(ds: tf.data.Dataset, buffer_size: int, seed: int | None) -> tf.data.Dataset:
    """Shuffles in a buffer. The length stays unknown, as stating it costs time for each element."""
    stream = base.stream_after(ds, Stream.SHUFFLE)
    wanted_size = buffer_size
    if (length := int(ds.cardinality())) >= 0:  # TensorFlow allocates every slot at once.
        buffer_size = min(buffer_size, max(length, 1))

    def of_pass(pass_key: tf.Tensor) -> tf.data.Dataset:
        return shuffle_directly(ds, buffer_size, *tf.unstack(key_of_pass(pass_key, stream)))

    result = flat_map_directly(EpochVariable(seed).dataset(), of_pass)
    for annotation in (
        annotations.Captured(ds),
        annotations.Shuffling(buffer_size, wanted_size),
        annotations.RandomStep(),
    ):
        lineage.annotate(result, annotation)
    return result
