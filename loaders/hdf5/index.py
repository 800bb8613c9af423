"""Index a list of files, and notice when one of them changes afterwards."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import h5py
import numpy as np

from crossfeed.errors import DamageError, DataError, DataWarning, listing, report_all
from crossfeed.loaders.arrays import dtypes
from crossfeed.loaders.arrays.storage.layouts import DatasetLayout, FileRecord, Lookup
from crossfeed.loaders.files.base import Identity, SourceFile
from crossfeed.loaders.files.local import LocalFile, OpenFiles
from crossfeed.loaders.hdf5.index_cache import IndexCache
from crossfeed.loaders.hdf5.lookups import index_file
from crossfeed.loaders.hdf5.opening import files_being_written, opened
from crossfeed.loaders.progress import progress_bar

SUFFIXES = (
    *(".h5", ".hdf5", ".hdf", ".he5", ".hf5", ".h5py", ".h5ad", ".nwb"),
    *(".nc", ".nc4", ".mat", ".nxs", ".nx", ".nx5", ".cxi"),
)

_refreshing = threading.Lock()


class IndexedFile:
    """A file with its record. Readers call `refresh` after reading, before they trust the bytes."""

    __slots__ = ("_identity", "_lookups", "holders", "record", "source", "version")

    changes: ClassVar[int] = 0
    """Counts changes to any file, so that one comparison tells that no record has changed."""

    def __init__(
        self, source: SourceFile, identity: Identity, lookups: Sequence[Lookup], record: FileRecord
    ) -> None:
        self.source, self._identity, self._lookups, self.record = source, identity, lookups, record
        self.version = 0
        """`changes` as of this file's last one. Whatever was read before that is void."""
        self.holders: dict[str, tuple[SourceFile, Identity]] = {}
        """The files that external links lead to."""

    def source_of(self, stored: DatasetLayout) -> SourceFile:
        return self.holders[stored.holder][0] if stored.holder else self.source

    def covers_its_values(self) -> bool:
        """Whether its own identity and those of `holders` change whenever a value does."""
        return not any(
            match.found.access == "linked"
            if isinstance(match.found, DatasetLayout)
            else match.elsewhere
            for matches in self.record
            for match in matches
        )

    def refresh(self) -> None:
        """Follow a file that was touched or edited in place; refuse any greater change.

        Merely opening a file for writing changes its time, and that must not end a training run.
        """
        for holder, identity in self.holders.values():
            if _current_identity(holder)[:3] != identity[:3]:
                raise _changed(holder, " The target of a link may not be edited either.")
        if self.source.is_still(self._identity):
            return
        with _refreshing:
            identity = _current_identity(self.source)
            if identity == self._identity:
                return
            if identity.origin != self._identity.origin or self.source.local_path is None:
                raise _changed(self.source)
            try:
                record = index_file(self.source, self._lookups, files_being_written())
            except DataError as error:
                raise _changed(self.source, f" Now: {error}") from error
            if _outline(record) != _outline(self.record):
                raise _changed(self.source)
            self.record = record
            self.version = IndexedFile.changes + 1
            IndexedFile.changes = self.version
            # Last, because a reader that finds it current goes on without taking the lock.
            self._identity = identity


def index_files(
    sources: Sequence[SourceFile],
    lookups: Sequence[Lookup],
    open_files: OpenFiles,
    file_filter: Callable[[h5py.File], Any] | None = None,
    skip_damaged: bool = False,
) -> tuple[list[IndexedFile], list[str]]:
    """The files that could be indexed, and a message for each one that could not."""
    files: list[IndexedFile] = []
    problems: list[str] = []
    skipped: list[str] = []
    writing = files_being_written()
    with (
        contextlib.closing(IndexCache(lookups)) as cache,
        progress_bar("Indexing", len(sources), "files") as bar,
    ):
        for source in sources:
            bar.update()
            try:
                if file_filter is None or _passes(source, file_filter):
                    files.append(_indexed(source, lookups, cache, writing, open_files))
            except DataError as error:
                skip = skip_damaged and isinstance(error, DamageError)
                (skipped if skip else problems).append(str(error))
    if not files:
        raise report_all(problems + skipped or [f"file_filter rejected all {len(sources)} files."])
    if skipped:
        message = f"Skipped {len(skipped)} damaged files:\n  " + listing(skipped, "\n  ", 1000)
        warnings.warn(message, DataWarning, stacklevel=2)
    return files, problems


def _passes(source: SourceFile, file_filter: Callable[[h5py.File], Any]) -> bool:
    with opened(source) as file:
        try:
            return bool(file_filter(file))
        except Exception as error:
            error.add_note(f"Raised by file_filter for {source.name!r}.")
            raise


def _indexed(
    source: SourceFile,
    lookups: Sequence[Lookup],
    cache: IndexCache,
    writing: set[str],
    open_files: OpenFiles,
) -> IndexedFile:
    identity = source.identity()  # Taken first, so that a change during indexing is noticed.
    record = None if identity.origin in writing else cache.get(source.name, identity)
    if record is not None:
        return IndexedFile(source, identity, lookups, record)
    record = index_file(source, lookups, writing)
    cache.put(source.name, identity, record)
    file = IndexedFile(source, identity, lookups, record)
    for match in (match for matches in record for match in matches):
        if isinstance(match.found, DatasetLayout) and match.found.holder:
            holder = LocalFile(match.found.holder, open_files)
            file.holders[holder.name] = holder, holder.identity()
    return file


def _outline(record: FileRecord) -> list[Any]:
    """What the loader's length, shapes and per-file values were derived from."""

    def outline(found: Any) -> Any:
        if isinstance(found, np.ndarray):
            return repr(found.tolist())
        return found.shape, dtypes.to_text(found.dtype), repr(found.convention), found.holder

    return [[(match.group, outline(match.found)) for match in matches] for matches in record]


def _current_identity(source: SourceFile) -> Identity:
    try:
        return source.identity()
    except OSError as error:
        raise _changed(source, " It can no longer be found.") from error


def _changed(source: SourceFile, detail: str = "") -> DataError:
    return DataError(
        f"{source.name!r} has changed since the loader was built: it was replaced, grown or "
        f"truncated.{detail} Build the loader again once the file is complete."
    )
