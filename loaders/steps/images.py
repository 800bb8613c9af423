"""Resizing, range checking and rescaling as steps, on the code that `make_dataloader` uses."""

import math
import warnings
from collections.abc import Sequence
from typing import Any, Literal

import tensorflow as tf

from crossfeed.errors import DataWarning
from crossfeed.loaders import arguments
from crossfeed.loaders.core.fields import (
    Fields,
    Path,
    chosen_paths,
    get,
    label,
    leaf_paths,
    replaced,
)
from crossfeed.loaders.steps import base, image_axes
from crossfeed.loaders.steps.rescale import rescale as rescale_values
from crossfeed.loaders.steps.resize import METHODS, Resizer
from crossfeed.loaders.tfdata.stateless_random import Stream, draw_key

_BEFORE_CHANNELS, _LAST_TWO = (-3, -2), (-2, -1)


@base.step
def resize(
    ds: tf.data.Dataset,
    size: Sequence[int],
    *,
    method: Literal["resize", "center_crop", "random_crop", "crop_or_pad"] = "resize",
    axes: Sequence[int] | None = None,
    batched: bool | None = None,
    fields: Fields | None = None,
    seed: int | None = None,
    **options: Any,
) -> tf.data.Dataset:
    """Brings any two axes to `size` by resizing, cropping or padding. The result is float32.

        ds = resize(ds, (224, 224), method="random_crop", fields=["image", "mask"], seed=0)

    Args:
        method: "resize", "center_crop", "random_crop" or "crop_or_pad". The crops enlarge an image
            that is too small, and "crop_or_pad" pads it.
        axes: Counted within one sample. By default the two before the channels, or the last two
            of a grey image or a mask that has no channel axis.
        batched: The first axis counts samples, each of which gets a random crop of its own. By
            default a batch is resized as a whole, but never along its first axis. False says that
            the first axis does not count samples.
        fields: By default the element, or the first part of a tuple. Fields share one crop. All are
            interpolated alike, so resize a mask by itself, with `interpolation="nearest"`. An
            integer field that looks like a mask gets a `DataWarning` unless `interpolation` is
            given.
        seed: Makes "random_crop" reproducible. All ranks pass the same one.
        options: Those of Keras's `Resizing`, such as `interpolation`; or for "crop_or_pad",
            `mode` and `constant_values`.
    """
    arguments.choice("method", method, METHODS)
    size = arguments.integer_pair("size", size, 1)
    pair = None if axes is None else arguments.integer_pair("axes", axes)
    arguments.seed(seed)
    spec = ds.element_spec
    shapes = {path: get(spec, path).shape for path in _tensor_paths(spec, fields)}
    is_told, doubts = pair is not None or batched is False, list[str]()
    if batched is None:
        batched = _would_resize_batch_axis(ds, list(shapes.values()), pair, doubts)
    arguments.flag("batched", batched)
    resizers = {}
    for path, shape in shapes.items():
        own = pair or _default_axes(shape, list(shapes.values()), batched)
        if not is_told and own == _BEFORE_CHANNELS and image_axes.looks_like_grey_clip(shape):
            doubts.append(
                f"Shape {shape} looks like grey frames, but is taken for an image with {shape[-1]} "
                "channels. Pass axes=(-2, -1) for frames, and otherwise axes=(-3, -2)."
            )
        resizers[path] = Resizer(method, size, own, options)
        try:
            resizers[path].axes_in(shape.rank - batched)
        except ValueError:
            raise ValueError(
                f"{label(path)} has shape {shape}, so axes={own} are not two axes of a sample."
            ) from None
    if doubts:
        warnings.warn(doubts[0], DataWarning, stacklevel=2)
    elif method == "resize" and "interpolation" not in options:
        _warn_of_blended_classes(spec, shapes)

    def transform(element: Any, number: tf.Tensor | None = None) -> Any:
        key = None if number is None else draw_key(number, 0)
        for path, resizer in resizers.items():
            value = get(element, path)
            result = resizer(value, key) if batched else tf.squeeze(resizer(value[None], key), 0)
            element = replaced(element, path, result)
        return element

    if method == "random_crop":
        return base.map_with_draws(ds, transform, seed, Stream.CROP, own_code=True)
    return base.map_elements(ds, transform)


@base.step
def check_range(
    ds: tf.data.Dataset, bounds: Sequence[float], *, fields: Fields | None = None
) -> tf.data.Dataset:
    """Raises `InvalidArgumentError` at a NaN or a value out of bounds, and changes no element.

    Args:
        bounds: The least and the greatest value allowed.
        fields: By default the element, or the first part of a tuple.
    """
    low, high = arguments.ascending_pair("bounds", bounds)
    paths = _real_paths(ds.element_spec, fields)

    def check(element: Any) -> Any:
        for path in paths:
            element = replaced(element, path, _within(get(element, path), low, high, path))
        return element

    return base.map_elements(ds, check, own_code=True)


@base.step
def rescale(
    ds: tf.data.Dataset,
    source: Sequence[float],
    target: Sequence[float] = (0, 1),
    *,
    outside: Literal["error", "clip", "keep"] = "error",
    fields: Fields | None = None,
) -> tf.data.Dataset:
    """Maps the range `source` linearly onto `target`, as float32.

        ds = rescale(ds, (0, 255), (-1, 1))

    Args:
        outside: For a value outside `source`: an "error" as in `check_range`, "clip" it first, or
            "keep" it and scale it like the others.
        fields: By default the element, or the first part of a tuple.
    """
    low, high = arguments.ascending_pair("source", source)
    onto = arguments.number_pair("target", target)
    if not all(map(math.isfinite, (low, high, *onto))):
        raise ValueError(f"Rescaling needs finite ranges, got {source!r} and {target!r}")
    arguments.choice("outside", outside, ("error", "clip", "keep"))
    paths = _real_paths(ds.element_spec, fields)

    def transform(element: Any) -> Any:
        for path in paths:
            values = get(element, path)
            if outside == "error":
                values = _within(values, low, high, path)
            elif outside == "clip":
                values = tf.clip_by_value(tf.cast(values, tf.float32), low, high)
            element = replaced(element, path, rescale_values(values, (low, high), onto))
        return element

    return base.map_elements(ds, transform, own_code=True)


def _would_resize_batch_axis(
    ds: tf.data.Dataset,
    shapes: list[tf.TensorShape],
    axes: tuple[int, int] | None,
    doubts: list[str],
) -> bool:
    """Says whether the axes, if counted in the whole element, would include the batch's."""
    reached = [s for s in shapes if {0, -s.rank} & {*(axes or _default_axes(s, shapes, False))}]
    has_batches = image_axes.has_batch_axis(ds)
    if has_batches is None and axes is None:
        doubts += map(image_axes.ambiguity, filter(image_axes.may_be_grey_batch, reached))
    return bool(has_batches and reached)


def _warn_of_blended_classes(spec: Any, shapes: dict[Path, tf.TensorShape]) -> None:
    """Warns of an integer field with one value for each pixel of another, unlike field."""
    leaves = {path: get(spec, path) for path in leaf_paths(spec)}
    dense = {path: leaf for path, leaf in leaves.items() if isinstance(leaf, tf.TensorSpec)}
    first = next(iter(dense))
    for path, shape in shapes.items():
        dtype = get(spec, path).dtype
        flat = shape[:-1] if shape[-1:].as_list() == [1] else shape
        # The first field is the image, which may well be grey beside a target in colour.
        images = [other for other in shapes.values() if other != shape]
        is_like_first = False
        if path != first and dense[first].shape.rank is not None:
            images += [dense[first].shape] * (dense[first].shape != shape)
            is_grey = flat.rank < shape.rank or not image_axes.may_end_in_channels(shape)
            is_like_first = is_grey and dense[first].shape == shape and dense[first].dtype != dtype
        is_mask = is_like_first or image_axes.is_flat_beside(flat, images)
        if (dtype.is_integer or dtype.is_bool) and is_mask:
            warnings.warn(
                f"{label(path)} looks like a mask, whose classes would be blended. Resize it by "
                'itself with interpolation="nearest", or pass interpolation="bilinear".',
                DataWarning,
                stacklevel=2,
            )
            return


def _default_axes(
    shape: tf.TensorShape, shapes: list[tf.TensorShape], batched: bool
) -> tuple[int, int]:
    is_flat = shape.rank - batched == 2 or image_axes.is_flat_beside(shape, shapes)
    return _LAST_TWO if is_flat else _BEFORE_CHANNELS


def _tensor_paths(spec: Any, fields: Fields | None) -> list[Path]:
    paths = chosen_paths(spec, fields)
    for path in paths:
        leaf = get(spec, path)
        if not isinstance(leaf, tf.TensorSpec) or leaf.shape.rank is None:
            raise ValueError(
                f"Choose dense tensors of known rank with fields=. {label(path)} is {leaf}."
            )
    return paths


def _real_paths(spec: Any, fields: Fields | None) -> list[Path]:
    paths = _tensor_paths(spec, fields)
    for path in paths:
        dtype = get(spec, path).dtype
        if not (dtype.is_floating or dtype.is_integer):
            raise ValueError(f"{label(path)} is {dtype.name}, which has no range.")
    return paths


def _within(values: tf.Tensor, low: float, high: float, path: Path) -> tf.Tensor:
    dtype = values.dtype
    if dtype.is_integer and low <= dtype.min and dtype.max <= high:
        return values
    least, most = tf.reduce_min(values), tf.reduce_max(values)  # Both are NaN if any value is.
    if dtype.is_integer:
        least, most = tf.cast(least, tf.float64), tf.cast(most, tf.float64)
    holds = ((least >= low) & (most <= high)) | (tf.size(values) == 0)
    message = f"{label(path)} must lie from {low} to {high}, but runs from"
    return base.checked(values, holds, message, least, "to", most)
