"""Random transformations whose draws follow the seed, the epoch and the position."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from crossfeed.loaders.core.fields import Field, Fields, Path, chosen_paths, get, path_of, replaced
from crossfeed.loaders.steps import base, keras_layers
from crossfeed.loaders.steps.stateless import call_stateless
from crossfeed.loaders.tfdata.stateless_random import Stream, draw_key, fold_in, fractions

Functions = Callable[..., Any] | Sequence[Callable[..., Any]]


@base.step
def augment(
    ds: tf.data.Dataset,
    functions: Functions,
    *,
    probability: float = 1.0,
    seed: int | None = None,
    fields: Fields | None = None,
    mask: Field | None = None,
) -> tf.data.Dataset:
    """Apply each function in turn, each with `probability`, with new draws in every epoch.

        ds = augment(ds, [keras.layers.RandomFlip(), keras.layers.RandomRotation(0.1)], mask=1)

    Args:
        functions: Keras preprocessing layers, a `Sequential` of them, or TensorFlow functions. A
            function that requires a parameter named `seed` gets a key for stateless operations;
            the `tf.random` draws of any other are keyed for it. A function of several values gets
            the parts of a tuple, or the chosen fields, and must return as many.
        probability: Drawn for each function and each element, so for a whole batch if the
            elements are batches.
        seed: Makes the draws reproducible. By default the first seed given to a layer, if any.
        fields: What to transform, all with the same draw. By default the element, or the first
            part of a tuple.
        mask: A segmentation mask, which follows the image's geometry. Keras layers keep its
            classes and dtype; a function treats it as one more of `fields`.
    """
    listed = checked_functions(functions)
    chance = base.number_between("probability", probability, 0, 1)
    spec = ds.element_spec
    paths = chosen_paths(spec, fields)
    mask_path = None if mask is None else path_of(spec, mask)
    if mask_path is not None and (len(paths) != 1 or mask_path[: len(paths[0])] == paths[0]):
        raise ValueError(f"mask={mask!r} needs one other field in fields, got {fields!r}")
    if isinstance(spec, tuple) and fields is None:
        for layer in filter(keras_layers.blends_samples, listed):
            raise ValueError(
                f"{_name(layer)} would mix the images and not their labels. Use steps.mix."
            )
    by_default = fields is None and mask is None and isinstance(spec, tuple)
    if seed is None:
        seed = next((s for s in map(keras_layers.own_seed, listed) if s is not None), None)

    def apply(function: Any, key: tf.Tensor, element: Any) -> Any:
        targets = paths if mask_path is None else [*paths, mask_path]
        if keras_layers.is_keras(function):
            values = [get(element, path) for path in targets]
            results = _call_layer(function, values, key, mask_path is not None)
        elif _takes_several(function) and (by_default or len(targets) > 1):
            targets = [(place,) for place in range(len(spec))] if by_default else targets
            results = _call_function(function, [get(element, path) for path in targets], key)
        else:
            results = [_call_function(function, [get(element, path)], key)[0] for path in targets]
        return _with_results(element, targets, results, function)

    def transform(element: Any, number: tf.Tensor) -> Any:
        if chance < 1:
            gates = tf.unstack(fractions([len(listed)], draw_key(number, 0)))
        for place, function in enumerate(listed):
            applied = functools.partial(apply, function, draw_key(number, place + 1), element)
            if chance < 1:
                element = _sometimes(gates[place] < chance, applied, element, function)
            else:
                element = applied()
        return element

    return base.map_with_draws(ds, transform, seed, Stream.AUGMENT)


def checked_functions(functions: Functions | None, name: str = "An augmentation") -> list[Any]:
    if functions is None:
        return []
    listed = list(functions) if isinstance(functions, list | tuple) else [functions]
    for function in listed:
        if not callable(function) or isinstance(function, type):
            raise TypeError(f"{name} must be a function or a layer, got {function!r}")
    return listed


def _call_layer(layer: Any, values: list[Any], key: tf.Tensor, with_mask: bool) -> list[Any]:
    # Layers derive their keys from this one, so it has to be scrambled first.
    key = fold_in(key, 0)

    def call(value: Any) -> Any:
        # Keras writes its results into a dict that it is given.
        value = tf.nest.map_structure(lambda leaf: leaf, value)
        return keras_layers.call_keyed(layer, value, key, _name(layer))

    if not with_mask:
        return [call(value) for value in values]
    image, mask = values
    flat = mask.shape.rank < image.shape.rank
    both = {"images": image, "segmentation_masks": mask[..., None] if flat else mask}
    both = call(both)
    moved = tf.cast(both["segmentation_masks"], mask.dtype)
    return [both["images"], moved[..., 0] if flat else moved]


def _call_function(function: Any, values: list[Any], key: tf.Tensor) -> list[Any]:
    keywords = {"seed": key} if "seed" in _required(function) else {}
    call = functools.partial(keras_layers.call_converted, function, **keywords)
    key = fold_in(key, 0) if keywords else key
    with keras_layers.drawing_from_tensorflow():
        result = call_stateless(lambda parts: call(*parts), values, key, _name(function))
    if len(values) == 1:
        return [result]
    if not isinstance(result, tuple | list) or len(result) != len(values):
        raise ValueError(
            f"{_name(function)} is given {len(values)} values and must return as many, but "
            f"returned {result!r}. To change one field, take only that one."
        )
    return list(result)


def _with_results(element: Any, paths: list[Path], results: list[Any], function: Any) -> Any:
    for path, result in zip(paths, results, strict=True):
        value = get(element, path)
        try:
            result = tf.nest.map_structure(_as_tensor, result)
            tf.nest.assert_same_structure(value, result)
        except (TypeError, ValueError):
            raise ValueError(
                f"{_name(function)} must return the structure that it is given, {value!r}, but "
                f"returned {result!r}. To change one field, name it in fields."
            ) from None
        element = replaced(element, path, result)
    return element


def _sometimes(gate: tf.Tensor, applied: Callable[[], Any], element: Any, function: Any) -> Any:
    """Returns `applied()` if `gate` is true, and otherwise the element in the same dtypes."""
    changed = []

    def change() -> Any:
        changed.append(applied())
        return {"element": changed[0]}  # `tf.cond` would unpack a tuple of one.

    def matched(leaf: Any, other: Any) -> Any:
        if not leaf.shape.is_compatible_with(other.shape):
            raise ValueError(
                f"{_name(function)} changes a shape from {leaf.shape} to {other.shape}, so it "
                "must apply to every element. Give it a step of its own, with probability=1."
            )
        return tf.cast(leaf, other.dtype) if leaf.dtype != other.dtype else leaf

    def keep() -> Any:
        return {"element": tf.nest.map_structure(matched, element, changed[0])}

    return tf.cond(gate, change, keep)["element"]


def _as_tensor(leaf: Any) -> Any:
    return leaf if tf.is_tensor(leaf) else tf.convert_to_tensor(leaf)


def _required(function: Any) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(function).parameters
    return {name: p for name, p in parameters.items() if p.default is p.empty}


def _takes_several(function: Any) -> bool:
    kinds = [p.kind for name, p in _required(function).items() if name != "seed"]
    spread = inspect.Parameter.VAR_POSITIONAL
    return spread in kinds or sum(kind < spread for kind in kinds) > 1


def _name(function: Any) -> str:
    name = getattr(function, "__name__", None) or getattr(function, "name", function)
    return f"The augmentation {name!r}"
