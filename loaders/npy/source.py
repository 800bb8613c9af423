"""`open_npy`: .npy, .npz and headerless files as a `Source`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Unpack

from crossfeed.errors import DataError, report_all
from crossfeed.loaders.arrays.indexed_file import IndexedFile
from crossfeed.loaders.arrays.opening import Options, Query, open_source
from crossfeed.loaders.arrays.raw_array import RawArray
from crossfeed.loaders.core.fingerprint import Call
from crossfeed.loaders.core.source import Source
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.files.finding.find import Paths, as_list, find_files, local_names
from crossfeed.loaders.files.options import Remote
from crossfeed.loaders.npy.index import NpyFile
from crossfeed.loaders.npy.trees import HEADERLESS, NUMPY, ROOT


def open_npy(
    paths: Paths,
    key: Any = None,
    *,
    raw: RawArray | None = None,
    remote: Remote | None = None,
    **options: Unpack[Options],
) -> Source:
    """Opens .npy, .npz or headerless files as a source of numbered samples."""
    return open_source(NpyFiles(as_list(paths), raw, remote), ROOT if key is None else key, options)


@dataclass(frozen=True)
class NpyFiles:
    """The `ArrayFiles` that `open_npy` is given."""

    paths: Paths
    raw: RawArray | None = None
    remote: Remote | None = None

    @property
    def call(self) -> Call:
        return Call("npy", {"raw": self.raw})

    def index(self, query: Query) -> tuple[list[IndexedFile], list[str]]:
        kind = HEADERLESS if self.raw else NUMPY
        files: list[IndexedFile] = []
        problems = []
        for source in find_files(self.paths, kind, query.resources.open_files, self.remote):
            try:
                files.append(NpyFile(source, query.lookups, self.raw))
            except DataError as error:
                problems.append(str(error))
        if not files:
            raise report_all(problems)
        return files, problems

    def opener(self, files: list[SourceFile]) -> Callable[..., Source]:
        return partial(open_npy, local_names(files) or self.paths, raw=self.raw, remote=self.remote)
