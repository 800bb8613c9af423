"""Index Zarr stores for the array readers. That reads a few documents, so it is not cached."""

import threading
import warnings
from collections.abc import Sequence

from crossfeed.errors import DamageError, DataError, DataWarning, callers_level, listing, report_all
from crossfeed.loaders.arrays.geometry import HyperslabReader
from crossfeed.loaders.arrays.indexing.indexed_file import IndexedFile, changed
from crossfeed.loaders.arrays.indexing.lookups import find_all
from crossfeed.loaders.arrays.indexing.unwritten import MissingReport
from crossfeed.loaders.arrays.meanings.comparison import meant_shape
from crossfeed.loaders.arrays.opening import Query
from crossfeed.loaders.arrays.storage.layouts import DatasetLayout, FileRecord, Lookup, Meaning
from crossfeed.loaders.files.base import Identity
from crossfeed.loaders.limits import Limits
from crossfeed.loaders.progress import progress_bar
from crossfeed.loaders.zarr.stores import LocalFolder, RemoteFolder, Store, ZipStore
from crossfeed.loaders.zarr.tree import ZarrTree, chunks_of
from crossfeed.loaders.zarr.watching import Rota

_MAX_SURVEYED_FILES, _MAX_SURVEYED_CHUNKS = 2**12, 2**17


class ZarrFile(IndexedFile):
    """An indexed store. With `apply`, its arrays have the shapes that their conventions mean."""

    source: Store

    def __init__(
        self,
        store: Store,
        lookups: Sequence[Lookup],
        missing: MissingReport | None = None,
        limits: Limits | None = None,
        apply: bool | None = False,
        rota: Rota | None = None,
    ) -> None:
        identity = store.indexed if isinstance(store, ZipStore) else Identity(0, "", 0)
        super().__init__(store, identity, lookups, [])
        self.missing, self._apply, self._checking = missing, apply, threading.Lock()
        self._limits, self._rota = limits, rota
        self.record = self._index(store)
        self._watch = self.tree.watch

    def _index(self, store: Store) -> FileRecord:
        tree = ZarrTree(store, self.missing, self._limits, self._rota)
        keys = (lookup.paths[0] for lookup in self._lookups)
        if tree.is_array("") and (key := next((key for key in keys if key.strip("/")), None)):
            raise DataError(
                f"{store.name!r} is one array, so it has no {key!r}. Leave the key out, or write "
                "'/' in a Field."
            )
        record = find_all(tree, store.name, self._lookups)
        self.tree, self.source.summarise = tree, tree.excerpt
        return record

    def reindex(self) -> FileRecord:
        return self._index(self.source.reopened())

    def open_fallback(self, layout: DatasetLayout) -> HyperslabReader:
        return self.tree.reader(layout)

    def meaning(self, layout: DatasetLayout) -> Meaning:
        if self._apply and layout.convention:
            return meant_shape(layout, self.source.name)
        return super().meaning(layout)

    def identity_of(self, layout: DatasetLayout) -> Identity:
        is_folder = isinstance(self.source, LocalFolder)
        return self.tree.identity_of(layout.name.strip("/")) if is_folder else self.identity

    def covers_its_values(self) -> bool:
        return not isinstance(self.source, RemoteFolder)

    def refresh(self) -> None:
        """Checks a zip as one file, and of a folder what was read and some of what is cached."""
        if isinstance(self.source, ZipStore):
            super().refresh()
            return
        with self._checking:
            if self._watch.has_changed():
                if isinstance(self.source, RemoteFolder):
                    raise changed(self.source)
                self._index_again()
                self._watch = self.tree.watch


def index_stores(
    stores: Sequence[Store], query: Query, missing: MissingReport
) -> tuple[list[ZarrFile], list[str]]:
    """Returns the stores that could be indexed, and a message for each one that could not."""
    files: list[ZarrFile] = []
    problems: list[str] = []
    skipped: list[str] = []
    options = missing, query.resources.limits, query.conventions, Rota()
    with progress_bar("Indexing", len(stores), "stores") as bar:
        for store in stores:
            bar.update()
            try:
                files.append(ZarrFile(store, query.lookups, *options))
            except DataError as error:
                may_skip = query.skip_damaged and isinstance(error, DamageError)
                (skipped if may_skip else problems).append(str(error))
    if not files:
        raise report_all(problems + skipped, "stores")
    if skipped:
        message = f"Skipped {len(skipped)} damaged stores:\n  " + listing(skipped, "\n  ", 1000)
        warnings.warn(message, DataWarning, stacklevel=callers_level())
    if missing.is_wanted:
        _survey(files)
    return files, problems


def _survey(files: list[ZarrFile]) -> None:
    """Finds the missing chunks of as many local arrays as is quick. Reading finds the others."""
    file_room, chunk_room = _MAX_SURVEYED_FILES, _MAX_SURVEYED_CHUNKS
    for file in (file for file in files if file.source.local_path):
        for layout in file.tree.layouts.values():
            chunks = chunks_of(layout)
            if chunks.file_count <= file_room and chunks.count <= chunk_room:
                file_room, chunk_room = file_room - chunks.file_count, chunk_room - chunks.count
                layout.written = chunks.written()
