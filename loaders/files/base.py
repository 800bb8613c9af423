"""Define the interface through which readers see a file, wherever it is stored."""

import abc
import calendar
import contextlib
import email.utils
import math
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from crossfeed.errors import DamageError, DataError, printable

T = TypeVar("T")

Ranges = Sequence[tuple[int, memoryview]]
"""Offsets in a file, each with the bytes to fill from there."""

RETRY_PAUSES_SECONDS = (0.05, 0.2, 0.8)
_MAX_ASKED_PAUSE_SECONDS = 120
# Some file systems and servers keep times to 2 s, so a file this young could change unnoticed.
_SETTLED_NS = 2 * 10**9
# How long after a change a second one can leave a file's times as they were.
_TICK_SECONDS, _COARSE_TICK_SECONDS = 0.02, 2.0
_PROBES_PER_FILE, PROBE_BYTES = 8, 8192


class Identity(NamedTuple):
    """Describes the state of a file, and changes whenever its content may have."""

    size: int
    origin: str
    """An `Inode` or the ETag, which differs if the file was replaced by another one."""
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


def spread(last: int, count: int) -> list[int]:
    """Returns up to `count` evenly spaced numbers from 0 to `last`."""
    return sorted({last * step // (count - 1) for step in range(count)})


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

    def excerpt(self) -> list[str | bytes]:
        """Returns the size and some bytes, which saved states know the file by in any place."""
        size = self.identity().size
        length = min(size, PROBE_BYTES)
        offsets = spread(size - length, _PROBES_PER_FILE)
        probes = [(offset, memoryview(bytearray(length))) for offset in offsets]
        if length:
            self.read_ranges(probes)
        return [str(size), *(bytes(probe) for _, probe in probes)]

    def read_under_lock(self) -> contextlib.AbstractContextManager[None]:
        """Enter this before a library that holds a global lock, as h5py does, reads the file."""
        return contextlib.nullcontext()

    def _too_short(self, offset: int, size: int) -> DamageError:
        return DamageError(
            f"{self.name!r} ends before byte {offset + size}, where data should be. "
            "The file is truncated; copy or download it again."
        )


class ServerError(ConnectionError):
    """Reports an answer that may be different next time, with the pause that it asked for."""

    pause_seconds = 0.0


def asked_pause(error: BaseException) -> float:
    """Return the seconds that the `Retry-After` of a web client's error asks for, or 0."""
    if isinstance(error, ServerError):
        return error.pause_seconds
    headers = getattr(getattr(error, "response", error), "headers", None) or {}
    text = headers.get("Retry-After", "")
    with contextlib.suppress(ValueError):
        return seconds if 0 < (seconds := float(text)) < math.inf else 0.0
    with contextlib.suppress(ValueError, OverflowError):
        # By the server's own clock, which may differ from this one.
        dates = text, headers.get("Date") or email.utils.formatdate(usegmt=True)
        until, now = (email.utils.parsedate_to_datetime(date).utctimetuple() for date in dates)
        return max(0, calendar.timegm(until) - calendar.timegm(now))
    return 0.0


def with_retries(
    name: str,
    attempt: Callable[[], T],
    is_transient: Callable[[Exception], bool],
    before_retry: Callable[[], Any] = lambda: None,
    remaining: Callable[[], int] = lambda: 0,
) -> T:
    """Repeat `attempt` a few times, with growing pauses, while it fails in a passing way.

    The tries are counted anew after each one that lowers what is `remaining`.
    """
    pauses = iter(RETRY_PAUSES_SECONDS)
    while True:
        before = remaining()
        try:
            return attempt()
        except Exception as error:
            if not is_transient(error):
                raise
            if remaining() < before:
                pauses = iter(RETRY_PAUSES_SECONDS)
            pause, asked = next(pauses, None), asked_pause(error)
            if asked > _MAX_ASKED_PAUSE_SECONDS:
                raise DataError(
                    f"The server of {name!r} is busy, and asks for a pause of {asked:.0f} s. "
                    "Try again then."
                ) from error
            if pause is None:
                raise DataError(
                    f"Reading {name!r} failed {len(RETRY_PAUSES_SECONDS) + 1} times, last with "
                    f"{type(error).__name__}: {printable(error)}. Check the disk or the network."
                ) from error
        before_retry()
        time.sleep(max(pause, asked))
