"""Read and decode the numbered images of a folder."""

import contextlib
import math
import threading
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crossfeed.errors import DamageError, DataError, DataWarning, callers_level
from crossfeed.loaders.arrays.reading.encoded_images import ImageError
from crossfeed.loaders.core.buffers import BufferPool
from crossfeed.loaders.core.conversion import Scaling
from crossfeed.loaders.core.ordering.order import SampleIds
from crossfeed.loaders.core.reader import Leaf, LeafValues
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.files.io_pool import IOPool, Overlap
from crossfeed.loaders.images.class_folders.decoding import Decoder, at_depth
from crossfeed.loaders.images.class_folders.finding import FoundImages
from crossfeed.loaders.images.pixels import checked_size, file_content, undecodable
from crossfeed.loaders.limits import Limits

_PROBES = 8
_HELD_FILES = 32
_REMEDY = "Pass size= to resize them, or shapes='pad' or shapes='ragged'."

Shape = tuple[int, ...]


@dataclass(frozen=True)
class ReadOptions:
    """Holds the checked arguments of `open_image_folder` that say how images are read."""

    decoder: Decoder
    dtype: str | None
    shapes: str
    skip_damaged: bool
    limits: Limits


@dataclass(frozen=True)
class ClassTerms:
    """The `Terms` of a folder's labels, by which joining folders with other classes is refused."""

    folder: str
    classes: tuple[str, ...]
    are_scaled: bool = False
    remedy = "Open all folders with the same classes=."

    def after(self, scaling: Scaling) -> "ClassTerms":
        return replace(self, are_scaled=True)

    def categories(self) -> dict[int, str] | None:
        return None if self.are_scaled else dict(enumerate(self.classes))

    def column_names(self) -> None:
        return None

    def conflict(self, others: Sequence["ClassTerms"]) -> str | None:
        longest = max(self, *others, key=lambda terms: len(terms.classes))
        for own in (self, *others):
            for label, (name, other) in enumerate(zip(own.classes, longest.classes, strict=False)):
                if name != other:
                    here, there = own.folder, longest.folder
                    return f"{label} is {name!r} in {here!r}, but {other!r} in {there!r}"
        return None


class LabelReader:
    """A `SampleReader` of the labels alone, which opens no file."""

    may_skip, sample_bytes = False, 8

    def __init__(self, found: FoundImages) -> None:
        self._labels, self.size = found.labels, len(found.labels)
        terms, codes = ClassTerms(found.folder, found.classes), range(len(found.classes))
        self.structure = [Leaf(found.labels.dtype, (), terms=(terms,), codes=frozenset(codes))]

    def blocks(self) -> None:
        return None

    def read(self, ids: SampleIds) -> list[LeafValues]:
        return [self._labels[ids]]


class ImageReader:
    """A `SampleReader` of images and labels. `typical` is an image's shape, if that is known."""

    def __init__(self, found: FoundImages, options: ReadOptions, typical: Shape | None) -> None:
        self._found, self._options, limits = found, options, options.limits
        self.size, self.may_skip = len(found.paths), options.skip_damaged
        self._dtype = np.dtype(options.dtype or np.uint8)
        self._buffers = BufferPool(limits.thread_count + 4)
        self._fetching = Overlap(IOPool(limits.reads_in_flight))
        # Whichever thread first meets a 16-bit image takes this for good, and warns.
        self._unwarned = threading.Lock()
        self.typical = typical or self._probed_shape()
        shape = self.typical if options.shapes == "same" else (None, None, self.typical[2])
        self.labels = LabelReader(found)
        self.structure = Leaf(self._dtype, shape), *self.labels.structure
        self.sample_bytes = math.prod(self.typical) * self._dtype.itemsize

    def blocks(self) -> None:
        return None

    def read(self, ids: SampleIds) -> list[LeafValues]:
        varies, kept = self.structure[0].varies, list[int]()
        images: Any = [None] * len(ids)
        if not varies:
            images = self._buffers.empty((len(ids), *self.typical), self._dtype)
        for start in range(0, len(ids), _HELD_FILES):
            some = ids[start : start + _HELD_FILES].tolist()
            for sample, data in zip(some, self._contents(some), strict=True):
                try:
                    image = self._image(sample, data)
                except DamageError as error:
                    if not self.may_skip:
                        raise DamageError(f"{error} Or pass skip_damaged=True.") from error
                    warnings.warn(f"Skipped sample {sample}. {error}", DataWarning, stacklevel=2)
                    continue
                images[len(kept)] = image.copy() if varies else image
                kept.append(sample)
        return [images[: len(kept)], self._found.labels[kept]]

    def _contents(self, samples: list[int]) -> list[bytes]:
        """Reads files, many at once while storage keeps them waiting."""
        contents = [b""] * len(samples)

        def fetch(rows: slice) -> None:
            contents[rows] = map(self._content, samples[rows])

        self._fetching.run(fetch, len(samples), _HELD_FILES)
        return contents

    def _content(self, sample: int) -> bytes:
        path, limits = self._found.paths[sample], self._options.limits
        file = self._found.remote_files.get(path)
        if file is None:
            return file_content(path, limits)
        return file_content(file.local_path, limits) if file.local_path else _fetched(file, limits)

    def _decoded(self, sample: int, data: bytes) -> NDArray[Any]:
        try:
            return self._options.decoder(data, self._options.limits.item_bytes)
        except ImageError as error:
            raise undecodable(repr(self._found.paths[sample]), error) from error

    def _image(self, sample: int, data: bytes) -> NDArray[Any]:
        image, path = self._decoded(sample, data), self._found.paths[sample]
        if image.shape != self.typical and self._options.shapes == "same":
            raise DataError(
                f"The images vary in size: {path!r} is {image.shape[:2]}, and others are "
                f"{self.typical[:2]}. {_REMEDY}"
            )
        if image.itemsize > 1 and not self._options.dtype and self._unwarned.acquire(False):
            message = (
                f"{path!r} has 16 bits, and is scaled to 8. Pass dtype='uint16' to keep them, or "
                "dtype='uint8' to scale without this warning."
            )
            warnings.warn(message, DataWarning, stacklevel=callers_level())
        return at_depth(image, self._dtype)

    def _probed_shape(self) -> Shape:
        """Decodes a few images from all over the folder, so that most mixed sizes show at once."""
        spread = np.linspace(0, self.size - 1, min(self.size, _PROBES)).astype(int).tolist()
        shapes: dict[Shape, str] = {}
        for sample in spread:
            with contextlib.suppress(DamageError):  # It is reported when it is read.
                shape = self._decoded(sample, self._content(sample)).shape
                shapes.setdefault(shape, f"{self._found.paths[sample]!r} is {shape[:2]}")
        if len(shapes) > 1 and self._options.shapes == "same":
            first, second, *_ = shapes.values()
            raise DataError(f"The images vary in size: {first}, and {second}. {_REMEDY}")
        return max(shapes, key=math.prod) if shapes else self._first_sound_shape()

    def _first_sound_shape(self) -> Shape:
        for sample in range(self.size - 1 if self.may_skip else 0):
            with contextlib.suppress(DamageError):
                return self._decoded(sample, self._content(sample)).shape
        return self._decoded(self.size - 1, self._content(self.size - 1)).shape


def _fetched(file: SourceFile, limits: Limits) -> bytes:
    try:
        size = checked_size(file.name, file.identity().size, limits)
    except OSError as error:
        raise DataError(f"{error} Restore it, or open the folder again.") from None
    if size < 0:
        raise DataError(f"{file.name!r} has no known size. Pass remote=Remote(download=True).")
    return bytes(file.read_bytes(0, size))
