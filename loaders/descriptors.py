"""Keep files open for loaders, within one budget of descriptors for the whole process.

Each loader has descriptors of its own, since an older one for the same path may lead to a file that
was replaced. Each step here is one atomic call on a dict, so no read or fork waits for a lock.
"""

import collections
import contextlib
import os
import resource
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

_MAX_OPEN_FILES = 128
_IDLE_SECONDS = 1.0

_holders: weakref.WeakValueDictionary[int, "OpenFiles"] = weakref.WeakValueDictionary()


def share_of_descriptors(parts: int, most: int) -> int:
    """Return `ulimit -n` divided by `parts`, but at least 1 and at most `most`."""
    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return most if allowed == resource.RLIM_INFINITY else max(1, min(most, allowed // parts))


def close_descriptors() -> None:
    """Close every file that is kept open. A loader that is still in use opens its own again."""
    for holder in _all_holders():
        holder.clear()


def _all_holders() -> list["OpenFiles"]:
    return [holder for reference in _holders.valuerefs() if (holder := reference())]


class _Descriptor(int):
    """Closes a descriptor once its last user drops it, so that eviction never breaks a read."""

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self)


class OpenFiles:
    """Keeps the descriptors that one loader opened most recently, up to a capacity.

    The process's budget is the default capacity, or the largest that a loader has asked for. Once
    it is spent, a loader takes from those that are idle, and then from those that hold more.
    """

    def __init__(self, capacity: int | None = None) -> None:
        default = share_of_descriptors(8, _MAX_OPEN_FILES)
        self._capacity = capacity or default
        self._budget = max(self._capacity, default)
        self._open: collections.OrderedDict[str, _Descriptor] = collections.OrderedDict()
        self._used_at = self._full_until = 0.0

    def get(self, path: str) -> _Descriptor:
        self._used_at = time.monotonic()
        descriptor = self._open.get(path)
        if descriptor is not None:
            return descriptor
        descriptor = self._open.setdefault(path, _Descriptor(os.open(path, os.O_RDONLY)))
        if len(self._open) > self._capacity:
            self._close_oldest()
            return descriptor
        _holders[id(self)] = self
        while self._open and self._room() < 0:
            (self._donor(len(self._open)) or self)._close_oldest()
        return descriptor

    def topped_up(self, paths: Sequence[str], wanted: NDArray[Any]) -> Mapping[str, int]:
        """Opens the `wanted` of these paths while there is room, and returns all open files.

        The compiled loop opens any other file for the length of one call.
        """
        self._used_at = now = time.monotonic()
        may_grow = len(self._open) < self._capacity and now >= self._full_until
        if may_grow and not all(map(self._open.__contains__, paths)):
            with contextlib.suppress(OSError):  # Whoever reads the file will find out why.
                for path in map(paths.__getitem__, set(wanted.tolist())):
                    if path in self._open or len(self._open) >= self._capacity:
                        continue
                    if self._room() <= 0 and not self._donor(len(self._open) + 1):
                        self._full_until = now + _IDLE_SECONDS
                        break
                    self.get(path)
        return self._open

    def clear(self) -> None:
        while self._open:
            self._close_oldest()

    def _close_oldest(self) -> None:
        with contextlib.suppress(KeyError):  # Another thread took the last.
            self._open.popitem(last=False)

    def _room(self) -> int:
        holders = [holder for holder in _all_holders() if holder._open]
        budget = max(holder._budget for holder in (self, *holders))
        return budget - sum(len(holder._open) for holder in holders)

    def _donor(self, count: int) -> "OpenFiles | None":
        """Returns the loader that should give up a descriptor so that this one has `count`."""
        others = [holder for holder in _all_holders() if holder is not self and holder._open]
        idle = [other for other in others if time.monotonic() - other._used_at > _IDLE_SECONDS]
        # Two that read side by side must settle, and not take the same descriptor in turns.
        fuller = [other for other in others if len(other._open) > count]
        return max(idle or fuller, key=lambda other: len(other._open), default=None)


class KeepingNone(OpenFiles):
    """Opens a file anew for each read, which suits files that their writer replaces."""

    def get(self, path: str) -> _Descriptor:
        return _Descriptor(os.open(path, os.O_RDONLY))
