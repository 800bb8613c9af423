"""Tells which axes of a field are the batch's, the frames' and the channels'."""

from typing import Any

import tensorflow as tf

from crossfeed.loaders.tfdata import annotations, lineage
from crossfeed.loaders.tfdata.analysis.batching import is_batched
from crossfeed.loaders.tfdata.analysis.operations import Property, has

IMAGE_RANK = 3
_MAX_CHANNELS = 4  # A longer last axis may as well be a width.
_CLEARLY_SQUARER = 1.5


def has_batch_axis(ds: tf.data.Dataset) -> bool | None:
    """Says whether the elements are batches, or returns None if nothing tells."""
    shapes = _shapes(ds)
    if any(shape.rank == 0 for shape in shapes):
        # A scalar beside batches, such as a step's number, does not undo the batching.
        return bool(_by_lineage(ds)) and any(shape.rank for shape in shapes)
    known = _by_lineage(ds)
    if not known and _look_like_labelled_grey_batches(shapes):
        # What a loader calls a sample may be a stored batch, so that leaves a doubt.
        return True if known is None else None
    return known


def may_be_grey_batch(shape: tf.TensorShape) -> bool:
    """Says whether a shape reads as well as `(batch, height, width)` as it does as one image."""
    return bool(shape.rank == IMAGE_RANK and (shape[-1] or 0) > _MAX_CHANNELS)


def looks_like_grey_clip(shape: tf.TensorShape) -> bool:
    """Says whether the last two axes are clearly squarer than the two before the last.

    That tells `(frames, height, width)` from an image with many bands, such as `(64, 64, 13)`.
    """
    if (shape.rank or 0) < IMAGE_RANK or not shape[-IMAGE_RANK:].is_fully_defined():
        return False
    first, middle, last = shape[-IMAGE_RANK:]
    if min(middle, last) <= _MAX_CHANNELS or not first:
        return False
    as_frame, as_image = max(middle / last, last / middle), max(first / middle, middle / first)
    return bool(as_frame * _CLEARLY_SQUARER <= as_image)


def is_flat_beside(shape: tf.TensorShape, others: list[tf.TensorShape]) -> bool:
    """Says whether a field is shaped like one of the others without its last axis of channels."""
    is_shorter = any(missing_channel_axis(shape, other) == -1 for other in others)
    return is_shorter and not may_end_in_channels(shape)


def may_end_in_channels(shape: tf.TensorShape) -> bool:
    return shape[-1] in range(1, _MAX_CHANNELS + 1)


def ambiguity(shape: tf.TensorShape) -> str:
    """Returns the warning for a shape that `may_be_grey_batch`, where the pipeline is silent."""
    return (
        f"Shape {shape} is taken for one image with {shape[-1]} channels. Pass batched=True if "
        "it is a batch of grey images, and otherwise batched=False."
    )


def missing_channel_axis(shape: tf.TensorShape, image: tf.TensorShape) -> int | None:
    """Returns where a field, such as a mask, lacks the channel axis of the image beside it."""
    if shape.rank is None or shape.rank + 1 != image.rank or image.rank < IMAGE_RANK:
        return None
    if shape.is_compatible_with(image[:-1]):
        return -1
    return -3 if shape.is_compatible_with(image[:-3].concatenate(image[-2:])) else None


def shares_pixels(shape: tf.TensorShape, image: tf.TensorShape, batched: bool) -> bool:
    """Says whether a field has a value for each pixel of the image, as a mask does."""
    if shape.rank is None or image.rank is None or min(shape.rank, image.rank) - batched < 2:
        return False
    count = max(image.rank - 1, 2 + batched)
    return shape.rank - count in (0, 1) and bool(shape[:count] == image[:count])


def _look_like_labelled_grey_batches(shapes: list[tf.TensorShape]) -> bool:
    images = list(filter(may_be_grey_batch, shapes))
    if not images or len({shape[0] for shape in shapes}) > 1:
        return False
    return any(shape.rank < IMAGE_RANK and shape != images[0][:2] for shape in shapes)


def _by_lineage(ds: tf.data.Dataset) -> bool | None:
    if grouping := lineage.annotation(ds, annotations.Grouping):
        return grouping.step != "windows"
    if (known := is_batched(ds)) is not None:
        return known
    stands_for = lineage.annotation(ds, annotations.Captured) or lineage.annotation(
        ds, annotations.StepIdentity
    )
    if stands_for and stands_for.source is not None:
        return _by_lineage(stands_for.source)
    sources = lineage.inputs(ds)
    if has(ds, Property.JOINS):
        answers = set(map(_by_lineage, sources))
        return answers.pop() if len(answers) == 1 else None
    if not sources or not has(ds, Property.KEEPS_BATCHING):
        return None
    before = _by_lineage(sources[0])
    # A `map` can load a batch for each element, but one that is given images keeps their axes.
    if before is False and _rank(ds) > _rank(sources[0]) < 2:
        return None
    return before


def _shapes(ds: tf.data.Dataset) -> list[tf.TensorShape]:
    leaves: list[Any] = tf.nest.flatten(ds.element_spec)
    dense = (leaf.shape for leaf in leaves if isinstance(leaf, tf.TensorSpec))
    return [shape for shape in dense if shape.rank is not None]


def _rank(ds: tf.data.Dataset) -> int:
    return max((shape.rank for shape in _shapes(ds)), default=0)
