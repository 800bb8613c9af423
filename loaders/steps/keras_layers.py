"""Call Keras layers in a tf.data graph under any backend, with draws that follow a key."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from crossfeed.loaders.steps.stateless import call_stateless
from crossfeed.loaders.tfdata.stateless_random import fold_in

_SEEDS = 2**31 - 1
patching = threading.RLock()
"""Held while a method of Keras is replaced for the time of a trace."""


def call_keyed(function: Callable[[Any], Any], value: Any, key: tf.Tensor, name: str) -> Any:
    """Runs `call_for_training`, with `key` deciding the draws of layers and of `tf.random`."""
    if not is_keras(function) or holds_own_code(function):
        with drawing_from_tensorflow():
            return call_stateless(functools.partial(call_for_training, function), value, key, name)
    with drawing_from(key):
        return call_for_training(function, value)


def drawing_from(key: tf.Tensor) -> contextlib.AbstractContextManager[None]:
    """Makes traced layers derive their seeds from `key`."""
    draws = itertools.count()
    return _generators_giving(lambda: tf.cast(fold_in(key, next(draws)) % _SEEDS, tf.int32))


def drawing_from_tensorflow() -> contextlib.AbstractContextManager[None]:
    """Makes traced layers take their seeds from `tf.random`, which `call_stateless` can key."""
    return _generators_giving(lambda: tf.random.uniform([2], 0, _SEEDS, tf.int32))


def holds_own_code(layer: Any) -> bool:
    """Says whether the layer runs code that is not Keras's, and so might use `tf.random`."""
    if isinstance(layer, keras.layers.Lambda) or not type(layer).__module__.startswith("keras."):
        return True
    held = tf.nest.flatten([getattr(layer, name, None) for name in ("layer", "layers")])
    return any(map(holds_own_code, filter(is_keras, held)))


def channel_axis(layer: Any) -> int:
    """Returns the axis in which a layer, or the layers of a `Sequential`, expect channels."""
    formats = {getattr(stage, "data_format", None) for stage in _stages(layer)}
    return -3 if "channels_first" in formats else -1


def call_for_training(function: Callable[[Any], Any], value: Any) -> Any:
    """Traces a layer, a `Sequential` or a function on a value, in training mode."""
    for stage in _stages(function):
        value = _call(stage, value)
    return value


def call_for_inference(function: Callable[[Any], Any], value: Any) -> Any:
    """Traces a layer, a `Sequential` or a function on a value, with random layers off."""
    for stage in _stages(function):
        value = _call(stage, value, training=False)
    return value


def call_converted(function: Callable[..., Any], *values: Any, **keywords: Any) -> Any:
    """Calls a function through AutoGraph, as `Dataset.map` does, so that `if` works on tensors."""
    return _converted_apply()(function, values, keywords)


def own_seed(function: Callable[[Any], Any]) -> int | None:
    """Returns the first seed that the user gave to one of the layers."""
    for stage in _stages(function):
        generator = getattr(stage, "generator", None)
        if isinstance(generator, keras.random.SeedGenerator):
            seed = generator.get_config()["seed"]
            if seed is not None:
                return int(seed) % 2**63
    return None


def random_layers(function: Callable[[Any], Any]) -> list[str]:
    """Lists the names of the layers that draw when they are in training mode."""
    return [
        stage.name
        for stage in filter(is_keras, _stages(function))
        if any(isinstance(value, keras.random.SeedGenerator) for value in vars(stage).values())
    ]


def is_keras(function: Callable[[Any], Any]) -> bool:
    return isinstance(function, keras.layers.Layer)


def _stages(function: Callable[[Any], Any]) -> list[Any]:
    # A Sequential computes with the Keras backend's operations; its layers can use TensorFlow's.
    if isinstance(function, keras.Sequential | keras.layers.Pipeline):
        return [stage for layer in function.layers for stage in _stages(layer)]
    return [function]


def _call(stage: Any, value: Any, training: bool = True) -> Any:
    if not is_keras(stage):
        return call_converted(stage, value)
    with_mask = isinstance(value, dict) and value.keys() == {"images", "segmentation_masks"}
    if with_mask and isinstance(stage, keras.layers.Rescaling | keras.layers.Normalization):
        # These move no pixel, and do not take a dict as the other image layers do.
        return {**value, "images": _call(stage, value["images"], training)}
    try:
        return stage(value, training=training)
    except Exception as error:
        if keras.config.backend() == "tensorflow":
            raise
        raise ValueError(
            f"The layer {stage.name!r} failed inside tf.data. Under the {keras.config.backend()} "
            f"backend only preprocessing layers can run there; move others into the model. {error}"
        ) from error


@functools.cache
def _converted_apply() -> Any:
    return tf.autograph.to_graph(_apply)


def _apply(function: Callable[..., Any], values: Any, keywords: Any) -> Any:
    return function(*values, **keywords)


@contextlib.contextmanager
def _generators_giving(new_seed: Callable[[], tf.Tensor]) -> Iterator[None]:
    """Answer this thread's `SeedGenerator.next` calls with `new_seed()`.

    A layer's generator is a counter, so its draws would depend on threads and on earlier passes.
    Under other backends the layer also makes a second generator that it does not expose, so the
    class's public method is the one place that reaches them all.
    """
    generator_class, tracer = keras.random.SeedGenerator, threading.get_ident()
    with patching:
        original = generator_class.next

        def keyed_next(generator: Any, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != tracer:
                return original(generator, *args, **kwargs)
            return new_seed()

        generator_class.next = keyed_next
        try:
            yield
        finally:
            generator_class.next = original
