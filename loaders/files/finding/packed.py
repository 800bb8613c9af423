"""Find data that lies compressed or in an archive, where no loader reads it."""

import bz2
import gzip
import io
import lzma
import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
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
    *(DataError, OSError, EOFError, ValueError),
    *(tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError),
)
# A tar has no table of contents, so only its start is listed, and only so many files are opened.
_MAX_TAR_BYTES, _MAX_TAR_MEMBERS, _MAX_OPENED = 2**22, 100, 32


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
    tails = {tail for name in present for tail in _tails(name)}
    folders = {folder for name in present for folder in _folders_of(name)}
    found, opened = [], 0
    for file in candidates:
        name = unescaped(file.name)
        archive = next((ending for ending in _ARCHIVES if name.lower().endswith(ending)), "")
        stem = name[: -len(archive)] if archive else without_compression(name)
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
        elif (members := _members(file, archive) if may_read else None) is None:
            is_lost = stem not in folders
        else:
            data = (m for m in members if kind.has_name(without_compression(m)) or kind.has_name(m))
            is_lost = any(not _is_unpacked(member, tails) for member in data)
        found += [file.name] * is_lost
    return found


def _tails(name: str) -> Iterator[str]:
    parts = name.split("/")
    return ("/".join(parts[start:]) for start in range(len(parts)))


def _folders_of(name: str) -> Iterator[str]:
    parts = name.split("/")
    return ("/".join(parts[:stop]) for stop in range(len(parts)))


def _is_unpacked(member: str, tails: set[str]) -> bool:
    """Looks for a member among the files, with or without the archive's top folder."""
    name = without_compression(os.path.normpath(member).lstrip("/"))
    return any(map(is_hidden, name.split("/"))) or name in tails or name.partition("/")[2] in tails


def _members(file: SourceFile, ending: str) -> list[str] | None:
    """Returns the names in an archive, or None if it cannot be listed."""
    try:
        with io.BufferedReader(Stream(file), 2**16) as stream:
            if ending == ".zip":
                with zipfile.ZipFile(stream) as archive:
                    return archive.namelist()
            names = []
            with tarfile.open(fileobj=stream) as tar:
                for member in tar:
                    names.append(member.name)
                    is_far = ending != ".tar" and member.offset_data + member.size > _MAX_TAR_BYTES
                    if is_far or len(names) >= _MAX_TAR_MEMBERS:
                        break
            return names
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
