"""Define the interface through which readers see a file, wherever it is stored."""

import abc
import contextlib
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from crossfeed.errors import DamageError, DataError, printable

T = TypeVar("T")

Ranges = Sequence[tuple[int, memoryview]]
"""Offsets in a file, each with the bytes to fill from there."""

RETRY_PAUSES_SECONDS = (0.05, 0.2, 0.8)
# Some file systems and servers keep times to 2 s, so a file this young could change unnoticed.
_SETTLED_NS = 2 * 10**9
# How long after a change a second one can leave a file's times as they were.
_TICK_SECONDS, _COARSE_TICK_SECONDS = 0.02, 2.0


class Identity(NamedTuple):
    """Describes the state of a file, and changes whenever its content may have."""

    size: int
    origin: str
    """The inode or the ETag, which differs if the file was replaced by another one."""
    modified_ns: int
    changed_ns: int = 0

    def pins_content(self) -> bool:
        """Tell whether any later change would show, so that results may be cached under this."""
        return bool(self.origin) and abs(time.time_ns() - self.modified_ns) > _SETTLED_NS


def wait_until_changes_would_show(identities: Iterable[Identity]) -> None:
    now, wait = time.time(), 0.0
    for identity in identities:
        latest = max(identity.modified_ns, identity.changed_ns)
        tick = _TICK_SECONDS if latest % 10**9 else _COARSE_TICK_SECONDS
        wait = max(wait, tick - abs(now - latest / 1e9))
    time.sleep(wait)


class SourceFile(abc.ABC):
    name: str
    """The absolute path or the URL, fit to show in messages."""
    local_path: str | None

    @abc.abstractmethod
    def identity(self) -> Identity:
        """Return the file's present state, or raise `FileNotFoundError` if it is gone."""

    def is_still(self, identity: Identity) -> bool:
        try:
            return self.identity() == identity
        except OSError:
            return False

    @abc.abstractmethod
    def read_ranges(self, ranges: Ranges) -> None:
        """Fill every range completely, or raise `DataError`. Safe to call from any thread."""

    def read_bytes(self, offset: int, size: int) -> memoryview:
        view = memoryview(bytearray(size))
        self.read_ranges([(offset, view)])
        return view

    def read_under_lock(self) -> contextlib.AbstractContextManager[None]:
        """Enter this before a library that holds a global lock, as h5py does, reads the file."""
        return contextlib.nullcontext()

    def _too_short(self, offset: int, size: int) -> DamageError:
        return DamageError(
            f"{self.name!r} ends before byte {offset + size}, where data should be. "
            "The file is truncated; copy or download it again."
        )


def with_retries(
    name: str,
    attempt: Callable[[], T],
    is_transient: Callable[[Exception], bool],
    before_retry: Callable[[], Any] = lambda: None,
) -> T:
    """Repeat `attempt` a few times, with growing pauses, while it fails in a passing way."""
    pauses = iter(RETRY_PAUSES_SECONDS)
    while True:
        try:
            return attempt()
        except Exception as error:
            if not is_transient(error):
                raise
            pause = next(pauses, None)
            if pause is None:
                raise DataError(
                    f"Reading {name!r} failed {len(RETRY_PAUSES_SECONDS) + 1} times, last with "
                    f"{type(error).__name__}: {printable(error)}. Check the disk or the network."
                ) from error
        before_retry()
        time.sleep(pause)
