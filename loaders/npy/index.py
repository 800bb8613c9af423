"""Index .npy, .npz and headerless files for the array readers."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from crossfeed.errors import DataError, listing
from crossfeed.loaders.arrays.geometry import HyperslabReader, Request, pick
from crossfeed.loaders.arrays.indexing.indexed_file import IndexedFile
from crossfeed.loaders.arrays.indexing.lookups import find_all
from crossfeed.loaders.arrays.raw_array import RawArray
from crossfeed.loaders.arrays.storage.contiguous import hyperslab_reader
from crossfeed.loaders.arrays.storage.layouts import DatasetLayout, FileRecord, Lookup
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.npy.trees import ROOT, NpzTree, open_tree


class NpyFile(IndexedFile):
    """An indexed .npy, .npz or headerless file. Indexing is too quick to be worth a cache."""

    __slots__ = ("_raw", "archive")

    def __init__(
        self, source: SourceFile, lookups: Sequence[Lookup], raw: RawArray | None = None
    ) -> None:
        # The identity is taken first, so that a change during indexing is noticed.
        super().__init__(source, source.identity(), lookups, [])
        self._raw = raw
        self.archive: Any = None
        """The `NpzTree`, if the file is an archive."""
        self.record = self.reindex()

    def reindex(self) -> FileRecord:
        tree, lookups = open_tree(self.source, self._raw), self._lookups
        if isinstance(tree, NpzTree):
            self.archive = tree
            lookups = [self._with_member(lookup, tree) for lookup in lookups]
        return find_all(tree, self.source.name, lookups)

    def _with_member(self, lookup: Lookup, tree: NpzTree) -> Lookup:
        """Lets the root stand for an archive's only array."""
        if lookup.paths != (ROOT,) or lookup.kind != "dataset":
            return lookup
        if not tree.paths:
            raise DataError(f"{self.source.name!r} holds no arrays. Save it again, or remove it.")
        if len(tree.paths) > 1:
            raise DataError(
                f"{self.source.name!r} has {len(tree.paths)} arrays: "
                f"{listing([*map(repr, tree.paths)], most=30)}. "
                "Pass one as the key, or a tuple or dict of them."
            )
        return lookup._replace(paths=tuple(tree.paths))

    def open_fallback(self, layout: DatasetLayout) -> HyperslabReader:
        if layout.access == "contiguous":
            return hyperslab_reader(layout, self.source)
        archive = self.archive

        def read(requests: Sequence[Request]) -> None:
            if len(requests) == 1 and _is_whole(layout, *requests[0]):
                archive.unpack(layout, requests[0][1])
                return
            values = np.empty(layout.shape, layout.dtype)
            archive.unpack(layout, values)
            for slab, out in requests:
                out[...] = pick(values, slab, [0] * len(slab))

        return read

    def stored_members(self) -> list[tuple[str, int]]:
        """Returns the name and size of each member of an archive that is read by position."""
        stored = (each for each in self.layouts() if self.archive and each.access == "contiguous")
        return list({each.name: _size(each) for each in stored}.items())

    def check_unpacked_size(self, framed: Collection[int], cache_bytes: float) -> None:
        """Refuses a compressed member that would be decompressed again for each of its frames."""
        for layout in (match.found for lookup in framed for match in self.record[lookup]):
            if layout.chunks and 2 * _size(layout) > cache_bytes:
                raise DataError(
                    f"{layout.name!r} in {self.source.name!r} is compressed, so it can only be "
                    f"read whole, and its {_size(layout)} bytes are more than half the cache. Save "
                    "it with np.savez, or unzip the file and open the folder, or pass "
                    f"Limits(cache_bytes={2 * _size(layout)})."
                )

    def layouts(self) -> list[DatasetLayout]:
        found = (match.found for matches in self.record for match in matches)
        return [each for each in found if isinstance(each, DatasetLayout)]


def refuse_other_members(files: Sequence[IndexedFile], lookups: Sequence[Lookup]) -> None:
    """Raises if the root stands for members of different names, which may mean different things."""
    for number in (n for n, lookup in enumerate(lookups) if lookup[:2] == ("dataset", (ROOT,))):
        named = {file.record[number][0].found.name: file.source.name for file in files}
        named.pop(ROOT, None)
        if len(named) > 1:
            found = listing([f"{member!r} in {file!r}" for member, file in named.items()])
            raise DataError(
                f"The archives hold arrays of different names: {found}. Open them apart, or pass "
                "the key '*' to join them all the same."
            )


def _size(layout: DatasetLayout) -> int:
    return math.prod(layout.shape) * layout.dtype.itemsize


def _is_whole(layout: DatasetLayout, slab: Any, out: Any) -> bool:
    in_order = all(isinstance(indices, range) for indices in slab)
    return bool(in_order and out.shape == layout.shape and out.flags.c_contiguous)
