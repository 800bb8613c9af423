"""The iterator of one pass: counts, times, and ends its threads however it is left."""

import atexit
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol, Self

from crossfeed.adapters.integrations.consumers import Callers, FrameworkConsumer, TrainerEpochs
from crossfeed.adapters.iteration.epochs import EpochClock
from crossfeed.adapters.iteration.pass_record import PassRecord
from crossfeed.adapters.iteration.resume_planner import ResumePlanner
from crossfeed.adapters.iteration.stats import Stats


class Stream(Protocol):
    """The batches of a pass that has begun."""

    def next_batch(self) -> Any: ...

    def stop(self) -> None:
        """Release the threads. Called from finalizers too, so it must take no lock."""

    def join(self) -> None:
        """Wait until the threads have ended."""


class Peek(NamedTuple):
    """A pass that does not count yet, and the batches that have been taken from it."""

    feed: object
    iterator: "PassIterator"
    seen: list[Any]


class Passes:
    """What a loader shares with the loaders chained from it."""

    def __init__(self, clock: EpochClock) -> None:
        self.clock = clock
        self.trainer_epochs = TrainerEpochs()
        self.stats = Stats()
        self.peek: Peek | None = None
        self._live: weakref.WeakSet[PassIterator] = weakref.WeakSet()
        self._stopping: list[Stream | threading.Thread] = []

    def open_for(
        self,
        callers: Callers,
        loader: object,
        planner: ResumePlanner,
        open_stream: Callable[[PassRecord], Stream],
        stops_at_length: bool,
    ) -> Iterator[Any]:
        """Returns a pass that follows the frameworks between a loader and the user's loop."""
        consumer = FrameworkConsumer(callers, loader) if callers else None
        is_idle = False
        if callers.lightning and consumer:
            self.settle()
            is_idle = self.trainer_epochs.follow_lightning(
                callers.lightning, loader, planner, consumer.batches_per_step
            )

        def begin(record: PassRecord) -> Stream:
            record.consumer, record.read_ahead = consumer, callers.read_ahead
            self.trainer_epochs.note(callers, record)
            return open_stream(record)

        iterator = PassIterator(self, begin, planner)
        iterator.stops_at_length = stops_at_length
        if is_idle:
            iterator.close()
        return iterator

    def settle(self) -> None:
        """Wait for dropped passes, whose read-ahead could take the epoch pinned for a new one."""
        while True:
            try:
                stopping = self._stopping.pop()
            except IndexError:
                return
            stopping.join()

    def close(self) -> None:
        self.peek = None
        for iterator in list(self._live):
            iterator.close()
        self.settle()


class PassIterator:
    """One full pass. It takes its epoch at the first `next`, so an unused iterator costs none."""

    def __init__(
        self,
        passes: Passes,
        open_stream: Callable[[PassRecord], Stream],
        planner: ResumePlanner,
        counts: bool = True,
    ) -> None:
        self._passes = passes
        self._open_stream = open_stream
        self._planner = planner
        self._counts = counts
        self._stream: Any = None
        self._closed = False
        self.stops_at_length = False
        """Set by a caller that takes `len` batches, and so never sees the end of a whole pass."""
        passes._live.add(self)
        if counts:
            planner.forget_latest(self)

    def __iter__(self) -> Self:
        return self

    def close(self) -> None:
        """End the pass and wait for its threads."""
        self._release()
        self._passes.settle()

    def start_counting(self) -> bool:
        """Turn a live pass that did not count into the loader's next one, if it still can be."""
        return not self._closed and self._planner.adopt(self._record)

    def __next__(self) -> Any:
        if self._closed:
            raise StopIteration
        asked = time.perf_counter()
        try:
            batch = (self._stream or self._begin()).next_batch()
        except StopIteration:
            self._reached_end()
            raise
        except BaseException:
            self._release()
            raise
        now = time.perf_counter()
        stats = self._stats
        if stats.batches:
            stats.waiting_seconds += now - asked
            stats.elapsed_seconds = now - self._first_received
        else:
            stats.first_batch_seconds = now - asked
            self._first_received: float = now
        stats.batches += 1
        self._record.count_batch()
        return batch

    def _begin(self) -> Any:
        passes = self._passes
        passes.peek = None
        passes.settle()
        self._record = self._planner.begin(self._counts)
        self._record.stops_at_length = self.stops_at_length
        self._stats = passes.stats = Stats()
        self._stream = self._open_stream(self._record)
        self._ending = _Ending(self._stream, self._record, passes._stopping)
        self._finalizer = weakref.finalize(self, self._ending.collected)
        self._finalizer.atexit = False
        _open_iterators.add(self)
        return self._stream

    def _reached_end(self) -> None:
        self._release()
        self._record.abandoned, self._record.saw_end = False, True

    def _release(self) -> None:
        self._closed = True
        if self._stream is not None:
            self._stream = None
            if self._finalizer.detach():
                self._ending.end()


class _Ending:
    """Stops a stream. It refers to no iterator, so that it can be one's finalizer."""

    def __init__(
        self,
        stream: Stream,
        record: PassRecord,
        stopping: list[Stream | threading.Thread],
    ) -> None:
        self._stream, self._record, self._stopping = stream, record, stopping
        self._process, self._thread = os.getpid(), threading.get_ident()

    def collected(self) -> None:
        # The collector may run in one of the pipeline's own threads, which stopping waits for.
        self.end(aside=threading.get_ident() != self._thread)

    def end(self, aside: bool = False) -> None:
        if os.getpid() != self._process:  # A forked child has none of the threads to wait for.
            _inherited.append(self._stream)
            return
        self._record.closed = True
        # Keras takes exactly `len` batches, and so never sees the end of a complete pass.
        self._record.abandoned = self._record.received != self._record.length
        if aside:
            stopper = threading.Thread(target=self._stream.stop, name="crossfeed-stop")
            stopper.start()
            self._stopping.extend((self._stream, stopper))
        else:
            self._stream.stop()
            self._stopping.append(self._stream)


_inherited: list[Stream] = []
_open_iterators: "weakref.WeakSet[PassIterator]" = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    for iterator in list(_open_iterators):
        iterator.close()
