"""Stateless random numbers in a graph, one operation for each draw.

These are the values of `tf.random.stateless_*` with Philox. Those functions spell out the
scrambling of the key in some fifty operations, which TensorFlow optimises anew for each pass.
"""

import enum
import functools
from typing import Any

import tensorflow as tf


class Stream(enum.IntEnum):
    """Keeps apart the kinds of random stages that share a seed. Seeded batches depend on these."""

    FRAME_CROP = 0
    FRAME_AUGMENT = 1
    SHUFFLE = 2
    AUGMENT = 3
    MIX = 4
    CROP = 5


def draw_key(number: tf.Tensor, use: int) -> tf.Tensor:
    """Returns the key for one use of an element's number. Stateless operations scramble it."""
    return tf.stack([number, tf.constant(use, tf.int64)])


def fold_in(key: tf.Tensor, number: Any) -> tf.Tensor:
    """Derives a new random key from a key and a number."""
    return tf.stack([bits([], key), tf.cast(number, tf.int64)])


def key_from(seed: tf.Tensor, *numbers: Any) -> tf.Tensor:
    return functools.reduce(fold_in, numbers, tf.stack([seed, tf.constant(0, tf.int64)]))


def bits(shape: Any, key: tf.Tensor) -> tf.Tensor:
    """Draws int64 values from their whole range."""
    return tf.raw_ops.StatelessRandomUniformFullInt(shape=_shape(shape), seed=key, dtype=tf.int64)


def fractions(shape: Any, key: tf.Tensor) -> tf.Tensor:
    """Draws float32 values from 0 to below 1."""
    return tf.raw_ops.StatelessRandomUniform(shape=_shape(shape), seed=key)


def integers(shape: Any, key: tf.Tensor, stop: Any, dtype: tf.DType = tf.int32) -> tf.Tensor:
    """Draws integers from 0 to below `stop`."""
    low, high = (tf.convert_to_tensor(bound, dtype) for bound in (0, stop))
    return tf.raw_ops.StatelessRandomUniformInt(
        shape=_shape(shape), seed=key, minval=low, maxval=high
    )


def _shape(shape: Any) -> tf.Tensor:
    return tf.convert_to_tensor(shape, tf.int32)
