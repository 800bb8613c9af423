"""Random transformations whose draws follow the seed, the epoch and the position."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from crossfeed.errors import DataWarning
from crossfeed.loaders import arguments
from crossfeed.loaders.core.fields import (
    Field,
    Fields,
    Path,
    chosen_paths,
    get,
    label,
    leaf_paths,
    path_of,
    replaced,
)
from crossfeed.loaders.steps import base, image_axes, keras_layers
from crossfeed.loaders.steps.augmenting.functions import KeyedFunction, name_of, takes_several
from crossfeed.loaders.steps.augmenting.image_layers import PIXEL_KEYS, Context, with_standard_axes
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
    batched: bool | None = None,
) -> tf.data.Dataset:
    """Applies each function in turn, each with `probability`, with new draws in every epoch.

        ds = augment(ds, [keras.layers.RandomFlip(), keras.layers.RandomRotation(0.1)], mask=1)

    Args:
        functions: Keras preprocessing layers, which run in training mode; a `Sequential` or
            `Pipeline` of them; or TensorFlow functions. A function that requires a parameter named
            `seed` gets a key for stateless operations; the `tf.random` draws of any other are keyed
            for it. A function of several values gets the parts of a tuple, or the chosen fields,
            and must return as many.
        probability: Drawn for each function and each element, so for a whole batch if the
            elements are batches.
        seed: Makes the draws reproducible. By default the first seed given to a layer, if any.
            All ranks pass the same one.
        fields: What to transform, all with the same draw. By default the element, or the first
            part of a tuple.
        mask: A segmentation mask, which follows the image's geometry and keeps its classes and
            dtype. A function of several values gets it after the image, and moves it by itself.
        batched: Whether the first axis counts samples. By default the pipeline tells.
    """
    listed = checked_functions(functions)
    chance = base.number_between("probability", probability, 0, 1)
    spec = ds.element_spec
    paths = chosen_paths(spec, fields)
    mask_path = None if mask is None else path_of(spec, mask)
    if mask_path is not None and (len(paths) != 1 or mask_path[: len(paths[0])] == paths[0]):
        raise ValueError(f"mask={mask!r} needs one other field in fields, got {fields!r}")
    is_told = batched is False
    batched = (
        image_axes.has_batch_axis(ds) if batched is None else arguments.flag("batched", batched)
    )
    chosen = paths if mask_path is None else [*paths, mask_path]
    context = Context(batched, [label(path) for path in _label_paths(spec, chosen)], is_told)
    by_default = fields is None and mask is None and isinstance(spec, tuple)
    if seed is None:
        seed = next((s for s in map(keras_layers.own_seed, listed) if s is not None), None)

    def apply(function: Any, key: tf.Tensor, element: Any) -> Any:
        targets, values = chosen, [get(element, path) for path in chosen]
        if keras_layers.is_keras(function):
            results = _call_layer(function, values, key, mask_path is not None, context)
        elif takes_several(function) and (by_default or len(targets) > 1):
            targets = [(place,) for place in range(len(spec))] if by_default else targets
            values = [get(element, path) for path in targets]
            results = KeyedFunction(function, key, context).on_fields(values)
        elif mask_path is not None:
            results = KeyedFunction(function, key, context).on_image_and_mask(*values)
        else:
            keyed = KeyedFunction(function, key, context)
            results = [keyed.on_fields([value])[0] for value in values]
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

    result = base.map_with_draws(ds, transform, seed, Stream.AUGMENT)
    if by_default and context.moves_pixels:
        _warn_of_masks(spec, context)
    for message in context.warnings:
        warnings.warn(message, DataWarning, stacklevel=2)
    return result


def checked_functions(functions: Functions | None, name: str = "An augmentation") -> list[Any]:
    if functions is None:
        return []
    listed = list(functions) if isinstance(functions, list | tuple) else [functions]
    for function in listed:
        if not callable(function) or isinstance(function, type):
            raise TypeError(f"{name} must be a function or a layer, got {function!r}")
    return listed


def _label_paths(spec: Any, chosen: list[Path]) -> list[Path]:
    """Lists the numeric fields that no image layer is given as pixels."""
    pixels = {*chosen, *((*path, name) for path in chosen for name in PIXEL_KEYS)}
    others = (path for path in leaf_paths(spec) if path not in pixels)
    return [path for path in others if getattr(get(spec, path), "dtype", tf.string) != tf.string]


def _warn_of_masks(spec: Any, context: Context) -> None:
    if not isinstance(spec[0], tf.TensorSpec):
        return
    for path in _label_paths(spec, [(0,)]):
        if image_axes.shares_pixels(get(spec, path).shape, spec[0].shape, bool(context.batched)):
            field = path[0] if len(path) == 1 else path
            context.warn(
                f"{label(path)} is shaped like the images, but only they are moved. Pass "
                f"mask={field!r} to move it with them, or use steps.augment with fields=[0] to "
                "leave it."
            )
            return


def _call_layer(
    layer: Any, values: list[Any], key: tf.Tensor, with_mask: bool, context: Context
) -> list[Any]:
    # Layers derive their keys from this one, so it has to be scrambled first.
    key = fold_in(key, 0)

    def call(value: Any) -> Any:
        # Keras writes its results into a dict that it is given.
        value = tf.nest.map_structure(lambda leaf: leaf, value)
        if keras_layers.holds_own_code(layer):  # It may use `tf.image` and `tf.random`.
            return KeyedFunction(layer, key, context).on_fields([value])[0]
        with with_standard_axes(context, value, key), keras_layers.drawing_from(key):
            return keras_layers.call_for_training(layer, value)

    if not with_mask:
        shapes = [value.shape for value in values if isinstance(value, tf.Tensor)]
        return [
            call(value[..., None])[..., 0]
            if isinstance(value, tf.Tensor) and image_axes.is_flat_beside(value.shape, shapes)
            else call(value)
            for value in values
        ]
    image, mask = values
    flat, axis = mask.shape.rank < image.shape.rank, keras_layers.channel_axis(layer)
    both = call(
        {"images": image, "segmentation_masks": tf.expand_dims(mask, axis) if flat else mask}
    )
    moved = tf.cast(both["segmentation_masks"], mask.dtype)
    return [both["images"], tf.gather(moved, 0, axis=axis) if flat else moved]


def _with_results(element: Any, paths: list[Path], results: list[Any], function: Any) -> Any:
    for path, result in zip(paths, results, strict=True):
        value = get(element, path)
        try:
            result = tf.nest.map_structure(_as_tensor, result)
            tf.nest.assert_same_structure(value, result)
        except (TypeError, ValueError):
            raise ValueError(
                f"{name_of(function)} must return the structure that it is given, {value!r}, but "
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
                f"{name_of(function)} changes a shape from {leaf.shape} to {other.shape}, so it "
                "must apply to every element. Give it a step of its own, with probability=1."
            )
        return tf.cast(leaf, other.dtype) if leaf.dtype != other.dtype else leaf

    def keep() -> Any:
        return {"element": tf.nest.map_structure(matched, element, changed[0])}

    return tf.cond(gate, change, keep)["element"]


def _as_tensor(leaf: Any) -> Any:
    return leaf if tf.is_tensor(leaf) else tf.convert_to_tensor(leaf)
