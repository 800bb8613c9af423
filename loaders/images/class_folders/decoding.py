"""Decode the files of a folder to images of one type, and of one size if that is asked for."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from crossfeed.loaders.arrays.reading.encoded_images import (
    MAX_BYTES_PER_PIXEL,
    SIDEWAYS,
    converted,
    deep_pixels,
    opened,
    orientation_of,
    turned,
)
from crossfeed.loaders.images.class_folders.plain import plain_pixels
from crossfeed.loaders.images.pixels import known_formats

_WIDENING = 257  # 65,535 / 255


@dataclass(frozen=True)
class Decoder:
    """Turns a file's bytes into (height, width, channels). The fields are `open_image_folder`'s."""

    size: tuple[int, int] | None = None
    crop: bool = False
    channels: int = 3

    def __call__(self, data: bytes, most_bytes: int) -> NDArray[Any]:
        """Returns uint8 or uint16, as the file has it, or raises `ImageError`."""
        most_pixels = most_bytes // MAX_BYTES_PER_PIXEL
        if (plain := plain_pixels(data, self.size, self.channels, most_pixels)) is not None:
            return plain
        with opened(data, most_bytes, known_formats()) as image:
            orientation = orientation_of(image, data)
            if self.size:  # A JPEG is decoded at a half, a quarter or an eighth, if that is enough.
                image.draft(None, self.size if orientation in SIDEWAYS else self.size[::-1])
            if (deep := deep_pixels(image, data, self.channels)) is not None:
                return self._deep(turned(deep, orientation))
            image = converted(image, self.channels)
            if orientation != 1:
                image = Image.fromarray(turned(np.asarray(image), orientation))
            return np.atleast_3d(np.asarray(self._resized(image)))

    def _deep(self, pixels: NDArray[np.uint16]) -> NDArray[np.uint16]:
        if self.size:  # Pillow has no mode for 16-bit colour.
            planes = map(Image.fromarray, np.moveaxis(pixels, 2, 0).astype(np.float32))
            resized = [np.asarray(self._resized(plane)) for plane in planes]
            pixels = np.rint(np.stack(resized, 2)).astype(np.uint16)
        return pixels.repeat(self.channels // pixels.shape[2], 2)

    def _resized(self, image: Image.Image) -> Image.Image:
        if not self.size:
            return image
        if self.crop:
            return ImageOps.fit(image, self.size[::-1], Image.Resampling.BILINEAR)
        return image.resize(self.size[::-1], Image.Resampling.BILINEAR)


def at_depth(pixels: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Converts between uint8 and uint16, so that white stays white."""
    if pixels.dtype == dtype:
        return pixels
    if dtype == np.uint16:
        return np.asarray(pixels * np.uint16(_WIDENING))
    return np.asarray(np.rint(pixels / np.float32(_WIDENING)), np.uint8)
