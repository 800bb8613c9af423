"""Map one range of values linearly onto another, in the graph."""

import tensorflow as tf


def rescale(
    values: tf.Tensor, source: tuple[float, float], target: tuple[float, float]
) -> tf.Tensor:
    """Rescales in float32 as `conversion.Rescale` does, for values that were resized first."""
    # Each operation is a pass over the values, so those that change nothing are left out.
    values = tf.cast(values, tf.float32)
    if source[0]:
        values -= source[0]
    if (width := source[1] - source[0]) != 1:
        values /= width
    if (width := target[1] - target[0]) != 1:
        values *= width
    return values + target[0] if target[0] else values
