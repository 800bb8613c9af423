"""`crossfeed convert`: write drafts, verify them, and only then give them their names."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from crossfeed.cli.drafts import drafts_beside
from crossfeed.cli.formats import Data, Format, format_by_name
from crossfeed.cli.frameworks import import_tensorflow
from crossfeed.cli.hdf5 import selection, writing
from crossfeed.cli.hdf5.contents import read_contents
from crossfeed.cli.hdf5.rechunk import Rechunking, rechunk
from crossfeed.cli.hdf5.to_tfrecord import to_tfrecord
from crossfeed.cli.terminal import RefusalError, counted, say, size_text
from crossfeed.cli.tfrecord.contents import read_records
from crossfeed.errors import DataError, listing, report_all
from crossfeed.loaders.hdf5.opening import opened
from crossfeed.loaders.progress import progress_bar
from crossfeed.loaders.tfrecord.names import shard_names
from crossfeed.loaders.tfrecord.writing.output import publish

_COMPRESSIONS = {"hdf5": writing.CODEC_NAMES, "tfrecord": ("none", "gzip", "zlib")}


@dataclass(frozen=True)
class Request:
    to: Format | None
    keys: Sequence[str]
    axis: int | None
    compression: str | None
    num_shards: int
    pad: bool
    overwrite: bool


@dataclass(frozen=True)
class _Plan:
    finals: dict[str, Path]
    """By the name of each draft."""
    write: Callable[[Path], list[str]]
    """Fills a folder with the drafts, and returns what to tell of them."""


def convert(data: Data, destination: str, request: Request) -> None:
    if "://" in destination:
        raise RefusalError("DST must be a local path.")
    target = Path(destination).expanduser()
    is_folder = destination.endswith(os.sep) or target.is_dir()
    to = request.to or format_by_name(target.name)
    if to is None and data.format == "hdf5" and (is_folder or not _is_one_file(data)):
        to = "hdf5"
    _check_request(data, to, request)
    if data.format == to:
        plan = _rechunked(data, target, is_folder, request)
    elif is_folder:
        raise RefusalError(f"{destination!r} is a folder. Give the name of a file.")
    else:
        plan = (_as_hdf5 if to == "hdf5" else _as_tfrecord)(data, target, request)
    _check_free(list(plan.finals.values()), data, request.overwrite)

    identities = [file.identity() for file in data.files]
    with drafts_beside(target) as folder:
        told = plan.write(folder)
        for file, identity in zip(data.files, identities, strict=True):
            if not file.is_still(identity):
                raise DataError(f"{file.name!r} changed meanwhile. Convert it once it is complete.")
        publish({folder / name: final for name, final in plan.finals.items()}, request.overwrite)
    size = size_text(sum(final.stat().st_size for final in plan.finals.values()))
    name = destination + f"@{request.num_shards}" * (request.num_shards > 1)
    say(f"Wrote and verified {name}: {counted(len(plan.finals), 'file')}, {size}", bold=True)
    for line in told:
        say(line)


def _check_request(data: Data, to: Format | None, request: Request) -> None:
    if to is None:
        raise RefusalError("End DST in .h5 or .tfrecord, or pass --to hdf5 or --to tfrecord.")
    if to == data.format == "tfrecord":
        raise RefusalError("SRC is TFRecord already. It can be converted to HDF5.")
    if request.compression not in (None, *_COMPRESSIONS[to]):
        raise RefusalError(f"For {to}, --compression is one of {listing(_COMPRESSIONS[to])}.")
    if request.num_shards > 1 and to != "tfrecord":
        raise RefusalError("--num-shards applies only when writing TFRecord.")
    if request.pad and data.format != "tfrecord":
        raise RefusalError("--pad applies only when reading TFRecord.")


def _check_free(finals: list[Path], data: Data, overwrite: bool) -> None:
    sources = {os.path.realpath(file.local_path) for file in data.files if file.local_path}
    for final in finals:
        if os.path.realpath(final) in sources:
            raise RefusalError(f"{str(final)!r} is part of SRC, which is only ever read.")
        if final.is_dir():
            raise RefusalError(f"{str(final)!r} is a folder. Give the name of a file.")
        if os.path.lexists(final) and not overwrite:
            raise RefusalError(f"{str(final)!r} exists. Pass --overwrite to replace it.")


def _is_one_file(data: Data) -> bool:
    return len(data.files) == 1 and not os.path.isdir(os.path.expanduser(data.paths[0]))


def _rechunked(data: Data, target: Path, is_folder: bool, request: Request) -> _Plan:
    names = [file.name for file in data.files]
    finals = [target]
    if is_folder or not _is_one_file(data):
        if not is_folder and format_by_name(target.name):
            raise RefusalError("Each file of SRC is rechunked by itself, so DST must be a folder.")
        top = os.path.abspath(os.path.expanduser(data.paths[0]))
        if not os.path.isdir(top):
            top = os.path.commonpath([os.path.dirname(name) for name in names])
        elif target.resolve().is_relative_to(Path(top).resolve()):
            raise RefusalError("DST lies in SRC, which would then hold every sample twice.")
        finals = [target / os.path.relpath(name, top) for name in names]
    moved = dict(zip(names, finals, strict=True))
    chosen = None
    if request.keys:
        contents = read_contents(data.files, request.axis)
        keys = [selection.find_key(contents, name) for name in request.keys]
        chosen = {member.name for key in keys for member in key.members}

    def write(folder: Path) -> list[str]:
        count = 0
        with progress_bar("Converting", 2 * data.size, "B", at_once=True) as bar:
            for number, file in enumerate(data.files):
                relink = _relinking(file.name, moved)
                options = Rechunking(chosen, request.axis, request.compression, relink, bar.update)
                count += rechunk(file, folder / str(number), options)
        return [f"Rechunked {counted(count, 'dataset')}, and kept everything else as it was."]

    return _Plan({str(number): final for number, final in enumerate(finals)}, write)


def _relinking(source: str, moved: dict[str, Path]) -> Callable[[str], str]:
    """A link leads to its target's copy if there is one, and else to the target."""

    def relink(link: str) -> str:
        old = os.path.normpath(os.path.join(os.path.dirname(source), link))
        if old not in moved and (os.path.isabs(link) or not os.path.exists(old)):
            return link
        start = os.path.realpath(moved[source].parent)
        return os.path.relpath(os.path.realpath(moved.get(old, old)), start)

    return relink


def _as_tfrecord(data: Data, target: Path, request: Request) -> _Plan:
    stem = target.name
    names = shard_names(stem, request.num_shards) if request.num_shards > 1 else [stem]
    named = "gzip" if stem.lower().endswith(".gz") else "none"
    compression = request.compression or named

    def write(folder: Path) -> list[str]:
        contents = read_contents(data.files, request.axis)
        if contents.unopened:
            raise report_all(contents.unopened)
        for file in data.files:
            with opened(file) as handle:
                writing.check_mark(handle, file.name)
        choice = selection.choose(data, contents, request.keys)
        if lacking := sorted({*contents.files} - {*choice.keys[0].files}):
            key = choice.keys[0].name
            raise RefusalError(f"{key!r} is not in {listing(lacking)}. Leave those out of SRC.")
        codec = None if compression == "none" else compression
        count = to_tfrecord(choice, folder / stem, codec, request.num_shards)
        told = [f"{counted(count, 'record')} of {listing(choice.names)}."]
        if choice.left_out and not request.keys:
            told.append(f"Left out, as they do not pair with those: {listing(choice.left_out)}.")
        return told + [f"Left out: {problem}" for problem in contents.problems if not request.keys]

    return _Plan({name: target.with_name(name) for name in names}, write)


def _as_hdf5(data: Data, target: Path, request: Request) -> _Plan:
    def write(folder: Path) -> list[str]:
        records = read_records(data)
        if records.damaged:
            raise report_all(records.damaged)
        if not records.features:
            raise RefusalError("The records are no Examples, or have no features to convert.")
        features = records.choose(request.keys or list(records.features))
        import_tensorflow()
        from crossfeed.cli.tfrecord.to_hdf5 import to_hdf5

        to_hdf5(records, features, folder / "draft", request.compression, request.pad)
        return [f"{counted(records.count, 'row')} of {listing([each.name for each in features])}."]

    return _Plan({"draft": target}, write)
