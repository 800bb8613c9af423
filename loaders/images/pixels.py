"""Encoded images as float32 arrays of one shape, in [0, 1]. Needs no TensorFlow."""

import collections
import contextlib
import functools
import io
import math
import struct
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from crossfeed.errors import DataError, printable, report_all
from crossfeed.loaders.arrays.encoded_images import ImageError, decode_image
from crossfeed.loaders.core.order import SampleIds
from crossfeed.loaders.images.collection import Collection, Encoded, Split
from crossfeed.loaders.limits import Limits
from crossfeed.loaders.progress import progress_bar

# The last row cannot be decoded. It is listed to be reported, and not passed over as stray files.
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".apng", ".mpo", ".jif", ".pjpeg"),
    *(".heic", ".heif", ".jp2", ".j2k", ".jxl", ".tga", ".exr", ".dcm"),
)
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF")
_FAULTS = (
    *(EOFError, OSError, RuntimeError, SyntaxError, ValueError, struct.error),
    *(ImageError, Image.DecompressionBombError),
)
_ORIENTATION, _SIDEWAYS = 0x0112, (5, 6, 7, 8)
_TIFF_BITS, _TIFF_PHOTOMETRIC, _TIFF_PLANAR = 258, 262, 284
_PNG_DEPTH = slice(24, 25)
_BYTES_PER_PIXEL = 16  # Decoded, and again as floats.
_BATCH_IMAGES, _BATCH_BYTES, _HELD_ENCODED = 256, 2**24, 16

Shape = tuple[int, int, int]
Batch = tuple[NDArray[np.float32], NDArray[np.int64]]


def common_shape(
    collection: Collection, resolution: int | None, channels: int | None, limits: Limits
) -> Shape:
    """Headers are read only for as long as they could change the answer."""
    height, width, declared_channels = collection.declared_shape
    size = (resolution, resolution) if resolution else (height, width) if height and width else None
    if channels is None and declared_channels:
        channels = 1 if declared_channels < 3 else 3
    first: tuple[tuple[int, int], str] | None = None
    with contextlib.closing(_all_encoded(collection)) as images:  # type: ignore[type-var]
        while not (size and channels) and (encoded := next(images, None)):
            with _opened(encoded, limits) as image:
                sideways = collection.upright and _orientation(image, encoded.data) in _SIDEWAYS
                found = image.size if sideways else image.size[::-1]
                channels = channels or (None if _is_grey(image) else 3)
            first = first or (found, encoded.where)
            if not size and found != first[0]:
                raise ValueError(
                    f"The images vary in size: {first[1]} is {first[0]} and {encoded.where} is "
                    f"{found}. Pass a resolution."
                )
    return (*(size or (first[0] if first else (1, 1))), channels or 1)


def _all_encoded(collection: Collection) -> Iterator[Encoded]:
    total = sum(split.size for split in collection.splits.values())
    with progress_bar("Reading image sizes", total, "image") as bar:
        for split in collection.splits.values():
            for ids in _runs(split.size, _HELD_ENCODED):
                yield from split.read(ids)
                bar.update(len(ids))


@dataclass(frozen=True)
class Pixels:
    """One split, decoded on demand."""

    split: Split
    shape: Shape
    resizes: bool
    upright: bool
    limits: Limits

    def read(self, ids: SampleIds) -> Batch:
        images, labels = np.empty((len(ids), *self.shape), np.float32), np.empty(len(ids), np.int64)
        problems = []
        for rows in _runs(len(ids), _HELD_ENCODED):
            for row, encoded in zip(rows, self.split.read(ids[rows]), strict=True):
                try:
                    images[row], labels[row] = self._decoded(encoded), encoded.label
                except DataError as error:
                    problems.append(str(error))
        if problems:
            raise report_all(problems, "images")
        return images, labels

    @property
    def batch_size(self) -> int:
        return max(1, min(_BATCH_IMAGES, _BATCH_BYTES // (4 * math.prod(self.shape))))

    def batches(self) -> Iterator[Batch]:
        """All of the split in order, with one batch per thread under way."""
        threads = self.limits.thread_count
        pending: collections.deque[Future[Batch]] = collections.deque()
        with (
            ThreadPoolExecutor(threads) as pool,
            progress_bar("Decoding", self.split.size, "image") as bar,
        ):
            for ids in _runs(self.split.size, self.batch_size):
                pending.append(pool.submit(self.read, ids))
                if len(pending) > threads:
                    yield pending.popleft().result()
                bar.update(len(ids))
            while pending:
                yield pending.popleft().result()

    def _decoded(self, encoded: Encoded) -> NDArray[np.float32]:
        with _opened(encoded, self.limits) as image:
            orientation = _orientation(image, encoded.data) if self.upright else 1
            pixels = _turned(self._integers(image, encoded.data), orientation)
        white = np.float32(np.iinfo(pixels.dtype).max)
        if self.resizes and pixels.shape[:2] != self.shape[:2]:
            return np.asarray(np.clip(_square_resized(pixels, self.shape[0]) / white, 0, 1))
        if pixels.shape[:2] != self.shape[:2]:
            raise DataError(
                f"{encoded.where} is {pixels.shape[:2]} pixels, not {self.shape[:2]}. "
                "Pass a resolution."
            )
        return np.asarray(pixels / white, np.float32)

    def _integers(self, image: Image.Image, data: bytes) -> NDArray[Any]:
        """A grey result may have one channel where three are wanted. Alpha is dropped."""
        colour = self.shape[2] == 3
        if image.format == "PNG" and data[_PNG_DEPTH] == b"\x10":
            return decode_image(data, self.shape[2], self.limits.item_bytes)
        tags = getattr(image, "tag_v2", {})
        bits = tags.get(_TIFF_BITS, (0,))[0]
        if bits == 16 and image.mode in ("RGB", "RGBA"):
            return _deep_colour_tiff(data, tags, colour)
        if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
            grey = np.asarray(image).astype(np.uint16)[..., None]
            if bits == 12:
                grey = np.rint(grey * (65535 / 4095)).astype(np.uint16)
            # Pillow inverts a TIFF whose zero is white only up to 8 bits.
            return ~grey if tags.get(_TIFF_PHOTOMETRIC) == 0 else grey
        if image.mode in ("I", "F"):
            raise ImageError("its signed or 32-bit pixels have no known range")
        if image.mode == "P":
            image = image.convert("RGBA")
        return np.atleast_3d(np.asarray(image.convert("RGB" if colour else "L")))


def _deep_colour_tiff(data: bytes, tags: Any, colour: bool) -> NDArray[Any]:
    """Pillow would cut it to 8 bits."""
    pixels = imagecodecs.tiff_decode(data)
    if tags.get(_TIFF_PLANAR) == 2:
        pixels = np.moveaxis(pixels, 0, -1)
    pixels = _turned(pixels[..., :3], tags.get(_ORIENTATION, 1))
    return pixels if colour else np.rint(pixels @ [[0.299], [0.587], [0.114]]).astype(np.uint16)


@contextlib.contextmanager
def _opened(encoded: Encoded, limits: Limits) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(encoded.data), formats=_formats()) as image:
            if image.width * image.height * _BYTES_PER_PIXEL > limits.item_bytes:
                raise ImageError(f"it declares {image.size} pixels, more than item_bytes allows")
            yield image
    except _FAULTS as error:
        unknown = isinstance(error, UnidentifiedImageError)
        reason = f"it is none of {', '.join(_formats())}" if unknown else printable(error)
        message = f"{encoded.where} cannot be decoded: {reason}. Replace or remove it."
        raise DataError(message) from error


@functools.cache
def _formats() -> tuple[str, ...]:
    known = set(Image.registered_extensions().values())
    return tuple(name for name in _FORMATS if name in known)


def _orientation(image: Image.Image, data: bytes) -> object:
    if image.format == "TIFF":  # These are turned as they are decoded.
        return 1
    # A PNG's EXIF may follow its pixels, and Pillow decodes them all to look for it.
    if image.format == "PNG" and b"eXIf" not in data and b"Raw profile type exif" not in data:
        return 1
    return image.getexif().get(_ORIENTATION, 1)


def _turned(pixels: NDArray[Any], orientation: object) -> NDArray[Any]:
    if orientation in _SIDEWAYS:
        pixels = pixels.swapaxes(0, 1)
    down = -1 if orientation in (3, 4, 7, 8) else 1
    across = -1 if orientation in (2, 3, 6, 7) else 1
    return pixels[::down, ::across]


def _is_grey(image: Image.Image) -> bool:
    return image.mode in ("1", "L", "LA", "I", "F") or image.mode.startswith("I;16")


def _square_resized(pixels: NDArray[Any], resolution: int) -> NDArray[np.float32]:
    side = min(pixels.shape[:2])
    top, left = ((length - side) // 2 for length in pixels.shape[:2])
    square = pixels[top : top + side, left : left + side].astype(np.float32)
    weights = _area_weights(side, resolution)
    rows = (weights @ square.reshape(side, -1)).reshape(resolution, side, -1)
    return np.asarray(weights @ rows)


@functools.lru_cache(maxsize=16)
def _area_weights(side: int, resolution: int) -> NDArray[np.float32]:
    """The share of each new pixel that each old one covers. Pillow's box filter only rounds it."""
    old, new = np.arange(side + 1) * resolution, np.arange(resolution + 1)[:, None] * side
    overlap = np.minimum(old[1:], new[1:]) - np.maximum(old[:-1], new[:-1])
    return np.asarray(np.maximum(overlap, 0) / side, np.float32)


def _runs(total: int, step: int) -> Iterator[SampleIds]:
    return (np.arange(start, min(start + step, total)) for start in range(0, total, step))
