"""Let a child process show its parent that it is alive, and what it is reading."""

import _thread
import contextlib
import ctypes
import mmap
import os
import signal
import threading
import time
from collections.abc import Iterator

from crossfeed.cli.terminal import RefusalError

LIMIT_VARIABLE = "CROSSFEED_STALL_SECONDS"
TICK_SECONDS = 0.1
_DEFAULT_LIMIT_SECONDS = 15
_PATIENCE_IF_IDLE = 20  # Times the limit.
_IDLE_SHARE = 0.02  # Of one CPU.
_SLOWEST_BYTES_PER_SECOND = 2e6  # That of bzip2, or of a poor network file system.
_MAX_FILE_BYTES, _MAX_KEY_BYTES = 4096, 200


class Status(ctypes.Structure):
    """What a child is doing. It lies in shared memory, so that it outlasts a crash."""

    _fields_ = (
        ("beats", ctypes.c_uint64),
        ("size", ctypes.c_double),
        ("file", ctypes.c_char * _MAX_FILE_BYTES),
        ("key", ctypes.c_char * _MAX_KEY_BYTES),
    )


_status = Status()  # Outside a child process, nobody looks at it.


@contextlib.contextmanager
def working_on(file: str | None = None, key: str | None = None, size: float = 0) -> Iterator[None]:
    """Says what is to blame if the block crashes or hangs.

    One call into a C library gets more time by the `size` in bytes that it may have to handle.
    """
    before = _status.file, _status.key, _status.size
    if file is not None:
        _status.file, _status.key = os.fsencode(file)[:_MAX_FILE_BYTES], b""
    if key is not None:
        _status.key = key.encode(errors="backslashreplace")[-_MAX_KEY_BYTES:]
    _status.size = max(size, _status.size)
    try:
        yield
    finally:
        _status.beats += 1
        _status.file, _status.key, _status.size = before


class Watchdog:
    """Tells when a child's main thread has been stuck in one call for too long."""

    def __init__(self) -> None:
        self.status = Status.from_buffer(mmap.mmap(-1, ctypes.sizeof(Status)))
        self._limit, self._parent = _limit(), os.getpid()
        self._beats = self._silent_ticks = 0  # As the parent counts them.
        self._ticks_waited, self._cpu_at_beat = 0, 0.0  # As the child does.

    def start_beating(self) -> None:
        """Starts the heartbeat. The child calls it."""
        global _status
        _status = self.status
        signal.signal(signal.SIGUSR1, self._beat)
        threading.Thread(target=self._ask_for_beats, daemon=True).start()

    def tick(self) -> bool:
        """Counts one tick of waiting, and returns whether the time is up.

        Ticks are counted, not the clock, since that also runs while the command is suspended.
        """
        beats = self.status.beats
        self._silent_ticks = self._silent_ticks + 1 if beats == self._beats else 0
        self._beats = beats
        allowed = self._limit + self.status.size / _SLOWEST_BYTES_PER_SECOND
        return bool(self._silent_ticks * TICK_SECONDS > allowed)

    def _beat(self, *_: object) -> None:
        self.status.beats += 1
        self._ticks_waited, self._cpu_at_beat = 0, time.process_time()

    def _is_only_waiting(self) -> bool:
        """Tells whether the child is idle, as when a server asks for a pause, and still may be."""
        self._ticks_waited += 1
        waited, busy = self._ticks_waited * TICK_SECONDS, time.process_time() - self._cpu_at_beat
        return busy < _IDLE_SHARE * (1 + waited) and waited < _PATIENCE_IF_IDLE * self._limit

    def _ask_for_beats(self) -> None:
        while os.getppid() == self._parent:
            # The handler runs once the main thread is back in Python. A real signal would do the
            # same, but would also interrupt reads from FUSE and network file systems.
            _thread.interrupt_main(signal.SIGUSR1)
            time.sleep(TICK_SECONDS)
            self.status.beats += self._is_only_waiting()
        os._exit(1)


def _limit() -> float:
    text = os.environ.get(LIMIT_VARIABLE) or _DEFAULT_LIMIT_SECONDS
    with contextlib.suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise RefusalError(f"{LIMIT_VARIABLE} must be a positive number, got {text!r}.")
