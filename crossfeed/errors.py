"""The exception and warning that crossfeed raises about data."""

import inspect
from collections.abc import Sequence

_MAX_LISTED = 10


class DataError(Exception):
    """Says that data is damaged, or does not fit what was asked of it.

    The message names the file, the key or record, and a remedy.
    """


class DamageError(DataError):
    """The bytes themselves are bad. Only these errors can be skipped on request."""


class DataWarning(UserWarning):
    """Says that data loads, but something was skipped, or will be slow or easy to misread."""


def callers_level() -> int:
    """Returns the `stacklevel` that points a warning at the first caller outside this package."""
    frame, level = inspect.currentframe(), 0
    while frame and str(frame.f_globals.get("__name__")).startswith("crossfeed."):
        frame, level = frame.f_back, level + 1
    return level


def listing(items: Sequence[str], separator: str = ", ", most: int = _MAX_LISTED) -> str:
    """Join items for a message, counting those that do not fit."""
    shown = list(items[:most])
    if len(items) > most:
        shown.append(f"and {len(items) - most} more")
    return separator.join(shown)


def printable(text: object) -> str:
    """Escape control characters in text that may quote a file's content."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))


def report_all(problems: Sequence[str], subject: str = "files") -> DataError:
    """Returns one error for all problems, so that users need not fix them one run at a time."""
    if len(problems) == 1:
        return DataError(problems[0])
    return DataError(f"{len(problems)} {subject} cannot be loaded:\n  " + listing(problems, "\n  "))
