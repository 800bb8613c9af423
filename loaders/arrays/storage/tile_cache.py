"""Cache decoded tiles within a budget of bytes, dropping the least recently used first."""

import collections
import contextlib
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from numpy.typing import NDArray

SHARE_HELD = 1 / 16
"""The share of the budget that a thread may keep alive while it copies from tiles."""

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
        with self._lock:
            if (tile := self._tiles.get(key)) is not None:
                self._tiles.move_to_end(key)
                return tile
        return self.get_many([key], lambda _: [decode(which)])[0]

    def present(self, keys: Sequence[Hashable]) -> list[NDArray[Any] | None]:
        """Returns the tile under each key, or None where it is missing."""
        with self._lock:
            for key in filter(self._tiles.__contains__, keys):
                self._tiles.move_to_end(key)
            return list(map(self._tiles.get, keys))

    def get_many(
        self, keys: Sequence[Hashable], decode: Callable[[list[Any]], Iterable[NDArray[Any]]]
    ) -> list[NDArray[Any]]:
        """Returns the tiles under `keys`. `decode` yields those of the keys that it is given."""
        with self._lock, contextlib.suppress(KeyError):  # Most calls find them all.
            tiles = list(map(self._tiles.__getitem__, keys))
            collections.deque(map(self._tiles.move_to_end, keys), 0)
            return tiles
        found: dict[Hashable, NDArray[Any]] = {}
        wanted, done = list(dict.fromkeys(keys)), threading.Event()
        while wanted:
            with self._lock:
                for key in filter(self._tiles.__contains__, wanted):
                    found[key] = self._tiles[key]
                    self._tiles.move_to_end(key)
                missing = [key for key in wanted if key not in found]
                mine = [key for key in missing if self._decoding.setdefault(key, done) is done]
                others = {self._decoding[key] for key in missing} - {done}
            try:
                found.update(zip(mine, decode(mine) if mine else (), strict=True))
            finally:
                with self._lock:
                    for key in mine:
                        del self._decoding[key]
                        if key in found:
                            self._store(key, found[key])
                done.set()
            for event in others:  # Only now, so that no two threads wait for each other.
                event.wait()
            wanted, done = [key for key in missing if key not in found], threading.Event()
        return [found[key] for key in keys]

    def _store(self, key: Hashable, tile: NDArray[Any]) -> None:
        self._tiles[key] = tile
        self._used += tile.nbytes + _ENTRY_BYTES
        while self._used > self.budget:
            self._used -= self._tiles.popitem(last=False)[1].nbytes + _ENTRY_BYTES
