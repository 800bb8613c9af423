"""Find data that lies compressed or in an archive, where no loader reads it."""

import bz2
import collections
import functools
import gzip
import io
import lzma
import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from crossfeed.errors import DataError
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.files.finding.kinds import FileKind
from crossfeed.loaders.files.names import (
    COMPRESSED_ENDINGS,
    is_hidden,
    is_of_common_format,
    unescaped,
    without_compression,
)
from crossfeed.loaders.files.stream import Stream

_TARS = (".tar", ".tgz", ".tbz2", ".txz", *(f".tar{ending}" for ending in COMPRESSED_ENDINGS))
_ARCHIVES = (".zip", ".7z", ".rar", *_TARS)
_OPENERS: dict[str, Callable[[Any], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_UNREADABLE = (
    *(DataError, OSError, EOFError, ValueError, RuntimeError),
    *(tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError),
)
# A tar has no table of contents, so only its start is listed, and only so many files are opened.
_MAX_TAR_BYTES, _MAX_TAR_MEMBERS, _MAX_OPENED = 2**22, 100, 32
_HEAD_BYTES, _MAX_NAMESAKES = 2**16, 100


def is_packed(name: str) -> bool:
    return name.lower().endswith(_ARCHIVES + COMPRESSED_ENDINGS)


def packed_data(
    others: Sequence[SourceFile], chosen: Sequence[SourceFile], kind: FileKind, may_read: bool
) -> list[str]:
    """Returns the names of those `others` that hold files of this kind, and are not unpacked."""
    candidates = [file for file in others if is_packed(file.name)]
    if not candidates:
        return []
    present = {without_compression(unescaped(file.name)) for file in chosen}
    by_tail = collections.defaultdict(list)
    for file in chosen:
        for tail in _tails(without_compression(unescaped(file.name))):
            by_tail[tail].append(file)
    folders = {folder for name in present for folder in _folders_of(name)}
    found, opened = [], 0
    # Those without a folder of their name are the likelier to be lost, so they are opened first.
    for file in sorted(candidates, key=lambda file: _split(file)[0] in folders):
        stem, archive = _split(file)
        if stem in present:
            continue
        if kind.has_name(stem):
            found.append(file.name)
            continue
        if is_of_common_format(stem) or opened >= _MAX_OPENED:
            continue
        opened += 1
        if not archive:
            is_lost = may_read and _starts_with(file, kind.signature)
        elif (members := _members(file, archive, kind) if may_read else None) is None:
            is_lost = stem not in folders
        else:
            is_lost = not all(_is_unpacked(*member, stem, by_tail) for member in members)
        found += [file.name] * is_lost
    return found


def _split(file: SourceFile) -> tuple[str, str]:
    """Returns a packed file's name without its ending, and that ending if it is an archive's."""
    name = unescaped(file.name)
    archive = next((ending for ending in _ARCHIVES if name.lower().endswith(ending)), "")
    return name[: -len(archive)] if archive else without_compression(name), archive


def _tails(name: str) -> Iterator[str]:
    parts = name.split("/")
    return ("/".join(parts[start:]) for start in range(len(parts)))


def _folders_of(name: str) -> Iterator[str]:
    parts = name.split("/")
    return ("/".join(parts[:stop]) for stop in range(len(parts)))


def _is_unpacked(
    member: str, head: bytes, stem: str, by_tail: Mapping[str, list[SourceFile]]
) -> bool:
    """Looks for a member among the files, with or without the archive's top folder."""
    name = without_compression(member)
    inner = name.partition("/")[2]
    usual = f"{stem}/{name}", f"{stem}/{inner}", f"{os.path.dirname(stem)}/{name}"
    if any(place in by_tail for place in usual):
        return True
    # `s02.zip` may hold a `data.h5` other than the one in `s01/`.
    namesakes = by_tail.get(name) or by_tail.get(inner, [])
    if not head or name != member:
        return bool(namesakes)
    return any(_head(file) == head for file in namesakes[:_MAX_NAMESAKES])


def _head(file: SourceFile) -> bytes:
    try:
        return bytes(file.read_bytes(0, min(_HEAD_BYTES, file.identity().size)))
    except _UNREADABLE:
        return b""


def _members(file: SourceFile, ending: str, kind: FileKind) -> list[tuple[str, bytes]] | None:
    """Returns the names of an archive's data, with the start of the first file, or None."""
    members: list[tuple[str, bytes]] = []

    def note(name: str, opener: Callable[[], Any]) -> None:
        name = os.path.normpath(name).lstrip("/")
        is_data = kind.has_name(name) or kind.has_name(without_compression(name))
        if is_data and not any(map(is_hidden, name.split("/"))):
            members.append((name, b"" if members else opener().read(_HEAD_BYTES)))

    try:
        with io.BufferedReader(Stream(file), 2**16) as stream:
            if ending == ".zip":
                with zipfile.ZipFile(stream) as archive:
                    for name in archive.namelist():
                        note(name, functools.partial(archive.open, name))
                return members
            with tarfile.open(fileobj=stream) as tar:
                for count, member in enumerate(tar, 1):
                    if member.isfile():
                        note(member.name, functools.partial(tar.extractfile, member))
                    is_far = ending != ".tar" and member.offset_data + member.size > _MAX_TAR_BYTES
                    if is_far or count >= _MAX_TAR_MEMBERS:
                        break
            return members
    except _UNREADABLE:
        return None


def _starts_with(file: SourceFile, signature: bytes) -> bool:
    opener = _OPENERS.get(os.path.splitext(file.name)[1].lower())
    if not (opener and signature):
        return False
    try:
        with io.BufferedReader(Stream(file), 2**16) as stream, opener(stream) as content:
            return bool(content.read(len(signature)) == signature)
    except _UNREADABLE:
        return False
