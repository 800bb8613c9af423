"""A cursor whose wait for an element can be interrupted, and whose pipeline can be cancelled.

TensorFlow returns to Python only when it has an element. That takes long while a shuffle buffer
fills, and for ever behind a `repeat` whose `filter` no longer matches.
"""

import functools
import queue
import threading
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

import tensorflow as tf

from crossfeed.adapters.iteration.cursor import Cursor
from crossfeed.adapters.iteration.pass_record import PassRecord
from crossfeed.errors import DataWarning, callers_level
from crossfeed.loaders.core.parallel import Threads
from crossfeed.loaders.tfdata.cancellation import Cancellable, cancel
from crossfeed.loaders.tfdata.epoch_variable import EpochVariable

T = TypeVar("T")

_GRACE_SECONDS = 0.1  # Most fetches end by themselves sooner than they could be cancelled.
_CUT_SHORT = (
    "This pass ended after {} of {} elements. A cache() that follows a prefetch() can keep only a "
    "part if a pass is broken off. Use steps.cache instead, and delete any files of the old cache."
)


class InterruptibleCursor(Cursor, Threads):
    """Keeps the main thread out of TensorFlow's waits, since it alone can handle signals.

    One thread fetches in its stead. Another waits for `stop`, cancels any fetch that is under way,
    and destroys the iterator.
    """

    def __init__(
        self, source: Cancellable, variables: dict[EpochVariable, int], record: PassRecord
    ) -> None:
        Cursor.__init__(self, source.dataset, variables, record)
        self._dataset, self._can_cancel = source.guarded, source.is_safe
        self._fetched, self._fetching = 0, threading.Lock()
        self._calls: queue.SimpleQueue[Callable[[], Any] | None] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        self._stops: queue.SimpleQueue[None] = queue.SimpleQueue()
        Threads.__init__(self, [self._fetch_for_main_thread, self._end_at_stop])

    def iterator(self) -> Any:
        return self._call(super().iterator)

    def fetch(self, get: Callable[[Any], T]) -> T:
        try:
            element = self._call(functools.partial(super().fetch, get))
        except StopIteration:
            if not (self._can_cancel or self._stopped or self._record.read_in_graph):
                self._check_whole()
            raise
        self._fetched += 1
        return element

    def stop(self) -> None:
        super().stop()
        self._calls.put(None)
        self._results.put((None, StopIteration()))
        self._stops.put(None)

    def close(self) -> None:
        """Ends the pass, and waits for its threads unless a fetch has to be cancelled first."""
        is_idle = not self._fetching.locked()
        self.stop()
        if is_idle:
            self.join()

    def _check_whole(self) -> None:
        """Tells of a cache that TensorFlow itself has cut short, by cancelling an earlier pass."""
        if self._fetched < (length := self._record.length or 0):
            message = _CUT_SHORT.format(self._fetched, length)
            warnings.warn(message, DataWarning, stacklevel=callers_level())

    def _call(self, function: Callable[[], T]) -> T:
        if self._stopped or threading.current_thread() is not threading.main_thread():
            return self._unless_stopped(function)
        self._calls.put(function)
        try:
            result, error = self._results.get()
        except BaseException:
            self.stop()  # The result that is on its way must not answer a later call.
            raise
        if error is None:
            return cast(T, result)
        try:
            raise error
        finally:
            del error  # The traceback holds this frame, and a cycle would keep the pass alive.

    def _unless_stopped(self, function: Callable[[], T]) -> T:
        if not self._stopped:
            with self._fetching:
                if not self._stopped:
                    try:
                        return function()
                    except tf.errors.CancelledError:
                        if not self._stopped:
                            raise
        raise StopIteration

    def _fetch_for_main_thread(self) -> None:
        for function in iter(self._calls.get, None):
            try:
                self._results.put((self._unless_stopped(function), None))
            except BaseException as error:
                self._results.put((None, error))

    def _end_at_stop(self) -> None:
        self._stops.get()
        while not self._fetching.acquire(timeout=_GRACE_SECONDS):
            if self._can_cancel and self._iterator is not None:
                cancel(self._iterator)
        try:
            Cursor.close(self)
        finally:
            self._fetching.release()
