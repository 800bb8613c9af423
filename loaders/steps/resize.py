"""Resize, crop and pad on any two axes, with the results of the Keras layers."""

import math
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from crossfeed.loaders import arguments
from crossfeed.loaders.steps.base import sizes
from crossfeed.loaders.tfdata import stateless_random

METHODS = ("resize", "center_crop", "random_crop", "crop_or_pad")
_PAD_MODES = ("constant", "reflect", "symmetric")
_LAYERS = {"resize": "Resizing", "random_crop": "RandomCrop"}


class Resizer:
    """Brings two axes of each sample in a batch to `size`, as float32.

    `axes` count within one sample. `options` are those of the Keras layer, and for
    "crop_or_pad" also `mode` and `constant_values`. Messages call the axes `axes_name`.
    """

    def __init__(
        self,
        method: str,
        size: tuple[int, int],
        axes: tuple[int, int],
        options: Mapping[str, Any] | None = None,
        axes_name: str = "axes",
    ) -> None:
        self.method, self.size, self._axes, self._axes_name = method, size, axes, axes_name
        options = dict(options or {})
        is_bilinear = options in ({}, {"interpolation": "bilinear"})
        self.is_plain_bilinear = method == "resize" and is_bilinear
        if method == "crop_or_pad":
            self._mode = arguments.choice("mode", options.pop("mode", "constant"), _PAD_MODES)
            self._filler = float(options.pop("constant_values", None) or 0)
        # Keras's global data format and dtype policy must not change the batches.
        fixed = {"data_format": "channels_last", "dtype": "float32"}
        if options.get("data_format") not in (None, "channels_last"):
            raise ValueError(f"Choose the axes with {axes_name}, not with data_format.")
        layer = getattr(keras.layers, _LAYERS.get(method, "CenterCrop"))
        self._layer = layer(*self.size, **{**options, **fixed})  # This checks the options too.
        self.seed = options.get("seed")

    def axes_in(self, rank: int) -> list[int]:
        """Returns the two axes, counted from 0, in a sample of this rank."""
        axes = [axis % rank for axis in self._axes if -rank <= axis < rank]
        if len(set(axes)) != 2:
            raise ValueError(
                f"{self._axes_name} must be two different axes of a rank-{rank} sample, "
                f"got {self._axes}"
            )
        return axes

    def __call__(self, batch: tf.Tensor, key: tf.Tensor | None = None) -> tf.Tensor:
        """Resizes a batch. `key` seeds "random_crop", which crops each sample at its own place."""
        axes = [axis + 1 for axis in self.axes_in(batch.shape.rank - 1)]
        order = [0, *axes, *(axis for axis in range(1, batch.shape.rank) if axis not in axes)]
        moved = _transposed(batch, order)
        rest = sizes(moved)[3:]
        images = tf.reshape(moved, [*sizes(moved)[:3], math.prod(rest)])
        images = tf.cast(self._apply(images, key), tf.float32)
        result = tf.reshape(images, [sizes(moved)[0], *self.size, *rest])
        return _transposed(result, sorted(range(len(order)), key=order.__getitem__))

    def _apply(self, images: tf.Tensor, key: tf.Tensor | None) -> tf.Tensor:
        if self.method == "resize":
            return self._layer(tf.cast(images, tf.float32))
        if self.method == "crop_or_pad":
            return self._centre(self._padded(tf.cast(images, tf.float32)))
        # The layers' own crops go wrong on sizes that are only known when the graph runs.
        height, width = sizes(images)[1:3]
        fits = (height >= self.size[0]) & (width >= self.size[1])

        def crop() -> tf.Tensor:
            cropped = self._centre(images) if key is None else self._anywhere(images, key)
            return tf.cast(cropped, tf.float32)

        if isinstance(fits, bool):
            return crop() if fits else self._enlarged(images)
        return tf.cond(fits, crop, lambda: self._enlarged(images))

    def _centre(self, images: tf.Tensor) -> tf.Tensor:
        (height, width), (rows, columns) = sizes(images)[1:3], self.size
        top, left = (height - rows) // 2, (width - columns) // 2
        return images[:, top : top + rows, left : left + columns]

    def _anywhere(self, images: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
        count = sizes(images)[0]
        if images.shape[0] == 1:  # One slice is much quicker than two gathers.
            room = tf.cast(sizes(images)[1:3], tf.int64) - self.size + 1
            corner = stateless_random.integers([2], key, 2**62, tf.int64) % room
            return tf.slice(images, tf.pad(corner, [[1, 1]]), _int64([1, *self.size, -1]))
        for axis, axis_key in enumerate(tf.unstack(stateless_random.bits([2, 2], key)), 1):
            size = self.size[axis - 1]
            room = sizes(images)[axis] - size + 1
            starts = stateless_random.integers([count, 1], axis_key, room)
            images = tf.gather(images, starts + tf.range(size), axis=axis, batch_dims=1)
        return images

    def _enlarged(self, images: tf.Tensor) -> tf.Tensor:
        """Enlarges the middle of an image smaller than the crop, at the crop's aspect ratio."""
        (height, width), (rows, columns) = sizes(images)[1:3], self.size
        kept_rows = tf.clip_by_value(width * rows // columns, 1, height)
        kept_columns = tf.clip_by_value(height * columns // rows, 1, width)
        top, left = (height - kept_rows) // 2, (width - kept_columns) // 2
        if self.method == "random_crop":  # RandomCrop starts there too, but takes all that it can.
            kept_rows, kept_columns = rows, columns
        kept = images[:, top : top + kept_rows, left : left + kept_columns]
        return tf.image.resize(tf.cast(kept, tf.float32), self.size)

    def _padded(self, images: tf.Tensor) -> tf.Tensor:
        for axis, size in zip((1, 2), self.size, strict=True):
            have = sizes(images)[axis]
            before = tf.maximum(size - have, 0) // 2
            places = tf.range(tf.maximum(size, have)) - before
            if self._mode == "constant":
                widths = [[0, 0]] * 4
                widths[axis] = [before, tf.size(places) - have - before]
                images = tf.pad(images, widths, constant_values=self._filler)
                continue
            # `tf.pad` cannot mirror by more than the image's size.
            edge = int(self._mode == "symmetric")
            period = tf.maximum(2 * (have - 1 + edge), 1)
            places %= period
            images = tf.gather(
                images, tf.where(places < have, places, period - edge - places), axis=axis
            )
        return images


def _int64(numbers: list[int]) -> tf.Tensor:
    return tf.constant(numbers, tf.int64)


def _transposed(tensor: tf.Tensor, order: list[int]) -> tf.Tensor:
    return tensor if order == sorted(order) else tf.transpose(tensor, order)
