"""Notice that a store's files have changed, without looking at all of them for every batch."""

import collections
import os
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from crossfeed.loaders.arrays.compiled.identities import Identities, row_of
from crossfeed.loaders.files.base import Identity, SourceFile
from crossfeed.loaders.zarr.stores import Store

_MAX_WATCHED = 2**14
_WATCHED_PER_BATCH = 32


class Stamp(NamedTuple):
    """A file with the identity that it had before it was read, or None if it was absent."""

    file: SourceFile
    identity: Identity | None
    path: bytes
    row: bytes
    """The identity as the compiled loop takes it."""

    @classmethod
    def of(cls, store: Store, key: str) -> "Stamp":
        file, identity = store.file(key)
        path = os.fsencode(file.local_path or "") if identity else b""
        return cls(file, identity, path, row_of(identity or Identity(0, "", 0)))

    def holds(self) -> bool:
        try:
            return self.file.identity() == self.identity
        except OSError:
            return self.identity is None


class Watch:
    """Holds the files on which earlier reads rely. `has_changed` needs the caller's lock.

    Those that a read has just used are all checked. Those whose values are cached take turns.
    """

    def __init__(self) -> None:
        self._used: dict[str, Stamp] = {}
        self._cached: collections.OrderedDict[str, Stamp] = collections.OrderedDict()
        self._arrivals: collections.deque[Stamp] = collections.deque(maxlen=_MAX_WATCHED)
        self._has_changed = False

    def used(self, stamps: Iterable[Stamp]) -> None:
        """Notes files after they were read."""
        self._used.update({stamp.file.name: stamp for stamp in stamps})

    def cached(self, stamps: Iterable[Stamp]) -> None:
        self._arrivals.extend(list(stamps))

    def has_changed(self) -> bool:
        if not self._has_changed:
            used = [self._used.pop(name) for name in list(self._used)]
            self._has_changed = True  # It stays so if a check fails.
            self._has_changed = not _all_hold([*used, *self._next_cached()])
        return self._has_changed

    def _next_cached(self) -> list[Stamp]:
        cached = self._cached
        while self._arrivals:
            stamp = self._arrivals.popleft()
            cached.setdefault(stamp.file.name, stamp)
            if len(cached) > _MAX_WATCHED:
                cached.popitem(last=False)
        turn = [cached.popitem(last=False) for _ in range(min(len(cached), _WATCHED_PER_BATCH))]
        cached.update(turn)
        return [stamp for _, stamp in turn]


def _all_hold(stamps: list[Stamp]) -> bool:
    local = [stamp for stamp in stamps if stamp.path]
    identities = Identities([stamp.path for stamp in local], [stamp.row for stamp in local])
    if identities.hold(np.arange(len(local))):
        stamps = [stamp for stamp in stamps if not stamp.path]
    return all(stamp.holds() for stamp in stamps)
