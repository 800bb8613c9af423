"""Notices when the sides of a `zip` are read in different epochs, as only their readers can."""

import collections
import threading
import warnings
from collections.abc import Mapping

from crossfeed.errors import DataWarning

_lock = threading.Lock()


class _Zip:
    """Collects the epoch of each branch of a zip, for the pass that is starting."""

    def __init__(self, branches: Mapping[int, int], message: str) -> None:
        self.message = message
        self.epochs = {
            watch: collections.deque[int](maxlen=count) for watch, count in branches.items()
        }

    def is_out_of_step(self) -> bool:
        if any(len(epochs) != epochs.maxlen for epochs in self.epochs.values()):
            return False
        found = {epoch for epochs in self.epochs.values() for epoch in epochs}
        self.forget()
        return len(found) > 1

    def forget(self) -> None:
        for epochs in self.epochs.values():
            epochs.clear()


class EpochWatch:
    """Hears from one plan's reader of each pass that starts."""

    def __init__(self) -> None:
        self.zips: list[_Zip] = []
        self._exempt = 0

    def exempt(self, readers: int) -> None:
        """Announces readers that need no watching: a `Loader` binds them, or they are in no zip."""
        with _lock:
            self._exempt = readers
            for each in self.zips:
                each.forget()

    def report(self, epoch: int) -> None:
        with _lock:
            if self._exempt:
                self._exempt -= 1
                return
            for each in self.zips:
                each.epochs[id(self)].append(epoch)
            messages = {each.message for each in self.zips if each.is_out_of_step()}
            if messages:  # A zip that lacks one side's reports never warns again.
                self.zips.clear()
        for message in messages:
            warnings.warn(message, DataWarning, stacklevel=2)


def watch_together(branches: Mapping[EpochWatch, int], message: str) -> None:
    """Warns with `message` once these readers, each with its number of branches, disagree."""
    joint = _Zip({id(watch): count for watch, count in branches.items()}, message)
    for watch in branches:
        watch.exempt(0)
        watch.zips.append(joint)
