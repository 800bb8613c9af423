"""The budgets of one loader."""

from dataclasses import dataclass

from crossfeed.loaders import arguments
from crossfeed.loaders.cpus import usable_cpus

MAX_SAMPLES = 2**47
_MAX_DEFAULT_THREADS = 16  # Each thread holds a batch, and more rarely read any faster.


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Bounds the cache, the threads and the open files of a loader.

    It does not bound what grows with the data, such as the index and the table of a shuffle.

    Args:
        cache_bytes: For decoded chunks that hold several samples.
        threads: Batches read at once. By default one more than the usable CPUs, up to 16.
        open_files: Descriptors kept open. By default an eighth of `ulimit -n`, up to 128. All
            loaders of a process together keep no more than that, or than the largest value given.
        item_bytes: The largest chunk or sample. A larger one is refused before any allocation.
        reads_in_flight: Threads that read while storage keeps them waiting. 1 turns that off. By
            default a sixteenth of `ulimit -n`, up to 64. Loaders with the same value share the
            threads.
    """

    cache_bytes: int = 2**30
    threads: int | None = None
    open_files: int | None = None
    item_bytes: int = 2**31
    reads_in_flight: int | None = None

    def __post_init__(self) -> None:
        arguments.integer("cache_bytes", self.cache_bytes, 0)
        arguments.optional_integer("threads", self.threads, 1)
        arguments.optional_integer("open_files", self.open_files, 1)
        arguments.integer("item_bytes", self.item_bytes, 1)
        arguments.optional_integer("reads_in_flight", self.reads_in_flight, 1)

    @property
    def thread_count(self) -> int:
        # The extra one keeps every CPU busy while a finished batch waits for its turn.
        return int(self.threads or min(usable_cpus() + 1, _MAX_DEFAULT_THREADS))


def checked_limits(limits: object) -> Limits:
    if limits is not None and not isinstance(limits, Limits):
        raise TypeError(f"limits must be a crossfeed.Limits, got {limits!r}")
    return limits or Limits()
