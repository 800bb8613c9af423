"""Read the keys of a Zarr store, which is a folder or a zip, on a disk or behind a URL."""

import abc
import bisect
import functools
import hashlib
import itertools
import os
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, cast

import numpy as np

from crossfeed.errors import DamageError, DataError
from crossfeed.loaders.arrays.indexing.lookups import FlatTree
from crossfeed.loaders.arrays.storage import codecs
from crossfeed.loaders.arrays.storage.chunk_files import WHOLE_FILE, Located
from crossfeed.loaders.descriptors import KeepingNone, OpenFiles
from crossfeed.loaders.files.base import Identity, Ranges, SourceFile
from crossfeed.loaders.files.downloads import download_all
from crossfeed.loaders.files.local import LocalFile, is_absent
from crossfeed.loaders.files.names import is_hidden
from crossfeed.loaders.files.zips import Zip

if TYPE_CHECKING:
    from crossfeed.loaders.files.remote import RemoteFile

MARKERS = ("zarr.json", ".zarray", ".zgroup")
"""A group or an array has one of these documents."""
_CHUNK = re.compile(r"(?:c\.)?[0-9]+(?:\.[0-9]+)*")
_ENTRIES_PROBED = 8


class Store(SourceFile):
    """Maps keys to bytes. To fingerprints and caches it is one file."""

    is_local = False
    """Whether the values lie as they are in local files, so that `locate` may be called."""
    checks: tuple[int, ...] = ()
    """What the compiled loop must verify of a value that it reads whole."""
    summarise: Callable[[], list[str | bytes]] = staticmethod(list)
    """Returns the `excerpt`. Whoever indexes the store sets it, knowing which arrays matter."""

    @abc.abstractmethod
    def read(self, keys: Sequence[str], max_bytes: int) -> list[bytes | None]:
        """Returns the values, perhaps cut to `max_bytes`. None is absence, and never a fault."""

    @abc.abstractmethod
    def file(self, key: str) -> tuple[SourceFile, Identity | None]:
        """Returns a value to read by range, and its identity, which is None if it is absent."""

    @abc.abstractmethod
    def names(self, folder: str) -> list[str]:
        """Lists what lies directly below a path."""

    def has_folder(self, path: str) -> bool:
        """Says whether a path without metadata is known to hold more, and so stands for a group."""
        return False

    def lacks(self, key: str) -> bool | None:
        """Says whether a key is absent, or None if that would take a request."""
        return None

    def locate(self, keys: Sequence[str]) -> Located:
        """Says where the values of these distinct keys lie. It does not check that they exist."""
        raise NotImplementedError

    def reopened(self) -> "Store":
        """Returns a store that knows nothing from before a change."""
        return self

    def excerpt(self) -> list[str | bytes]:
        return self.summarise()

    def read_ranges(self, ranges: Ranges) -> None:
        raise DataError(f"{self.name!r} is a Zarr store, and not a file. Use open_zarr.")


class LocalFolder(Store):
    """Keeps no file open, since writers replace a chunk's file and do not edit it."""

    is_local = True
    local_path: str

    def __init__(self, path: str) -> None:
        self.name = self.local_path = path
        self._prefix, self._opener = os.path.join(path, ""), KeepingNone()

    def read(self, keys: Sequence[str], max_bytes: int) -> list[bytes | None]:
        return [LocalFile(self._prefix + key, self._opener).read_whole(max_bytes) for key in keys]

    def file(self, key: str) -> tuple[SourceFile, Identity | None]:
        file = LocalFile(self._prefix + key, self._opener)
        try:
            return file, file.identity()
        except OSError as error:
            if self.lacks(key):
                return file, None
            raise file.unreadable(error) from error

    def names(self, folder: str) -> list[str]:
        try:
            with os.scandir(self._prefix + folder) as entries:
                return [entry.name for entry in entries if entry.is_symlink() or entry.is_dir()]
        except OSError as error:
            raise LocalFile(self._prefix + folder, self._opener).unreadable(error) from error

    def has_folder(self, path: str) -> bool:
        if not os.path.isdir(folder := self._prefix + path):
            return False
        with os.scandir(folder) as entries:
            if any(map(_is_of_chunks, itertools.islice(entries, _ENTRIES_PROBED))):
                raise DamageError(
                    f"{path!r} in {self.name!r} has chunks, and no zarr.json or .zarray. Copy the "
                    "store again, with the files whose names begin with a dot."
                )
        return True

    def lacks(self, key: str) -> bool:
        return is_absent(self._prefix + key)

    def locate(self, keys: Sequence[str]) -> Located:
        table, prefix = np.zeros((len(keys), 3), np.int64), self._prefix
        table[:, 1] = WHOLE_FILE
        return Located([prefix + key for key in keys], np.arange(len(keys)), table)

    def identity(self) -> Identity:
        """Sums up the state of every file in the store, so it is slow."""
        states, size, modified, changed = hashlib.sha256(), 0, 0, 0
        for path, status in _files_below(self.name, frozenset()):
            state = path.removeprefix(self.name), status.st_size, status.st_mtime_ns
            states.update(ascii((*state, status.st_ctime_ns)).encode())
            size += status.st_size
            modified, changed = max(modified, status.st_mtime_ns), max(changed, status.st_ctime_ns)
        return Identity(size, states.hexdigest(), modified, changed)

    def read_ranges(self, ranges: Ranges) -> None:
        """Reads as if all files were joined, so that a store can be compared with its copy."""
        paths, starts = self._joined
        for offset, view in ranges:
            while len(view):
                number = bisect.bisect(starts, offset) - 1
                if number == len(paths):
                    raise self._too_short(offset, len(view))
                size, file = starts[number + 1] - offset, LocalFile(paths[number], self._opener)
                file.read_ranges([(offset - starts[number], view[:size])])
                offset, view = offset + size, view[size:]

    @functools.cached_property
    def _joined(self) -> tuple[list[str], list[int]]:
        sizes = {path: status.st_size for path, status in _files_below(self.name, frozenset())}
        return list(sizes), [0, *itertools.accumulate(sizes.values())]


def is_store(folder: str) -> bool:
    """Says whether a local folder is a group or an array."""
    return any(os.path.lexists(os.path.join(folder, marker)) for marker in MARKERS)


def _is_of_chunks(entry: os.DirEntry[str]) -> bool:
    if entry.is_dir():
        return entry.name == "c" and not is_store(entry.path)
    return bool(_CHUNK.fullmatch(entry.name))


def _files_below(folder: str, above: frozenset[str]) -> Iterator[tuple[str, os.stat_result]]:
    with os.scandir(folder) as listed:
        entries = sorted(listed, key=lambda entry: entry.name)
    for entry in entries:
        if not entry.is_dir():
            yield entry.path, entry.stat(follow_symlinks=os.path.exists(entry))
        elif not entry.is_symlink():
            yield from _files_below(entry.path, above)
        elif (target := os.path.realpath(entry)) not in above:  # Links may form a loop.
            yield from _files_below(entry.path, above | {target})


class RemoteFolder(Store):
    """The folder that holds `document`, whose key is `marker`. With `download`, reads are kept."""

    local_path = None

    def __init__(
        self, document: SourceFile, marker: str, download: bool, open_files: OpenFiles
    ) -> None:
        self.name, self.marker = "".join(document.name.rsplit(f"/{marker}", 1)), marker
        self._document = cast("RemoteFile", document)
        self._download, self._open_files = download, open_files
        self._serves_ranges: bool | None = None
        self._copies: dict[str, tuple[SourceFile, Identity]] = {}

    def read(self, keys: Sequence[str], max_bytes: int) -> list[bytes | None]:
        if not self._download:
            return self._document.read_beside(keys)
        found = map(self.file, keys)
        return [state and bytes(file.read_bytes(0, state.size)) for file, state in found]

    def file(self, key: str) -> tuple[SourceFile, Identity | None]:
        if key in self._copies:
            return self._copies[key]
        file = self._document.beside(key)
        try:
            identity = file.identity()
            if self._serves_ranges is None:
                self._serves_ranges = self._document.serves_ranges()
            is_small = key.endswith((*MARKERS, ".zattrs"))
            if not self._download and (is_small or (self._serves_ranges and identity.size >= 0)):
                return file, identity
            (copy,) = download_all([file], self._open_files)
        except FileNotFoundError:
            return file, None
        except OSError as error:
            raise DataError(*error.args) from None
        return self._copies.setdefault(key, (copy, copy.identity()))

    def names(self, folder: str) -> list[str]:
        try:
            return self._document.names_beside(folder)
        except OSError:
            raise DataError(
                f"The server of {self.name!r} does not list {folder or '/'!r}, and the store has "
                "no consolidated metadata. Give the exact names of its arrays as keys, or run "
                "zarr.consolidate_metadata on it."
            ) from None

    def identity(self) -> Identity:
        """Tells nothing of the chunks, and so pins no content."""
        return Identity(self._document.identity().size, "", 0)


class ZipStore(Store):
    """A store in a zip, either at its top or in the one folder that holds all else."""

    checks = (codecs.LISTED_CRC32,)

    def __init__(self, file: SourceFile) -> None:
        self.name, self.local_path, self._file = file.name, file.local_path, file
        self.indexed = file.identity()
        """The identity of the zip when its directory was read."""
        self._zip = Zip(file)
        self._members, self._prefix = self._zip.members, _root_of(list(self._zip.members))
        self.has_documents = any(name.endswith(MARKERS) for name in self._members)
        chunks = (each for name, each in self._members.items() if name[-1].isdigit())
        is_stored = all(each.compress_type == zipfile.ZIP_STORED for each in chunks)
        self.is_local = is_stored and isinstance(file, LocalFile)
        self._offset = functools.cache(self._zip.stored_offset)
        self._unpacked = functools.lru_cache(2)(self._unpack)

    def read(self, keys: Sequence[str], max_bytes: int) -> list[bytes | None]:
        names = [self._prefix + key for key in keys if not self.lacks(key)]
        found = dict(zip(names, self._zip.read(names, max_bytes), strict=True))
        return [found.get(self._prefix + key) for key in keys]

    def _unpack(self, key: str) -> bytes:
        with self._zip.open(self._prefix + key) as stream:
            return stream.read()

    def file(self, key: str) -> tuple[SourceFile, Identity | None]:
        size = 0 if self.lacks(key) else self._members[self._prefix + key].file_size
        member = _Member(f"{self.name}/{key}", size, functools.partial(self._read_part, key))
        return member, None if self.lacks(key) else member.identity()

    def _read_part(self, key: str, ranges: Ranges) -> None:
        if (start := self._offset(self._prefix + key)) is not None:
            self._file.read_ranges([(start + offset, view) for offset, view in ranges])
            return
        whole = memoryview(self._unpacked(key))
        for offset, view in ranges:
            view[:] = whole[offset : offset + len(view)]

    def names(self, folder: str) -> list[str]:
        return list(self._documents.children((self._prefix + folder).rstrip("/")))

    def has_folder(self, path: str) -> bool:
        return self._documents.exists(self._prefix + path)

    @functools.cached_property
    def _documents(self) -> FlatTree:
        return FlatTree(name for name in self._members if name.endswith(MARKERS))

    def lacks(self, key: str) -> bool:
        return self._prefix + key not in self._members

    def locate(self, keys: Sequence[str]) -> Located:
        rows = []
        for name in (self._prefix + key for key in keys):
            member, offset = self._members.get(name), None
            if member and member.file_size:
                offset = self._offset(name)
            # The loop gives up at a negative offset, and the other path then says why.
            rows += [(offset, member.file_size, member.CRC) if member and offset else (-1, 1, 0)]
        table = np.array(rows, np.int64).reshape(-1, 3)
        table[:, 2] <<= 32
        return Located([self.local_path], np.zeros(len(keys), np.int64), table)

    def reopened(self) -> "ZipStore":
        return ZipStore(self._file)

    def __reduce__(self) -> tuple[type, tuple[SourceFile]]:
        return ZipStore, (self._file,)

    def identity(self) -> Identity:
        return self._file.identity()

    def is_still(self, identity: Identity) -> bool:
        return self._file.is_still(identity)


def _root_of(names: list[str]) -> str:
    documents = [
        folder
        for folder, _, base in (name.rpartition("/") for name in names)
        if base in MARKERS and not any(map(is_hidden, folder.split("/")))
    ]
    shared = os.path.commonpath([f"/{folder}" for folder in documents] or ["/"])
    return f"{shared}/".lstrip("/")


class _Member(SourceFile):
    """A value in a zip. It never changes, as the zip is watched as a whole."""

    local_path = None

    def __init__(self, name: str, size: int, read: Callable[[Ranges], None]) -> None:
        self.name, self._size, self._read = name, size, read

    def identity(self) -> Identity:
        return Identity(self._size, "", 0)

    def read_ranges(self, ranges: Ranges) -> None:
        self._read(ranges)
