"""Shows Keras's image layers the axes that they expect, wherever a function calls them."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import keras
import tensorflow as tf

from crossfeed.loaders.steps import image_axes, keras_layers
from crossfeed.loaders.steps.image_axes import IMAGE_RANK
from crossfeed.loaders.tfdata.stateless_random import fold_in

PIXEL_KEYS = ("images", "segmentation_masks")
_GEOMETRIC = {
    *("AugMix", "CenterCrop", "RandAugment", "RandomCrop", "RandomElasticTransform"),
    *("RandomFlip", "RandomPerspective", "RandomRotation", "RandomShear", "RandomTranslation"),
    *("RandomZoom", "Resizing"),
}
_BLENDING = {"CutMix", "MixUp", "Mosaic"}


@dataclass
class Context:
    """Holds what one `augment` step knows of its elements, and what tracing it has shown."""

    batched: bool | None
    labels: list[str]
    """Names the fields that would stay as they are if samples were blended."""
    is_told: bool = False
    """Whether the caller has said that the elements are single images, whatever their shape."""
    moves_pixels: bool = False
    warnings: dict[str, None] = field(default_factory=dict)

    def warn(self, message: str) -> None:
        """Keeps a warning for when the step is built, since a function is traced many times."""
        self.warnings[message] = None

    def doubt(self, shape: tf.TensorShape) -> None:
        """Warns if images that are taken to end in channels may as well be grey."""
        if self.batched is None and image_axes.may_be_grey_batch(shape):
            self.warn(image_axes.ambiguity(shape))
        elif not self.is_told and image_axes.looks_like_grey_clip(shape):
            self.warn(
                f"Shape {shape} looks like grey frames, but is taken for an image with "
                f"{shape[-1]} channels. Add a channel axis, with x[..., None]. If it is such an "
                "image, use steps.augment before batching, with batched=False."
            )


@contextlib.contextmanager
def with_standard_axes(context: Context, values: Any, key: tf.Tensor) -> Iterator[None]:
    """Adapts this thread's calls of image layers on tensors that are laid out like `values`.

    A layer takes three axes for one image and four for a batch, whatever they are. It may lie
    in a function or in another layer, so its public `__call__` is the one place to reach it.
    """
    shapes = [leaf.shape for leaf in tf.nest.flatten(values) if isinstance(leaf, tf.Tensor)]
    layouts = {(shape.rank, shape[0]) for shape in shapes if shape.rank}
    tracer, numbers, is_inside = threading.get_ident(), itertools.count(1), False
    with keras_layers.patching:
        original = keras.layers.Layer.__call__

        def adapted(layer: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal is_inside
            is_ours = threading.get_ident() == tracer and not is_inside
            if not (is_ours and args and hasattr(layer, "transform_images")):
                return original(layer, *args, **kwargs)

            def call(data: Any) -> Any:
                return original(layer, data, *args[1:], **kwargs)

            data = args[0]
            _note(layer, data, context)
            shape = _images(data).shape
            is_inside = True
            try:
                if not shape.rank or (shape.rank, shape[0]) not in layouts:
                    return call(data)  # The function has arranged the axes by itself.
                return _call(layer, call, data, context, lambda: fold_in(key, next(numbers)))
            finally:
                is_inside = False

        keras.layers.Layer.__call__ = adapted
        try:
            yield
        finally:
            keras.layers.Layer.__call__ = original


def frame_by_frame(function: Callable[[Any], Any], clips: Any, axis: int) -> Any:
    """Calls a function on each frame along `axis`. With axis 0, a frame is a batch of one."""

    def frame(index: Any) -> Any:
        at = index if axis else [index]
        return function(tf.nest.map_structure(lambda x: tf.gather(x, at, axis=axis), clips))

    def stacked(frames: tf.Tensor, clip: tf.Tensor) -> tf.Tensor:
        frames = tf.ensure_shape(frames, [clip.shape[axis], *frames.shape[1:]])
        return tf.transpose(frames, [1, 0, *range(2, frames.shape.rank)]) if axis else frames[:, 0]

    first = tf.nest.flatten(clips)[0]
    specs = tf.nest.map_structure(tf.TensorSpec.from_tensor, frame(0))
    results = tf.map_fn(frame, tf.range(tf.shape(first)[axis]), fn_output_signature=specs)
    return tf.nest.map_structure(lambda frames: stacked(frames, first), results)


def _kinds(layer: Any) -> set[str]:
    return {kind.__name__ for kind in type(layer).__mro__}


def _note(layer: Any, data: Any, context: Context) -> None:
    kinds = _kinds(layer)
    context.moves_pixels |= bool(kinds & _GEOMETRIC)
    keys = data.keys() if isinstance(data, dict) else ()
    for name in keys if kinds & _GEOMETRIC and "segmentation_masks" not in keys else ():
        shape = getattr(data[name], "shape", tf.TensorShape(None))
        is_mask = image_axes.shares_pixels(shape, _images(data).shape, bool(context.batched))
        if is_mask and name != "images":
            context.warn(
                f"Field {name!r} is shaped like the images, but only they are moved. Use "
                f"steps.augment with fields=['images'], and with mask={name!r} to move it too."
            )
    if kinds & _BLENDING and context.labels and "labels" not in keys:
        raise ValueError(
            f"The layer {layer.name!r} would mix the images and not their labels. "
            f"{context.labels[0]} would stay as it is. Use steps.mix."
        )
    if "MixUp" in kinds and "segmentation_masks" in keys:
        raise ValueError(
            f"The layer {layer.name!r} would blend the mask's classes. Encode the mask "
            "one-hot, as floats, and use steps.mix."
        )


def _call(
    layer: Any,
    call: Callable[[Any], Any],
    data: Any,
    context: Context,
    new_key: Callable[[], tf.Tensor],
) -> Any:
    shape = _images(data).shape
    rank = shape.rank - bool(context.batched)
    is_judged = context.batched is None or (rank >= IMAGE_RANK and _kinds(layer) & _GEOMETRIC)
    if is_judged and layer.data_format == "channels_last":
        context.doubt(shape)
    if context.batched is None:
        return call(data)
    if rank == IMAGE_RANK - 1:
        axis = -1 if layer.data_format == "channels_last" else -3
        flat = [name for name, part in _pixels(data).items() if part.shape.rank == shape.rank]
        result = call(_changed(data, flat, lambda part: tf.expand_dims(part, axis)))
        return _changed(result, flat, lambda part: tf.squeeze(part, axis))
    if rank != IMAGE_RANK + 1:
        return call(data)
    if isinstance(data, dict) and "bounding_boxes" in data:
        raise ValueError(
            f"Images of shape {shape} are clips, whose boxes {layer.name!r} cannot move. If they "
            "are a batch of images, pass batched=True."
        )
    key = new_key()

    def with_one_draw(frame: Any) -> Any:
        with keras_layers.drawing_from(key):
            return call(dict(frame) if isinstance(frame, dict) else frame)

    if not isinstance(data, dict):
        return frame_by_frame(with_one_draw, data, int(context.batched))
    return {**data, **frame_by_frame(with_one_draw, _pixels(data), int(context.batched))}


def _images(data: Any) -> tf.Tensor:
    return tf.convert_to_tensor(data["images"] if isinstance(data, dict) else data)


def _pixels(data: Any) -> dict[str, tf.Tensor]:
    if not isinstance(data, dict):
        return {"images": data}
    return {name: data[name] for name in PIXEL_KEYS if name in data}


def _changed(data: Any, names: list[str], change: Callable[[tf.Tensor], tf.Tensor]) -> Any:
    if not isinstance(data, dict):
        return change(data)
    return {**data, **{name: change(data[name]) for name in names}}
