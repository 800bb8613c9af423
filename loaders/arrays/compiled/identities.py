"""Finds out in one call of the loop that none of a batch's files has changed."""

import itertools
import os
import struct
from collections.abc import Sequence

import numpy as np

from crossfeed.loaders.arrays.compiled import loop
from crossfeed.loaders.arrays.indexing.indexed_file import IndexedFile
from crossfeed.loaders.core.ordering.order import SampleIds
from crossfeed.loaders.files.base import Identity
from crossfeed.loaders.files.inodes import Inode


def row_of(identity: Identity) -> bytes:
    """Spells the state of a local file as the loop takes it."""
    size, origin, modified, changed = identity
    inode = origin.number if isinstance(origin, Inode) else 0
    return struct.pack("4Q", *(number % 2**64 for number in (size, inode, modified, changed)))


class Identities:
    """Holds paths, each with the `row_of` an identity. An empty path matches none."""

    def __init__(self, paths: Sequence[bytes], rows: Sequence[bytes]) -> None:
        self.changes = IndexedFile.changes
        self._paths, self._table = b"\0".join(paths), np.empty((len(paths), 5), np.int64)
        self._table[:, 0] = [0, *itertools.accumulate(len(path) + 1 for path in paths)][:-1]
        self._table[:, 1:] = np.frombuffer(b"".join(rows), np.int64).reshape(-1, 4)

    @classmethod
    def of(cls, files: Sequence[IndexedFile]) -> "Identities":
        """Returns the identities that these files have now. Those with links never match."""
        changes = IndexedFile.changes
        paths = [os.fsencode("" if f.holders else f.source.local_path or "") for f in files]
        identities = cls(paths, [row_of(file.identity) for file in files])
        identities.changes = changes
        return identities

    def hold(self, files: SampleIds) -> bool:
        return loop.is_on and loop.extension.are_unchanged(self._paths, self._table, files)
