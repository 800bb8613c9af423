"""Read local files by position.

Nothing is memory-mapped: a mapped file that shrinks kills the process with SIGBUS.
"""

import errno
import os
from collections.abc import Callable

from crossfeed.errors import DataError
from crossfeed.loaders.descriptors import OpenFiles
from crossfeed.loaders.files.base import Identity, Ranges, SourceFile, T, with_retries
from crossfeed.loaders.files.inodes import Inode, read_excerpt

__all__ = ["LocalFile", "OpenFiles"]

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


class LocalFile(SourceFile):
    local_path: str

    def __init__(self, path: str, open_files: OpenFiles, name: str | None = None) -> None:
        self.name = name or path
        self.local_path = path
        self.open_files = open_files
        self._latest: tuple[tuple[int, int, int], Inode, Identity] | None = None

    def identity(self) -> Identity:
        try:
            return self._retrying(self._identify)
        except PermissionError as error:
            if self._latest is None:
                raise
            raise self.unreadable(error) from error  # An OSError would say that it is gone.

    def is_still(self, identity: Identity) -> bool:
        try:  # Without retries, because it runs for every file of every batch.
            return self._identify() == identity
        except OSError:
            return False

    def _identify(self) -> Identity:
        """Returns the same identity as before if nothing but the inode's number has changed."""
        path, status = self.local_path, os.stat(self.local_path)
        state = size, modified, changed = status.st_size, status.st_mtime_ns, status.st_ctime_ns
        if self._latest is None:
            inode = Inode.of(path, status.st_ino)
        else:
            known_state, known, identity = self._latest
            has_its_number = status.st_ino == known.number
            if state == known_state and (
                has_its_number or not known.excerpt or known.excerpt == read_excerpt(path, size)
            ):
                known.number = status.st_ino
                return identity
            # A number that the file once had may have gone to the one that replaced it.
            inode = Inode.of(path, status.st_ino, known if has_its_number else f"{known}+")
            if known.excerpt:
                inode.take_excerpt(size)
        identity = Identity(size, inode, modified, changed)
        self._latest = state, inode, identity
        return identity

    def read_ranges(self, ranges: Ranges) -> None:
        try:
            self._retrying(lambda: self._read(ranges))
        except OSError as error:
            raise self.unreadable(error) from error

    def read_whole(self, max_bytes: int) -> bytes | None:
        """Returns the file's bytes up to `max_bytes`, or None if there is no such file."""

        def read() -> bytes:
            with open(self.local_path, "rb") as file:
                return file.read(min(max_bytes, os.fstat(file.fileno()).st_size))

        try:
            return self._retrying(read)
        except OSError as error:
            if isinstance(error, FileNotFoundError) and is_absent(self.local_path):
                return None
            raise self.unreadable(error) from error

    def unreadable(self, error: OSError) -> DataError:
        return DataError(
            f"{self.name!r} cannot be read: {error.strerror}. Restore it or its permissions."
        )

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


def is_absent(path: str) -> bool:
    """Says whether a path's folder lacks it. What is unreadable or a broken link is not absent."""
    try:
        os.lstat(path)
    except FileNotFoundError:
        folder = os.path.dirname(path)
        return os.path.isdir(folder) or is_absent(folder)
    except OSError:
        pass
    return False


def _is_transient(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in _TRANSIENT
