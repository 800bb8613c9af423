"""Decode JPEG and PNG bytes to (height, width, channels) arrays, without TensorFlow."""

import io
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

_PNG_DEPTH_BYTE = 24
_MAX_BYTES_PER_PIXEL = 8
_PLAIN_MODES = ("L", "LA", "RGB", "RGBA")


class ImageError(Exception):
    """Bytes are no image that can be decoded."""


def decode_image(data: bytes, channels: int | None, most_bytes: int) -> NDArray[Any]:
    """`channels` is 1 or 3 to convert, or None to keep what the image has."""
    try:
        with Image.open(io.BytesIO(data), formats=("JPEG", "PNG")) as image:
            if image.width * image.height * _MAX_BYTES_PER_PIXEL > most_bytes:
                raise ImageError(f"it declares {image.size} pixels, more than item_bytes allows")
            if image.format == "PNG" and data[_PNG_DEPTH_BYTE] == 16:
                return _deep_png(data, channels)
            return np.atleast_3d(np.asarray(image.convert(_mode(image, channels))))
    except UnidentifiedImageError:
        raise ImageError("it is neither JPEG nor PNG") from None
    except (OSError, RuntimeError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ImageError(str(error)) from error


def _mode(image: Image.Image, channels: int | None) -> str:
    if channels is not None:
        return "RGB" if channels == 3 else "L"
    if image.mode in _PLAIN_MODES:
        return image.mode
    return "L" if image.mode == "1" else "RGBA" if image.has_transparency_data else "RGB"


def _deep_png(data: bytes, channels: int | None) -> NDArray[Any]:
    """Pillow would cut 16-bit colour to 8 bits."""
    pixels = np.atleast_3d(imagecodecs.png_decode(data))
    if channels is None:
        return pixels
    colour = pixels[..., :3] if pixels.shape[-1] >= 3 else pixels[..., [0, 0, 0]]
    if channels == 3:
        return colour
    return np.atleast_3d(np.rint(colour @ [0.299, 0.587, 0.114]).astype(pixels.dtype))
