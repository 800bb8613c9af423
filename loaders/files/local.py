"""Read local files by position, within a budget of open descriptors.

Nothing is memory-mapped: a mapped file that shrinks kills the process with SIGBUS.
"""

import collections
import errno
import os
import resource
import threading
from collections.abc import Callable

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


class _Descriptor:
    """Closes a descriptor once its last user drops it, so that eviction never breaks a read."""

    number = -1

    def __init__(self, path: str) -> None:
        self.number = os.open(path, os.O_RDONLY)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.number >= 0:
            close(self.number)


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
        descriptor = _Descriptor(path)
        with self._lock:
            self._open[path] = descriptor
            if len(self._open) > self._capacity:
                self._open.popitem(last=False)
        return descriptor

    def clear(self) -> None:
        with self._lock:
            self._open.clear()


class LocalFile(SourceFile):
    local_path: str

    def __init__(self, path: str, open_files: OpenFiles, name: str | None = None) -> None:
        self.name = name or path
        self.local_path = path
        self._open_files = open_files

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

    def descriptor(self) -> _Descriptor:
        """Return the open descriptor. Keep the result for as long as its `number` is in use."""
        return self._open_files.get(self.local_path)

    def read_ranges(self, ranges: Ranges) -> None:
        try:
            self._retrying(lambda: self._read(ranges))
        except OSError as error:
            raise DataError(
                f"{self.name!r} cannot be read: {error.strerror}. Restore it or its permissions."
            ) from error

    def _read(self, ranges: Ranges) -> None:
        descriptor = self.descriptor()
        number, preadv = descriptor.number, os.preadv
        for offset, view in ranges:
            done = preadv(number, (view,), offset)
            while done < len(view):
                more = preadv(number, (view[done:],), offset + done)
                if not more:
                    raise self._too_short(offset, len(view))
                done += more

    def _retrying(self, attempt: Callable[[], T]) -> T:
        return with_retries(self.name, attempt, _is_transient, self._open_files.clear)


def _is_transient(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in _TRANSIENT
