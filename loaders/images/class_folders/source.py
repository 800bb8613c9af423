"""`open_image_folder`: a folder of class folders as a `Source`, without TensorFlow."""

import collections
import functools
import math
import numbers
import os
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from crossfeed.loaders import arguments
from crossfeed.loaders.core.collate import Collator
from crossfeed.loaders.core.fingerprint import Call, Fingerprint, array_digest, digest
from crossfeed.loaders.core.ordering.order import Order, SampleIds
from crossfeed.loaders.core.plan import Reading
from crossfeed.loaders.core.provenance import Series, Spans
from crossfeed.loaders.core.source import Recipe, Source
from crossfeed.loaders.files.finding.find import Path, as_list
from crossfeed.loaders.files.local import OpenFiles
from crossfeed.loaders.files.options import Remote
from crossfeed.loaders.images.class_folders.decoding import Decoder
from crossfeed.loaders.images.class_folders.finding import FoundImages, find_images
from crossfeed.loaders.images.class_folders.reader import ImageReader, ReadOptions, Shape
from crossfeed.loaders.images.class_folders.walk import composed
from crossfeed.loaders.limits import Limits, checked_limits
from crossfeed.loaders.torch_keywords import translating_torch_keywords

_MAX_GROUP = 64  # Even a small sample may take long to decode.


@translating_torch_keywords
def open_image_folder(
    path: Path,
    *,
    classes: Sequence[str] | None = None,
    size: int | tuple[int, int] | None = None,
    crop: bool = False,
    channels: Literal[1, 3] = 3,
    dtype: DTypeLike | None = None,
    shapes: Literal["same", "pad", "ragged"] = "same",
    ignore: str | Sequence[str] = (),
    skip_damaged: bool = False,
    limits: Limits | None = None,
    remote: Remote | None = None,
) -> "ImageFolder":
    """Opens a folder of class folders as a source of `(image, label)`. It imports no framework.

    An image is uint8 of shape (height, width, channels), upright as its EXIF says. A label is
    int64. The source's `classes` lists the names.

        train = open_image_folder("pets/train", size=224)
        held_out = open_image_folder("pets/val", size=224, classes=train.classes)

    Args:
        path: A folder or its URL. Images may lie at any depth in each subfolder.
        classes: The names in the order of their labels. By default the subfolders, sorted as text.
            The folder may lack some, but one that is not listed raises `DataError`.
        size: Resize each image to this `(height, width)`, or to a square of this side.
        crop: Keep the proportions when resizing, and cut off the edges that do not fit. Otherwise
            images are stretched.
        channels: 3 converts to RGB, and 1 to grey. Alpha is dropped.
        dtype: "uint8" or "uint16". None is "uint8", with a warning if an image has more bits.
            "uint16" multiplies 8-bit values by 257.
        shapes: Without `size`, images of different sizes raise `DataError`, unless this is "pad" or
            "ragged".
        ignore: Patterns of files and folders to leave out at any depth, such as "*.txt" or
            "unsorted".
        skip_damaged: Warn of an image that cannot be decoded, and go on. The length of a pass is
            then unknown. A missing file or a failed request still raises.
        limits: `threads` decode, and up to `reads_in_flight` read while storage keeps them waiting.
            `item_bytes` bounds a file, and an image at 8 bytes a pixel.
        remote: Options for a URL.

    Raises:
        DataError: For an unfit layout here, and for an undecodable image when it is read.
        FileNotFoundError: If the folder is missing.
    """
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"path must be one folder, got {path!r}. Join several with concatenate.")
    arguments.choice("channels", arguments.integer("channels", channels), (1, 3))
    decoder = Decoder(_checked_size(size), arguments.flag("crop", crop), int(channels))
    depth = None if dtype is None else np.dtype(dtype).name
    if depth not in (None, "uint8", "uint16"):
        raise ValueError(f"dtype must be uint8 or uint16, got {depth}. For floats, use rescale.")
    arguments.choice("shapes", shapes, ("same", "pad", "ragged"))
    if crop and size is None:
        raise ValueError("crop=True says how to resize, so it needs a size.")
    if shapes != "same" and size is not None:
        raise ValueError(f"size= gives all images one shape, so leave out shapes={shapes!r}.")
    skips = arguments.flag("skip_damaged", skip_damaged)
    options = ReadOptions(decoder, depth, shapes, skips, checked_limits(limits))
    shape = decoder.size and (*decoder.size, decoder.channels)
    if shape and math.prod(shape) * np.dtype(depth or "uint8").itemsize > options.limits.item_bytes:
        raise ValueError(f"Images of shape {shape} exceed item_bytes. Pass a smaller size.")
    patterns = _texts("ignore", [ignore] if isinstance(ignore, str) else ignore)
    return _opened(as_list(path)[0], _checked_classes(classes), patterns, remote, options, shape)


def _opened(
    path: str,
    classes: Sequence[str] | None,
    ignore: Sequence[str],
    remote: Remote | None,
    options: ReadOptions,
    shape: Shape | None,
) -> "ImageFolder":
    found = find_images(path, OpenFiles(options.limits.open_files), classes, ignore, remote)
    again = partial(_opened, path, classes, ignore, remote, options, shape)
    return ImageFolder(found, options, shape, again if found.remote_files else None)


class ImageFolder(Source):
    """The source that `open_image_folder` returns. `classes` names each label."""

    def __init__(
        self,
        found: FoundImages,
        options: ReadOptions,
        shape: Shape | None,
        recipe: Recipe | None = None,
    ) -> None:
        self._reader = reader = ImageReader(found, options, shape)
        collator = Collator(reader.structure, options.shapes == "pad")
        reading = Reading(reader, collator, options.limits.thread_count, max_group=_MAX_GROUP)
        # With the listing in the recipe, no worker goes through a large folder again.
        super().__init__(reading, recipe or partial(ImageFolder, found, options, reader.typical))
        self._found, self._options = found, options

    @property
    def classes(self) -> list[str]:
        """The name of each class, in the order of their labels."""
        return list(self._found.classes)

    def _fingerprint(self, order: Order) -> Fingerprint:
        return self._whole_fingerprint

    @functools.cached_property
    def _whole_fingerprint(self) -> Fingerprint:
        found, options = self._found, self._options
        open_files = OpenFiles(options.limits.open_files)
        deciding = {
            "labels": array_digest(found.labels.astype("<i8")),
            "size": options.decoder.size,
            "crop": options.decoder.crop,
            "channels": options.decoder.channels == 1 and 1,
            "dtype": options.dtype == "uint16" and "uint16",
            "shapes": options.shapes != "same" and options.shapes,
            "skip_damaged": options.skip_damaged,
        }
        files = [found.file(path, open_files) for path in found.paths]
        return Fingerprint(files, (Call("image_folder", deciding),))

    def _outline(self) -> str:
        found = self._found
        return digest(repr(self.spec), found.labels.tobytes(), "\0".join(found.paths))

    def _locate(self, sample: int, leaf: int) -> str:
        return f"{'The label of ' * leaf}{self._found.paths[sample]!r}"

    def _describe(self, sample: int, salt: int) -> str:
        return f"sample {sample}, {self._found.paths[sample]!r}"

    def _spans(self, ids: SampleIds) -> list[Spans]:
        distinct, which = np.unique(ids, return_inverse=True)
        series = [Series(self._found.paths[sample], ()) for sample in distinct.tolist()]
        return [Spans.of_rows(series, [1] * len(series), which)]

    def _only(self, leaves: list[int]) -> Reading:
        if leaves != [1]:
            return super()._only(leaves)
        labels = self._reader.labels
        return Reading(labels, Collator(labels.structure), 1)


def _checked_size(size: Any) -> tuple[int, int] | None:
    if isinstance(size, numbers.Real):
        size = (arguments.integer("size", size, 1),) * 2
    return None if size is None else arguments.integer_pair("size", size, 1)


def _checked_classes(classes: Any) -> tuple[str, ...] | None:
    if classes is None:
        return None
    if isinstance(classes, set | frozenset | dict):
        raise TypeError("classes must be a list, as a name's place in it is its label.")
    names = tuple(map(composed, _texts("classes", classes)))
    if twice := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise ValueError(f"classes must name each class once, but repeats {twice[0]!r}.")
    return names


def _texts(name: str, given: Any) -> tuple[str, ...]:
    is_list = isinstance(given, Iterable) and not isinstance(given, str)
    texts = tuple(given) if is_list else (None,)
    if not all(isinstance(each, str) for each in texts):
        raise TypeError(f"{name} must be a list of strings, got {given!r}")
    return tuple(map(str, texts))
