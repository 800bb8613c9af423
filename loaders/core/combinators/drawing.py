"""Draws samples anew in each epoch: with replacement by weight, or from several sources in shares.

Each source here numbers the draws of an epoch. Which sample a draw gives is a pure function of its
number and its salt, so order, shards and resuming need to know nothing more.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from crossfeed.loaders import arguments
from crossfeed.loaders.core.combinators.derived import Derived, checked_sources
from crossfeed.loaders.core.combinators.joining import (
    Interleaver,
    Request,
    check_alike,
    joint_reading,
)
from crossfeed.loaders.core.drawn_source import DrawnSource
from crossfeed.loaders.core.fingerprint import Call, digest
from crossfeed.loaders.core.ordering.hashing import below, hashed, permuted, uniform
from crossfeed.loaders.core.ordering.sequences import SampleIds, rows_of_each
from crossfeed.loaders.core.plan import Reading, salt_of_pass
from crossfeed.loaders.core.reader import LeafValues
from crossfeed.loaders.core.source import Source
from crossfeed.loaders.limits import MAX_SAMPLES

Weights = NDArray[np.float64]

# Separate random streams for the uses of one salt.
_PICK, _ONWARD, _ROUNDING, _PHASE = range(4)


def weighted(source: Source, weights: Any, size: int | None) -> DrawnSource:
    checked = None if weights is None else _checked_weights(weights, len(source), "samples")
    return DrawnSource(Weighted([source], checked, _checked_size(size, len(source))))


def mixture(given: Any, weights: Any, size: int | None) -> DrawnSource:
    if isinstance(given, list | tuple):
        given = [each._draws if isinstance(each, DrawnSource) else each for each in given]
    sources = checked_sources("Source.mixture", given)
    check_alike("Source.mixture", sources)
    checked = _checked_weights(weights, len(sources), "sources")
    return DrawnSource(Mixture(sources, checked, _checked_size(size, sum(map(len, sources)))))


def _checked_size(size: int | None, default: int) -> int:
    if (checked := arguments.optional_integer("size", size, 1) or default) > MAX_SAMPLES:
        raise ValueError(f"size={checked} is past the limit of {MAX_SAMPLES}. Use repeat=None.")
    return checked


def _checked_weights(weights: Any, count: int, of_what: str) -> Weights:
    """Returns the weights scaled so that the largest is 1, which keeps their sum finite."""
    given = np.asarray(weights)
    if isinstance(weights, str):
        raise TypeError(f"weights must be a list of numbers, such as source.values({weights!r}).")
    if given.dtype == object:  # A column of pandas may hold its numbers so.
        given = np.array(given.tolist())
    if given.dtype.kind not in "biuf" or given.ndim != 1:
        raise TypeError(f"weights must be a list of numbers, got {given.dtype}{list(given.shape)}")
    if len(given) != count:
        raise ValueError(
            f"There are {len(given)} weights for {count} {of_what}. Give one for each."
        )
    values = np.ma.filled(np.ma.asarray(weights).astype(np.float64), np.nan)
    if len(unfit := np.flatnonzero(~(values >= 0) | np.isinf(values))):
        raise ValueError(
            f"Weights must be finite and not negative, but weight {unfit[0]} is {values[unfit[0]]}."
        )
    if not values.any():
        raise ValueError(f"All {count} weights are 0, so nothing could be drawn.")
    return np.asarray(np.ldexp(values, -np.frexp(values.max())[1]))


class Weighted(Derived):
    """Makes `size` independent draws from one source. With no weights, they are uniform."""

    _keeps_collator = True

    def __init__(self, sources: Sequence[Source], weights: Weights | None, size: int) -> None:
        self._weights, self._size = weights, size
        super().__init__(sources, weights, size)

    def _combined(self, readings: list[Reading]) -> Reading:
        reader = _WeightedReader(readings[0], self._weights, self._size)
        return readings[0]._replace(reader=reader, salt=salt_of_pass, draw=reader.draw)

    def _call(self) -> Call:
        return Call("weighted", {"weights": self._described, "size": self._size})

    def _describe(self, sample: int, salt: int) -> str:
        return self._sources[0]._describe(sample, salt)

    @functools.cached_property
    def _described(self) -> str | None:
        return None if self._weights is None else digest(self._weights.astype("<f8").tobytes())


class _WeightedReader:
    def __init__(self, reading: Reading, weights: Weights | None, size: int) -> None:
        self._reading, self.size, reader = reading, size, reading.reader
        self._edges = None if weights is None else weights.cumsum()
        self.structure, self.sample_bytes = reader.structure, reader.sample_bytes
        self.may_skip = reader.may_skip

    def blocks(self) -> None:
        return None

    def read(self, ids: SampleIds, salts: SampleIds | None = None) -> Sequence[LeafValues]:
        return self._reading.read(ids, salts)

    def draw(self, ids: SampleIds, salts: SampleIds) -> tuple[SampleIds, SampleIds]:
        """Returns the sample that each draw gives, and a salt of the draw's own."""
        bits = hashed(_shortened(salts), _PICK, ids)
        if self._edges is None:
            return below(bits, self._reading.reader.size), bits
        # The product stays below the last edge, and a weight of 0 has no room.
        points, picks = uniform(bits) * self._edges[-1], np.empty_like(ids)
        order = points.argsort()  # In ascending order, the searches stay in the CPU's cache.
        picks[order] = self._edges.searchsorted(points[order], side="right")
        return picks, bits


class Mixture(Derived):
    """Makes `size` draws, of which each source gives its share, evenly spread."""

    def __init__(self, sources: Sequence[Source], weights: Weights, size: int) -> None:
        self._weights, self._size = weights, size
        super().__init__(sources, weights, size)

    def _combined(self, readings: list[Reading]) -> Reading:
        reader = _MixtureReader(readings, self._weights, self._size)
        joint = joint_reading(reader, readings)
        return joint._replace(salt=salt_of_pass, draw=reader.draw, draws_once=True)

    def _call(self) -> Call:
        return Call("mixture", {"weights": self._weights.tolist(), "size": self._size})

    def _describe(self, sample: int, salt: int) -> str:
        own, part = divmod(sample, len(self._sources))
        return f"{self._sources[part]._describe(own, salt)} of source {part + 1}"


class _MixtureReader(Interleaver):
    def __init__(self, readings: list[Reading], weights: Weights, size: int) -> None:
        super().__init__(readings)
        sums = [Fraction(0), *itertools.accumulate(map(Fraction, weights.tolist()))]
        self.size, self._exact_edges = size, [each * size / sums[-1] for each in sums]

    def blocks(self) -> None:
        return None

    def read(self, ids: SampleIds, salts: SampleIds | None = None) -> Sequence[LeafValues]:
        own, parts = np.divmod(ids, len(self._readings))
        salts = cast(SampleIds, salts)
        requests = ((part, rows, own[rows], salts[rows]) for part, rows in rows_of_each(parts))
        return self.read_all(requests, len(ids))

    def draw(self, ids: SampleIds, salts: SampleIds) -> tuple[SampleIds, SampleIds]:
        """Returns each draw's sample and source as one number, and a salt for that sample."""
        count, picks, onward = len(self._readings), np.empty_like(ids), np.empty_like(ids)
        requests = self._requests(0, count, np.arange(len(ids)), ids, _shortened(salts))
        for part, rows, own, own_salts in requests:
            picks[rows], onward[rows] = own * count + part, cast(SampleIds, own_salts)
        return picks, onward

    def _requests(
        self, first: int, stop: int, rows: SampleIds, turns: SampleIds, salts: SampleIds
    ) -> Iterator[Request]:
        """Deals the `turns` of a run of sources to its two halves, as Bresenham draws a line."""
        if not len(rows):
            return
        if stop - first == 1:
            yield first, rows, *self._samples(first, turns, salts)
            return
        middle, shift = (first + stop) // 2, uniform(hashed(salts, _ROUNDING))
        # One shift rounds all edges, so each count is within 1 of its share and right on average.
        start, split, end = (
            int(edge) + (float(edge % 1) > shift)
            for edge in map(self._exact_edges.__getitem__, (first, middle, stop))
        )
        left, total = split - start, end - start
        phase = (hashed(salts, _PHASE, middle) & (2**63 - 1)) % total
        before, excess = _divided(turns, left, phase, total)
        is_left = excess + left >= total
        for some, own, bounds in (
            (is_left, before, (first, middle)),
            (~is_left, turns - before, (middle, stop)),
        ):
            own_salts = salts if len(salts) == 1 else salts[some]
            yield from self._requests(*bounds, rows[some], own[some], own_salts)

    def _samples(
        self, part: int, turns: SampleIds, salts: SampleIds
    ) -> tuple[SampleIds, SampleIds]:
        """Goes through a source again and again, in a new order each time."""
        reading = self._readings[part]
        size = reading.reader.size
        rounds, places = np.divmod(turns, size)
        keys = hashed(salts, _ONWARD, part, _shortened(rounds))
        return reading.draw(places, keys) if reading.draw else (permuted(places, size, keys), keys)


def _shortened(numbers: SampleIds) -> SampleIds:
    """Keeps one of numbers that are all equal, which then broadcasts at less cost."""
    return numbers[:1] if (numbers == numbers[:1]).all() else numbers


def _divided(
    numbers: SampleIds, factor: SampleIds, addend: SampleIds, divisor: SampleIds
) -> tuple[SampleIds, SampleIds]:
    """Returns `divmod(numbers * factor + addend, divisor)`, though the product may overflow."""
    estimate = (numbers * (factor / divisor)).astype(np.int64)
    correction, remainder = np.divmod(numbers * factor + addend - estimate * divisor, divisor)
    return estimate + correction, remainder
