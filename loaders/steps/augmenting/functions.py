"""Calls a TensorFlow function on images and masks, with the axes that `tf.image` expects."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from crossfeed.loaders.steps import base, image_axes, keras_layers
from crossfeed.loaders.steps.augmenting.image_layers import (
    Context,
    frame_by_frame,
    with_standard_axes,
)
from crossfeed.loaders.steps.augmenting.pixel_flow import PixelFlow
from crossfeed.loaders.steps.image_axes import IMAGE_RANK
from crossfeed.loaders.steps.stateless import Rewrite, call_stateless, trace
from crossfeed.loaders.tfdata.stateless_random import fold_in


class KeyedFunction:
    """Calls a function any number of times with the same draws."""

    def __init__(self, function: Callable[..., Any], key: tf.Tensor, context: Context) -> None:
        self._function: Callable[..., Any]
        if keras_layers.is_keras(function):
            self._function = functools.partial(keras_layers.call_for_training, function)
            self._key = key
        else:
            keywords = {"seed": key} if "seed" in _required(function) else {}
            self._function = functools.partial(keras_layers.call_converted, function, **keywords)
            self._key = fold_in(key, 0) if keywords else key
        self._name, self._context = name_of(function), context

    def on_fields(self, values: list[Any]) -> list[Any]:
        """Returns the function's result for each of the values, which it is given together."""
        if not any(map(_may_be_images, values)):
            return self._call(values)
        return self._on_images(values, self._flow(values))

    def on_image_and_mask(self, image: Any, mask: Any) -> list[Any]:
        """Returns the function's result for the image, and the mask with the same geometry."""
        if not all(isinstance(v, tf.Tensor) and _may_be_images(v) for v in (image, mask)):
            return [*self.on_fields([image]), *self.on_fields([mask])]
        flow = self._flow([image])
        (result,) = self._on_images([image], flow)
        if "lost" in flow.events:
            self._context.warn(
                f"{self._name} is applied to the mask as it is, and may change its classes, since "
                "how it moves pixels cannot be told. Let it take and return both image and mask, "
                "or give it a step of its own without mask=."
            )
            return [result, *self.on_fields([mask])]
        if "moved" not in flow.events and result.shape.is_compatible_with(image.shape):
            return [result, mask]
        return [result, self._moved_mask(mask, image, flow)]

    def _moved_mask(self, mask: tf.Tensor, image: tf.Tensor, flow: PixelFlow) -> tf.Tensor:
        # The function may name the image's axes and channels, so the mask is given the same.
        if mask.shape.rank == image.shape.rank + 1 and mask.shape[-1] == 1:
            return self._moved_mask(mask[..., 0], image, flow)[..., None]
        is_flat = mask.shape.rank + 1 == image.shape.rank
        axis = image_axes.missing_channel_axis(mask.shape, image.shape) or -1
        shown = tf.expand_dims(mask, axis) if is_flat else mask
        copies = (image.shape[axis] or 1) if shown.shape[axis] == 1 else 1
        if copies > 1:
            shown = tf.concat([shown] * copies, axis)
        rewrite = None
        if "recoloured" in flow.events:
            shown, rewrite = self._as_floats(shown, flow), PixelFlow
        elif mask.dtype.is_bool:
            shown = tf.cast(shown, tf.uint8)
        (moved,) = self._on_images([shown], flow, rewrite)
        if is_flat or copies > 1:
            if moved.shape.rank != image.shape.rank or moved.shape[axis] not in (None, 1, copies):
                raise ValueError(
                    f"{self._name} turns shape {shown.shape} into {moved.shape}, which the mask "
                    "cannot follow. Let it take and return both image and mask."
                )
            moved = tf.gather(moved, 0 if is_flat else [0], axis=axis)
        return tf.cast(moved, mask.dtype)

    def _as_floats(self, mask: tf.Tensor, flow: PixelFlow) -> tf.Tensor:
        floats = tf.cast(mask, tf.float32)
        if not mask.dtype.is_integer:
            return floats
        for dtype in sorted({tf.float32, *flow.casts}, key=str):
            fits = tf.reduce_all(tf.cast(tf.cast(mask, dtype), mask.dtype) == mask)
            message = (
                f"{self._name} computes in {dtype.name}, which cannot hold the mask's classes."
            )
            floats = base.checked(floats, fits, message)
        return floats

    def _on_images(
        self, values: list[Any], flow: PixelFlow, rewrite: Rewrite | None = None
    ) -> list[Any]:
        context, leaves = self._context, tf.nest.flatten(values, expand_composites=True)
        calls = [call for call in flow.image_calls if call.rank == leaves[call.argument].shape.rank]
        as_one_image = {call.argument for call in calls if call.rank == IMAGE_RANK}
        if context.batched and as_one_image:
            return self._on_grey_batches(values, as_one_image, rewrite)
        for call in calls if "moved" in flow.events else ():
            context.doubt(leaves[call.argument].shape)
        if context.batched:
            return self._on_batches(values, flow, rewrite)
        if context.batched is None:
            for argument in as_one_image:  # Changes of contrast depend on the axes too.
                context.doubt(leaves[argument].shape)
        elif any("random_flip" in call.name and call.rank == IMAGE_RANK + 1 for call in calls):
            return self._on_clips(values, flow, rewrite)
        return self._call(values, rewrite)

    def _on_batches(self, values: list[Any], flow: PixelFlow, rewrite: Rewrite | None) -> list[Any]:
        """Calls the function on fields of a batch, whose rows must match those that stay."""
        results = self._call(values, rewrite)
        given, leaves = tf.nest.flatten(values), tf.nest.flatten(results)
        is_dense = all(isinstance(leaf, tf.Tensor) for leaf in (*given, *leaves))
        if not is_dense or len(leaves) != len(flow.results):
            return results
        followed = {n: each for n, each in enumerate(flow.results) if each and each.shape.rank}
        moved = {n: each for n, each in followed.items() if "moved" in each.events}
        if self._context.labels and len(values) == 1:
            advice = (
                f"{self._context.labels[0]} stays as it is. Augment before batching, or let the "
                "function take and return all fields."
            )
        elif any(not each.events & {"moved", "lost"} for each in followed.values()):
            advice = (
                "It leaves the rows of another field in place. Augment before batching, or use "
                "Dataset.map if that is meant."
            )
            # One that is given the labels may add other samples to an image on purpose, as noise.
            moved = {n: each for n, each in moved.items() if "lost" not in each.events}
        else:
            return results
        for place, pixels in moved.items():
            batch, result = given[min(pixels.arguments)], leaves[place]
            is_turned = pixels.axis and result.shape.is_compatible_with(batch.shape)
            if is_turned or "moved between rows" in pixels.events:
                self._context.warn(
                    f"{self._name} moves values between the samples of a batch. {advice}"
                )
            if batch.shape.rank and result.shape.rank and pixels.axis == 0:
                is_whole = tf.shape(result)[0] >= tf.shape(batch)[0]
                message = f"{self._name} cuts samples off the batch. {advice}"
                leaves[place] = base.checked(result, is_whole, message)
        return list(tf.nest.pack_sequence_as(results, leaves))

    def _on_grey_batches(
        self, values: list[Any], grey: set[int], rewrite: Rewrite | None
    ) -> list[Any]:
        def changed(parts: list[Any], change: Callable[[tf.Tensor], tf.Tensor]) -> list[Any]:
            leaves = enumerate(tf.nest.flatten(parts, expand_composites=True))
            new = [change(leaf) if place in grey else leaf for place, leaf in leaves]
            return list(tf.nest.pack_sequence_as(parts, new, expand_composites=True))

        values = changed(values, lambda leaf: leaf[..., None])
        results = self._on_batches(values, self._flow(values), rewrite)
        return changed(results, lambda leaf: _without_channel(leaf, self._name))

    def _on_clips(self, values: list[Any], flow: PixelFlow, rewrite: Rewrite | None) -> list[Any]:
        all_clips = all(_may_be_images(v) and isinstance(v, tf.Tensor) for v in values)
        if all_clips and not flow.events & {"moved by hand", "lost"}:
            return list(frame_by_frame(lambda frames: self._call(frames, rewrite), values, 0))
        self._context.warn(
            f"{self._name} flips each frame of a clip on its own. Give the flip a function of its "
            "own, or pass batched=True if the first axis counts samples."
        )
        return self._call(values, rewrite)

    def _flow(self, values: list[Any]) -> PixelFlow:
        with keras_layers.drawing_from_tensorflow():
            flow = _flow_of(self._traceable, values)
        self._context.moves_pixels |= "moved" in flow.events and len(values) == 1
        return flow

    def _traceable(self, values: list[Any]) -> Any:
        with with_standard_axes(self._context, values, self._key):
            return self._function(*values)

    def _call(self, values: list[Any], rewrite: Rewrite | None = None) -> list[Any]:
        with keras_layers.drawing_from_tensorflow():
            result = call_stateless(self._traceable, values, self._key, self._name, rewrite)
        if len(values) == 1:
            return [result]
        if not isinstance(result, tuple | list) or len(result) != len(values):
            raise ValueError(
                f"{self._name} is given {len(values)} values and must return as many, but "
                f"returned {result!r}. To change one field, take only that one."
            )
        return list(result)


def call_on_field(function: Callable[[Any], Any], value: Any, batched: bool | None) -> Any:
    """Runs `call_for_inference`, with a channel axis where a batch would pass for one image."""
    if not (batched and isinstance(value, tf.Tensor) and value.shape.rank == IMAGE_RANK):
        return keras_layers.call_for_inference(function, value)

    def call(batch: tf.Tensor) -> Any:
        # Only clips need the key, and a batch with three axes holds none.
        with with_standard_axes(Context(True, []), batch, tf.zeros([2], tf.int64)):
            return keras_layers.call_for_inference(function, batch)

    if not keras_layers.is_keras(function) or keras_layers.holds_own_code(function):
        calls = _flow_of(call, value).image_calls
        if any(each.rank == IMAGE_RANK for each in calls):
            return _without_channel(call(value[..., None]), f"The function {function!r}")
    return call(value)


def takes_several(function: Any) -> bool:
    kinds = [p.kind for name, p in _required(function).items() if name != "seed"]
    spread = inspect.Parameter.VAR_POSITIONAL
    return spread in kinds or sum(kind < spread for kind in kinds) > 1


def name_of(function: Any) -> str:
    name = getattr(function, "__name__", None) or getattr(function, "name", function)
    return f"The augmentation {name!r}"


def _flow_of(function: Callable[[Any], Any], value: Any) -> PixelFlow:
    traced, count = trace(function, value), len(tf.nest.flatten(value, expand_composites=True))
    graph = traced.graph.as_graph_def(add_shapes=True)
    return PixelFlow(graph, traced.inputs[:count], traced.outputs)


def _without_channel(result: Any, name: str) -> tf.Tensor:
    rank = result.shape.rank if isinstance(result, tf.Tensor) else None
    if (rank or 0) <= IMAGE_RANK or result.shape[IMAGE_RANK] not in (1, None):
        raise ValueError(
            f"{name} gives tf.image a batch of grey images, which it takes for one image. Add a "
            "channel axis first, with x[..., None]."
        )
    return tf.squeeze(result, IMAGE_RANK)


def _required(function: Any) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(function).parameters
    return {name: p for name, p in parameters.items() if p.default is p.empty}


def _may_be_images(value: Any) -> bool:
    leaves = tf.nest.flatten(value)
    return any(isinstance(leaf, tf.Tensor) and (leaf.shape.rank or 0) >= 2 for leaf in leaves)
