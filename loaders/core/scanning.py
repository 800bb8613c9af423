"""Reads many samples once, in order, on threads and with a progress bar."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

from crossfeed.loaders.core.ordering.sequences import SampleIds
from crossfeed.loaders.core.parallel import OrderedMap
from crossfeed.loaders.core.plan import Reading, samples_at_once
from crossfeed.loaders.progress import progress_bar

T = TypeVar("T")


def groups_of(reading: Reading) -> Iterator[SampleIds]:
    """Divides all sample numbers into groups that are worth one read."""
    size, step = reading.reader.size, samples_at_once(reading)
    return (np.arange(start, min(start + step, size)) for start in range(0, size, step))


def scan(
    reading: Reading, description: str, work: Callable[[Any], T], tasks: Iterable[Any]
) -> Iterator[T]:
    """Yields `work(task)` for each task. There must be one for each of `groups_of(reading)`."""
    left, step, threads = reading.reader.size, samples_at_once(reading), reading.threads
    with (
        progress_bar(description, left, "sample") as bar,
        OrderedMap(work, tasks, threads=threads, ahead=threads + 1) as results,
    ):
        for result in results:
            yield result
            bar.update(min(step, left))
            left -= step
