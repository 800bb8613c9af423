"""Choose the files of one format from a listing, and account for those that are left."""

import collections
import os
from collections.abc import Sequence

from crossfeed.errors import DataError, listing
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.files.finding.kinds import FileKind
from crossfeed.loaders.files.finding.packed import is_packed
from crossfeed.loaders.files.names import (
    LEFTOVER,
    PARTIAL_ENDINGS,
    is_of_common_format,
    without_numbers,
)

# Of the files with one unknown ending, so many are opened before the rest count as foreign.
_MAX_LOCAL_MISSES, _MAX_REMOTE_MISSES = 200, 3


def by_content(
    others: Sequence[SourceFile], chosen: Sequence[SourceFile], kind: FileKind, notes: list[str]
) -> list[SourceFile]:
    """Returns those `others` that have the format, or are numbered like a file that has it."""
    sure = [file for file in others if kind.has_content and kind.has_content(file)]
    # A damaged `part-7` beside a sound `part-6` must be reported, not taken for a stray file.
    patterns = {without_numbers(file.name) for file in (*chosen, *sure)} if others else set()
    found = [file for file in others if without_numbers(file.name) in patterns]
    names = {file.name for file in (*chosen, *found)}
    endings = set(map(_ending, names)) - {""} if others else set()
    lookalikes = [
        repr(file.name)
        for file in others
        if file.name not in names and _ending(file.name) in endings and file.identity().size
    ]
    if lookalikes:  # Or a damaged `train.bin` would vanish beside `val.bin`.
        notes.append(
            "Left out files that are named like the data beside them, but do not begin with a "
            f"record: {listing(lookalikes)}. Repair or move them, or list the files to read."
        )
    return found


def oddly_named(others: Sequence[SourceFile], kind: FileKind) -> list[SourceFile]:
    """Returns those `others` that have the format under another suffix, apart from backups."""
    found = []
    misses: collections.Counter[str] = collections.Counter()
    for file in others if kind.has_content else ():
        name = file.name
        if is_of_common_format(name) or is_packed(name) or LEFTOVER.search(os.path.basename(name)):
            continue
        ending = without_numbers(os.path.splitext(name)[1])
        if misses[ending] < (_MAX_LOCAL_MISSES if file.local_path else _MAX_REMOTE_MISSES):
            if _has_content(file, kind):
                found.append(file)
            else:
                misses[ending] += 1
    return found


def unfinished(
    others: Sequence[SourceFile], chosen: Sequence[SourceFile], kind: FileKind
) -> list[str]:
    """Returns the names of partial downloads whose complete file is not there."""
    partial = [file.name for file in others if file.name.lower().endswith(PARTIAL_ENDINGS)]
    present = {file.name for file in chosen} if partial else set()
    finals = ((name, name.rpartition(".")[0]) for name in partial)
    return [name for name, final in finals if kind.has_name(final) and final not in present]


def _has_content(file: SourceFile, kind: FileKind) -> bool:
    try:
        return bool(kind.has_content and kind.has_content(file))
    except (DataError, OSError):  # A stray file that cannot be read must not stop a loader.
        return False


def _ending(name: str) -> str:
    return os.path.basename(name).partition(".")[2]
