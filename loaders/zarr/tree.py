"""Read the groups and arrays of one store from its documents, and only those that are asked for."""

import functools
import json
import os
from collections.abc import Iterable
from typing import Any

from crossfeed.errors import DamageError, DataError, printable
from crossfeed.loaders.arrays.geometry import HyperslabReader
from crossfeed.loaders.arrays.indexing.unwritten import MissingReport
from crossfeed.loaders.arrays.sparse import composites
from crossfeed.loaders.arrays.storage.chunks import Chunks
from crossfeed.loaders.arrays.storage.layouts import DatasetLayout
from crossfeed.loaders.files.base import Identity, spread
from crossfeed.loaders.files.names import is_hidden
from crossfeed.loaders.limits import Limits
from crossfeed.loaders.zarr.chunks import ArrayChunks, ShardedChunks
from crossfeed.loaders.zarr.conventions import convention_of
from crossfeed.loaders.zarr.metadata import ArrayMetadata
from crossfeed.loaders.zarr.nodes import Array, Group
from crossfeed.loaders.zarr.stores import MARKERS, LocalFolder, RemoteFolder, Store
from crossfeed.loaders.zarr.watching import Rota, Stamp, Watch

_MAX_DOCUMENT_BYTES = 2**30
_PROBED_ARRAYS = 8


class ZarrTree:
    """The `Tree` of a store. Its layouts tell `report` of missing chunks, if there is one.

    Consolidated metadata goes stale when an array grows. So it serves only to list a remote
    store, and each array is read from its own document.
    """

    def __init__(
        self,
        store: Store,
        report: MissingReport | None = None,
        limits: Limits | None = None,
        rota: Rota | None = None,
    ) -> None:
        self.store, self.watch = store, Watch(rota)
        self.report, self._limits = report, limits or Limits()
        self.layouts: dict[str, DatasetLayout] = {}
        """Those that have been asked for."""
        self._documents: dict[str, Any] = {}
        self._stamps: dict[str, Stamp] = {}
        self._nodes: dict[str, Group | Array | None] = {}
        self._identities: dict[str, Identity] = {}
        self._is_web, self._lists = store.name.startswith(("http:", "https:")), True
        self._markers: tuple[str, ...] = MARKERS
        if root := self._marker(""):
            self._markers = MARKERS[:1] if root == MARKERS[0] else MARKERS[1:]

    def exists(self, path: str) -> bool:
        if not path or self._marker(path):
            return True
        is_inside_array = _is_plain(path) and self.is_array(path.rpartition("/")[0])
        return _is_plain(path) and not is_inside_array and self.store.has_folder(path)

    def is_array(self, path: str) -> bool:
        key = self._marker(path)
        return bool(key) and (
            key.endswith(".zarray") or self._document(key).get("node_type") == "array"
        )

    def stands_for_array(self, path: str) -> bool:
        return not self.is_array(path) and composites.stands_for_array(self.node(path))

    def children(self, path: str) -> Iterable[str]:
        if self.is_array(path):
            return []
        known: dict[str, None] = {}
        if self._is_web:
            below = (key.rpartition("/")[0].rpartition("/") for key in self._consolidated)
            known = {name: None for parent, _, name in below if name and parent == path}
        listed = (name for name in self._listed(path) if name not in known)
        names = (name for name in listed if not is_hidden(name) and name not in MARKERS)
        return [*known, *(name for name in names if self.exists(_joined(path, name)))]

    def _listed(self, path: str) -> list[str]:
        """Lists even a consolidated store, which may have grown, until its server refuses."""
        if self._lists:
            try:
                return self.store.names(path)
            except DataError:
                if not (self._consolidated and self._is_web):
                    raise
                self._lists = False
        return []

    def attributes(self, path: str) -> Any:
        key = self._marker(path)
        if key.endswith(MARKERS[0]):
            found = self._document(key).get("attributes")
        else:
            found = self._document(_joined(path, ".zattrs"))
        return found if isinstance(found, dict) else {}

    def node(self, path: str) -> Group | Array | None:
        """Returns a group or an array with the methods that conventions use."""
        if path not in self._nodes:
            if self.is_array(path):
                document = {**self._document(self._marker(path)), "attributes": {}}
                where = f"{path!r} in {self.store.name!r}" if path else repr(self.store.name)
                self._nodes[path] = Array(self, path, ArrayMetadata(document, where))
            else:
                self._nodes[path] = Group(self, path) if self.exists(path) else None
        return self._nodes[path]

    def layout(self, path: str) -> DatasetLayout:
        if not self.is_array(path):
            return composites.group_layout(
                self.node(""), path, self.store.name, lambda name: self.layout(_joined(path, name))
            )
        if path not in self.layouts:
            nodes: Any = self.node(""), self.node(path)
            layout = self.stored(path, self.report)
            layout.convention = convention_of(*nodes)
            self.layouts[path] = layout
        return self.layouts[path]

    def stored(self, path: str, report: MissingReport | None) -> DatasetLayout:
        """Returns an array's layout without its convention."""
        array: Any = self.node(path)
        metadata, key = array.metadata, self._marker(path)
        stamp = self._stamps.get(key) or Stamp.of(self.store, key)
        kind = ShardedChunks if metadata.sharding else ArrayChunks
        files = kind(self.store, path, metadata, stamp, self.watch, report, self._limits.item_bytes)
        is_direct = metadata.filters is not None and metadata.shape and all(metadata.shape)
        return DatasetLayout(
            path or "/",
            metadata.shape,
            metadata.dtype,
            "chunked" if is_direct else "library",
            chunks=metadata.chunks,
            filters=metadata.filters or (),
            fill=metadata.fill,
            files=files,
            chunk_order=metadata.order,
        )

    def reader(self, layout: DatasetLayout) -> HyperslabReader:
        """Returns a reader for any of this store's layouts."""
        metadata = chunks_of(layout).metadata
        return Chunks(
            layout, self.store, metadata.decode if metadata.filters is None else None
        ).read

    def identity_of(self, path: str) -> Identity:
        """Sums up the files of an array in a local folder, as they were when first asked for."""
        if path not in self._identities:
            self._identities[path] = LocalFolder(os.path.join(self.store.name, path)).identity()
        return self._identities[path]

    def excerpt(self) -> list[str | bytes]:
        """Sums up the arrays that were asked for, alike for a folder, its zip and its URL."""
        parts: list[str | bytes] = []
        paths = list(self.layouts)
        for path in (paths[n] for n in spread(len(paths) - 1, _PROBED_ARRAYS) if paths):
            layout = self.layouts[path]
            parts += [f"{layout.shape} {layout.chunks} {layout.dtype.str}", layout.fill]
            parts += chunks_of(layout).excerpt()
        return parts

    def _marker(self, path: str) -> str:
        """Returns the key of the document that makes a path an array or a group, or ""."""
        if path and not _is_plain(path):
            return ""
        keys = (_joined(path, marker) for marker in self._markers)
        if not path and isinstance(self.store, RemoteFolder):
            return self.store.marker
        return next((key for key in keys if self._document(key) is not None), "")

    def _document(self, key: str) -> Any:
        if key not in self._documents:
            self._documents[key] = self._parsed(key, self._read(key))
        return self._documents[key]

    def _read(self, key: str) -> bytes | None:
        if isinstance(self.store, LocalFolder):
            if self.store.lacks(key) or os.path.isfile(os.path.dirname(f"{self.store.name}/{key}")):
                return None
            stamp = self._stamps[key] = Stamp.of(self.store, key)
            self.watch.cached([stamp])
        try:
            return self.store.read([key], _MAX_DOCUMENT_BYTES)[0]
        except DataError:
            # A bucket that may not be listed refuses what it lacks, as it refuses what is private.
            if key in (*MARKERS, ".zmetadata") or not self._consolidated:
                raise
            if key in self._consolidated:
                raise
            return None

    def _parsed(self, key: str, text: bytes | None) -> Any:
        if text is None:
            return None
        try:
            if not isinstance(document := json.loads(text), dict):
                raise ValueError("it is no JSON object")
        except (ValueError, RecursionError) as error:
            raise DamageError(
                f"{key!r} in {self.store.name!r} is damaged: {printable(error)}. Restore it."
            ) from error
        return document

    @functools.cached_property
    def _consolidated(self) -> dict[str, None]:
        """The keys of the documents that a remote store's consolidated metadata lists."""
        if not isinstance(self.store, RemoteFolder) or self.is_array(""):
            return {}
        if self.store.marker == MARKERS[0]:
            found = self._document(MARKERS[0]).get("consolidated_metadata") or {}
            return {f"{path}/{MARKERS[0]}": None for path in found.get("metadata", ())}
        return dict.fromkeys((self._document(".zmetadata") or {}).get("metadata", ()))


def chunks_of(layout: DatasetLayout) -> ArrayChunks:
    """Returns what finds the chunks of a layout from a `ZarrTree`."""
    files: Any = layout.files
    found: ArrayChunks = files
    return found


def _is_plain(path: str) -> bool:
    """Says whether a path stays within the store. Attributes can name any."""
    return "\0" not in path and not {"", ".", ".."} & set(path.split("/"))


def _joined(path: str, name: str) -> str:
    return f"{path}/{name}" if path else name
