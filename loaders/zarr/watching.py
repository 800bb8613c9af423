"""Notice that a store's files have changed, without looking at all of them for every batch."""

import collections
import concurrent.futures
import os
import threading
import time
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from crossfeed.loaders.arrays.compiled.identities import Identities, row_of
from crossfeed.loaders.files.base import Identity, SourceFile
from crossfeed.loaders.zarr.stores import Store

_MAX_WATCHED = 2**14
_WATCHED_PER_BATCH, _PAUSE_SECONDS = 32, 0.002
_ROUND_SECONDS = 2  # Where batches come slowly, each checks more files, to get round in this time.
_REQUESTS_AT_ONCE = 32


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
    """Holds the files of one store on which earlier reads rely."""

    def __init__(self, rota: "Rota | None" = None) -> None:
        self._rota = rota or Rota()
        self._used: dict[str, Stamp] = {}
        self.is_stale = False

    def used(self, stamps: Iterable[Stamp]) -> None:
        """Notes files that have just been read. The next check looks at them all."""
        self._used.update({stamp.file.name: stamp for stamp in stamps})

    def cached(self, stamps: Iterable[Stamp]) -> None:
        """Notes local files whose content is kept. They take turns to be checked."""
        self._rota.add(self, list(stamps))

    def has_changed(self) -> bool:
        """Checks the files. The caller holds a lock, so that no check is still under way."""
        if self._used and not self.is_stale:
            used = [self._used.pop(name) for name in list(self._used)]
            try:
                self.is_stale |= bool(_changed(used))
            except BaseException:  # A request that failed has shown nothing.
                self.used(used)
                raise
        self._rota.check_some(self)
        return self.is_stale


class Rota:
    """Checks a few of the cached files of all a source's stores for each batch, in turns."""

    def __init__(self) -> None:
        self._files: collections.OrderedDict[str, tuple[Watch, Stamp]] = collections.OrderedDict()
        self._askers: set[Watch] = set()
        self._checked_at, self._lock = 0.0, threading.Lock()

    def add(self, watch: Watch, stamps: list[Stamp]) -> None:
        with self._lock:
            for stamp in stamps:
                earlier = self._files.get(stamp.file.name)
                if not earlier or earlier[0] is not watch:
                    self._files[stamp.file.name] = watch, stamp
            while len(self._files) > _MAX_WATCHED:
                self._files.popitem(last=False)

    def check_some(self, asker: Watch) -> None:
        """Marks the watches of changed files. A batch has begun when a store asks again."""
        with self._lock:
            waited, held = time.monotonic() - self._checked_at, len(self._files)
            if asker in self._askers or waited > _PAUSE_SECONDS:
                count = min(held, max(_WATCHED_PER_BATCH, int(held * waited / _ROUND_SECONDS)))
                turn = dict(self._files.popitem(last=False) for _ in range(count))
                self._files.update(pair for pair in turn.items() if not pair[1][0].is_stale)
                for stamp in _changed([stamp for _, stamp in turn.values()]):
                    turn[stamp.file.name][0].is_stale = True
                self._askers, self._checked_at = set(), time.monotonic()
            self._askers.add(asker)


def _changed(stamps: list[Stamp]) -> list[Stamp]:
    local = [stamp for stamp in stamps if stamp.path]
    identities = Identities([stamp.path for stamp in local], [stamp.row for stamp in local])
    if identities.hold(np.arange(len(local))):
        stamps = [stamp for stamp in stamps if not stamp.path]
    if sum(stamp.file.local_path is None for stamp in stamps) < 2:
        return [stamp for stamp in stamps if not stamp.holds()]
    with concurrent.futures.ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        verdicts = zip(stamps, pool.map(Stamp.holds, stamps), strict=True)
        return [stamp for stamp, holds in verdicts if not holds]
