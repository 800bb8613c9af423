"""Find the classes of a folder of images, and look at some images to choose the call."""

import posixpath
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import NDArray

from crossfeed.cli import calls
from crossfeed.cli.data import Data, split_of
from crossfeed.cli.terminal import RefusalError
from crossfeed.errors import DamageError, DataError, report_all
from crossfeed.loaders.arrays.reading.encoded_images import ImageError, image_shape
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.files.local import OpenFiles
from crossfeed.loaders.images.class_folders.decoding import Decoder
from crossfeed.loaders.images.class_folders.finding import FoundImages, find_images
from crossfeed.loaders.images.pixels import known_formats, undecodable
from crossfeed.loaders.limits import Limits

PROBED = 100
_USUAL_SIDE = 224
_THUMBNAIL = Decoder((8, 8))


class Probe(NamedTuple):
    size: tuple[int, int]
    channels: int
    dtype: str


@dataclass(frozen=True)
class Survey:
    folder: str
    found: FoundImages
    probes: list[Probe] = field(default_factory=list)
    damaged: list[str] = field(default_factory=list)

    @property
    def size(self) -> tuple[int, int] | None:
        """The size of the probed images, or None if they differ."""
        sizes = {each.size for each in self.probes}
        return sizes.pop() if len(sizes) == 1 else None

    @property
    def channels(self) -> int:
        return max(each.channels for each in self.probes)

    @property
    def dtype(self) -> str:
        return "uint16" if any(each.dtype == "uint16" for each in self.probes) else "uint8"

    @property
    def call_size(self) -> tuple[int, int]:
        """The images' own size, or else a usual one that is not above the largest image."""
        side = min(_USUAL_SIDE, max(max(each.size) for each in self.probes))
        return self.size or (side, side)

    def call(self) -> calls.Call:
        options: dict[str, Any] = {}
        # An image that was not probed may have another size.
        if self.size is None or len(self.found.paths) > PROBED:
            height, width = self.call_size
            options["size"] = height if height == width else (height, width)
        if self.channels == 1:
            options["channels"] = 1
        if self.dtype != "uint8":
            options["dtype"] = self.dtype
        if self.damaged:
            options["skip_damaged"] = True
        return calls.training_call("open_image_folder", [self.folder], **options)

    def spread(self, count: int) -> list[int]:
        """Returns evenly spaced samples, since the first ones are all of one class."""
        total = len(self.found.paths)
        return [number * total // min(count, total) for number in range(min(count, total))]

    def file(self, sample: int) -> SourceFile:
        return self.found.file(self.found.paths[sample], OpenFiles(1))


def survey(data: Data) -> Survey:
    """Surveys the folder, or its training split if it holds splits and not classes."""
    if data.wanted or data.axis != 0:
        raise RefusalError("A sample is an image and its label, so --key and --axis do not apply.")
    if len(data.paths) > 1:
        raise RefusalError("Give one folder, which has a subfolder of images for each class.")
    (folder,) = data.paths
    try:
        found = find_images(folder, OpenFiles())
    except DataError:
        top = posixpath.commonprefix([file.name for file in data.files]).rpartition("/")[0]
        places = (file.name[len(top) + 1 :].split("/") for file in data.files)
        training = {place[0] for place in places if place[2:] and split_of(place[0]) == "train"}
        if len(training) != 1:
            raise
        folder = posixpath.join(folder, training.pop())
        found = find_images(folder, OpenFiles())
    result = Survey(folder, found)
    for sample in result.spread(PROBED):
        try:
            result.probes.append(_probe(result.file(sample)))
        except DamageError as error:
            result.damaged.append(str(error))
    if not result.probes:
        raise report_all(result.damaged, "images")
    return result


def content_of(file: SourceFile) -> bytes:
    if (size := file.identity().size) > (limit := Limits().item_bytes):
        raise DataError(f"{file.name!r} has {size} bytes, past the limit of {limit}.")
    return bytes(file.read_bytes(0, size))


def decoded(file: SourceFile, content: bytes, decoder: Decoder) -> NDArray[Any]:
    try:
        return decoder(content, Limits().item_bytes)
    except ImageError as error:
        raise undecodable(repr(file.name), error) from error


def _probe(file: SourceFile) -> Probe:
    content = content_of(file)
    dtype = decoded(file, content, _THUMBNAIL).dtype
    height, width, channels = image_shape(content, Limits().item_bytes, known_formats(), True)
    return Probe((height, width), channels, dtype.name)
