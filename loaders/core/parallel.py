"""The ordered parallel map behind all reading ahead on threads."""

import atexit
import contextlib
import functools
import math
import os
import queue
import threading
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, Generic, Self, TypeVar, cast

T = TypeVar("T")

PATIENCE_SECONDS = 10.0
"""How long after `stop` a thread whose read is stuck is waited for. It ends when the read does."""

_END = object()
_running: set["Threads"] = set()
os.register_at_fork(after_in_child=_running.clear)  # Threads do not survive a fork.

_Slot = queue.SimpleQueue[tuple[Any, BaseException | None]]


class Threads:
    """Runs each target in a background thread, until `stop` or the interpreter's exit.

    A subclass extends `stop` to wake its threads. Finalizers call that, so it must take no lock.
    """

    def __init__(self, targets: Sequence[Callable[[], None]]) -> None:
        self._stopped, self._deadline = False, math.inf
        self._unfinished = list(targets)
        self._threads = [
            threading.Thread(target=self._run, args=(each,), name="crossfeed-prefetch", daemon=True)
            for each in targets
        ]
        _running.add(self)
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        """Asks the threads to end after their current tasks. It never blocks."""
        self._stopped = True
        self._deadline = min(self._deadline, time.monotonic() + PATIENCE_SECONDS)

    def join(self) -> None:
        """Waits until the threads have ended, or `PATIENCE_SECONDS` have passed since `stop`."""
        deadline = min(self._deadline, time.monotonic() + PATIENCE_SECONDS)
        for thread in self._threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(max(0.0, deadline - time.monotonic()))

    def _run(self, target: Callable[[], None]) -> None:
        try:
            target()
        finally:
            self._unfinished.pop()
            if not self._unfinished:
                _running.discard(self)


class OrderedMap(Threads, Generic[T]):
    """Calls a function on each task in background threads, and yields the results in order.

    At most `ahead` tasks are running or waiting to be taken. An error, whether of the function or
    of `tasks`, is raised in its turn and ends the map. So do `stop`, the end of a `with` block and
    the interpreter's exit. The threads advance `tasks` one at a time, and close it at the end.

        with OrderedMap(read, batches_of_ids, threads=4, ahead=6) as batches:
            for batch in batches:
                ...
    """

    def __init__(
        self, function: Callable[[Any], T], tasks: Iterable[Any], *, threads: int, ahead: int
    ) -> None:
        # SimpleQueue, unlike locks and Queue, is safe to use from a finalizer.
        self._permits: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._slots: queue.SimpleQueue[_Slot | None] = queue.SimpleQueue()
        self._tasks, self._taking = iter(tasks), threading.Lock()
        self._exhausted = False
        self.is_complete = False
        """Whether every result has been taken, as opposed to the map having been stopped."""
        for _ in range(ahead):
            self._permits.put(None)
        self._working = min(threads, ahead)
        super().__init__([functools.partial(self._work, function)] * self._working)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        slot = None if self._stopped else self._slots.get()
        # Once `stop` has begun to discard results, any that is still left would be out of turn.
        result, error = (_END, None) if slot is None or self._stopped else slot.get()
        if result is not _END:
            self._permits.put(None)
            return cast(T, result)
        self.is_complete |= error is None and not self._stopped
        self.stop()
        if error is None:
            raise StopIteration
        try:
            raise error
        finally:
            del error  # The traceback holds this frame, and a cycle would keep the pass alive.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
        self.join()

    def stop(self) -> None:
        super().stop()
        self._permits.put(None)
        with contextlib.suppress(queue.Empty):  # Results may hold device memory.
            while True:
                self._slots.get_nowait()
        self._slots.put(None)

    def _work(self, function: Callable[[Any], T]) -> None:
        while self._run_one(function):
            pass
        self._permits.put(None)  # The next thread wakes up, and ends too.
        with self._taking:
            self._working -= 1
            if self._working:
                return
        if isinstance(self._tasks, Generator):
            self._tasks.close()
        self._tasks = iter(())
        if self._stopped:
            self.stop()

    def _run_one(self, function: Callable[[Any], T]) -> bool:
        self._permits.get()
        slot: _Slot = queue.SimpleQueue()
        try:
            with self._taking:
                if self._stopped or self._exhausted:
                    return False
                self._slots.put(slot)
                self._exhausted = True  # It stays so if `next` raises.
                task = next(self._tasks, _END)
                self._exhausted = task is _END
            slot.put((_END if task is _END else function(task), None))
        except StopIteration as stop:
            slot.put((_END, not_the_end(stop)))
        except BaseException as error:
            slot.put((_END, error))
        finally:
            del slot  # An error's traceback holds this frame.
        return True


def not_the_end(stop: StopIteration) -> RuntimeError:
    """Replaces a reader's `StopIteration`, which would pass for the end of the data."""
    error = RuntimeError("A reader raised StopIteration.")
    error.__cause__ = stop
    return error


def prefetched(items: Iterable[T], depth: int) -> OrderedMap[T]:
    """Runs an iterator up to `depth` items ahead, in one background thread."""
    return OrderedMap(lambda item: item, items, threads=1, ahead=depth)


@atexit.register
def _stop_all() -> None:
    """A thread that is still reading when the interpreter shuts down would hang it."""
    running = list(_running)
    for each in running:
        each.stop()
    for each in running:
        each.join()
