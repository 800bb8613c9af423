"""`crossfeed verify`: read every byte of data, and trust no cache."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from crossfeed.cli.data import Data
from crossfeed.cli.isolation import each_file
from crossfeed.cli.terminal import counted, say, section, short_path
from crossfeed.errors import DataError
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.progress import progress_bar

_MAX_PROBLEMS_OF_A_FILE = 10
_MAX_UNWRITTEN = 20

Advance = Callable[[float], None]  # Takes the number of bytes of the file that have been read.


class Checker(ABC):
    """Checks the files of one format in turn. Its `str` tells how much it has read."""

    gaps_title = "Never written"

    def __init__(self, data: Data) -> None:
        self.count = 0  # The datasets or records that were read.
        self.unchecked = 0  # Those among them that no checksum covers.
        self.unwritten: list[str] = []  # A line for each that lacks values, which is no damage.

    @abstractmethod
    def problems(self, source: SourceFile, advance: Advance) -> Iterator[str]:
        """Reads the whole file, and yields a line for each fault."""


class _Findings(NamedTuple):
    problems: list[str]
    bytes_done: int
    read: int = 0
    unchecked: int = 0
    unwritten: Sequence[str] = ()


def verify(data: Data) -> bool:
    """Checks each file, prints the report, and returns whether all data was read and sound."""
    checker = data.checker(data)
    bad: dict[str, list[str]] = {}
    unwritten: list[str] = []
    with progress_bar("Verifying", data.size, "B", at_once=True) as bar:
        for source, found in each_file(functools.partial(_check, checker, bar), data.files):
            if isinstance(found, DataError):
                found = _Findings([str(found)], bar.n + source.identity().size)
            if found.problems:
                bad[source.name] = found.problems
            checker.count += found.read
            checker.unchecked += found.unchecked
            unwritten += found.unwritten
            bar.n = found.bytes_done  # The child draws the bar, and the next one starts from here.
    say(f"{data}: {checker}", bold=True)
    for name, problems in bad.items():
        section(short_path(name), problems, _MAX_PROBLEMS_OF_A_FILE)
    section(checker.gaps_title, unwritten, _MAX_UNWRITTEN)
    if unread := data.files.unreadable + data.files.missing:
        section("Not checked", [short_path(name) for name in unread], _MAX_PROBLEMS_OF_A_FILE)
    if bad or unread or unwritten:
        say()
    if bad:
        say(f"Damaged or unreadable: {len(bad):,} of {counted(len(data.files), data.format.noun)}.")
    else:
        which = f"{checker.unchecked:,} of them" if checker.unchecked < checker.count else "them"
        caveat = f" No checksum covers {which}, so a changed value there would go unnoticed."
        gaps = f"Passed over: {counted(len(unread), 'file')}. " * bool(unread)
        gaps += f"Incomplete: {counted(len(unwritten), 'dataset')}. " * bool(unwritten)
        verdict = f"{gaps}The rest is sound." if gaps else "No damage found."
        say(verdict + caveat * bool(checker.unchecked))
    return not (bad or unread)


def _check(checker: Checker, bar: Any, source: SourceFile) -> _Findings:
    """Checks one file in a child process, which has its own copies of the checker and the bar."""
    checker.count, checker.unchecked, checker.unwritten = 0, 0, []
    start, size = bar.n, source.identity().size

    def advance(done: float) -> None:
        bar.update(max(0, start + min(int(done), size) - bar.n))

    try:
        problems = list(dict.fromkeys(checker.problems(source, advance)))
    except (DataError, OSError) as error:
        problems = [str(error)]
    advance(size)
    return _Findings(problems, bar.n, checker.count, checker.unchecked, checker.unwritten)
