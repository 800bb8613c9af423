"""Find the files that paths lead to, tell their format, and define what commands ask of it."""

import contextlib
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

from crossfeed.cli.formats import FORMATS, Format
from crossfeed.cli.terminal import RefusalError, counted, size_text
from crossfeed.errors import DataError
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.files.finding.aliases import file_ids
from crossfeed.loaders.files.finding.find import Finder, Found, warn_of_other_suffixes
from crossfeed.loaders.files.finding.kinds import ending_in
from crossfeed.loaders.files.local import OpenFiles
from crossfeed.loaders.files.names import natural_key

if TYPE_CHECKING:
    from crossfeed.cli.calls import Call
    from crossfeed.cli.commands import bench, preview, verify

Report = dict[str, Any]
T = TypeVar("T")

_ANY_FILE = ending_in([""])
_HEAD_BYTES = 512
_SPLIT = re.compile("(?<![a-z])(train|test|val|eval|dev)(?:ing|id|idation)?(?![a-z])", re.I)


@dataclass(frozen=True)
class Data(ABC):
    """The files that a command was given. Each format subclasses it with its part of the work."""

    format: Format
    paths: Sequence[str]  # As they were typed.
    files: Found
    wanted: Sequence[str]  # The values of `--key`.
    axis: int | None
    stopped: Sequence[str] = ()  # Why `guarded` has taken files out of `files`.
    checker: ClassVar["type[verify.Checker]"]

    @property
    def size(self) -> int:
        return sum(file.identity().size for file in self.files)

    def __str__(self) -> str:
        return f"{counted(len(self.files), f'{self.format.title} file')}, {size_text(self.size)}"

    def guarded(self, work: Callable[[Self], T]) -> T:
        """Returns `work(self)`. A format whose library can crash runs it in a child process."""
        return work(self)

    @abstractmethod
    def report(self) -> Report:
        """Returns the "keys", "differences", "problems", "notes" and "call" for `inspect`.

        A "program" is printed in place of the "call".
        """

    @abstractmethod
    def row(self, key: Report) -> dict[str, str]:
        """Returns the cells of `inspect`'s table for one of the report's keys, by column."""

    @abstractmethod
    def samples(self, request: "preview.Request") -> "tuple[list[str], preview.Samples]":
        """Returns the keys that `preview` shows, the picture's first, and their samples."""

    @abstractmethod
    def workload(self) -> "tuple[Call, bench.Storage]":
        """Returns the call that `bench` times, and how its data is stored."""

    @staticmethod
    @abstractmethod
    def cpu_bottleneck(storage: "bench.Storage", busy: str) -> tuple[str, str]:
        """Tells `bench` what keeps the CPUs busy when no general cause does, and the remedy."""


def find_data(
    paths: Sequence[str],
    format: str | None,
    keys: Sequence[str],
    axis: int | None,
    any_suffix: bool = False,
) -> Data:
    """Finds the files that the format's loader would read. The format is detected if it is None.

    With `any_suffix`, the files of that format which the loader would pass over are added.
    """
    open_files = OpenFiles()
    found = {format} if format else set().union(*(_formats_under(p, open_files) for p in paths))
    row, *others = rows = [row for row in FORMATS.values() if row.name in found]
    if others:
        titles = "both " * (len(rows) == 2) + " and ".join(row.title for row in rows)
        flags = " or ".join(f"--format {row.name}" for row in rows)
        raise RefusalError(
            f"There are {titles} files. Name those of one kind, or give their folder with {flags}."
        )
    data: Data = row.data_class(row, paths, row.detector.find(paths, open_files), keys, axis)
    if any_suffix:
        data.files.extend(data.files.oddly_named)
    elif data.files.oddly_named:
        warn_of_other_suffixes(data.files.oddly_named)
    return data


def format_by_name(name: str) -> str | None:
    return next((row.name for row in FORMATS.values() if row.detector.has_name(name)), None)


def split_of(name: str) -> str:
    """Returns the split that a name mentions, such as "train", or "" if there is none."""
    found = _SPLIT.search(name)
    return found[1].lower() if found else ""


def splits_among(files: Sequence[str]) -> list[str]:
    """Returns the splits that the paths mention, apart from folders that they all share."""
    paths = [file.split("/") for file in files]
    shared = set(paths[0][:-1]).intersection(*paths)
    own = ("/".join(part for part in path if part not in shared) for path in paths)
    return sorted(set(map(split_of, own)) - {""})


def _formats_under(path: str, open_files: OpenFiles) -> set[str]:
    try:
        listed = Finder(_ANY_FILE, open_files).list_all(path)
    except FileNotFoundError:
        if "@" in path:  # Perhaps a set of shards, which only its own loader expands.
            return {row.name for row in FORMATS.values() if row.has_shards}
        raise
    file_ids(listed.matched)  # It raises for a broken link.
    files = [
        file for file in listed.matched + listed.inside if file.name not in listed.broken_links
    ]
    files.sort(key=lambda file: natural_key(file.name))
    if not files:
        raise FileNotFoundError(f"There are no files under {path!r}.")
    if len(files) == 1:
        if (local := files[0].local_path) and os.path.exists(local) and not os.path.isfile(local):
            raise DataError(f"{local!r} is a pipe or a device. Save its content to a file first.")
        if shown := _format_by_content(files[0]):
            return {shown}
    if named := {format for file in files if (format := format_by_name(file.name))}:
        return named
    if shown := next(filter(None, map(_format_by_content, files)), None):
        return {shown}
    titles = [row.title for row in FORMATS.values()]
    if len(files) > 1:
        raise DataError(f"None of the {len(files)} files under {path!r} is {' or '.join(titles)}.")
    from crossfeed.loaders.tfrecord.foreign_files import recognise

    head = _head(files[0])
    what, remedy = recognise(head) or ("damaged or of another format" if head else "empty", "")
    raise DataError(f"{files[0].name!r} is neither {' nor '.join(titles)}: it is {what}. {remedy}")


def _format_by_content(file: SourceFile) -> str | None:
    with contextlib.suppress(DataError):  # Whoever reads the file reports it.
        head = _head(file)
        for row in FORMATS.values():
            if row.signature and head.startswith(row.signature):
                return row.name
        # Formats without a signature go first, since a record may hold a whole file that has one.
        for row in sorted(FORMATS.values(), key=lambda row: bool(row.signature)):
            if row.detector.has_content(file):
                return row.name
    return None


def _head(file: SourceFile) -> bytes:
    return bytes(file.read_bytes(0, min(file.identity().size, _HEAD_BYTES)))
