"""Deals samples, or units of them, into parts with given shares of the whole and of each class."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from crossfeed.loaders.core.ordering.sequences import SampleIds

Shares = NDArray[np.float64]
_TIE_BREAK = 1e-6


def largest_remainder(total: int, shares: Sequence[Fraction]) -> list[int]:
    """Rounds each share of `total` so that they add up to it. A tie goes to the earlier share."""
    exact = [share * total for share in shares]
    sizes = [int(each) for each in exact]
    neediest = sorted(range(len(exact)), key=lambda part: sizes[part] - exact[part])
    for part in neediest[: total - sum(sizes)]:
        sizes[part] += 1
    return sizes


def parts_of_units(
    units: SampleIds,
    strata: SampleIds,
    shares: Sequence[Fraction],
    generator: np.random.RandomState,
    fills_all: bool,
) -> SampleIds:
    """Returns a part for each sample, given its unit and its class, both numbered from 0.

    With `fills_all`, a part whose share is less than one unit still gets one.
    """
    classes = int(strata.max()) + 1
    pairs, counts = np.unique(units * classes + strata, return_counts=True)
    owners, kinds = np.divmod(pairs, classes)
    sizes = largest_remainder(int(owners[-1]) + 1, shares)
    are_alike = len(pairs) == sum(sizes) and (counts == counts[0]).all()
    floats = np.array(shares, np.float64)
    if are_alike and (all(sizes) or not fills_all):
        return _exactly(kinds, floats, np.array(sizes), generator)[units]
    return _greedily(owners, kinds, counts, floats, generator)[units]


def _exactly(
    kinds: SampleIds, shares: Shares, sizes: SampleIds, generator: np.random.RandomState
) -> SampleIds:
    """Rounds each class by itself, and then moves the units that fit worst until the sizes hold."""
    totals = np.bincount(kinds)
    exact = np.outer(totals, shares)
    exact += generator.uniform(0, _TIE_BREAK, exact.shape)
    table = exact.astype(np.int64)
    ranks = (table - exact).argsort(axis=1).argsort(axis=1)
    table += ranks < (totals - table.sum(axis=1))[:, None]
    while (excess := table.sum(axis=0) - sizes).any():
        giver, taker = excess.argmax(), excess.argmin()
        gains = (table - exact)[:, [giver, taker]] @ [1, -1]
        able = np.flatnonzero(table[:, giver])
        moved = able[(-gains[able]).argsort()[: min(excess[giver], -excess[taker])]]
        table[moved, giver] -= 1
        table[moved, taker] += 1
    order = generator.permutation(len(kinds))
    parts = np.empty(len(kinds), np.int64)
    by_class = order[kinds[order].argsort(kind="stable")]
    parts[by_class] = np.tile(np.arange(len(sizes)), len(totals)).repeat(table.ravel())
    return parts


def _greedily(
    owners: SampleIds,
    kinds: SampleIds,
    counts: SampleIds,
    shares: Shares,
    generator: np.random.RandomState,
) -> SampleIds:
    """Puts each unit where it adds least to the chi-squared distance from the wanted counts.

    Large units go first, so that small ones can even the parts out. Their sizes are blurred, or
    the seed would change nothing. In a second round, each unit may move.
    """
    totals, sizes = np.bincount(kinds, counts), np.bincount(owners, counts)
    edges = owners.searchsorted(np.arange(len(sizes) + 1))
    order = (-sizes * generator.uniform(0.5, 1, len(sizes))).argsort(kind="stable").tolist()
    held, parts = np.zeros((len(shares), len(totals))), np.full(len(sizes), -1)
    members = np.zeros(len(shares), np.int64)
    for done, unit in enumerate(order * 2):
        own, added = kinds[edges[unit] : edges[unit + 1]], counts[edges[unit] : edges[unit + 1]]
        if parts[unit] >= 0:
            held[parts[unit], own] -= added
            members[parts[unit]] -= 1
        costs = ((held[:, own] + added / 2) * (added / totals[own])).sum(axis=1) / shares
        if max(len(order) - done, 1) <= (members == 0).sum():
            costs[members > 0] = np.inf
        turns = generator.permutation(len(shares))  # Ties favour no part.
        parts[unit] = part = turns[costs[turns].argmin()]
        held[part, own] += added
        members[part] += 1
    return parts
