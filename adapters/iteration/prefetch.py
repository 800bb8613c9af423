"""Run an iterator a few items ahead, in a background thread. Needs no framework."""

import atexit
import contextlib
import os
import queue
import threading
import time
from collections.abc import Generator
from typing import Any

PATIENCE_SECONDS = 10.0
"""How long to wait for a thread whose source is stuck. It still ends when the source returns."""

_END = object()
_running: set["Prefetcher"] = set()
os.register_at_fork(after_in_child=_running.clear)  # Threads do not survive a fork.


class Prefetcher:
    """Keeps up to `depth` items ready. The thread owns the source, and closes it when it ends."""

    def __init__(self, source: Generator[Any, None, None], depth: int) -> None:
        # SimpleQueue, unlike locks and Queue, is safe to use from a finalizer.
        self._permits: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._ready: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        self._stopped = False
        for _ in range(depth):
            self._permits.put(None)
        self._thread = threading.Thread(
            target=self._run, args=(source,), name="crossfeed-prefetch", daemon=True
        )
        _running.add(self)
        self._thread.start()

    def __iter__(self) -> "Prefetcher":
        return self

    def __next__(self) -> Any:
        item, error = self._ready.get()
        if item is not _END:
            self._permits.put(None)
            return item
        self._ready.put((_END, None))
        if error is None:
            raise StopIteration
        try:
            raise error
        finally:
            del error  # The traceback holds this frame, and a cycle would keep the pass alive.

    def stop(self) -> None:
        """Ask the thread to end after its current item. Does not block."""
        self._stopped = True
        self._permits.put(None)
        self._discard_ready()

    def _discard_ready(self) -> None:
        """Free what nobody will ask for, which may be device memory."""
        with contextlib.suppress(queue.Empty):
            while True:
                self._ready.get_nowait()
        self._ready.put((_END, None))

    def join(self, timeout: float = PATIENCE_SECONDS) -> None:
        if self._thread is not threading.current_thread():
            self._thread.join(timeout)

    def _run(self, source: Generator[Any, None, None]) -> None:
        failure = None
        try:
            while True:
                self._permits.get()
                if self._stopped:
                    break
                self._ready.put((next(source), None))
        except StopIteration:
            pass
        except BaseException as error:
            failure = error
        source.close()
        self._ready.put((_END, failure))
        del failure
        if self._stopped:
            self._discard_ready()
        _running.discard(self)


@atexit.register
def _stop_all() -> None:
    """A source that is still reading when the interpreter shuts down would hang it."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    prefetchers = list(_running)
    for prefetcher in prefetchers:
        prefetcher.stop()
    for prefetcher in prefetchers:
        prefetcher.join(max(0.0, deadline - time.monotonic()))
