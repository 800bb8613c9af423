"""Zarr's part of `inspect`, `preview`, `verify` and `bench`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from crossfeed.cli.arrays.checker import ArrayChecker
from crossfeed.cli.arrays.commands import ArrayData
from crossfeed.cli.arrays.contents import Contents, TreeLister
from crossfeed.cli.arrays.keys import ROOT, Member
from crossfeed.cli.arrays.matrices import matrices_among
from crossfeed.cli.arrays.reading import PieceReader, refuse_large_chunks
from crossfeed.cli.arrays.unwritten import rows_outside
from crossfeed.cli.data import Report
from crossfeed.errors import DataError
from crossfeed.loaders.arrays.conventions.convention import Convention
from crossfeed.loaders.arrays.opening import ArrayFiles
from crossfeed.loaders.arrays.storage.layouts import DatasetLayout
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.zarr.metadata import codec_names
from crossfeed.loaders.zarr.source import ZarrFiles
from crossfeed.loaders.zarr.stores import RemoteFolder, ZipStore
from crossfeed.loaders.zarr.tree import ZarrTree, chunks_of

_MAX_CHUNKS_INSPECTED = 50_000  # In all arrays together.
_MAX_CHUNKS_VERIFIED = 2**26  # In each array.


class _Lister(TreeLister):
    """Looks for missing chunks as long as that is quick, which on a server it is not."""

    def __init__(self) -> None:
        self._chunks_left = _MAX_CHUNKS_INSPECTED

    def open_tree(self, source: Any) -> ZarrTree:
        self._tree = ZarrTree(source)
        return self._tree

    def members(self, source: SourceFile, contents: Contents) -> list[Member]:
        found = super().members(source, contents)
        return found + matrices_among(found, self._tree.node(""), contents.problems)

    def member(self, source: SourceFile, tree: Any, path: str, contents: Contents) -> Member:
        stored = tree.layout(path)
        metadata = chunks_of(stored).metadata
        if not stored.convention and _is_downsampled(tree, path):
            stored.convention = Convention(name="OME-Zarr", sample_axis=None)
        if self.surveys(stored, source):
            try:
                _note_missing(stored, source.name, contents)
            except DataError as error:  # The other shards may be sound.
                contents.problems.append(str(error))

        def open_pieces() -> PieceReader:
            refuse_large_chunks(stored, source.name)
            return PieceReader(stored, source.name, tree.reader(stored))

        names = codec_names(metadata)
        filters = ["sharded" if name == "sharding_indexed" else name for name in names]
        filters += ["crc32"] * (isinstance(source, ZipStore) and not metadata.sharding)
        return Member(source.name, path or ROOT, stored, "chunked", (*filters,), open_pieces)

    def surveys(self, stored: DatasetLayout, source: SourceFile) -> bool:
        count = chunks_of(stored).count
        is_quick = count <= self._chunks_left and not isinstance(source, RemoteFolder)
        self._chunks_left -= count * is_quick
        return is_quick


class _ThoroughLister(_Lister):
    def member(self, source: SourceFile, tree: Any, path: str, contents: Contents) -> Member:
        member = super().member(source, tree, path, contents)
        stored, chunks = member.stored, chunks_of(member.stored)
        if stored.shape and len(shards := chunks.incomplete()):
            boxes, counts = chunks.boxes_without(shards), (len(shards), chunks.count)
            rows = rows_outside(boxes, stored.shape, source.name, stored.name, contents.axis)
            contents.unwritten += [rows._replace(shards=counts)] if rows else []
        return member

    def surveys(self, stored: DatasetLayout, source: SourceFile) -> bool:
        if (count := chunks_of(stored).count) > _MAX_CHUNKS_VERIFIED:
            raise DataError(
                f"{stored.name!r} in {source.name!r} has {count:,} chunks, and at most "
                f"{_MAX_CHUNKS_VERIFIED:,} can be verified."
            )
        return True


def _is_downsampled(tree: ZarrTree, path: str) -> bool:
    """Says whether an array is a coarser level of an OME-Zarr image, and so holds nothing new."""
    group, _, name = path.rpartition("/")
    attributes = tree.attributes(group)
    try:
        levels = attributes.get("ome", attributes)["multiscales"][0]["datasets"]
        return any(level["path"] == name for level in levels[1:])
    except (LookupError, TypeError):
        return False


def _note_missing(stored: DatasetLayout, store: str, contents: Contents) -> None:
    chunks = chunks_of(stored)
    if missing := sum(map(len, chunks.missing())):
        stored.written = chunks.written()
        boxes: Any = stored.written if stored.shape else np.empty((0, 2, 1), np.int64)
        rows = rows_outside(boxes, stored.shape or (1,), store, stored.name, contents.axis)
        contents.unwritten += [rows._replace(chunks=(missing, chunks.count))] if rows else []


class _Checker(ArrayChecker):
    gaps_title = "Missing chunks, which Zarr also leaves out if they hold only the fill value"

    def __init__(self, data: ArrayData) -> None:
        super().__init__(data)
        self._lister = _ThoroughLister()


class ZarrData(ArrayData):
    checker, lister = _Checker, _Lister
    fallback = "zarr-python"

    def __str__(self) -> str:
        text = super().__str__()
        return text if self._has_size else text.rpartition(", ")[0]

    @property
    def _has_size(self) -> bool:
        """Only a request for each chunk would tell the size of a folder on a server."""
        return not any(isinstance(store, RemoteFolder) for store in self.files)

    def array_files(self, paths: Sequence[str]) -> ArrayFiles:
        return ZarrFiles(paths)

    def report(self) -> Report:
        report = super().report()
        if not self._has_size:
            report["bytes"] = None
        if "unwritten" in report:
            report["notes"].append(
                "Zarr leaves out chunks that hold only the fill value. If no missing one was lost, "
                'pass missing_chunks="fill", and the loader will not warn of them.'
            )
        return report
