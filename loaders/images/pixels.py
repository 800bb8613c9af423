"""Turn encoded images into float32 arrays of one shape, in [0, 1], without TensorFlow."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from crossfeed.errors import DamageError, DataError, printable, report_all
from crossfeed.loaders.arrays.reading.encoded_images import ImageError, decode_image, image_shape
from crossfeed.loaders.core.ordering.order import SampleIds
from crossfeed.loaders.core.parallel import OrderedMap
from crossfeed.loaders.files.base import T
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
_BATCH_IMAGES, _BATCH_BYTES, _HELD_ENCODED = 256, 2**24, 16

Shape = tuple[int, int, int]
Batch = tuple[NDArray[np.float32], NDArray[np.int64]]


def common_shape(
    collection: Collection, resolution: int | None, channels: int | None, limits: Limits
) -> Shape:
    """Find the shape of all samples, reading headers only while they could change the answer."""
    height, width, declared_channels = collection.declared_shape
    size = (resolution, resolution) if resolution else (height, width) if height and width else None
    if channels is None and declared_channels:
        channels = 1 if declared_channels < 3 else 3
    first: tuple[tuple[int, int], str] | None = None
    with contextlib.closing(_all_encoded(collection)) as images:  # type: ignore[type-var]
        while not (size and channels) and (encoded := next(images, None)):
            shape = _read(image_shape, encoded, limits, upright=collection.upright)
            found, channels = shape[:2], channels or (3 if shape[2] == 3 else None)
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
    """Decodes the images of one split on demand."""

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
        """Yields all of the split in order, with one batch per thread under way."""
        threads, runs = self.limits.thread_count, _runs(self.split.size, self.batch_size)
        with (
            OrderedMap(self.read, runs, threads=threads, ahead=threads + 1) as batches,
            progress_bar("Decoding", self.split.size, "image") as bar,
        ):
            for batch in batches:
                bar.update(len(batch[1]))
                yield batch

    def _decoded(self, encoded: Encoded) -> NDArray[np.float32]:
        decode = functools.partial(decode_image, channels=self.shape[2])
        pixels = _read(decode, encoded, self.limits, self.upright)
        white = np.float32(np.iinfo(pixels.dtype).max)
        if self.resizes and pixels.shape[:2] != self.shape[:2]:
            return np.asarray(np.clip(_square_resized(pixels, self.shape[0]) / white, 0, 1))
        if pixels.shape[:2] != self.shape[:2]:
            raise DataError(
                f"{encoded.where} is {pixels.shape[:2]} pixels, not {self.shape[:2]}. "
                "Pass a resolution."
            )
        return np.asarray(pixels / white, np.float32)


def _read(decode: Callable[..., T], encoded: Encoded, limits: Limits, upright: bool) -> T:
    most_bytes = limits.item_bytes // 2  # An image is held as decoded, and again as floats.
    try:
        return decode(encoded.data, most_bytes=most_bytes, formats=known_formats(), upright=upright)
    except ImageError as error:
        raise undecodable(encoded.where, error) from error


def undecodable(where: str, error: ImageError) -> DamageError:
    return DamageError(f"{where} cannot be decoded: {printable(error)}. Replace or remove it.")


def checked_size(name: str, size: int, limits: Limits) -> int:
    if size > limits.item_bytes:
        raise DataError(f"{name!r} is larger than item_bytes={limits.item_bytes} allows.")
    return size


def file_content(path: str, limits: Limits) -> bytes:
    """Reads a whole file in four system calls. Each lets the GIL go, and `open` makes more."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            size = checked_size(path, os.fstat(descriptor).st_size, limits)
            data = os.read(descriptor, size)
            while len(data) < size and (more := os.read(descriptor, size - len(data))):
                data += more
            return data
        finally:
            os.close(descriptor)
    except OSError as error:
        raise DataError(
            f"{path!r} cannot be read: {error.strerror}. Restore it or its permissions."
        ) from error


@functools.cache
def known_formats() -> tuple[str, ...]:
    known = set(Image.registered_extensions().values())
    return tuple(name for name in _FORMATS if name in known)


def _square_resized(pixels: NDArray[Any], resolution: int) -> NDArray[np.float32]:
    side = min(pixels.shape[:2])
    top, left = ((length - side) // 2 for length in pixels.shape[:2])
    square = pixels[top : top + side, left : left + side].astype(np.float32)
    weights = _area_weights(side, resolution)
    rows = (weights @ square.reshape(side, -1)).reshape(resolution, side, -1)
    return np.asarray(weights @ rows)


@functools.lru_cache(maxsize=16)
def _area_weights(side: int, resolution: int) -> NDArray[np.float32]:
    """Compute the share of each new pixel that each old one covers, which Pillow would round."""
    old, new = np.arange(side + 1) * resolution, np.arange(resolution + 1)[:, None] * side
    overlap = np.minimum(old[1:], new[1:]) - np.maximum(old[:-1], new[:-1])
    return np.asarray(np.maximum(overlap, 0) / side, np.float32)


def _runs(total: int, step: int) -> Iterator[SampleIds]:
    return (np.arange(start, min(start + step, total)) for start in range(0, total, step))
