"""Decode ordinary JPEG and PNG files in one call of imagecodecs, which releases the GIL.

Pillow parses headers in Python, which for a small image takes as long as decoding it. The pixels
are the same. Whatever is unusual or at fault is left to Pillow, which names the cause.
"""

import struct

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from crossfeed.loaders.arrays.reading.encoded_images import png_may_have_exif

_MAX_PIXELS = 2**24  # Well below the count at which Pillow suspects a decompression bomb.
_PNG_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_PNG_HEADER = struct.Struct(">IIBB")  # The width, height, bits and kind.
_PNG_CHANNELS = {0: 1, 2: 3, 6: 3}  # Of the kinds grey, RGB and RGBA, without alpha.
_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
_JPEG_SEGMENT, _JPEG_FRAME = struct.Struct(">HH"), struct.Struct(">BHHB")
_HUFFMAN_FRAMES, _EXIF_OR_XMP, _SCAN = (0xFFC0, 0xFFC1, 0xFFC2), 0xFFE1, 0xFFDA

Header = tuple[int, int, int]
"""The height, the width and the channels."""


def plain_pixels(
    data: bytes, size: tuple[int, int] | None, channels: int, most_pixels: int
) -> NDArray[np.uint8] | None:
    """Returns an image that needs no turning, resizing or mixing of colours, or else None."""
    try:
        is_png = data.startswith(_PNG_START)
        if not (header := _png_header(data) if is_png else _jpeg_header(data)):
            return None
        height, width, stored = header
        fits = 0 < height * width <= min(most_pixels, _MAX_PIXELS)
        if not (fits and stored in (1, channels) and size in (None, (height, width))):
            return None
        decode = imagecodecs.spng_decode if is_png else imagecodecs.jpeg8_decode
        pixels: NDArray[np.uint8] = decode(data).reshape(height, width, -1)[..., :stored]
    except (ImportError, RuntimeError, ValueError, struct.error):
        return None
    return pixels if stored == channels else pixels.repeat(channels, 2)


def _png_header(data: bytes) -> Header | None:
    width, height, bits, kind = _PNG_HEADER.unpack_from(data, len(_PNG_START))
    if bits != 8 or kind not in _PNG_CHANNELS or png_may_have_exif(data):
        return None
    return height, width, _PNG_CHANNELS[kind]


def _jpeg_header(data: bytes) -> Header | None:
    # libjpeg would fill the rest of a truncated image with grey.
    if not (data.startswith(_JPEG_START) and data.endswith(_JPEG_END)):
        return None
    offset, header = len(_JPEG_START), None
    while True:
        marker, length = _JPEG_SEGMENT.unpack_from(data, offset)
        if marker == _SCAN:
            return header
        if marker == _EXIF_OR_XMP or marker < _HUFFMAN_FRAMES[0]:
            return None
        if marker in _HUFFMAN_FRAMES:
            bits, height, width, channels = _JPEG_FRAME.unpack_from(data, offset + 4)
            header = (height, width, channels) if bits == 8 else None
        offset += 2 + length
