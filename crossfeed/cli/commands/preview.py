"""`crossfeed preview`: the first samples, or random ones, as a labelled grid."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crossfeed.cli import images
from crossfeed.cli.commands import pictures
from crossfeed.cli.drafts import drafts_beside
from crossfeed.cli.formats import Data
from crossfeed.cli.frameworks import import_tensorflow
from crossfeed.cli.hdf5 import selection
from crossfeed.cli.hdf5.contents import read_contents
from crossfeed.cli.terminal import RefusalError, complain, counted, say
from crossfeed.cli.tfrecord.contents import read_records
from crossfeed.errors import listing, report_all
from crossfeed.loaders.arrays import dtypes
from crossfeed.loaders.arrays.encoded_images import ImageError, decode_image
from crossfeed.loaders.limits import Limits
from crossfeed.loaders.tfrecord.writing.output import publish

_ENDINGS = (".png", ".jpg", ".jpeg")
_MAX_LABELS = 2
_LABEL_WORDS = ("label", "class", "target", "digit")
_LONGEST_LABEL = 200

Samples = Iterator[tuple[int | None, list[Any]]]
"""Each sample's number, if known, and its values: the picture's first."""


@dataclass(frozen=True)
class Request:
    keys: Sequence[str]
    """The picture's, then the labels'."""
    axis: int | None
    count: int
    seed: int | None
    shape: tuple[int, ...] | None
    dtype: str


def preview(data: Data, output: Path, request: Request) -> None:
    if output.suffix.lower() not in _ENDINGS:
        raise RefusalError(f"The output must end in {listing(_ENDINGS)}, got {str(output)!r}.")
    names, samples = (_from_hdf5 if data.format == "hdf5" else _from_tfrecord)(data, request)
    tiles, described = [], set()
    for number, (value, *labels) in samples:
        sample = _as_array(value, names[0], request)
        if (arranged := pictures.as_frames(sample)) is None:
            raise _no_picture(names[0], f"{sample.dtype} of shape {sample.shape}")
        described.add(f"{sample.dtype} {sample.shape}")
        frames, remark = arranged
        told = ", ".join(filter(None, [*map(_label, labels), remark]))
        caption = told if number is None else f"#{number}: {told}" if told else f"#{number}"
        tiles.append(pictures.Tile(frames, caption))
    title = f"{names[0]}: {described.pop() if len(described) == 1 else 'of several shapes'}"
    title += f"; labels: {', '.join(names[1:])}" * (len(names) > 1)
    with drafts_beside(output) as folder:
        pictures.grid(tiles, title).save(folder / output.name)
        publish({folder / output.name: output}, overwrite=True)
    say(f"Wrote {output}: {counted(len(tiles), 'sample')} of {title}")


def _from_hdf5(data: Data, request: Request) -> tuple[list[str], Samples]:
    contents = read_contents(data.files, request.axis)
    if contents.unopened:
        complain("warning", report_all(contents.unopened))
    candidates = selection.loadable(contents)
    keys = list(selection.choose(data, contents, request.keys).keys)
    if not request.keys:
        shown = [key for key in candidates if key.images or _may_be_picture(key, request)]
        if not shown:
            raise _nothing_to_show({key.name: key.sample_shape for key in candidates})
        keys = shown[:1]
    if len(keys) == 1:
        others = selection.with_companions(keys[0], candidates)[1:]
        labels = {key.name: key for key in others if _is_label(key)}
        keys += [labels[name] for name in _best_labels(list(labels))]
    choice = selection.Choice(data, contents, keys)
    reader = choice.reader()
    count = min(request.count, reader.size)
    ids = np.arange(count)
    if request.seed is not None:
        ids = np.sort(np.random.default_rng(request.seed).choice(reader.size, count, replace=False))

    def samples() -> Samples:
        for number in ids.tolist():  # One at a time, since only a few frames of each are kept.
            (sample,) = selection.read_samples(reader, np.array([number]))
            yield number, [sample[name] for name in choice.names]

    return [key.name for key in keys], samples()


def _may_be_picture(key: Any, request: Request) -> bool:
    is_complex = key.convention == "MATLAB" and key.dtype.names == ("real", "imag")
    if request.shape:
        is_flat = len(key.sample_shape) < 2
        holds_many = dtypes.is_text(key.dtype) or key.dtype.hasobject
        return is_flat and (holds_many or key.sample_shape == (math.prod(request.shape),))
    is_number = key.dtype.kind in "biufc" or is_complex
    return is_number and pictures.arrangement(key.sample_shape) is not None


def _is_label(key: Any) -> bool:
    is_plain = dtypes.is_text(key.dtype) or key.dtype.kind in "biuf"
    return is_plain and not key.images and key.sample_shape in ((), (1,))


def _from_tfrecord(data: Data, request: Request) -> tuple[list[str], Samples]:
    records = read_records(data)
    if records.damaged:
        complain("warning", report_all(records.damaged))
    if not records.features:
        raise RefusalError("The records are no Examples, or have no features to show.")
    types = {each.name: each.type for each in records.choose(()) if each.type}
    names = [feature.name for feature in records.choose(request.keys)]
    if not request.keys:
        names = [name for name in types if _feature_may_be_picture(records.features[name], request)]
        if not names:
            raise _nothing_to_show({name: each.shape for name, each in types.items()})
        names = [max(names, key=lambda name: bool(records.features[name].images))]
    if len(names) == 1:
        sizes = {name: max(records.features[name].value_bytes, default=0) for name in types}
        short = [name for name in types if types[name].shape == () and sizes[name] < _LONGEST_LABEL]
        names += _best_labels([name for name in short if name != names[0]])
    import_tensorflow()
    from crossfeed import Loader, Ragged, load_tfrecord

    dataset = load_tfrecord(
        data.paths,
        features=names,
        shuffle=request.seed is not None,
        seed=request.seed,
        skip_damaged=bool(records.damaged),
    )

    def samples() -> Samples:
        for number, sample in enumerate(Loader(dataset.take(request.count), "numpy")):
            values = [sample[name] for name in names]
            if isinstance(values[0], Ragged):
                raise _no_picture(names[0], "rows of different lengths")
            yield number if request.seed is None else None, values

    return names, samples()


def _feature_may_be_picture(feature: Any, request: Request) -> bool:
    dtype, shape = feature.type[:2]
    if feature.images or not request.shape:
        return bool(feature.images) or (dtype != "string" and bool(pictures.arrangement(shape)))
    if dtype == "string":
        return set(feature.value_bytes) == {_raw_bytes(request)}
    return bool(shape[-1:] == (math.prod(request.shape),))


def _raw_bytes(request: Request) -> int:
    return math.prod(request.shape or ()) * np.dtype(request.dtype).itemsize


def _best_labels(names: list[str]) -> list[str]:
    """Those that are called so; or else all, if they are few."""
    called = [name for name in names if any(word in name.lower() for word in _LABEL_WORDS)]
    return called[:_MAX_LABELS] or names * (len(names) <= _MAX_LABELS)


def _as_array(value: Any, name: str, request: Request) -> NDArray[Any]:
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
    if request.shape and len(data) == _raw_bytes(request):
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
        return value[:_LONGEST_LABEL].decode(errors="backslashreplace")
    if isinstance(value, np.ndarray):
        return " ".join(map(_label, value.flat[:_LONGEST_LABEL]))
    return f"{value:.7g}" if isinstance(value, float | np.floating) else str(value)


_HOW = (
    "For flat values or raw bytes give --shape, and for a dataset that is one picture --axis none"
)


def _no_picture(name: str, what: str) -> RefusalError:
    return RefusalError(f"A sample of {name!r} is no picture, but {what}. {_HOW}.")


def _nothing_to_show(shapes: dict[str, Any]) -> RefusalError:
    known = listing([f"{name!r} {shape}" for name, shape in shapes.items()], most=6) or "none"
    return RefusalError(f"No key holds pictures. The samples are: {known}. {_HOW}.")
