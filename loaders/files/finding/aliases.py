"""Tell which names lead to one and the same file."""

import collections
import functools
import os
import stat
from collections.abc import Hashable, Sequence

from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.files.names import unescaped


def file_ids(files: Sequence[SourceFile]) -> list[Hashable]:
    """Returns a value for each file, which only its hard links and symlinks share.

    Raises:
        FileNotFoundError: For a link whose target is gone.
    """
    states = [_state(file) for file in files]
    counts = collections.Counter(states)
    if len(counts) == len(states):
        return list(states)
    # Inodes repeat on some file systems, so equal states prove nothing unless they count links.
    real_folder = functools.cache(os.path.realpath)

    def real(path: str) -> str:
        if os.path.islink(path):
            return os.path.realpath(path)
        return os.path.join(real_folder(os.path.dirname(path)), os.path.basename(path))

    return [
        real(file.name)
        if counts[state] > 1 and isinstance(state, tuple) and state[0] < 2
        else state
        for file, state in zip(files, states, strict=True)
    ]


def each_once(files: Sequence[SourceFile], ids: Sequence[Hashable]) -> list[SourceFile]:
    """Keeps one name of each file: the first that is no symlink, or else the first."""
    kept: dict[Hashable, int] = {}
    for number, file_id in enumerate(ids):
        first = kept.setdefault(file_id, number)
        if first != number and _is_symlink(files[first]) and not _is_symlink(files[number]):
            kept[file_id] = number
    return [files[number] for number in sorted(kept.values())]


def link_is_broken(link: str) -> str:
    return f"{link!r} is a link to {os.readlink(link)!r}, which is gone."


def _is_symlink(file: SourceFile) -> bool:
    return os.path.islink(file.name)


def _state(file: SourceFile) -> tuple[int, ...] | str:
    if file.local_path != file.name:
        return unescaped(file.name)
    try:
        found = os.stat(file.name)
    except OSError:
        if _is_symlink(file):
            raise FileNotFoundError(link_is_broken(file.name)) from None
        return file.name  # Whoever reads the file reports it, or tries again.
    if not stat.S_ISREG(found.st_mode):
        return file.name
    times = found.st_mtime_ns, found.st_ctime_ns
    # A file may be renumbered between two looks, so its number counts only for hard links.
    inode = found.st_ino if found.st_nlink > 1 else 0
    return found.st_nlink, found.st_dev, inode, found.st_size, *times
