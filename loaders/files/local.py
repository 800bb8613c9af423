"""Read local files by position, within a budget of open descriptors.

Nothing is memory-mapped: a mapped file that shrinks kills the process with SIGBUS.
"""

import collections
import contextlib
import errno
import os
import resource
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from crossfeed.errors import DataError
from crossfeed.loaders.files.base import Identity, Ranges, SourceFile, T, with_retries

_MAX_OPEN_FILES = 128
_TRANSIENT = {
    errno.EAGAIN,
    errno.EBUSY,
    errno.ECONNRESET,
    errno.EIO,
    errno.EMFILE,
    errno.ENFILE,
    errno.ENOTCONN,
    errno.ESTALE,
    errno.ETIMEDOUT,
}


def share_of_descriptors(parts: int, most: int) -> int:
    """Return `ulimit -n` divided by `parts`, but at least 1 and at most `most`."""
    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return most if allowed == resource.RLIM_INFINITY else max(1, min(most, allowed // parts))


class _Descriptor(int):
    """Closes a descriptor once its last user drops it, so that eviction never breaks a read."""

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self)


class OpenFiles:
    """Keeps the descriptors that one loader opened most recently, up to a capacity."""

    def __init__(self, capacity: int | None = None) -> None:
        self._capacity = capacity or share_of_descriptors(8, _MAX_OPEN_FILES)
        self._open: collections.OrderedDict[str, _Descriptor] = collections.OrderedDict()
        self._lock = threading.Lock()

    def get(self, path: str) -> _Descriptor:
        descriptor = self._open.get(path)
        if descriptor is not None:
            return descriptor
        descriptor = _Descriptor(os.open(path, os.O_RDONLY))
        with self._lock:
            self._open[path] = descriptor
            if len(self._open) > self._capacity:
                self._open.popitem(last=False)
        return descriptor

    def topped_up(self, paths: Sequence[str], wanted: NDArray[Any]) -> Mapping[str, int]:
        """Opens the `wanted` of these paths while there is room, and returns all open files.

        The compiled loop opens any other file for the length of one call.
        """
        if len(self._open) < self._capacity and not all(map(self._open.__contains__, paths)):
            with contextlib.suppress(OSError):  # Whoever reads the file will find out why.
                for number in set(wanted.tolist()):
                    if len(self._open) < self._capacity:
                        self.get(paths[number])
        return self._open

    def clear(self) -> None:
        with self._lock:
            self._open.clear()


class LocalFile(SourceFile):
    local_path: str

    def __init__(self, path: str, open_files: OpenFiles, name: str | None = None) -> None:
        self.name = name or path
        self.local_path = path
        self.open_files = open_files

    def identity(self) -> Identity:
        status = self._retrying(lambda: os.stat(self.local_path))
        return Identity(status.st_size, str(status.st_ino), status.st_mtime_ns, status.st_ctime_ns)

    def is_still(self, identity: Identity) -> bool:
        try:  # Spelt out, because it runs for every file of every batch.
            status = os.stat(self.local_path)
        except OSError:
            return False
        return identity == (
            status.st_size,
            str(status.st_ino),
            status.st_mtime_ns,
            status.st_ctime_ns,
        )

    def read_ranges(self, ranges: Ranges) -> None:
        try:
            self._retrying(lambda: self._read(ranges))
        except OSError as error:
            raise DataError(
                f"{self.name!r} cannot be read: {error.strerror}. Restore it or its permissions."
            ) from error

    def _read(self, ranges: Ranges) -> None:
        number, preadv = self.open_files.get(self.local_path), os.preadv
        for offset, view in ranges:
            done = preadv(number, (view,), offset)
            while done < len(view):
                more = preadv(number, (view[done:],), offset + done)
                if not more:
                    raise self._too_short(offset, len(view))
                done += more

    def _retrying(self, attempt: Callable[[], T]) -> T:
        return with_retries(self.name, attempt, _is_transient, self.open_files.clear)


def _is_transient(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in _TRANSIENT
