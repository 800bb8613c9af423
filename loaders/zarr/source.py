"""`open_zarr`: Zarr stores as a `Source`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Unpack

from crossfeed.loaders.arrays.indexing.indexed_file import IndexedFile
from crossfeed.loaders.arrays.indexing.pairs import refuse_pairs, warn_of_unlike_names
from crossfeed.loaders.arrays.indexing.unwritten import MissingChunks, MissingReport
from crossfeed.loaders.arrays.opening import Options, Query, open_source
from crossfeed.loaders.core.fingerprint import Call
from crossfeed.loaders.core.source import Source
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.files.finding.find import Paths, as_list, local_names
from crossfeed.loaders.files.options import Remote
from crossfeed.loaders.zarr.finding import find_stores
from crossfeed.loaders.zarr.index import index_stores
from crossfeed.loaders.zarr.parts import report_joined_parts


def open_zarr(
    paths: Paths, key: Any = None, *, remote: Remote | None = None, **options: Unpack[Options]
) -> Source:
    """Opens the arrays of Zarr stores, of version 2 or 3, as a source of numbered samples.

    The values are zarr-python's. The same array gives the same seeded batches as in HDF5.

        source = open_zarr("train.zarr", ("images", "labels"))
        image, label = source[0]

    Args:
        paths: A store, which is a folder or a zip; a folder or a glob of stores; a URL of any of
            those; or a list of them.
        key: As in `open_hdf5`. None, or "/" in a `Field`, is a store that is one array.
        remote: Options for URLs.
        options: The other keywords of `open_hdf5`, but `file_filter`. With `missing_chunks`,
            a chunk that has no file reads as the fill value with one warning ("warn"), or
            without ("fill"), or is refused ("error").

    Raises:
        DataError: For damaged or unfit data: here if it can be known, or else when it is read.
        FileNotFoundError: If a path is missing or holds no store.
    """
    if type(paths).__module__.startswith("zarr."):  # A group would pass for a list of names.
        raise TypeError(
            f"paths must be the path or URL of a store, got zarr-python's {type(paths).__name__}. "
            "For arrays that are open already, use open_arrays."
        )
    files = ZarrFiles(as_list(paths), remote, options.get("missing_chunks", "warn"))
    return open_source(files, "/" if key is None else key, options)


@dataclass(frozen=True)
class ZarrFiles:
    """The `ArrayFiles` that `open_zarr` is given."""

    paths: Paths
    remote: Remote | None = None
    missing_chunks: MissingChunks = "warn"
    call = Call("zarr", {})

    def index(self, query: Query) -> tuple[list[IndexedFile], list[str]]:
        tops = {lookup.paths[0].strip("/").partition("/")[0] for lookup in query.lookups}
        stores = find_stores(self.paths, query.resources.open_files, self.remote, tops - {""})
        if tops == {""} and len(as_list(self.paths)) == 1:
            names = [store.name for store in stores]
            refuse_pairs(names)
            warn_of_unlike_names([name.removesuffix(".zip") for name in names], not query.framed)
        files, problems = index_stores(stores, query, MissingReport(self.missing_chunks))
        report_joined_parts(files, query.conventions)
        return [*files], problems

    def opener(self, files: list[SourceFile]) -> Callable[..., Source]:
        return partial(open_zarr, local_names(files) or self.paths, remote=self.remote)
