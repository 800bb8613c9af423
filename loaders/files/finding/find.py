"""Turn a file, folder, glob or URL, or a list of them, into files in a stable order.

A search of one folder or glob gives each file once. What a list names is always read.
"""

import os
import re
import urllib.parse
import warnings
from collections.abc import Collection, Hashable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from crossfeed.errors import DataWarning, callers_level, listing
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.files.finding import aliases, choice, copies, packed, shards
from crossfeed.loaders.files.finding.kinds import FileKind, ending_in
from crossfeed.loaders.files.finding.walk import Listing, absolute, list_local
from crossfeed.loaders.files.local import OpenFiles
from crossfeed.loaders.files.names import LEFTOVER, is_of_common_format, natural_key
from crossfeed.loaders.files.options import Remote
from crossfeed.loaders.files.remote_calls import without_secrets

if TYPE_CHECKING:
    from crossfeed.loaders.files.finding.remote_find import RemoteFinder

Path = str | os.PathLike[str]
Paths = Path | Iterable[Path]

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")


def as_list(paths: Any) -> list[str]:
    single = isinstance(paths, str | bytes | os.PathLike) or not isinstance(paths, Iterable)
    listed = [paths] if single else list(paths)
    if not listed:
        raise ValueError("paths is empty. Give a file, a folder, a glob, or a list of them.")
    for path in listed:
        if not isinstance(path, str | bytes | os.PathLike):
            raise TypeError(f"A path must be a str or os.PathLike, got {path!r}")
    names = [os.fsdecode(path) for path in listed]
    if "" in names:
        raise ValueError("A path is the empty string. Use '.' for the current folder.")
    # A set has no order of its own, and its iteration order differs between processes.
    return sorted(names, key=natural_key) if isinstance(paths, set | frozenset) else names


class Found(list[SourceFile]):
    """The files to read, with what else is known of the places that were searched."""

    def __init__(self) -> None:
        super().__init__()
        self.searches: dict[str, int] = {}
        """For each file that a folder or glob gave, a number for that search."""
        self.oddly_named: list[SourceFile] = []
        """Files of the format that their suffix kept out. The format tells if they matter."""
        self.unreadable: list[str] = []
        """The archives, partial downloads and broken links that may hold more data."""
        self.missing: list[str] = []
        """The shards that sets lack."""


def find_files(
    paths: Paths,
    kind: FileKind | Collection[str],
    open_files: OpenFiles,
    remote: Remote | None = None,
) -> Found:
    """Return the files of each path in turn, with those of a folder or glob in natural order.

    `kind`, or a list of lower-case suffixes, selects among a folder's files. A file that is named
    or matched is taken whatever its kind. One `DataWarning` tells what may be doubled or lost.
    """
    finder = Finder(kind if isinstance(kind, FileKind) else ending_in(kind), open_files, remote)
    for path in as_list(paths):
        finder.add(path)
    return finder.finish()


class Finder:
    """Collects the files of several paths, and then checks them as a whole."""

    def __init__(self, kind: FileKind, open_files: OpenFiles, remote: Remote | None = None) -> None:
        if not (remote is None or isinstance(remote, Remote)):
            raise TypeError(f"remote must be a crossfeed.Remote, got {type(remote).__name__}")
        self._kind, self._open_files, self._remote = kind, open_files, remote or Remote()
        self._remote_finder: RemoteFinder | None = None
        self._found = Found()
        self._paths_added = 0
        self._notes: list[str] = []
        self._in_folders: set[str] = set()

    def list_all(self, path: str) -> Listing:
        """Lists every file that a path leads to, of any kind."""
        if is_remote(path):
            return self._remotely().list_all(path)
        return list_local(_without_scheme(path), self._open_files)

    def names_in(self, url: str) -> list[str]:
        """Lists what lies directly in a remote folder."""
        return self._remotely().names_in(url)

    def fetched_alike(self, files: list[SourceFile]) -> list[SourceFile]:
        """Returns listed files of one server, as local copies if those are asked for or needed."""
        return self._remotely().fetched_alike(files)

    def add(self, path: str, share: float = 1.0) -> None:
        """Adds the files of a path, or the leading `share` of them."""
        listed = self.list_all(path)
        files = self._chosen(path, listed)
        if not listed.is_one_file:
            files = aliases.each_once(files, aliases.file_ids(files))
            files = copies.without_copies(files, self._notes)
            self._found.searches |= {file.name: len(self._found) for file in files}
            self._in_folders.update(file.name for file in listed.inside)
            self._note_leftovers(path, files)
        # Rounded first, since 0.29 * 100 falls just short of 29.
        # The margin covers a share's rounding, even to float32.
        self._found += files[: int(share * len(files) * (1 + 1e-7))]
        self._paths_added += 1

    def finish(self) -> Found:
        """Returns the files, and warns of whatever may be doubled or lost."""
        found, whole = self._found, self._kind.whole_sets
        # A remote glob does not show whether the shards that it leaves out exist.
        searched = {n for n in found.searches if whole or n in self._in_folders or os.path.isabs(n)}
        names = dict.fromkeys([*found.searches, *(file.name for file in found)])
        found.oddly_named = [file for file in found.oddly_named if file.name not in names]
        found.unreadable = [name for name in dict.fromkeys(found.unreadable) if name not in names]
        gaps = dict(shards.missing_shards([*names], searched, whole))
        found.missing = [name for missing in gaps.values() for name in missing]
        notes = [*self._notes, *gaps]
        notes += shards.conflicting_sets([*found.searches], whole)
        if found.unreadable:
            notes.append(
                "Passed over archives, unfinished downloads or broken links that may hold more "
                f"data: {listing([*map(repr, found.unreadable)])}. Unpack or restore them, move "
                "them away, or list the files to read by name."
            )
        if self._paths_added > 1 or not found.searches:  # One search has no file twice.
            notes += self._repeats()
        if notes:
            warnings.warn("\n".join(dict.fromkeys(notes)), DataWarning, stacklevel=callers_level())
        return found

    def _chosen(self, path: str, listed: Listing) -> list[SourceFile]:
        kind, matched = self._kind, {file.name for file in listed.matched}
        files, others, may_read = list(listed.matched), list[SourceFile](), True
        for file in listed.inside:
            if file.name not in matched:
                (files if kind.has_name(file.name) else others).append(file)
        if kind.any_name:
            aliases.file_ids(others)  # Any broken link may have been data, so this raises.
        if is_remote(path) and (sample := files or others):
            files = self._remotely().fetched(files)
            may_read = not others or self._remotely().serves_ranges(sample[0])
            if kind.any_name:  # Their first bytes must be read, whatever that takes.
                others, may_read = self._remotely().readable(others), True
        if kind.any_name:
            extra = choice.by_content(others, files, kind, self._notes)
        else:
            extra = choice.oddly_named(others, kind) if may_read else []
            if files:
                self._found.oddly_named += extra
                extra = []
        taken = {file.name for file in extra}
        others = [file for file in others if file.name not in taken]
        files += self._remotely().fetched(extra) if is_remote(path) else extra

        lost = packed.packed_data(others, files, kind, may_read)
        lost += choice.unfinished(others, files, kind)
        lost += [link for link in listed.broken_links if _may_be_folder(link, kind)]
        if not files:
            shown = without_secrets(path)
            hint = f" Unpack or restore {listing([*map(repr, lost)])}." * bool(lost)
            if _is_zarr(path):
                hint += " This looks like a Zarr store, which open_zarr reads."
            raise FileNotFoundError(kind.nothing_found.format(path=shown, count=len(others)) + hint)
        self._found.unreadable += lost
        return sorted(files, key=lambda file: natural_key(file.name))

    def _note_leftovers(self, path: str, files: list[SourceFile]) -> None:
        """Notes backups that are read for want of an original, unless the glob asks for them."""
        names = (file.name for file in files if not self._kind.has_name(file.name))
        leftovers = [repr(name) for name in names if LEFTOVER.search(name)]
        if leftovers and len(leftovers) < len(files) and not LEFTOVER.search(path):
            self._notes.append(
                f"These are named like backups or unfinished copies, but are read: "
                f"{listing(leftovers)}. Rename or move them, or list the files to read by name."
            )

    def _repeats(self) -> Iterator[str]:
        firsts: dict[Hashable, int] = {}
        repeated, ids = [], aliases.file_ids(self._found)
        for number, (file, file_id) in enumerate(zip(self._found, ids, strict=True)):
            if (first := firsts.setdefault(file_id, number)) != number:
                other = self._found[first].name
                repeated.append(repr(file.name) + f" (which is {other!r})" * (other != file.name))
        distinct = [self._found[number] for number in firsts.values()]
        if self._found.searches:  # A list of names alone is how a copy is asked for.
            kept = {file.name for file in copies.without_copies(distinct, [])}
            repeated += [f"{file.name!r} (a copy)" for file in distinct if file.name not in kept]
        if repeated:
            yield (
                f"Several of the paths lead to {listing([*dict.fromkeys(repeated)])}, so those "
                "samples come more than once. Give each file once. To repeat samples on purpose, "
                "load each path apart and join the datasets with `concatenate`."
            )

    def _remotely(self) -> "RemoteFinder":
        try:
            from crossfeed.loaders.files.finding.remote_find import RemoteFinder
        except ImportError as error:
            raise ImportError(
                "URLs need the remote extra: pip install 'crossfeed[remote]'"
            ) from error
        self._remote_finder = self._remote_finder or RemoteFinder(self._open_files, self._remote)
        return self._remote_finder


def warn_of_other_suffixes(files: Iterable[SourceFile]) -> None:
    """Warns that these of `Found.oddly_named` are not read."""
    warnings.warn(
        "Passed over files that have the right format but another suffix, such as "
        f"{listing([repr(file.name) for file in files])}. Add them to the paths, by name or with "
        "a glob; or give a glob for just the files that you want.",
        DataWarning,
        stacklevel=callers_level(),
    )


def local_names(files: Iterable[SourceFile]) -> list[str] | None:
    """Lists paths that find just these files again, from any folder. None if some are remote."""
    pairs = [(file.name, file.local_path) for file in files]
    return [name for name, _ in pairs] if all(name == path for name, path in pairs) else None


def local_path(path: str) -> str:
    """Returns the absolute path that a name which is not remote stands for."""
    path = _without_scheme(path)
    return absolute(path if os.path.lexists(path) else os.path.expanduser(path))


def _without_scheme(path: str) -> str:
    if not path.startswith("file://") or os.path.exists(path):
        return path
    path = path.removeprefix("file://")
    return path if os.path.exists(path) else urllib.parse.unquote(path)


def is_remote(path: str) -> bool:
    return bool(_URL.match(path)) and not path.startswith("file://") and not os.path.exists(path)


def _may_be_folder(link: str, kind: FileKind) -> bool:
    return not (is_of_common_format(link) or kind.has_name(link))


def _is_zarr(path: str) -> bool:
    documents = (os.path.join(path, name) for name in ("zarr.json", ".zarray", ".zgroup"))
    return path.rstrip("/").lower().endswith(".zarr") or any(map(os.path.exists, documents))
