"""Build the stages of `make_dataloader` that resize, normalise and augment its images."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from crossfeed.loaders.arrays.cutting.table import Places
from crossfeed.loaders.arrays.reading.columns import FieldColumn
from crossfeed.loaders.arrays.reading.frames import FrameReader
from crossfeed.loaders.arrays.reading.reader import ArrayReader
from crossfeed.loaders.core.collate import Collator
from crossfeed.loaders.core.conversion import Rescale
from crossfeed.loaders.core.fingerprint import Fingerprint
from crossfeed.loaders.core.ordering.order import Order
from crossfeed.loaders.core.plan import Plan, Reading
from crossfeed.loaders.core.reader import LeafValues
from crossfeed.loaders.steps import keras_layers
from crossfeed.loaders.steps.rescale import rescale
from crossfeed.loaders.steps.resize import Resizer
from crossfeed.loaders.tfdata import lineage
from crossfeed.loaders.tfdata.analysis.batching import stated_batching
from crossfeed.loaders.tfdata.dataset import plan_dataset
from crossfeed.loaders.tfdata.epoch_variable import plain_function, with_random_keys
from crossfeed.loaders.tfdata.stateless_random import Stream
from crossfeed.zea.clips import ResizedClips
from crossfeed.zea.cropping import CroppingReader, crop_salt

_IMAGE_RANK = 3
_MIN_FRAME_BYTES_TO_CROP = 2**16  # Smaller frames are read quicker whole, many in one call.
_FLOAT = np.dtype(np.float32)

Ranges = tuple[tuple[float, float], tuple[float, float]]
"""The stored range, and the one that it is mapped onto."""


def _rescale(ranges: Ranges | None) -> Rescale:
    """Returns a conversion to float32, which maps the first range onto the second if given."""
    source, target = ranges or ((0, 1), None)
    return Rescale(_FLOAT, source, target=target)


class _ChannelColumn(FieldColumn):
    """Adds a last axis of size 1 while reading, as a graph stage would cost a thread hand-over."""

    def __init__(self, frames: FrameReader) -> None:
        super().__init__(frames)
        leaf: Any = self.structure  # Frames of numbers make a single leaf.
        self.structure = dataclasses.replace(leaf, shape=(*frames.shape, 1))

    def read(self, places: Places) -> list[LeafValues]:
        (values,) = super().read(places)
        if isinstance(values, list):
            return [[sample[..., None] for sample in values]]
        return [values[..., None]]


class ImageStages:
    """Builds the stages for elements that are images, or `(images, info)` if `with_info`."""

    def __init__(self, frames: FrameReader, order: Order, with_info: bool) -> None:
        self._frames, self._order, self._with_info = frames, order, with_info
        self._needs_channel = len(frames.shape) < _IMAGE_RANK
        self._shape = frames.shape + (1,) * self._needs_channel

    def column(self) -> FieldColumn:
        """Returns the column of images, which adds a channel axis if they lack one."""
        return (_ChannelColumn if self._needs_channel else FieldColumn)(self._frames)

    def resized_clips(self, resizer: Resizer, ranges: Ranges | None) -> ResizedClips | None:
        """Returns a column that resizes each frame of overlapping samples once, where one can.

        A resized frame may take no more of the cache than a stored one, for which it is budgeted.
        """
        frames = self._frames
        if not (resizer.is_plain_bilinear and self._is_in_front(resizer)):
            return None
        height, width = frames.cell_shape(0)[:2]
        grows = math.prod(resizer.size) * _FLOAT.itemsize > height * width * frames.dtype.itemsize
        if grows or resizer.size == (height, width):
            return None
        return ResizedClips(frames, resizer.size, _rescale(ranges))

    def check_resize(self, resizer: Resizer, axes_given: bool) -> None:
        shape, frame_axis = self._shape, self._frames.field.stack_axis
        if not axes_given and (len(shape) > _IMAGE_RANK + 1 or frame_axis != -1):
            raise ValueError(
                f"resize_axes is needed: samples have shape {shape} and frame_axis is {frame_axis}"
            )
        axes = resizer.axes_in(len(shape))
        if any(size is None and axis not in axes for axis, size in enumerate(shape)):
            self._frames.require_one_shape(
                "Resizing evens out only the resize_axes; load these apart."
            )

    def read(
        self,
        reader: ArrayReader,
        fingerprint: Fingerprint,
        repeats: int,
        resizer: Resizer | None,
        ranges: Ranges | None,
    ) -> tf.data.Dataset:
        """Returns the batches as a dataset. With a `resizer`, they are resized and normalised."""
        order, threads = self._order, reader.resources.limits.thread_count
        seed = resizer.seed if resizer and order.seed is None else order.seed
        is_random = resizer is not None and resizer.method == "random_crop"
        reading = Reading(reader, Collator(reader.structure), threads)
        if resizer and self._crops_while_reading(resizer):
            shape = resizer.size + self._shape[2:]
            crops = CroppingReader(reader, self._frames, shape, _rescale(ranges), 2 * threads)
            salt = functools.partial(crop_salt, seed=seed) if is_random else None
            reading, resizer = Reading(crops, Collator(crops.structure), threads, salt), None
        plan = Plan(fingerprint, order, reader.size, repeats, reading)
        if resizer is None:
            return plan_dataset(plan)

        # Samples of several sizes can only be batched once they are resized.
        singly = None in self._shape or order.batch_size is None

        def prepare(images: tf.Tensor, key: tf.Tensor | None) -> tf.Tensor:
            images = resizer(images[None], key)[0] if singly else resizer(images, key)
            return rescale(images, *ranges) if ranges else images

        def resized(dataset: tf.data.Dataset) -> tf.data.Dataset:
            keys = (seed, Stream.FRAME_CROP) if is_random else None
            dataset = self._map_images(dataset, prepare, keys, threads)
            if singly and order.batch_size is not None:
                return dataset.batch(order.batch_size, drop_remainder=bool(order.drop_remainder))
            return dataset

        return plan_dataset(plan, resized, stage_batches=singly)

    def _is_in_front(self, resizer: Resizer) -> bool:
        return self._frames.images_in_front and resizer.axes_in(len(self._shape)) == [0, 1]

    def _crops_while_reading(self, resizer: Resizer) -> bool:
        """Says whether reading only the crops pays, and misses no value that is out of range."""
        frames, conversion = self._frames, self._frames.conversion
        pairs = zip(resizer.size, self._shape, strict=False)
        return (
            resizer.method in ("center_crop", "random_crop")
            and self._is_in_front(resizer)
            and all(extent and size <= extent for size, extent in pairs)
            and frames.sample_bytes // frames.field.frame_count >= _MIN_FRAME_BYTES_TO_CROP
            and not (isinstance(conversion, Rescale) and conversion.must_check(frames.dtype))
        )

    def augment(
        self, dataset: tf.data.Dataset, function: Callable[[Any], Any], threads: int
    ) -> tf.data.Dataset:
        seed = keras_layers.own_seed(function) if self._order.seed is None else self._order.seed
        # A plain function may call Python code that is not safe in threads.
        return self._map_images(
            dataset,
            lambda images, key: keras_layers.call_keyed(function, images, key, "The augmentation"),
            (seed, Stream.FRAME_AUGMENT),
            threads if keras_layers.is_keras(function) else None,
        )

    def _map_images(
        self,
        dataset: tf.data.Dataset,
        function: Callable[[tf.Tensor, Any], Any],
        keys: tuple[int | None, int] | None,
        threads: int | None,
    ) -> tf.data.Dataset:
        """Apply `function(images, key)`. `keys` is a seed and a stream, or None for no key."""
        batching = stated_batching(dataset)

        @plain_function
        def apply(element: Any, key: tf.Tensor | None) -> Any:
            if self._with_info:
                return function(element[0], key), element[1]
            return function(element, key)

        if keys is None:
            step = plain_function(
                lambda *parts: apply(parts if self._with_info else parts[0], None)
            )
        else:
            dataset = with_random_keys(dataset, keys[0], (keys[1], self._order.shard_index))
            step = apply
        mapped = dataset.map(step, num_parallel_calls=threads)
        return lineage.annotate(mapped, batching) if batching else mapped
