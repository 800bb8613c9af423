"""`crossfeed preview`: draw the first samples, or random ones, as a labelled grid."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import crossfeed as cf
from crossfeed.cli import images
from crossfeed.cli.commands import pictures
from crossfeed.cli.data import Data
from crossfeed.cli.overwriting import refuse_if_read
from crossfeed.cli.terminal import RefusalError, counted, say
from crossfeed.errors import listing
from crossfeed.loaders.arrays.reading.encoded_images import ImageError, decode_image
from crossfeed.loaders.files.atomic_write import atomic_write
from crossfeed.loaders.limits import Limits

_ENDINGS = (".png", ".jpg", ".jpeg")
_MAX_LABELS = 2
_LABEL_WORDS = ("label", "class", "target", "digit")
MAX_LABEL_BYTES = 200

Samples = Iterator[tuple[int | None, list[Any]]]  # Each number, if known, with its values.


@dataclass(frozen=True)
class Request:
    count: int
    seed: int | None
    shape: tuple[int, ...] | None
    dtype: str

    @property
    def raw_bytes(self) -> int:
        return math.prod(self.shape or ()) * np.dtype(self.dtype).itemsize

    def numbers(self, size: int) -> Sequence[int]:
        """Chooses which of `size` samples to show."""
        count = min(self.count, size)
        if self.seed is None:
            return range(count)
        return sorted(np.random.default_rng(self.seed).choice(size, count, replace=False).tolist())


def preview(data: Data, output: Path, request: Request) -> None:
    if output.suffix.lower() not in _ENDINGS:
        raise RefusalError(f"The output must end in {listing(_ENDINGS)}, got {str(output)!r}.")
    refuse_if_read([output], data)
    tiles, title = data.guarded(lambda sound: _tiles(sound, request))
    with atomic_write(output) as draft:
        pictures.grid(tiles, title).save(draft)
    say(f"Wrote {output}: {counted(len(tiles), 'sample')} of {title}")


def _tiles(data: Data, request: Request) -> tuple[list[pictures.Tile], str]:
    """Returns the grid's tiles and its title."""
    names, samples = data.samples(request)
    tiles, described = [], set()
    for number, (value, *labels) in samples:
        sample = _as_array(value, names[0], request)
        if (arranged := pictures.as_frames(sample)) is None:
            raise _no_picture(names[0], f"{sample.dtype} of shape {sample.shape}")
        described.add(f"{sample.dtype} {sample.shape}")
        frames, remark = arranged
        text = ", ".join(filter(None, [*map(_label, labels), remark]))
        caption = text if number is None else f"#{number}: {text}" if text else f"#{number}"
        tiles.append(pictures.Tile(frames, caption))
    if not tiles:
        raise RefusalError("None of the chosen samples can be read.")
    title = f"{names[0]}: {described.pop() if len(described) == 1 else 'of several shapes'}"
    title += f"; labels: {', '.join(names[1:])}" * (len(names) > 1)
    return tiles, title


def best_labels(names: list[str]) -> list[str]:
    """Chooses the keys that are named like labels, or else all of them if they are few."""
    called = [name for name in names if any(word in name.lower() for word in _LABEL_WORDS)]
    return called[:_MAX_LABELS] or names * (len(names) <= _MAX_LABELS)


def _as_array(value: Any, name: str, request: Request) -> NDArray[Any]:
    if isinstance(value, cf.Ragged):
        raise _no_picture(name, "rows of different lengths")
    if isinstance(value, dict):
        raise _no_picture(name, "a compound")
    sample = np.asarray(value, object if isinstance(value, bytes) else None)
    if sample.dtype == np.uint8 and sample.ndim == 1 and images.image_format(sample[:8].tobytes()):
        sample = np.asarray(sample.tobytes(), object)
    if sample.dtype == object:
        frames = [_from_bytes(bytes(each), name, request) for each in sample.flat]
        if len({frame.shape for frame in frames}) != 1:
            raise _no_picture(name, "no images, or images of several sizes")
        return np.stack(frames) if sample.ndim else frames[0]
    if request.shape is None:
        return sample
    if not sample.size or sample.size % math.prod(request.shape):
        raise RefusalError(f"A sample of {name!r} has {sample.size} values, unlike --shape.")
    frames_of_shape = sample.reshape(-1, *request.shape)
    return frames_of_shape[0] if len(frames_of_shape) == 1 else frames_of_shape


def _from_bytes(data: bytes, name: str, request: Request) -> NDArray[Any]:
    if request.shape and len(data) == request.raw_bytes:
        return np.frombuffer(data, request.dtype).reshape(request.shape)
    if not images.image_format(data):
        raise _no_picture(name, f"{len(data)} bytes that are neither JPEG nor PNG")
    try:
        return decode_image(data, 3, Limits().item_bytes)
    except ImageError as error:
        raise RefusalError(f"An image of {name!r} cannot be decoded: {error}.") from error


def _label(value: Any) -> str:
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    if isinstance(value, bytes):
        return value[:MAX_LABEL_BYTES].decode(errors="backslashreplace")
    if isinstance(value, np.ndarray):
        return " ".join(map(_label, value.flat[:MAX_LABEL_BYTES]))
    return f"{value:.7g}" if isinstance(value, float | np.floating) else str(value)


_HOW = (
    "For flat values or raw bytes give --shape, and for a dataset that is one picture --axis none"
)


def _no_picture(name: str, what: str) -> RefusalError:
    return RefusalError(f"A sample of {name!r} is no picture, but {what}. {_HOW}.")


def nothing_to_show(shapes: dict[str, Any]) -> RefusalError:
    known = listing([f"{name!r} {shape}" for name, shape in shapes.items()], most=6) or "none"
    return RefusalError(f"No key holds pictures. The samples are: {known}. {_HOW}.")
