"""Finds out in one call of the loop that none of a batch's files has changed."""

import os
from collections.abc import Sequence

import numpy as np

from crossfeed.loaders.arrays.compiled import loop
from crossfeed.loaders.arrays.indexed_file import IndexedFile
from crossfeed.loaders.core.ordering.order import SampleIds
from crossfeed.loaders.files.inodes import Inode


class Identities:
    """Holds the identities that these files have now. Only local files without links can match."""

    def __init__(self, files: Sequence[IndexedFile]) -> None:
        self.changes = IndexedFile.changes
        paths, rows, start = [], [], 0
        for file in files:
            size, origin, modified, changed = file.identity
            path = None if file.holders else file.source.local_path
            inode = origin.number if isinstance(origin, Inode) else 0
            numbers = (start, size, inode, modified, changed)
            paths.append(os.fsencode(path or "") + b"\0")
            rows.append([number % 2**64 for number in numbers])
            start += len(paths[-1])
        self._paths, self._table = b"".join(paths), np.array(rows, np.uint64).view(np.int64)

    def hold(self, files: SampleIds) -> bool:
        return loop.is_on and loop.extension.are_unchanged(self._paths, self._table, files)
