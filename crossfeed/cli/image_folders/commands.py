"""The part of `inspect`, `preview`, `verify` and `bench` for folders of images."""

import collections
import os
import warnings
from collections.abc import Iterator

import numpy as np

from crossfeed.cli import calls
from crossfeed.cli.commands import inspect, preview, verify
from crossfeed.cli.commands.bench import Storage
from crossfeed.cli.data import Data, Report
from crossfeed.cli.image_folders.survey import PROBED, Survey, content_of, decoded, survey
from crossfeed.cli.images import ImageInfo, image_format
from crossfeed.cli.terminal import RefusalError, counted
from crossfeed.errors import DamageError, DataWarning
from crossfeed.loaders.arrays.reading.encoded_images import ImageError, opened
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.images.class_folders.decoding import Decoder, at_depth
from crossfeed.loaders.limits import Limits


class _Checker(verify.Checker):
    def __init__(self, data: Data) -> None:
        super().__init__(data)
        if data.wanted:
            raise RefusalError("An image is checked as a whole, so --key does not apply.")

    def __str__(self) -> str:
        return f"{counted(self.count, 'image')} decoded"

    def problems(self, source: SourceFile, advance: verify.Advance) -> Iterator[str]:
        content = content_of(source)
        decoded(source, content, Decoder())
        self.count += 1
        if image_format(content) != "PNG":
            self.unchecked += 1
            return
        try:
            with opened(content, Limits().item_bytes, ("PNG",)) as image:
                image.verify()  # Decoding passes over the CRCs of the pixels.
        except ImageError as error:
            yield f"It decodes, but is damaged: {error}."


class ImageData(Data):
    checker = _Checker

    def report(self) -> Report:
        seen = survey(self)
        paths = seen.found.paths
        counts = np.bincount(seen.found.labels, None, len(seen.found.classes))
        suffixes = collections.Counter(os.path.splitext(path)[1][1:].upper() for path in paths)
        formats = " and ".join(dict.fromkeys(name.replace("JPG", "JPEG") for name in suffixes))
        images = ImageInfo(formats, seen.size, seen.channels, seen.dtype)._asdict()
        keys = [
            ("image", (*(seen.size or (None, None)), seen.channels), seen.dtype, images),
            ("label", (), "int64", None),
        ]
        return {
            "keys": [
                dict(zip(("key", "sample_shape", "dtype", "images"), key, strict=True))
                | {"samples": len(paths)}
                for key in keys
            ],
            "classes": dict(zip(seen.found.classes, counts.tolist(), strict=True)),
            "differences": [],
            "problems": seen.damaged,
            "notes": list(self._notes(seen)),
            "call": calls.program(seen.call()),
            "loaded": paths,
        }

    def _notes(self, seen: Survey) -> Iterator[str]:
        if seen.folder != self.paths[0]:
            yield (
                f"The folder holds splits, and this is {seen.folder!r}. Open the others with "
                "classes=source.classes."
            )
        if len(seen.found.paths) > PROBED:
            yield f"The sizes and types are those of {PROBED} images. `crossfeed verify` reads all."
        if seen.size is None:
            yield "The images differ in size, so the call resizes. crop=True keeps proportions."

    def row(self, key: Report) -> dict[str, str]:
        return {"key": key["key"], "samples": f"{key['samples']:,}", **inspect.shape_and_type(key)}

    def samples(self, request: preview.Request) -> tuple[list[str], preview.Samples]:
        seen = survey(self)
        return ["image", "label"], _samples(seen, request)

    def workload(self) -> tuple[calls.Call, Storage]:
        seen = survey(self)
        count = len(seen.found.paths)
        return seen.call(), Storage(format=self.format.name, samples=count)

    @staticmethod
    def cpu_bottleneck(storage: Storage, busy: str) -> tuple[str, str]:
        return f"Decoding images: {busy}.", "Use more CPUs, or store the images smaller."


def _samples(seen: Survey, request: preview.Request) -> preview.Samples:
    found = seen.found
    decoder = Decoder(None if seen.size else seen.call_size, channels=seen.channels)
    is_random = request.seed is not None
    for number in request.numbers(len(found.paths)) if is_random else seen.spread(request.count):
        file = seen.file(number)
        try:
            pixels = decoded(file, content_of(file), decoder)
        except DamageError as error:
            warnings.warn(str(error), DataWarning, stacklevel=2)
        else:
            yield (
                number,
                [at_depth(pixels, np.dtype(seen.dtype)), found.classes[found.labels[number]]],
            )
