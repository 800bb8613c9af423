"""Cache decoded tiles within a budget of bytes, dropping the least recently used first."""

import collections
import threading
from collections.abc import Callable, Hashable
from typing import Any

from numpy.typing import NDArray

_ENTRY_BYTES = 320  # The array object, its key and its place in the dict.


class TileCache:
    """A thread-safe cache, in which a tile that several threads want is decoded only once."""

    def __init__(self, budget: float) -> None:
        self.budget = budget
        self._used = 0
        self._tiles: collections.OrderedDict[Hashable, NDArray[Any]] = collections.OrderedDict()
        self._decoding: dict[Hashable, threading.Event] = {}
        self._lock = threading.Lock()

    def get(self, key: Hashable, decode: Callable[[Any], NDArray[Any]], which: Any) -> NDArray[Any]:
        """Returns the tile under `key`, and makes it with `decode(which)` if it is missing."""
        while True:
            with self._lock:
                tile = self._tiles.get(key)
                if tile is not None:
                    self._tiles.move_to_end(key)
                    return tile
                done = self._decoding.get(key)
                if done is None:
                    done = self._decoding[key] = threading.Event()
                    break
            done.wait()
        try:
            tile = decode(which)
            return tile
        finally:
            with self._lock:
                del self._decoding[key]
                if tile is not None:
                    self._store(key, tile)
            done.set()

    def _store(self, key: Hashable, tile: NDArray[Any]) -> None:
        self._tiles[key] = tile
        self._used += tile.nbytes + _ENTRY_BYTES
        while self._used > self.budget:
            self._used -= self._tiles.popitem(last=False)[1].nbytes + _ENTRY_BYTES
