"""The order of `shuffle="blocks"`, which scatters each block's samples over a sliding window."""

import functools
from typing import NamedTuple

import numpy as np

from crossfeed.loaders.core.ordering.sequences import IdSequence, SampleIds, rows_of_each

_SAMPLES_AT_ONCE = 2**21
_MAX_BANDS = 64  # Each band costs one look at a byte of every sample.


class Blocks(NamedTuple):
    """Runs of samples that are cheap to read close together."""

    starts: SampleIds
    """The first sample of each block, ascending from 0."""
    window: int
    """How many blocks may be in use at once."""
    stored_order: IdSequence | None = None
    """The sample numbers in the order that `starts` counts in, if that is not their own."""


class DealtBlocks:
    """Lays the blocks end to end in the order `dealt`, so that each shard can take a run."""

    def __init__(self, blocks: Blocks, total: int, dealt: SampleIds) -> None:
        sizes = np.diff(blocks.starts, append=total)[dealt]
        self._blocks, self._ends = blocks, np.cumsum(sizes)
        self._shifts = blocks.starts[dealt] - (self._ends - sizes)

    def scattered(self, places: range, generator: np.random.RandomState) -> IdSequence:
        """Gives each block a random turn, and sorts its samples by that plus a random delay.

        The times are sorted one band after the other, when each is first needed. That takes
        9 bytes a sample.
        """
        if not places:
            return IdSequence(places)
        first, last = self._block_of(np.array([places[0], places[-1]])).tolist()
        turns, window = generator.permutation(last - first + 1), self._blocks.window
        count = min(-(-len(places) // _SAMPLES_AT_ONCE), _MAX_BANDS)
        times, bands = np.empty(len(places)), np.empty(len(places), np.uint8)
        sizes = np.zeros(count, np.int64)
        for start in range(0, len(places), _SAMPLES_AT_ONCE):
            some = slice(start, start + _SAMPLES_AT_ONCE)
            part = places[some]
            own = turns[self._block_of(np.arange(part.start, part.stop)) - first]
            times[some] = own + window * generator.random_sample(len(part))
            bands[some] = np.minimum(times[some] * (count / (len(turns) + window)), count - 1)
            sizes += np.bincount(bands[some], minlength=count)
        firsts = np.cumsum(sizes) - sizes

        @functools.lru_cache(maxsize=1)
        def ids_of(band: int) -> SampleIds:
            members = np.flatnonzero(bands == band)
            order = times[members].argsort(kind="stable")
            members += places.start
            ids: SampleIds = (members + self._shifts[self._block_of(members)])[order]
            stored = self._blocks.stored_order
            return ids if stored is None else stored.take(ids)

        def lookup(positions: SampleIds) -> SampleIds:
            found = np.empty(len(positions), np.int64)
            for band, rows in rows_of_each(firsts.searchsorted(positions, side="right") - 1):
                found[rows] = ids_of(band)[positions[rows] - firsts[band]]
            return found

        return IdSequence(range(len(places)), lookup)

    def _block_of(self, places: SampleIds) -> SampleIds:
        return self._ends.searchsorted(places, side="right")
