"""List a sparse matrix as one dataset beside its three arrays, and check its indices."""

import dataclasses
from collections.abc import Callable, Sequence

from crossfeed.cli.arrays.keys import ROOT, Member
from crossfeed.cli.arrays.reading import PIECE_BYTES, PieceReader
from crossfeed.errors import DataError
from crossfeed.loaders.arrays.conventions import nodes
from crossfeed.loaders.arrays.geometry import HyperslabReader
from crossfeed.loaders.arrays.indexing.indexed_file import IndexedFile
from crossfeed.loaders.arrays.sparse import composites
from crossfeed.loaders.arrays.sparse.cells import scan_matrix
from crossfeed.loaders.arrays.sparse.matrix import parts_of
from crossfeed.loaders.arrays.storage.cells import Resources
from crossfeed.loaders.arrays.storage.layouts import DatasetLayout, FileRecord
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.limits import Limits


def matrices_among(
    members: Sequence[Member], root: nodes.Node, problems: list[str]
) -> list[Member]:
    """Returns the matrices whose arrays are among one file's members, or adds to `problems`."""
    by_name, found = {member.name: member for member in members}, []
    split = (name.rpartition("/") for name in by_name)
    for path in dict.fromkeys(path for path, _, last in split if last in composites.PARTS[1:]):
        if composites.is_matrix(nodes.group_at(root, [*filter(None, path.split("/"))])):
            try:
                found.append(_matrix(root, path, members[0].file, by_name))
            except DataError as error:
                problems.append(str(error))
    return found


def _matrix(root: nodes.Node, path: str, file: str, members: dict[str, Member]) -> Member:
    def part(name: str) -> Member:
        if (member := members.get(f"{path}/{name}".lstrip("/"))) is None:
            raise DataError(f"{path or ROOT!r} in {file!r} cannot be read without its {name!r}.")
        return member

    stored = composites.group_layout(root, path, file, lambda name: part(name).stored)
    layout = f"sparse {stored.composite and stored.composite.encoding.upper()}"
    return part("data")._replace(name=path or ROOT, stored=stored, layout=layout)


def check_matrix(
    stored: DatasetLayout, source: SourceFile, open_part: Callable[[DatasetLayout], PieceReader]
) -> None:
    """Raises `DataError` unless all pointers rise and all indices lie within the matrix."""
    parts = tuple(dataclasses.replace(part, access="library") for part in parts_of(stored))
    composite = stored.composite and stored.composite._replace(parts=parts)
    file = _Parts(source, {part.name: open_part(part) for part in parts_of(stored)})
    resources = Resources(Limits(cache_bytes=PIECE_BYTES))
    for _ in scan_matrix(dataclasses.replace(stored, composite=composite), file, resources):
        pass


class _Parts(IndexedFile):
    """Serves a matrix's arrays through the readers of `verify`, which use no stored index."""

    def __init__(self, source: SourceFile, readers: dict[str, PieceReader]) -> None:
        super().__init__(source, source.identity(), (), [])
        self._readers = readers

    def reindex(self) -> FileRecord:
        return []

    def open_fallback(self, layout: DatasetLayout) -> HyperslabReader:
        return self._readers[layout.name].fill
