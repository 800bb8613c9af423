"""List every file that a local path, folder or glob leads to."""

import errno
import glob
import os
from collections.abc import Iterator
from dataclasses import dataclass, field

from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.files.local import LocalFile, OpenFiles
from crossfeed.loaders.files.names import is_hidden, natural_key


@dataclass
class Listing:
    """What one path leads to, whatever its format."""

    matched: list[SourceFile] = field(default_factory=list)
    """The file that the path names, or those that its glob matches."""
    inside: list[SourceFile] = field(default_factory=list)
    """The files below the folders that it names or matches."""
    broken_links: list[str] = field(default_factory=list)
    """Links to nothing, in places where a folder would have been searched."""
    is_one_file: bool = False
    folder: str = ""
    """For the URL of one folder, its name as the names of its files spell it."""
    places: dict[str, str] = field(default_factory=dict)
    """The path of each name below that `folder`. Subfolders that the server lists end in "/"."""


def list_local(path: str, open_files: OpenFiles) -> Listing:
    if not os.path.lexists(path):
        path = os.path.expanduser(path)
    listing, exists = Listing(), os.path.lexists(path)
    matches = [absolute(path)] if exists else matching_paths(path, listing.broken_links)
    if not matches:
        raise FileNotFoundError(f"{path!r} does not exist, and matches nothing as a glob.")
    visited: set[str] = set()
    for match in dict.fromkeys(matches):
        if os.path.isdir(match):
            for _, files in _walk(match, os.path.realpath(match), visited, listing.broken_links):
                listing.inside += [LocalFile(file, open_files) for file in files]
        else:
            listing.matched.append(LocalFile(match, open_files))
            listing.is_one_file = exists
    return listing


def absolute(path: str) -> str:
    # `abspath` drops "link/.." as text, which names another folder than the system would open.
    return os.path.realpath(path) if ".." in path.split(os.sep) else os.path.abspath(path)


def matching_paths(pattern: str, broken_links: list[str]) -> list[str]:
    """Match as `glob.glob` does, but take existing folders literally and survive link loops."""
    current = [os.sep]
    for part in absolute(pattern).split(os.sep)[1:]:
        following: list[str] = []
        for folder in current:
            if not os.path.isdir(folder):
                broken_links += filter(_leads_nowhere, [folder])
            elif part == "**":
                walk = _walk(folder, os.path.realpath(folder), set(), broken_links)
                following += [below for below, _ in walk]
            elif os.path.lexists(literal := os.path.join(folder, part)):
                following.append(literal)
            else:
                names = glob.glob(part, root_dir=folder)
                shown = (name for name in names if name[0] == part[0] or not is_hidden(name))
                following += [os.path.join(folder, name) for name in shown]
        current = following
    return sorted(current, key=natural_key)


def _walk(
    folder: str, real: str, visited: set[str], broken_links: list[str]
) -> Iterator[tuple[str, list[str]]]:
    """Yields the folder and those under it with their files, once however many links lead there."""
    # Not by inode: over NFS, every Btrfs subvolume reports the same one.
    if real in visited:
        return
    visited.add(real)
    folders, files = [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            if is_hidden(entry.name):
                continue
            if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                folders.append(entry)
                continue
            files.append(entry.path)
            if entry.is_symlink() and _leads_nowhere(entry.path):
                broken_links.append(entry.path)
    yield folder, files
    for child in sorted(folders, key=lambda entry: (entry.is_symlink(), entry.name)):
        target = os.path.realpath(child) if child.is_symlink() else os.path.join(real, child.name)
        yield from _walk(child.path, target, visited, broken_links)


def _leads_nowhere(path: str) -> bool:
    try:
        os.stat(path)
    except OSError as error:
        return error.errno != errno.ELOOP  # A link to itself never led to data.
    return False
