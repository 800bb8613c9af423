"""Decode images to (height, width, channels) arrays of uint8 or uint16, without TensorFlow."""

import contextlib
import io
import struct
from collections.abc import Iterator
from typing import Any, Literal

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

_JPEG_AND_PNG = ("JPEG", "PNG")
_FAULTS = (EOFError, OSError, RuntimeError, SyntaxError, ValueError, struct.error)
_ORIENTATION, SIDEWAYS = 0x0112, (5, 6, 7, 8)
_TIFF_BITS, _TIFF_PHOTOMETRIC, _TIFF_PLANAR = 258, 262, 284
_PNG_DEPTH_BYTE = 24
_PNG_KIND_BYTE, _PNG_WITH_PALETTE = 25, b"\x03"
MAX_BYTES_PER_PIXEL = 8
_PLAIN_MODES = ("L", "LA", "RGB", "RGBA")


class ImageError(Exception):
    """The bytes are not an image that can be decoded."""


def decode_image(
    data: bytes,
    channels: int | Literal["index"] | None,
    most_bytes: int,
    formats: tuple[str, ...] = _JPEG_AND_PNG,
    upright: bool = False,
) -> NDArray[Any]:
    """Decode an image in one of Pillow's `formats`, and turn it as its EXIF says if `upright`.

    `channels` is 1 or 3 to convert it and drop alpha, or None to keep what it has. A 16-bit grey
    TIFF or PGM keeps its one channel in any case. "index" gives the one number that each pixel
    stores, such as its place in a palette.
    """
    with opened(data, most_bytes, formats) as image:
        orientation = orientation_of(image, data) if upright else 1
        pixels = _indices(image, data) if channels == "index" else _pixels(image, data, channels)
        return turned(pixels, orientation)


def has_palette(data: bytes) -> bool:
    """Says whether this is a PNG whose pixels are indices into a palette."""
    return data[1:4] == b"PNG" and data[_PNG_KIND_BYTE : _PNG_KIND_BYTE + 1] == _PNG_WITH_PALETTE


def image_shape(
    data: bytes, most_bytes: int, formats: tuple[str, ...] = _JPEG_AND_PNG, upright: bool = False
) -> tuple[int, int, int]:
    """Read the height and width from an image's header, and 1 if it is grey or 3 if it is not."""
    with opened(data, most_bytes, formats) as image:
        sideways = upright and orientation_of(image, data) in SIDEWAYS
        height, width = image.size if sideways else image.size[::-1]
        grey = image.mode in ("1", "L", "LA", "I", "F") or image.mode.startswith("I;16")
        return height, width, 1 if grey else 3


@contextlib.contextmanager
def opened(data: bytes, most_bytes: int, formats: tuple[str, ...]) -> Iterator[Image.Image]:
    """Reads an image's header. Any fault, also in decoding it, becomes an `ImageError`."""
    try:
        with Image.open(io.BytesIO(data), formats=formats) as image:
            if image.width * image.height * MAX_BYTES_PER_PIXEL > most_bytes:
                raise ImageError(f"it declares {image.size} pixels, more than item_bytes allows")
            yield image
    except UnidentifiedImageError:
        if formats == _JPEG_AND_PNG:
            raise ImageError("it is neither JPEG nor PNG") from None
        raise ImageError(f"it is none of {', '.join(formats)}") from None
    except (*_FAULTS, Image.DecompressionBombError) as error:
        raise ImageError(str(error)) from error


def _pixels(image: Image.Image, data: bytes, channels: int | None) -> NDArray[Any]:
    deep = deep_pixels(image, data, channels)
    return np.atleast_3d(np.asarray(converted(image, channels))) if deep is None else deep


def deep_pixels(image: Image.Image, data: bytes, channels: int | None) -> NDArray[Any] | None:
    """Decodes an image of more than 8 bits as uint16, and returns None for any other."""
    tags = getattr(image, "tag_v2", {})
    bits = tags.get(_TIFF_BITS, (0,))[0]
    # Pillow would cut 16-bit colour to 8 bits.
    if image.format == "PNG" and data[_PNG_DEPTH_BYTE] == 16:
        return _with_channels(np.atleast_3d(imagecodecs.png_decode(data)), channels)
    if bits == 16 and image.mode in ("RGB", "RGBA"):
        pixels = imagecodecs.tiff_decode(data)
        if tags.get(_TIFF_PLANAR) == 2:
            pixels = np.moveaxis(pixels, 0, -1)
        return _with_channels(turned(pixels, tags.get(_ORIENTATION, 1)), channels)
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        grey = np.asarray(image).astype(np.uint16)[..., None]
        if bits == 12:
            grey = np.rint(grey * (65535 / 4095)).astype(np.uint16)
        # Pillow inverts a TIFF whose zero is white only up to 8 bits.
        return ~grey if tags.get(_TIFF_PHOTOMETRIC) == 0 else grey
    if image.mode in ("I", "F"):
        raise ImageError("its signed or 32-bit pixels have no known range")
    return None


def converted(image: Image.Image, channels: int | None) -> Image.Image:
    """Converts an image of up to 8 bits to grey or RGB, with alpha only if `channels` is None."""
    if image.mode == "P" and channels:  # Pillow warns if it must drop a palette's alpha itself.
        image = image.convert("RGBA")
    mode = _mode(image, channels)
    return image if image.mode == mode else image.convert(mode)


def _indices(image: Image.Image, data: bytes) -> NDArray[Any]:
    if len(image.getbands()) > 1:
        raise ImageError(f"it is {image.mode}, and so has no indices")
    if image.mode == "P":
        return np.atleast_3d(np.asarray(image))
    grey = _pixels(image, data, None)[..., :1]
    # Pillow stretches a grey PNG of fewer than 8 bits to 255.
    depth = data[_PNG_DEPTH_BYTE] if image.format == "PNG" else 8
    return grey // np.uint8(255 // (2**depth - 1)) if depth < 8 else grey


def _mode(image: Image.Image, channels: int | None) -> str:
    if channels is not None:
        return "RGB" if channels == 3 else "L"
    if image.mode in _PLAIN_MODES:
        return image.mode
    return "L" if image.mode == "1" else "RGBA" if image.has_transparency_data else "RGB"


def _with_channels(pixels: NDArray[Any], channels: int | None) -> NDArray[Any]:
    if channels is None:
        return pixels
    colour = pixels[..., :3] if pixels.shape[-1] >= 3 else pixels[..., [0, 0, 0]]
    if channels == 3:
        return colour
    return np.atleast_3d(np.rint(colour @ [0.299, 0.587, 0.114]).astype(pixels.dtype))


def orientation_of(image: Image.Image, data: bytes) -> object:
    """Returns the EXIF orientation that is still to be applied, which is 1 for none."""
    if image.format == "TIFF":  # These are turned as they are decoded.
        return 1
    if image.format == "PNG":  # Its EXIF may follow its pixels, which must then be decoded first.
        if not png_may_have_exif(data):
            return 1
        image.load()
    try:
        return image.getexif().get(_ORIENTATION, 1)
    except (SyntaxError, struct.error):  # Pillow passes over unreadable EXIF only in a JPEG.
        return 1


def png_may_have_exif(data: bytes) -> bool:
    return b"eXIf" in data or b"Raw profile type exif" in data


def turned(pixels: NDArray[Any], orientation: object) -> NDArray[Any]:
    if orientation in SIDEWAYS:
        pixels = pixels.swapaxes(0, 1)
    down = -1 if orientation in (3, 4, 7, 8) else 1
    across = -1 if orientation in (2, 3, 6, 7) else 1
    return pixels[::down, ::across]
