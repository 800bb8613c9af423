"""Index a list of HDF5 files, through the cache, for the array readers."""

import contextlib
import os
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import h5py

from crossfeed.errors import DamageError, DataError, DataWarning, callers_level, listing, report_all
from crossfeed.loaders.arrays.geometry import HyperslabReader
from crossfeed.loaders.arrays.indexing.indexed_file import IndexedFile
from crossfeed.loaders.arrays.meanings.comparison import meant_shape
from crossfeed.loaders.arrays.storage.layouts import DatasetLayout, FileRecord, Lookup, Meaning
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.files.finding.aliases import file_ids
from crossfeed.loaders.files.finding.find import Found, warn_of_other_suffixes
from crossfeed.loaders.files.local import LocalFile, OpenFiles
from crossfeed.loaders.hdf5 import masters
from crossfeed.loaders.hdf5.aliases import Located, may_repeat
from crossfeed.loaders.hdf5.h5py_fallback import Handles, open_fallback
from crossfeed.loaders.hdf5.index_cache import IndexCache
from crossfeed.loaders.hdf5.lookups import index_file, locate, record_of
from crossfeed.loaders.hdf5.opening import files_being_written, opened
from crossfeed.loaders.progress import progress_bar

_MAX_ODD_FILES_OPENED = 100


class Hdf5File(IndexedFile):
    """An indexed HDF5 file, which falls back on h5py and may follow a convention."""

    __slots__ = ("_apply_conventions", "_handles")

    def __init__(self, *indexed: Any, handles: Handles, apply: bool | None) -> None:
        super().__init__(*indexed)
        self._handles, self._apply_conventions = handles, apply

    def reindex(self) -> FileRecord:
        return index_file(self.source, self._lookups, files_being_written())

    def open_fallback(self, layout: DatasetLayout) -> HyperslabReader:
        return open_fallback(layout, self.source_of(layout), self._handles)

    def meaning(self, layout: DatasetLayout) -> Meaning:
        if self._apply_conventions and layout.convention:
            return meant_shape(layout, self.source.name)
        return super().meaning(layout)


def index_files(
    sources: Found,
    lookups: Sequence[Lookup],
    open_files: OpenFiles,
    file_filter: Callable[[h5py.File], Any] | None = None,
    skip_damaged: bool = False,
    apply_conventions: bool | None = False,
    framed: Collection[int] = (),
) -> tuple[list[IndexedFile], list[str]]:
    """Returns the files that could be indexed, and a message for each one that could not.

    Of a master and its parts, only one side is returned. `framed` are the lookups cut into samples.
    """
    files: list[IndexedFile] = []
    faults: list[tuple[SourceFile, str]] = []
    linking: dict[str, list[list[Located]]] = {}
    skipped: list[str] = []
    writing, handles = files_being_written(), Handles()

    def indexed(source: SourceFile, cache: IndexCache) -> Hdf5File:
        identity = source.identity()  # Taken first, so that a change during indexing is noticed.
        record = None if identity.origin in writing else cache.get(source.name, identity)
        if record is None:
            found = locate(source, lookups, writing)
            record = record_of(found)
            if may_repeat(found):
                linking[source.name] = found
            else:
                cache.put(source.name, identity, record)
        file = Hdf5File(source, identity, lookups, record, handles=handles, apply=apply_conventions)
        for match in (match for matches in record for match in matches):
            if match.elsewhere and isinstance(match.found, DatasetLayout):
                holder = LocalFile(match.found.holder, open_files)
                file.holders[holder.name] = holder, holder.identity()
        return file

    with (
        contextlib.closing(IndexCache(lookups)) as cache,
        progress_bar("Indexing", len(sources), "files") as bar,
    ):
        for source in sources:
            bar.update()
            try:
                if file_filter is None or _passes(source, file_filter):
                    files.append(indexed(source, cache))
            except DataError as error:
                if skip_damaged and isinstance(error, DamageError):
                    skipped.append(str(error))
                else:
                    faults.append((source, str(error)))
    parts = masters.parts_of(linking)
    problems = [
        fault
        for source, fault in faults
        if not (source.name in sources.searches and _is_only_a_part(source, lookups, parts))
    ]
    if not files:
        raise report_all(problems + skipped or [f"file_filter rejected all {len(sources)} files."])
    if skipped:
        message = f"Skipped {len(skipped)} damaged files:\n  " + listing(skipped, "\n  ", 1000)
        warnings.warn(message, DataWarning, stacklevel=2)
    if linking:
        for file in files:
            if file.source.name not in linking and os.path.realpath(file.source.name) in parts:
                linking[file.source.name] = locate(file.source, lookups, writing)
        dropped = masters.redundant(linking, sources.searches)
        files = [file for file in files if file.source.name not in dropped]
        kept = {name: found for name, found in linking.items() if name not in dropped}
        if repeats := masters.repeats(kept, framed):
            warnings.warn(repeats, DataWarning, stacklevel=callers_level())
    others = [other for other in sources.oddly_named if os.path.realpath(other.name) not in parts]
    if others:
        _warn_if_wanted(others[:_MAX_ODD_FILES_OPENED], sources, lookups, file_filter)
    return files, problems


def _is_only_a_part(
    source: SourceFile, lookups: Sequence[Lookup], parts: Mapping[str, set[Any]]
) -> bool:
    """Tells whether masters serve all that a file has of the keys. It may then lack the others."""
    used = parts.get(os.path.realpath(source.name))
    for lookup in lookups if used else ():
        with contextlib.suppress(DataError):
            (matches,) = locate(source, [lookup], set())
            if any(number not in (used or ()) for each in matches for _, number in each.extents):
                return False
    return bool(used)


def _warn_if_wanted(
    others: Sequence[SourceFile],
    sources: Sequence[SourceFile],
    lookups: Sequence[Lookup],
    file_filter: Callable[[h5py.File], Any] | None,
) -> None:
    """Warns if a file that its suffix kept out has the keys, which a model's weights would not."""
    ids = file_ids([*sources, *others])
    read, wanted = set(ids[: len(sources)]), list[SourceFile]()
    for other, file_id in zip(others, ids[len(sources) :], strict=True):
        # A filter may raise anything for a file that it was not written for.
        with contextlib.suppress(Exception):
            if file_id not in read:
                index_file(other, lookups, set())
                if file_filter is None or _passes(other, file_filter):
                    wanted.append(other)
    if wanted:
        warn_of_other_suffixes(wanted)


def _passes(source: SourceFile, file_filter: Callable[[h5py.File], Any]) -> bool:
    with opened(source) as file:
        try:
            return bool(file_filter(file))
        except Exception as error:
            error.add_note(f"Raised by file_filter for {source.name!r}.")
            raise
