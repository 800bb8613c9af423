"""Decide which file names count as data, and how they sort."""

import re
from collections.abc import Collection
from typing import Any

_DIGITS = re.compile(r"([0-9]+)")


def natural_key(path: str) -> tuple[Any, ...]:
    """Return a key that sorts "run2/b" before "run10/a", and "folder/a" before "folder-2"."""
    parts: list[Any] = _DIGITS.split(path.replace("/", "\0"))
    parts[1::2] = map(int, parts[1::2])
    return parts, path


def is_hidden(name: str) -> bool:
    """Tell whether a name is a dot file, such as macOS's `._*`, or the folder that its zips add."""
    return name.startswith(".") or name == "__MACOSX"


def is_wanted(name: str, suffixes: Collection[str]) -> bool:
    return not is_hidden(name) and name.lower().endswith(tuple(suffixes))


def nothing_found(path: str, suffixes: Collection[str]) -> FileNotFoundError:
    return FileNotFoundError(
        f"Found no files ending in {', '.join(suffixes)} under {path!r}. "
        "Name files with other endings directly, or with a glob."
    )
