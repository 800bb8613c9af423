"""Says where samples lie in stored data, which splits and statistics must know."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from crossfeed.loaders.core.ordering.sequences import SampleIds


class Series(NamedTuple):
    """Names frames that were stored one after the other."""

    file: str | None
    group: Hashable
    is_joined: bool = False
    """The frames go on in other files."""


class Spans(NamedTuple):
    """Gives the stretch of frames that each of some samples covers."""

    series: Sequence[Series]
    which: SampleIds
    """Each sample's index in `series`."""
    lanes: SampleIds
    """Samples of one series share frames only within a lane, such as one trajectory of many."""
    starts: SampleIds
    stops: SampleIds

    @classmethod
    def of_rows(cls, series: Sequence[Series], counts: Sequence[int], ids: SampleIds) -> "Spans":
        """Locates samples that are single rows, of which each series has its count."""
        firsts = np.cumsum([0, *counts])
        which = firsts.searchsorted(ids, side="right") - 1
        rows = ids - firsts[which]
        return cls(series, which, np.zeros_like(ids), rows, rows + 1)

    @classmethod
    def merged(cls, parts: Sequence[tuple[SampleIds, "Spans"]]) -> "Spans":
        """Puts the spans of each part at its rows. Series of the same name become one."""
        numbers: dict[Series, int] = {}
        columns = np.empty((4, sum(len(rows) for rows, _ in parts)), np.int64)
        for rows, (series, which, *rest) in parts:
            renumbered = np.array([numbers.setdefault(name, len(numbers)) for name in series])
            columns[:, rows] = renumbered[which], *rest
        return cls(list(numbers), *columns)


class Frames(NamedTuple):
    """Numbers the stored frames that one leaf of some samples is made of."""

    rows: SampleIds
    """Which of the samples that were asked about."""
    owner: object
    """What stores the frames. Numbers of different owners have nothing to do with each other."""
    total: int
    """How many frames the owner has."""
    numbers: SampleIds
    """A row of frames for each sample. Padding is -1."""
    axis: int | None = None
    """The axis of a sample along which its frames lie, in equal parts, if it has several."""
    conversions: tuple[str, ...] = ()
    """What was done to the values. A frame that is converted in two ways counts as two."""
    boxes: Mapping[int, SampleIds] | None = None
    """For some axes of a sample, the start and the stop of the part that counts in each."""

    def take(self, some: Any) -> "Frames":
        boxes = self.boxes and {axis: ends[some] for axis, ends in self.boxes.items()}
        return self._replace(rows=self.rows[some], numbers=self.numbers[some], boxes=boxes)
