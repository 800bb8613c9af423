"""Sequences of sample numbers that are worked out only where they are looked at."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

SampleIds = NDArray[np.int64]


class IdSequence:
    """Holds `lookup(position)` for each of `positions`, or with no `lookup` the positions."""

    def __init__(self, positions: range, lookup: Callable[[SampleIds], Any] | None = None) -> None:
        self._positions, self._lookup = positions, lookup

    @classmethod
    def of(cls, table: NDArray[Any]) -> "IdSequence":
        return cls(range(len(table)), table.__getitem__)

    @property
    def may_repeat(self) -> bool:
        return self._lookup is not None

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, some: slice) -> "IdSequence":
        return IdSequence(self._positions[some], self._lookup)

    def take(self, indices: SampleIds) -> SampleIds:
        """Returns the entries at these indices, none of which may be negative."""
        positions = self._positions.start + indices * self._positions.step
        if self._lookup is None or not len(positions):
            return positions
        return np.asarray(self._lookup(positions), np.int64)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> SampleIds:
        return self.take(np.arange(len(self), dtype=np.int64))

    def __iter__(self) -> Iterator[int]:
        return iter(self.tolist())

    def tolist(self) -> list[int]:
        return list(np.asarray(self).tolist())


def end_to_end(parts: Sequence[IdSequence]) -> IdSequence:
    """Joins sequences, one after the other."""
    firsts = np.cumsum([0, *map(len, parts)])

    def lookup(positions: SampleIds) -> SampleIds:
        which = firsts.searchsorted(positions, side="right") - 1
        return _picked(parts, which, positions - firsts[which])

    return IdSequence(range(firsts[-1]), lookup)


def taking_turns(parts: Sequence[IdSequence]) -> IdSequence:
    """Interleaves sequences whose lengths differ by at most one, the longer ones first."""
    count = len(parts)
    return IdSequence(
        range(sum(map(len, parts))), lambda places: _picked(parts, places % count, places // count)
    )


def rows_of_each(which: SampleIds) -> Iterator[tuple[int, SampleIds]]:
    """Yields each number that occurs in `which`, with the ascending indices where it does."""
    order = which.argsort(kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(which[order])) + 1) if len(order) else ():
        yield int(which[rows[0]]), rows


def _picked(parts: Sequence[IdSequence], which: SampleIds, indices: SampleIds) -> SampleIds:
    found = np.empty(len(which), np.int64)
    for part, rows in rows_of_each(which):
        found[rows] = parts[part].take(indices[rows])
    return found
