"""What every step shares: keeping a `Loader` one, mapping whole elements, and keying draws."""

import functools
import numbers
from collections.abc import Callable
from typing import Any, TypeVar, cast

import tensorflow as tf

from crossfeed.loaders import arguments
from crossfeed.loaders.tfdata import annotations, lineage
from crossfeed.loaders.tfdata.analysis import history, mistakes
from crossfeed.loaders.tfdata.checked import explaining_symbolic_tensors, with_checks
from crossfeed.loaders.tfdata.epoch_variable import plain_function, with_draw_numbers
from crossfeed.loaders.tfdata.raw_ops import check, is_dense, map_directly
from crossfeed.loaders.tfdata.stateless_random import Stream

Step = TypeVar("Step", bound=Callable[..., tf.data.Dataset])


def step(function: Step) -> Step:
    """Run a step through `ds.apply`, which hands it the plain dataset and wraps the result."""

    @functools.wraps(function)
    def through_apply(ds: tf.data.Dataset, *args: Any, **kwargs: Any) -> tf.data.Dataset:
        if not isinstance(ds, tf.data.Dataset):
            raise TypeError(f"ds must be a tf.data.Dataset or a Loader, got {type(ds).__name__}")

        def run(plain: tf.data.Dataset) -> tf.data.Dataset:
            mistakes.check(plain)
            result = mistakes.trust(function(plain, *args, **kwargs))
            return result if result is plain else with_checks(result)

        with tf.device("CPU:0"), explaining_symbolic_tensors():
            return ds.apply(run)

    return cast(Step, through_apply)


def on_element(spec: Any, function: Callable[[Any], Any]) -> Any:
    """Wraps a function so that it gets each element whole, though tf.data spreads a tuple."""
    spread = type(spec) is tuple
    return plain_function(lambda *parts: function(parts if spread else parts[0]))


def map_elements(
    ds: tf.data.Dataset, function: Callable[[Any], Any], *, own_code: bool = False
) -> tf.data.Dataset:
    """Calls `function(element)` for each element, in parallel and in order.

    `own_code` marks a function that is too short to need optimising, and keeps elements dense.
    """
    if own_code and is_dense(ds.element_spec):
        return map_directly(ds, function, tf.data.AUTOTUNE)
    return ds.map(
        on_element(ds.element_spec, function),
        num_parallel_calls=tf.data.AUTOTUNE,
        deterministic=True,
    )


def map_with_draws(
    ds: tf.data.Dataset,
    function: Callable[[Any, tf.Tensor], Any],
    seed: int | None,
    stream: Stream,
    *,
    own_code: bool = False,
) -> tf.data.Dataset:
    """Maps `function(element, number)`. The number is for `draw_key`; threads cannot change it."""
    pairs = with_draw_numbers(ds, arguments.seed(seed), stream_after(ds, stream))
    mapped = map_elements(pairs, lambda pair: function(*pair), own_code=own_code)
    return lineage.annotate(mapped, annotations.RandomStep())


def stream_after(ds: tf.data.Dataset, stream: Stream) -> tuple[int, ...]:
    """Returns numbers that differ between any two steps of a pipeline, and between its shards."""
    return int(stream), *history.draw_stream(ds)


def checked(value: Any, holds: tf.Tensor, *message: Any) -> Any:
    """Returns `value`, which the graph computes only after checking that `holds` is true."""
    with tf.control_dependencies([check(holds, *message)]):
        return tf.nest.map_structure(tf.identity, value, expand_composites=True)


def sizes(tensor: tf.Tensor) -> list[Any]:
    """Returns each axis's size: a number where it is static, and otherwise a tensor."""
    dynamic = tf.shape(tensor)
    return [dynamic[axis] if size is None else size for axis, size in enumerate(tensor.shape)]


def element_bytes(spec: Any) -> int | None:
    """Returns the bytes in one element, or None if that varies."""
    total = 0
    for leaf in tf.nest.flatten(spec):
        if not has_static_shape(leaf) or leaf.dtype in (tf.string, tf.variant):
            return None
        total += leaf.shape.num_elements() * leaf.dtype.size
    return total


def has_static_shape(leaf: Any) -> bool:
    return isinstance(leaf, tf.TensorSpec) and bool(leaf.shape.is_fully_defined())


def number_between(name: str, value: Any, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not low <= float(value) <= high:
        raise ValueError(f"{name} must be from {low:g} to {high:g}, got {value!r}")
    return float(value)
