"""Turn paths, folders, globs and URLs into Zarr stores. No store's chunks are ever listed."""

import collections
import contextlib
import fnmatch
import os
import re
import urllib.parse
import warnings
from collections.abc import Collection, Iterator

from crossfeed.errors import DataError, DataWarning, callers_level, listing
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.files.finding import copies
from crossfeed.loaders.files.finding.find import Finder, Paths, as_list, is_remote, local_path
from crossfeed.loaders.files.finding.kinds import ending_in
from crossfeed.loaders.files.finding.walk import matching_paths
from crossfeed.loaders.files.local import LocalFile, OpenFiles
from crossfeed.loaders.files.names import is_hidden, is_of_common_format, natural_key
from crossfeed.loaders.files.options import Remote
from crossfeed.loaders.files.remote_calls import without_secrets
from crossfeed.loaders.files.zips import SIGNATURE
from crossfeed.loaders.zarr.stores import (
    MARKERS,
    LocalFolder,
    RemoteFolder,
    Store,
    ZipStore,
    is_store,
)

_DOCUMENTS = (*MARKERS, ".zattrs", ".zmetadata")
_PACKED = re.compile(
    r"\.zarr\.(?:tar(?:\.\w+)?|tgz|7z|rar|zip\.(?:part\w*|\w*download))\Z", re.IGNORECASE
)


def find_stores(
    paths: Paths,
    open_files: OpenFiles,
    remote: Remote | None = None,
    tops: Collection[str] = (),
    lost: list[str] | None = None,
) -> list[Store]:
    """Returns the stores of each path in turn, with those of a folder or glob in natural order.

    A local folder without metadata is a group if it holds one of `tops`, the names that keys begin
    with. One `DataWarning` tells what may be doubled or lost, and the latter is added to `lost`.

    Raises:
        FileNotFoundError: If a path leads to no store.
    """
    finder, stores = _StoreFinder(open_files, remote, tops), list[Store]()
    for path in as_list(paths):
        stores += finder.search(path)
    places = collections.Counter(map(_place, stores))
    if repeated := [repr(place) for place, count in places.items() if count > 1]:
        finder.notes.append(
            f"Several of the paths lead to {listing(repeated)}, so those samples come more than "
            "once. Give each store once."
        )
    if lost is not None:
        lost += finder.lost
    if finder.lost:
        finder.notes.append(
            "Passed over archives, broken links or folders without metadata that may hold more "
            f"data: {listing([*map(repr, finder.lost)])}. Unpack or restore them, move them "
            "away, or list the stores to read by name."
        )
    if finder.notes:
        warnings.warn("\n".join(finder.notes), DataWarning, stacklevel=callers_level())
    return stores


def _place(store: Store) -> str:
    return os.path.realpath(store.name) if store.local_path == store.name else store.name


class _StoreFinder:
    def __init__(self, open_files: OpenFiles, remote: Remote | None, tops: Collection[str]) -> None:
        self._finder = Finder(ending_in([".zip"]), open_files, remote)
        self._open_files, self._download = open_files, bool(remote and remote.download)
        self._tops = tops
        self.notes: list[str] = []
        self.lost: list[str] = []

    def search(self, path: str) -> list[Store]:
        earlier = len(self.lost)
        found = list(self._at_url(path) if is_remote(path) else self._at_path(local_path(path)))
        if not found:
            lost = listing([*map(repr, self.lost[earlier:])])
            raise FileNotFoundError(
                f"Found no Zarr store at {without_secrets(path)!r}. A store is a folder with "
                "zarr.json, .zarray or .zgroup, or a zip of one. Check the path, and that a copy "
                "kept the files whose names begin with a dot."
                + f" Unpack or restore {lost}."
                * bool(lost)
            )
        found.sort(key=lambda store: natural_key(store.name))
        names = {store.name for store in found}
        # A zip beside its own unpacked folder holds the same arrays.
        once = [s for s in found if not {*_unpacked_names(s.name)} & names]
        kept = {store.name for store in copies.without_copies(once, self.notes)}
        return [store for store in once if store.name in kept]

    def _at_path(self, path: str) -> Iterator[Store]:
        if os.path.basename(path) in _DOCUMENTS and os.path.isfile(path):
            path = os.path.dirname(path)
        if os.path.isfile(path):
            yield self._named_zip(LocalFile(path, self._open_files))
        elif not is_store(path) and any(_holds_store(f"{path}/{t}") for t in self._tops):
            yield LocalFolder(path)  # tensorstore, for one, writes arrays and no groups.
        else:
            visited: set[str] = set()
            for match in [path] if os.path.exists(path) else matching_paths(path, self.lost):
                yield from self._below(match, visited)

    def _below(self, path: str, visited: set[str]) -> Iterator[Store]:
        real = os.path.realpath(path)
        if real in visited or any(map(visited.__contains__, _folders_above(real))):
            return
        if is_store(path):
            visited.update((real, os.path.join(real, "")))
            yield LocalFolder(path)
        elif os.path.isdir(path):
            visited.add(real)
            names = sorted((n for n in os.listdir(path) if not is_hidden(n)), key=natural_key)
            if path.lower().endswith(".zarr"):  # Its arrays are no series of stores.
                self.lost.append(path)
                return
            for name in names:
                yield from self._below(os.path.join(path, name), visited)
        elif not os.path.exists(path):
            self.lost += [path] * (".zarr" in path.lower() or "." not in os.path.basename(path))
        elif path.lower().endswith(".zip"):
            visited.add(real)
            yield from self._zip_among_others(LocalFile(path, self._open_files))
        elif _PACKED.search(path):
            self.lost += [path] * (not os.path.exists(_PACKED.sub(".zarr", path)))

    def _named_zip(self, file: SourceFile) -> Store:
        size = min(file.identity().size, len(SIGNATURE))
        is_zip = file.read_bytes(0, size) == SIGNATURE[:size]
        if not (is_zip and (store := ZipStore(file)).has_documents):
            raise DataError(
                f"{file.name!r} is no Zarr store: neither a folder, nor a zip that holds "
                "zarr.json, .zarray or .zgroup. `crossfeed inspect` tells what it is."
            )
        return store

    def _zip_among_others(self, file: SourceFile) -> Iterator[Store]:
        try:
            store = ZipStore(file)
        except DataError:
            self.lost.append(file.name)
        else:
            yield from [store] * store.has_documents

    def _at_url(self, url: str, is_named: bool = True) -> Iterator[Store]:
        is_web = url.startswith(("http://", "https://"))
        path, mark, query = url.partition("?") if is_web else (url, "", "")
        path, query = path.rstrip("/"), mark + query
        if path.rpartition("/")[2] in _DOCUMENTS:
            path = path.rpartition("/")[0]

        def inside(folder: str, pattern: str) -> Iterator[str]:
            listed = self._finder.names_in(folder + query)
            names = (name for name in listed if not (is_hidden(name) or is_of_common_format(name)))
            for name in fnmatch.filter(names, urllib.parse.unquote(pattern) if is_web else pattern):
                yield f"{folder}/{urllib.parse.quote(name) if is_web else name}"

        if is_named and (glob := re.fullmatch(r"(.*?://.*?)/([^/]*[*?][^/]*)(.*)", path)):
            for match in inside(glob[1], glob[2]):
                with contextlib.suppress(FileNotFoundError):
                    yield from self._at_url(match + glob[3] + query, bool(glob[3]))
        elif path.lower().endswith(".zip"):
            (file,) = self._finder.fetched_alike(self._finder.list_all(path + query).matched)
            yield from [self._named_zip(file)] if is_named else self._zip_among_others(file)
        elif store := self._remote_folder(path, query):
            yield store
        elif path.lower().endswith(".zarr"):
            self.lost += [without_secrets(path + query)] * (not is_named)
        elif is_named:
            with contextlib.suppress(FileNotFoundError):
                for child in list(inside(path, "*")):
                    yield from self._at_url(child + query, is_named=False)

    def _remote_folder(self, path: str, query: str) -> Store | None:
        refusal = None
        for marker in MARKERS:
            try:
                files = self._finder.list_all(f"{path}/{marker}{query}").matched
            except FileNotFoundError:
                continue
            except PermissionError as error:  # A bucket that hides its list refuses what it lacks.
                refusal = refusal or error
                continue
            if files:
                return RemoteFolder(files[0], marker, self._download, self._open_files)
        if refusal:
            raise refusal
        return None


def _holds_store(folder: str) -> bool:
    """Looks into each subfolder before it is listed, so that no chunks are."""
    inside = (os.path.join(above, name) for above, names, _ in os.walk(folder) for name in names)
    return is_store(folder) or any(map(is_store, inside))


def _folders_above(path: str) -> Iterator[str]:
    """Yields each with a slash at its end, which is how stores are marked as visited."""
    while (above := os.path.dirname(path)) != path:
        yield os.path.join(path := above, "")


def _unpacked_names(name: str) -> list[str]:
    return [name[:-4], f"{name[:-4]}.zarr"] if name.lower().endswith(".zip") else []
