"""`Source.concatenate`: the samples of several sources, one source after the other."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from crossfeed.loaders.core.combinators.derived import Derived, checked_sources
from crossfeed.loaders.core.combinators.joining import (
    Interleaver,
    Request,
    check_alike,
    joint_reading,
)
from crossfeed.loaders.core.combinators.subset import salted_apart
from crossfeed.loaders.core.fingerprint import Call
from crossfeed.loaders.core.ordering.order import Blocks
from crossfeed.loaders.core.ordering.sequences import (
    IdSequence,
    SampleIds,
    end_to_end,
    rows_of_each,
)
from crossfeed.loaders.core.plan import Reading
from crossfeed.loaders.core.provenance import Frames, Spans
from crossfeed.loaders.core.reader import LeafValues
from crossfeed.loaders.core.source import Source


def concatenated(given: Any) -> Source:
    sources = checked_sources("Source.concatenate", given)
    check_alike("Source.concatenate", sources)
    return Concatenated(sources)


class Concatenated(Derived):
    """Numbers the samples of its sources in a row."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._firsts = np.cumsum([0, *map(len, sources)])
        super().__init__(sources)

    def _combined(self, readings: list[Reading]) -> Reading:
        return joint_reading(_ConcatenatedReader(readings, self._firsts), readings)

    def _call(self) -> Call:
        return Call("concatenate", {})

    def _parts(self, ids: SampleIds) -> Iterator[tuple[Source, SampleIds, SampleIds]]:
        for part, rows, own in _divided(self._firsts, ids):
            yield self._sources[part], rows, own

    def _locate(self, sample: int, leaf: int) -> str:
        ((source, _, own),) = self._parts(np.array([sample]))
        return source._locate(int(own[0]), leaf)

    def _spans(self, ids: SampleIds) -> list[Spans]:
        parts = [(rows, source._spans(own)) for source, rows, own in self._parts(ids)]
        return [
            Spans.merged([(rows, each[min(number, len(each) - 1)]) for rows, each in parts])
            for number in range(max(len(each) for _, each in parts))
        ]

    def _frames(self, ids: SampleIds, leaf: int) -> list[Frames]:
        return [
            frames._replace(rows=rows[frames.rows])
            for source, rows, own in self._parts(ids)
            for frames in source._frames(own, leaf)
        ]


class _ConcatenatedReader(Interleaver):
    def __init__(self, readings: list[Reading], firsts: SampleIds) -> None:
        super().__init__(readings)
        self._firsts, self.size = firsts, int(firsts[-1])

    def blocks(self) -> Blocks | None:
        readers = [each.reader for each in self._readings]
        found = [reader.blocks() for reader in readers]
        if not any(found):
            return None
        starts, orders = [], []
        for reader, blocks, first in zip(readers, found, self._firsts.tolist(), strict=False):
            starts.append(first + (blocks.starts if blocks else np.arange(reader.size)))
            order = blocks and blocks.stored_order
            own = range(first, first + reader.size)
            orders.append(IdSequence.of(first + np.asarray(order)) if order else IdSequence(own))
        window = min(blocks.window for blocks in found if blocks)
        return Blocks(np.concatenate(starts), window, end_to_end(orders))

    def read(self, ids: SampleIds, salts: SampleIds | None = None) -> Sequence[LeafValues]:
        def request(part: int, rows: SampleIds, own: SampleIds) -> Request:
            # Every part numbers its samples from 0, so with one salt all would draw alike.
            first = int(self._firsts[part])
            return part, rows, own, None if salts is None else salted_apart(salts[rows], first)

        return self.read_all((request(*each) for each in _divided(self._firsts, ids)), len(ids))


def _divided(firsts: SampleIds, ids: SampleIds) -> Iterator[tuple[int, SampleIds, SampleIds]]:
    """Yields each part that has some of these samples, with their rows and its own numbers."""
    for part, rows in rows_of_each(firsts.searchsorted(ids, side="right") - 1):
        yield part, rows, ids[rows] - firsts[part]
