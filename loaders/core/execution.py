"""Runs one pass of a plan on threads, with no framework."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from crossfeed.errors import DataError
from crossfeed.loaders.core.collate import Leaves
from crossfeed.loaders.core.ordering.order import PassKey, SampleIds, Start
from crossfeed.loaders.core.parallel import OrderedMap
from crossfeed.loaders.core.plan import Plan
from crossfeed.loaders.core.reader import LeafValues

T = TypeVar("T")
Values = Sequence[LeafValues]


def execute(
    plan: Plan,
    key: PassKey,
    start: Start,
    finish: Callable[[Leaves, int], T],
    *,
    prefetch: int,
    stop: int | None = None,
) -> tuple[Iterator[T], OrderedMap[Any]]:
    """Starts reading, and returns the elements with the threads that the caller must stop.

    Args:
        finish: Gets the leaves of each element and its number in the pass, in a reading thread.
        prefetch: How many elements to keep ready, besides those that are being read.
        stop: The number of the first element that is not wanted.
    """
    reading = plan.random_access
    reader, collator, threads, *_ = reading
    size, group = plan.batch_size, plan.group_size
    first = start.position // size

    def elements(number: int, values: Values) -> list[T]:
        if plan.order.batch_size is None:
            found = collator.samples(values)
        else:
            found = collator.batches(values, size)
        return list(map(finish, found, itertools.count(number)))

    def read(task: tuple[int, SampleIds]) -> list[T]:
        number, ids = task
        count = _wanted(plan, len(ids) if stop is None else min(len(ids), (stop - number) * size))
        return elements(number, reading.read_group(ids[:count])) if count else []

    groups, ahead = plan.groups(key, start), threads + -(-prefetch * size // group)
    if not reader.may_skip:
        step = group // size
        numbers = itertools.count(first, step) if stop is None else range(first, stop, step)
        tasks = zip(numbers, groups, strict=False)
        finished = OrderedMap(read, tasks, threads=threads, ahead=ahead)
        return itertools.chain.from_iterable(finished), finished
    # Later samples fill the gaps, so a batch can only be made once all before it are read.
    parts = OrderedMap(reading.read_group, groups, threads=threads, ahead=ahead)

    def refilled() -> Iterator[T]:
        number, held, lost = first, None, 0
        for values in parts:
            lost = 0 if len(values[0]) else lost + group
            if plan.is_endless and lost > 2 * reader.size:
                raise DataError("Every sample is damaged, so repeating would never give a batch.")
            held = values if held is None else list(map(_joined, held, values))
            whole = len(held[0]) - len(held[0]) % size
            yield from elements(number, [each[:whole] for each in held])
            number, held = number + whole // size, [each[whole:] for each in held]
        if parts.is_complete and held is not None and _wanted(plan, len(held[0])):
            yield from elements(number, held)

    return refilled(), parts


def _wanted(plan: Plan, count: int) -> int:
    return count - count % plan.batch_size if plan.order.drop_remainder else count


def _joined(earlier: LeafValues, later: LeafValues) -> LeafValues:
    if not len(earlier):
        return later
    return [*earlier, *later] if isinstance(earlier, list) else np.concatenate([earlier, later])
