"""NumPy's part of `inspect`, `preview`, `verify` and `bench`."""

import math
from collections.abc import Iterable, Iterator, Sequence

from crossfeed.cli.arrays.checker import ArrayChecker
from crossfeed.cli.arrays.commands import ArrayData
from crossfeed.cli.arrays.contents import Contents, TreeLister
from crossfeed.cli.arrays.keys import ROOT, Member
from crossfeed.cli.arrays.reading import PieceReader, chunk_bytes
from crossfeed.cli.arrays.selection import Choice
from crossfeed.cli.commands.bench import Storage
from crossfeed.cli.npy.folders import with_files_as_keys
from crossfeed.errors import listing
from crossfeed.loaders.arrays.indexing.lookups import Tree
from crossfeed.loaders.arrays.opening import ArrayFiles
from crossfeed.loaders.arrays.storage.layouts import Lookup
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.npy.index import NpyFile
from crossfeed.loaders.npy.source import NpyFiles
from crossfeed.loaders.npy.trees import NpzTree, open_tree


class _Lister(TreeLister):
    def open_tree(self, source: SourceFile) -> Tree:
        self.tree = open_tree(source)
        return self.tree

    def member(self, source: SourceFile, tree: Tree, path: str, contents: Contents) -> Member:
        stored, name = tree.layout(path), path or ROOT

        def open_pieces() -> PieceReader:
            file = NpyFile(source, [Lookup("dataset", (name,))])
            return PieceReader(stored, source.name, file.open_fallback(stored))

        filters = ["deflate"] * (stored.access == "library") + ["crc32"] * isinstance(tree, NpzTree)
        layout = "Fortran order" if stored.reversed_axes else "contiguous"
        cache = 2 * chunk_bytes(stored)  # A compressed member is unpacked as a whole.
        return Member(source.name, name, stored, layout, (*filters,), open_pieces, min_cache=cache)


class _Checker(ArrayChecker):
    _lister: _Lister

    def read(self, member: Member, source: SourceFile) -> Iterable[int]:
        if not isinstance(archive := self._lister.tree, NpzTree):
            return super().read(member, source)
        archive.check(member.name)  # A CRC covers a whole member, and so no piece of it.
        return [math.prod(member.stored.shape)]


class NpyData(ArrayData):
    checker, lister = _Checker, _Lister
    fallback = "zipfile"
    rechunking = "np.savez writes archives that suit a uniform one"

    def contents(self) -> Contents:
        return with_files_as_keys(super().contents(), self.files)

    def array_files(self, paths: Sequence[str]) -> ArrayFiles:
        return NpyFiles(paths)

    def notes(self, choice: Choice) -> Iterator[str]:
        yield from super().notes(choice)
        first = choice.keys[0]
        if len(first.members) > 1 and first.is_framed and len(set(first.lengths)) == 1:
            yield "If each file is one sample, pass --axis none."

    @staticmethod
    def cpu_bottleneck(storage: Storage, busy: str) -> tuple[str, str]:
        if storage.slow_keys:
            remedy = "Save with np.savez and not np.savez_compressed, or unzip the files."
            return f"Decompressing {listing(storage.slow_keys)}: {busy}.", remedy
        return ArrayData.cpu_bottleneck(storage, busy)
