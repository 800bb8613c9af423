"""Tell a file whose inode was renumbered from another file that has taken its place.

FUSE and SMB mounts may number a file anew whenever it is not open, and differently on each node.
So the size and the times stand for a file's content. Files that were written in the same tick can
share those, though, and swapping a folder or a link changes neither. A few bytes tell them apart.
"""

import contextlib
import hashlib
import os
from collections.abc import Sequence

from crossfeed.loaders.files.base import Identity

_EXCERPT_PART_BYTES = 4096
_MAX_EXCERPTED_FILES = 64


class Inode(str):
    """The origin of a local file. Its text stays the same until the file is replaced."""

    __slots__ = ("excerpt", "number", "path")

    path: str
    number: int
    """The latest number."""
    excerpt: str
    """A hash of a few of the file's bytes, or empty while none were read."""

    @classmethod
    def of(cls, path: str, number: int, text: str = "") -> "Inode":
        inode = cls(text or number)
        inode.path, inode.number, inode.excerpt = path, number, ""
        return inode

    def take_excerpt(self, size: int) -> str:
        """Returns the excerpt, and reads it if that has not been done."""
        with contextlib.suppress(OSError):  # Whoever reads the file will find out why.
            self.excerpt = self.excerpt or read_excerpt(self.path, size)
        return self.excerpt


class InodeSet(set[str]):
    """Holds present inode numbers, and finds an `Inode` among them by its latest one."""

    def __contains__(self, origin: object) -> bool:
        return super().__contains__(str(origin.number) if isinstance(origin, Inode) else origin)


def read_excerpt(path: str, size: int) -> str:
    """Hashes the start, the middle and the end of a file, and where its path's links lead."""
    result = hashlib.sha256(os.fsencode(os.path.realpath(path)))
    last = max(0, size - _EXCERPT_PART_BYTES)
    if size:  # Opening a pipe would wait for its writer.
        with open(path, "rb") as file:
            for offset in sorted({0, last // 2, last}):
                file.seek(offset)
                result.update(file.read(_EXCERPT_PART_BYTES))
    return result.hexdigest()[:16]


def lasting_states(identities: Sequence[Identity]) -> list[Identity]:
    """Returns the identities without inode numbers, to name a cache alike in every run.

    The targets of links, and excerpts of evenly spread files, take the place of the numbers.
    """
    states, step = [], -(-len(identities) // _MAX_EXCERPTED_FILES)
    for place, identity in enumerate(identities):
        if isinstance(inode := identity.origin, Inode):
            target = os.path.realpath(inode.path) if os.path.islink(inode.path) else ""
            excerpt = "" if place % step else inode.take_excerpt(identity.size)
            states.append(identity._replace(origin=excerpt + target))
        else:
            states.append(identity)
    return states
