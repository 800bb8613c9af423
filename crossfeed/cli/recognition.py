"""Tell the format of the files that a path leads to, by their names or their content."""

import collections
import contextlib
import os
from collections.abc import Iterable, Sequence

from crossfeed.cli.formats import FORMATS, Format
from crossfeed.cli.terminal import RefusalError, complain
from crossfeed.errors import DataError
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.files.finding.aliases import file_ids
from crossfeed.loaders.files.finding.find import Finder
from crossfeed.loaders.files.finding.kinds import ending_in
from crossfeed.loaders.files.local import OpenFiles
from crossfeed.loaders.files.names import is_of_common_format, natural_key

_ANY_FILE = ending_in([""])
_HEAD_BYTES = 512


def format_of(paths: Sequence[str], open_files: OpenFiles) -> Format:
    """Returns the one format that the paths lead to, and names those that give way to it."""
    taken, aside = set[str](), set[str]()
    for path in paths:
        found = _formats_under(path, open_files)
        taken |= {name for name in found if not FORMATS[name].gives_way} or found
        aside |= found
    row, *others = rows = _rows(taken)
    if others:
        titles = "both " * (len(rows) == 2) + _titles(rows)
        raise RefusalError(
            f"There are {titles} files. Name those of one kind, or give their folder with "
            f"{_flags(rows)}."
        )
    if rows := _rows(aside - taken):
        titles = _titles(rows)
        complain(
            "note", f"Reading the {row.title} files. For the {titles} ones, pass {_flags(rows)}."
        )
    return row


def format_by_name(name: str) -> str | None:
    return next((row.name for row in FORMATS.values() if row.detector.has_name(name)), None)


def _rows(names: set[str]) -> list[Format]:
    return [row for row in FORMATS.values() if row.name in names]


def _titles(rows: Sequence[Format]) -> str:
    *others, last = (row.title for row in rows)
    return f"{', '.join(others)} and {last}" if others else last


def _flags(rows: Iterable[Format]) -> str:
    return " or ".join(f"--format {row.name}" for row in rows)


def _formats_under(path: str, open_files: OpenFiles) -> set[str]:
    if whole := {
        row.name for row in FORMATS.values() if row.is_folder and row.detector.is_one(path)
    }:
        return whole
    try:
        files = _files_under(path, open_files)
    except (FileNotFoundError, PermissionError) as error:
        if unlisted := _unlisted_formats(path, open_files):
            return unlisted
        if "@" in path and isinstance(error, FileNotFoundError):
            # Perhaps a set of shards, which only its own loader expands.
            return {row.name for row in FORMATS.values() if row.has_shards}
        raise
    if len(files) == 1:
        if (local := files[0].local_path) and os.path.exists(local) and not os.path.isfile(local):
            raise DataError(f"{local!r} is a pipe or a device. Save its content to a file first.")
        if shown := _format_by_content(files[0]):
            return {shown}
    if found := _formats_among(files, path, open_files) or _unlisted_formats(path, open_files):
        return found
    titles = [row.title for row in FORMATS.values()]
    if len(files) > 1:
        raise DataError(f"None of the {len(files)} files under {path!r} is {' or '.join(titles)}.")
    from crossfeed.loaders.tfrecord.foreign_files import recognise

    head = _head(files[0])
    what, remedy = recognise(head) or ("damaged or of another format" if head else "empty", "")
    raise DataError(f"{files[0].name!r} is neither {' nor '.join(titles)}: it is {what}. {remedy}")


def _unlisted_formats(path: str, open_files: OpenFiles) -> set[str]:
    """Finds stores that no listing shows, as a server gives none or their files are hidden."""
    rows = (row for row in FORMATS.values() if row.is_folder)
    return {row.name for row in rows if row.detector.finds_any(path, open_files)}


def _files_under(path: str, open_files: OpenFiles) -> list[SourceFile]:
    listed = Finder(_ANY_FILE, open_files).list_all(path)
    file_ids(listed.matched)  # It raises for a broken link.
    broken = set(listed.broken_links)
    files = [file for file in listed.matched + listed.inside if file.name not in broken]
    if not files:
        raise FileNotFoundError(f"There are no files under {path!r}.")
    return sorted(files, key=lambda file: natural_key(file.name))


def _formats_among(files: Sequence[SourceFile], path: str, open_files: OpenFiles) -> set[str]:
    by_name = collections.defaultdict(list)
    for file in files:
        by_name[format_by_name(file.name) or ""].append(file)
    unnamed = by_name.pop("", [])
    found = set(by_name)
    for row in (row for row in FORMATS.values() if row.is_folder):
        others = [file for file in unnamed if not row.detector.may_be_part(file.name)]
        has_parts = len(others) < len(unnamed)
        if has_parts and (row.name in found or row.detector.finds_any(path, open_files)):
            found, unnamed = found | {row.name}, others
    if all(FORMATS[name].gives_way for name in found):  # The data itself may have any name.
        suspects = [file for file in unnamed if not (found and is_of_common_format(file.name))]
        for shown in filter(None, map(_format_by_content, suspects)):
            found.add(shown)
            if not FORMATS[shown].gives_way:
                break
    strays = {
        name
        for name, some in by_name.items()
        if len({os.path.dirname(file.name) for file in some}) < FORMATS[name].min_folders
    }
    return found - strays or found


def _format_by_content(file: SourceFile) -> str | None:
    with contextlib.suppress(DataError):  # Whoever reads the file reports it.
        head = _head(file)
        for row in FORMATS.values():
            if row.signature and head.startswith(row.signature):
                return row.name
        # Formats without a signature go first, since a record may hold a whole file that has one.
        for row in sorted(FORMATS.values(), key=lambda row: (row.gives_way, bool(row.signature))):
            if row.detector.has_content(file):
                return row.name
    return None


def _head(file: SourceFile) -> bytes:
    return bytes(file.read_bytes(0, min(file.identity().size, _HEAD_BYTES)))
