"""Index a list of HDF5 files, through the cache, for the array readers."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import h5py

from crossfeed.errors import DamageError, DataError, DataWarning, listing, report_all
from crossfeed.loaders.arrays.geometry import HyperslabReader
from crossfeed.loaders.arrays.indexed_file import IndexedFile
from crossfeed.loaders.arrays.storage.layouts import DatasetLayout, FileRecord, Lookup, Meaning
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.files.local import LocalFile, OpenFiles
from crossfeed.loaders.hdf5 import conventions
from crossfeed.loaders.hdf5.h5py_fallback import Handles, open_fallback
from crossfeed.loaders.hdf5.index_cache import IndexCache
from crossfeed.loaders.hdf5.lookups import index_file
from crossfeed.loaders.hdf5.opening import files_being_written, opened
from crossfeed.loaders.progress import progress_bar

SUFFIXES = (
    *(".h5", ".hdf5", ".hdf", ".he5", ".hf5", ".h5py", ".h5ad", ".nwb"),
    *(".nc", ".nc4", ".mat", ".nxs", ".nx", ".nx5", ".cxi"),
)


class Hdf5File(IndexedFile):
    """An indexed HDF5 file, which falls back on h5py and may follow MATLAB or netCDF."""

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
            return conventions.meaning(layout, self.source.name)
        return super().meaning(layout)


def index_files(
    sources: Sequence[SourceFile],
    lookups: Sequence[Lookup],
    open_files: OpenFiles,
    file_filter: Callable[[h5py.File], Any] | None = None,
    skip_damaged: bool = False,
    apply_conventions: bool | None = False,
) -> tuple[list[IndexedFile], list[str]]:
    """Returns the files that could be indexed, and a message for each one that could not."""
    files: list[IndexedFile] = []
    problems: list[str] = []
    skipped: list[str] = []
    writing, handles = files_being_written(), Handles()

    def indexed(source: SourceFile, cache: IndexCache) -> Hdf5File:
        identity = source.identity()  # Taken first, so that a change during indexing is noticed.
        record = None if identity.origin in writing else cache.get(source.name, identity)
        if record is None:
            record = index_file(source, lookups, writing)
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
