"""Keep many reads in flight while storage makes them wait, and use no threads while it does not.

No system call tells a slow file system from a quick one, or a cold page cache from a warm one, on
every platform. So the reads themselves are timed.
"""

import concurrent.futures
import itertools
import os
import time
import weakref
from collections.abc import Callable

from crossfeed.loaders.descriptors import share_of_descriptors

_MAX_IO_THREADS = 64
_MIN_WAIT_SECONDS = 200e-6  # For each row. Handing a row to a thread costs a quarter of this.
_MIN_WAIT_TO_WORK = 2
# A busy CPU or the GIL holds up a long read too, but seldom several short ones in a row.
_CONFIRMATIONS = 6
# Finding out is slow, so the verdict stands for this many times the shortest of those waits.
_VERDICT_FACTOR = 200
_LONGEST_VERDICT_SECONDS = 60

Read = Callable[[slice], None]

_pools: weakref.WeakValueDictionary[int, concurrent.futures.Executor] = (
    weakref.WeakValueDictionary()
)
os.register_at_fork(after_in_child=_pools.clear)  # Threads do not survive a fork.


class IOPool:
    """Holds the threads on which a loader waits for storage. They start when first needed.

    Each may hold a file open, so all loaders that ask for the same count share them.
    """

    def __init__(self, count: int | None = None) -> None:
        self.count = count or share_of_descriptors(16, _MAX_IO_THREADS)
        unused = concurrent.futures.ThreadPoolExecutor(self.count, "crossfeed-read")
        self._pool = _pools.setdefault(self.count, unused)

    def spread(self, read: Read, first: int, stop: int, step: int) -> None:
        """Read the rows in parts, on threads. If several parts fail, raise the first's error."""
        size = min(step, -(-(stop - first) // self.count))
        edges = itertools.pairwise([*range(first, stop, size), stop])
        for _ in self._pool.map(read, itertools.starmap(slice, edges)):
            pass


class Overlap:
    """Times one kind of read, and spreads it over threads while it is slow. It is thread-safe."""

    def __init__(self, io_pool: IOPool | None) -> None:
        self._io_pool = io_pool if io_pool and io_pool.count > 1 else None
        self._suspect = False  # It outlasts a verdict, which is then renewed row by row.
        self._waits: list[float] = []
        self._slow_until = 0.0

    def run(self, read: Read, rows: int, step: int) -> None:
        """Call `read` on slices of at most `step` rows that cover `rows` once."""
        done = 0
        while done < rows:
            if self._io_pool and rows - done > 1 and time.monotonic() < self._slow_until:
                return self._io_pool.spread(read, done, rows, step)
            confirming = self._suspect
            some = slice(done, min(done + (1 if confirming else step), rows))
            waited = _waiting_time(read, some)
            done = some.stop
            self._suspect = bool(waited and self._io_pool)
            self._waits = waits = [*self._waits, waited] if confirming and waited else []
            if len(waits) >= _CONFIRMATIONS:
                lasting = min(_VERDICT_FACTOR * min(waits), _LONGEST_VERDICT_SECONDS)
                self._slow_until, self._waits = time.monotonic() + lasting, []
        return None


def _waiting_time(read: Read, rows: slice) -> float:
    """Do a read, and return how long it waited, or 0 if that was too little to matter."""
    start, busy = time.monotonic(), time.thread_time()
    read(rows)
    busy = time.thread_time() - busy
    waited = time.monotonic() - start - busy
    least = max(_MIN_WAIT_TO_WORK * busy, _MIN_WAIT_SECONDS * (rows.stop - rows.start))
    return waited if waited > least else 0.0
