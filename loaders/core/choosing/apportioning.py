"""Deals samples, or units of them, into parts with given shares of the whole and of each class."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from crossfeed.loaders.core.sequences import SampleIds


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
    if are_alike and (all(sizes) or not fills_all):
        return _exactly(kinds, np.array(sizes), generator)[units]
    return _greedily(owners, kinds, counts, np.array(shares, float), generator)[units]


def _exactly(kinds: SampleIds, sizes: SampleIds, generator: np.random.RandomState) -> SampleIds:
    """Gives each part its size, and of each class its share to within one unit."""
    totals = np.bincount(kinds)
    table, remainders = np.divmod(np.outer(totals, sizes), len(kinds))
    lacking = sizes - table.sum(axis=0)
    for kind in generator.permutation(len(totals)):
        # Serving the parts that lack the most always leaves a way to serve the other classes.
        served = np.lexsort((-remainders[kind], -lacking))[: totals[kind] - table[kind].sum()]
        table[kind, served] += 1
        lacking[served] -= 1
    order = generator.permutation(len(kinds))
    parts = np.empty(len(kinds), np.int64)
    by_class = order[kinds[order].argsort(kind="stable")]
    parts[by_class] = np.tile(np.arange(len(sizes)), len(totals)).repeat(table.ravel())
    return parts


def _greedily(
    owners: SampleIds,
    kinds: SampleIds,
    counts: SampleIds,
    shares: np.ndarray,
    generator: np.random.RandomState,
) -> SampleIds:
    """Puts each unit where it adds least to the chi-squared distance from the wanted counts.

    Large units go first, so that small ones can even the parts out. Their sizes are blurred, or
    the seed would change nothing.
    """
    totals, sizes = np.bincount(kinds, counts), np.bincount(owners, counts)
    edges = owners.searchsorted(np.arange(len(sizes) + 1))
    order = (-sizes * generator.uniform(0.25, 1, len(sizes))).argsort(kind="stable")
    held, parts = np.zeros((len(shares), len(totals))), np.empty(len(sizes), np.int64)
    is_empty = np.ones(len(shares), bool)
    for done, unit in enumerate(order.tolist()):
        own, added = kinds[edges[unit] : edges[unit + 1]], counts[edges[unit] : edges[unit + 1]]
        costs = ((held[:, own] + added / 2) * (added / totals[own])).sum(axis=1) / shares
        if len(order) - done <= is_empty.sum():
            costs[~is_empty] = np.inf
        turns = generator.permutation(len(shares))  # Ties favour no part.
        parts[unit] = part = turns[costs[turns].argmin()]
        held[part, own] += added
        is_empty[part] = False
    return parts
