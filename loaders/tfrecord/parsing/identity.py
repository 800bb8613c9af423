"""The `features` argument as plain values, for the name of a cache."""

from typing import Any

import tensorflow as tf

from crossfeed.loaders.tfrecord.parsing.schema import Requests


def described(requests: Requests | None) -> object:
    if requests is None:
        return "raw"
    return [(None if name is ... else name, _plain(spec)) for name, spec in requests.items()]


def _plain(value: Any) -> object:
    if isinstance(value, tf.DType):
        return value.name
    if isinstance(value, tf.TensorShape):
        return value.as_list()
    if tf.is_tensor(value):
        return value.numpy()
    if isinstance(value, list | tuple):
        # Specs and partitions are named tuples, and some differ in nothing but their type.
        return type(value).__name__, [_plain(each) for each in value]
    return value
