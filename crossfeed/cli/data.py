"""Find the files that paths lead to, and define what commands ask of it."""

import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

from crossfeed.cli.formats import FORMATS, Format
from crossfeed.cli.recognition import format_of
from crossfeed.cli.terminal import counted, size_text
from crossfeed.loaders.files.finding.find import Found, warn_of_other_suffixes
from crossfeed.loaders.files.local import OpenFiles

if TYPE_CHECKING:
    from crossfeed.cli.calls import Call
    from crossfeed.cli.commands import bench, preview, verify

Report = dict[str, Any]
T = TypeVar("T")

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

    @functools.cached_property
    def size(self) -> int:
        return sum(file.identity().size for file in self.files)

    def __str__(self) -> str:
        noun = f"{self.format.title} {self.format.noun}"
        return f"{counted(len(self.files), noun)}, {size_text(self.size)}"

    def guarded(self, work: Callable[[Self], T]) -> T:
        """Returns `work(self)`. A format whose library can crash runs it in a child process."""
        return work(self)

    @abstractmethod
    def report(self) -> Report:
        """Returns the "keys", "differences", "problems", "notes" and "call" for `inspect`.

        A "program" is printed in place of the "call". If that reads only some files, "loaded"
        names them.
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
    row = FORMATS[format] if format else format_of(paths, open_files)
    data: Data = row.data_class(row, paths, row.detector.find(paths, open_files), keys, axis)
    if any_suffix:
        data.files.extend(data.files.oddly_named)
    elif data.files.oddly_named:
        warn_of_other_suffixes(data.files.oddly_named)
    return data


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
