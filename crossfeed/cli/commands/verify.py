"""`crossfeed verify`: read every byte of data, and trust no cache."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

from crossfeed.cli.data import Data
from crossfeed.cli.terminal import counted, say, section, short_path
from crossfeed.errors import DataError
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.progress import progress_bar

_MAX_PROBLEMS_OF_A_FILE = 10

Advance = Callable[[float], None]  # Takes the number of bytes of the file that have been read.


class Checker(ABC):
    """Checks the files of one format in turn. Its `str` tells how much it has read."""

    def __init__(self, data: Data) -> None:
        self.count = 0  # The datasets or records that were read.
        self.unchecked = 0  # Those among them that no checksum covers.

    @abstractmethod
    def problems(self, source: SourceFile, advance: Advance) -> Iterator[str]:
        """Reads the whole file, and yields a line for each fault."""


def verify(data: Data) -> bool:
    """Checks each file, prints the report, and returns whether all data was read and sound."""
    checker = data.checker(data)
    bad: dict[str, list[str]] = {}
    with progress_bar("Verifying", data.size, "B", at_once=True) as bar:
        for source in data.files:
            size = source.identity().size
            advance = functools.partial(_advance, bar, bar.n, size)
            try:
                problems = list(checker.problems(source, advance))
            except (DataError, OSError) as error:
                problems = [str(error)]
            if problems:
                bad[source.name] = problems
            advance(size)
    say(f"{data}: {checker}", bold=True)
    for name, problems in bad.items():
        section(short_path(name), problems, _MAX_PROBLEMS_OF_A_FILE)
    if unread := data.files.unreadable:
        section("Not checked", [short_path(name) for name in unread], _MAX_PROBLEMS_OF_A_FILE)
    if bad:
        say()
        say(f"Damaged or unreadable: {len(bad):,} of {counted(len(data.files), 'file')}.")
    else:
        which = f"{checker.unchecked:,} of them" if checker.unchecked < checker.count else "them"
        caveat = f" No checksum covers {which}, so a changed value there would go unnoticed."
        verdict = "No damage found."
        if unread:
            say()
            verdict = f"Passed over: {counted(len(unread), 'file')}. The rest is sound."
        say(verdict + caveat * bool(checker.unchecked))
    return not (bad or unread)


def _advance(bar: Any, start: int, size: int, done: float) -> None:
    bar.update(max(0, start + min(int(done), size) - bar.n))
