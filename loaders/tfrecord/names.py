"""Recognise TFRecord files, and find them by path or as a set of shards."""

import os
import re

from crossfeed.errors import DataError
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.files.finding import shards
from crossfeed.loaders.files.finding.find import Finder, Found, Paths, as_list
from crossfeed.loaders.files.finding.kinds import FileKind
from crossfeed.loaders.files.local import OpenFiles
from crossfeed.loaders.files.options import Remote
from crossfeed.loaders.tfrecord.compression import compression_of, content
from crossfeed.loaders.tfrecord.framing import BrokenStreamError, starts_with_frame

MAX_SHARDS = shards.MAX_SHARDS

_SHARD_SET = re.compile(r"(.*)@([0-9]{1,5})(\.[^/@]*)?", re.DOTALL)
_USUAL_NAME = re.compile(
    r"(\.(tfrecords?|tfrec|tfr|records?)(-[0-9]+)?|-[0-9]+-of-[0-9]+)(\.(gz|gzip|z|zz|zlib))?$",
    re.IGNORECASE,
)


def shard_names(stem: str, count: int, ending: str = "") -> list[str]:
    return [f"{stem}-{number:05d}-of-{count:05d}{ending}" for number in range(count)]


def has_usual_name(path: str) -> bool:
    return bool(_USUAL_NAME.search(path))


def find_record_files(paths: Paths, open_files: OpenFiles, remote: Remote | None) -> Found:
    finder = Finder(_TFRECORD, open_files, remote)
    for path in as_list(paths):
        shard_set = _SHARD_SET.fullmatch(path)
        if shard_set and int(shard_set[2]) and not os.path.lexists(os.path.expanduser(path)):
            stem, count, ending = shard_set[1], int(shard_set[2]), shard_set[3] or ""
            names = shard_names(stem, count, ending)
            if count == 1 and os.path.isfile(os.path.expanduser(stem + ending)):
                names = [stem + ending]  # What `write_tfrecord` calls its only shard.
            _add_whole_set(finder, path, names)
        else:
            finder.add(path)
    files = finder.finish()
    for file in files:
        check_regular(file)
    return files


def check_regular(file: SourceFile) -> None:
    """Refuses a pipe or a device, whose size of 0 would let it pass for an empty file."""
    path = file.local_path
    if path and os.path.exists(path) and not os.path.isfile(path):
        raise DataError(f"{path!r} is a pipe or a device. Save its content to a file first.")


def _add_whole_set(finder: Finder, path: str, names: list[str]) -> None:
    missing = []
    for name in names:
        try:
            finder.add(name)
        except FileNotFoundError:
            missing.append(repr(os.path.basename(name)))
            if len(missing) > 10:
                missing[-1] = "and perhaps more"
                break
    if missing:
        raise FileNotFoundError(f"Shards of {path!r} are missing: {', '.join(missing)}.")


def holds_records(file: SourceFile) -> bool:
    if "tfevents" in os.path.basename(file.name):  # TensorBoard's logs have the same framing.
        return False
    size = min(file.identity().size, 2**16)
    try:
        pieces = content(file, size, compression_of(file, size))
        return starts_with_frame(next(pieces, b""))
    except BrokenStreamError:
        return False


_TFRECORD = FileKind(
    has_name=has_usual_name,
    has_content=holds_records,
    nothing_found="None of the {count} files under {path!r} is a TFRecord.",
    any_name=True,
    whole_sets=True,
)
