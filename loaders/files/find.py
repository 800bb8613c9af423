"""Turn a file, folder, glob or URL, or a list of them, into files in a stable order."""

import glob
import os
import re
import urllib.parse
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.files.local import LocalFile, OpenFiles
from crossfeed.loaders.files.names import is_hidden, is_wanted, natural_key, nothing_found
from crossfeed.loaders.files.options import Remote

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


def find_files(
    paths: Paths, suffixes: Collection[str], open_files: OpenFiles, remote: Remote | None = None
) -> list[SourceFile]:
    """Return the files of each path in turn, with those of a folder or glob in natural order.

    `suffixes` are lower case, and select among a folder's files. A named file needs none.
    """
    if not (remote is None or isinstance(remote, Remote)):
        raise TypeError(f"remote must be a crossfeed.Remote, got {type(remote).__name__}")
    files: list[SourceFile] = []
    find_remote = None
    for path in as_list(paths):
        if _URL.match(path) and not os.path.exists(path):
            if not path.startswith("file://"):
                find_remote = find_remote or _remote_finder(
                    suffixes, open_files, remote or Remote()
                )
                files += find_remote(path)
                continue
            path = path.removeprefix("file://")
            path = path if os.path.exists(path) else urllib.parse.unquote(path)
        files += [LocalFile(found, open_files) for found in _find_local(path, suffixes)]
    return files


def local_names(files: Iterable[SourceFile]) -> list[str] | None:
    """Lists paths that find just these files again, from any folder. None if some are remote."""
    pairs = [(file.name, file.local_path) for file in files]
    return [name for name, _ in pairs] if all(name == path for name, path in pairs) else None


def _remote_finder(
    suffixes: Collection[str], open_files: OpenFiles, remote: Remote
) -> Callable[[str], list[SourceFile]]:
    try:
        from crossfeed.loaders.files.remote_find import RemoteFinder
    except ImportError as error:
        raise ImportError("URLs need the remote extra: pip install 'crossfeed[remote]'") from error
    return RemoteFinder(suffixes, open_files, remote).find


def _find_local(path: str, suffixes: Collection[str]) -> list[str]:
    if not os.path.lexists(path):
        path = os.path.expanduser(path)
    if os.path.lexists(path):
        matches = [path]
    else:
        matches = _glob(path)
        if not matches:
            raise FileNotFoundError(f"{path!r} does not exist, and matches nothing as a glob.")

    found: list[str] = []
    visited: set[tuple[int, int]] = set()
    for match in map(_absolute, matches):
        found += _walk(match, suffixes, visited) if os.path.isdir(match) else [match]
    if not found:
        raise nothing_found(path, suffixes)
    return sorted(_without_aliases(list(dict.fromkeys(found))), key=natural_key)


def _absolute(path: str) -> str:
    # `abspath` drops "link/.." as text, which names another folder than the system would open.
    return os.path.realpath(path) if ".." in path.split(os.sep) else os.path.abspath(path)


def _glob(pattern: str) -> list[str]:
    """Match as `glob.glob` does, but take existing folders literally and survive link loops."""
    parts = _absolute(pattern).split(os.sep)[1:]
    current = [os.sep]
    for part in parts:
        following: list[str] = []
        for folder in filter(os.path.isdir, current):
            if part == "**":
                following += _folders_below(folder, set())
            elif os.path.lexists(literal := os.path.join(folder, part)):
                following.append(literal)
            else:
                following += [os.path.join(folder, n) for n in glob.glob(part, root_dir=folder)]
        current = following
    return sorted(current, key=natural_key)


def _folders_below(folder: str, visited: set[tuple[int, int]]) -> Iterator[str]:
    """List the folder and those under it, each once however many links lead there."""
    status = os.stat(folder)
    if (status.st_dev, status.st_ino) in visited:
        return
    visited.add((status.st_dev, status.st_ino))
    yield folder
    with os.scandir(folder) as entries:
        children = [e for e in entries if not is_hidden(e.name) and _is_folder(e)]
    for child in sorted(children, key=lambda entry: (entry.is_symlink(), entry.name)):
        yield from _folders_below(child.path, visited)


def _walk(top: str, suffixes: Collection[str], visited: set[tuple[int, int]]) -> Iterator[str]:
    for folder in _folders_below(top, visited):
        with os.scandir(folder) as entries:
            yield from [
                e.path for e in entries if is_wanted(e.name, suffixes) and not _is_folder(e)
            ]


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A link that points at itself.
        return False


def _without_aliases(paths: list[str]) -> list[str]:
    """Drop links such as `latest.h5` that lead to another of the paths, to serve samples once."""
    links = set(filter(os.path.islink, paths))
    if not links:
        return paths
    for link in links:
        if not os.path.exists(link):
            raise FileNotFoundError(f"{link!r} is a link to {os.readlink(link)!r}, which is gone.")
    real = {os.path.realpath(path) for path in paths if path not in links}
    return [path for path in paths if path not in links or os.path.realpath(path) not in real]
