"""Treat a folder of .npy files as an unpacked archive, in which keys name the files."""

import collections
import functools
import posixpath
from collections.abc import Callable, Sequence
from typing import Any

from crossfeed.errors import DataError, listing
from crossfeed.loaders.arrays.geometry import HyperslabReader
from crossfeed.loaders.arrays.indexing.indexed_file import IndexedFile
from crossfeed.loaders.arrays.indexing.lookups import FlatTree, find_all, matching
from crossfeed.loaders.arrays.opening import Query
from crossfeed.loaders.arrays.raw_array import RawArray
from crossfeed.loaders.arrays.storage.layouts import DatasetLayout, FileRecord, Lookup
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.files.memory import MemoryFile
from crossfeed.loaders.files.names import unescaped
from crossfeed.loaders.npy.index import NpyFile
from crossfeed.loaders.npy.trees import HEADERLESS, ROOT

_WHOLE_FILE = (Lookup("dataset", (ROOT,)),)


class Folder(FlatTree):
    """The files below one folder, by their paths without a suffix."""

    def __init__(self, name: str, files: dict[str, SourceFile]) -> None:
        super().__init__(files)
        self.name, self.files = name, files

    def layout(self, path: str) -> Any:
        """Returns the path itself, so that no file is opened before it is known to be needed."""
        return path

    def parts(self, query: Query, raw: RawArray | None) -> list[Callable[[], IndexedFile]]:
        """Returns functions that each index some of the files."""
        records = _by_group(find_all(self, self.name, query.lookups), query)
        member = functools.cache(lambda path: NpyFile(self.files[path], _WHOLE_FILE, raw))
        whole = self.name if len(records) == 1 else None
        return [functools.partial(FolderPart, each, member, whole) for each in records]


class FolderPart(IndexedFile):
    """Files that are read together. `paths` is a record of their paths in their folder.

    It goes by the name of that `folder`, or else by that of the first file that a wildcard matched.
    """

    __slots__ = ("_members", "_paths")

    def __init__(
        self, paths: FileRecord, member: Callable[[str], NpyFile], folder: str | None
    ) -> None:
        self._paths, matches = paths, [each for row in paths for each in row]
        self._members = {each.found: member(each.found) for each in matches}
        first = self._members[min(matches, key=lambda each: not each.group).found]
        source = MemoryFile(folder) if folder else first.source
        identity = source.identity() if folder else first.identity
        super().__init__(source, identity, (), self.reindex())
        others = (each for each in self._members.values() if each.source is not source)
        self.holders = {each.source.name: (each.source, each.identity) for each in others}

    def reindex(self) -> FileRecord:
        layouts = {path: member.layouts()[0] for path, member in self._members.items()}
        for path, layout in layouts.items():
            layout.name = path
        return [[each._replace(found=layouts[each.found]) for each in row] for row in self._paths]

    def source_of(self, layout: DatasetLayout) -> SourceFile:
        return self._members[layout.name].source

    def open_fallback(self, layout: DatasetLayout) -> HyperslabReader:
        return self._members[layout.name].open_fallback(layout)

    def refresh(self) -> None:
        for member in self._members.values():
            member.refresh()
        if (version := max(each.version for each in self._members.values())) > self.version:
            self.record, self.version = self.reindex(), version
            own = (each.identity for each in self._members.values() if each.source is self.source)
            self.identity = next(own, self.identity)


def _by_group(record: FileRecord, query: Query) -> list[FileRecord]:
    """Splits a record by the first wildcard, so that a batch watches only the files it reads.

    A record with a fault stays whole, for `SampleTable` to report.
    """
    grouped: dict[int, dict[str, list[Any]]] = collections.defaultdict(dict)
    for number, matches in enumerate(record):
        for match in (match for match in matches if match.group):
            grouped[number].setdefault(match.group[0], []).append(match)
    names = {frozenset(groups) for groups in grouped.values()}
    repeats_frames = query.framed and not grouped.keys() & query.framed
    if len(names) != 1 or repeats_frames or query.compares_groups:
        return [record]
    return [
        [grouped[number][name] if number in grouped else row for number, row in enumerate(record)]
        for name in next(iter(grouped.values()))
    ]


def folders_of(files: Sequence[SourceFile], lookups: Sequence[Lookup]) -> dict[SourceFile, Folder]:
    """Returns each folder from which a key leads to a file, under the first file below it."""
    keys = [[part for part in each.paths[0].split("/") if part] for each in lookups]
    paths = [stem_of(file).split("/") for file in files]
    roots = {
        tuple(path[: -len(key)])
        for path in paths
        for key in keys
        if 0 < len(key) < len(path) and all(map(_is_match, key, path[-len(key) :]))
    }
    below: dict[tuple[str, ...], dict[str, SourceFile]] = collections.defaultdict(dict)
    strays = []
    for file, path in zip(files, paths, strict=True):
        depth = next((n for n in range(len(path) - 1, 0, -1) if tuple(path[:n]) in roots), None)
        if depth is None:
            strays.append(repr(file.name))
        elif (
            other := below[tuple(path[:depth])].setdefault("/".join(path[depth:]), file)
        ) is not file:
            raise DataError(f"{other.name!r} and {file.name!r} have the same key. Give only one.")
    if strays:
        wanted = listing([repr(each.paths[0]) for each in lookups], " or ")
        raise DataError(
            f"Found no {wanted} beside {listing(strays)}. A key is a file's path without "
            "its suffix, such as 'x' or 'images/*', and '/' or no key is the array of every file. "
            "Pass other keys, or leave these files out."
        )
    return {
        next(iter(found.values())): Folder("/".join((*root, "")), found)
        for root, found in below.items()
    }


def _is_match(part: str, name: str) -> bool:
    return part == name or bool(matching(part, [name], name))


def stem_of(file: SourceFile) -> str:
    name = file.name if file.name == file.local_path else unescaped(file.name.partition("?")[0])
    return posixpath.splitext(name)[0] if HEADERLESS.has_name(name) else name
