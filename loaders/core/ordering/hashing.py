"""Random numbers and permutations as pure functions of whole numbers, which need no state.

Seeded orders depend on every constant here, so none may change.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bits = NDArray[np.uint64]

_SMALL_SIZE = 2**12
_ROUNDS, _ROUNDS_IF_SMALL = 6, 24  # A round of a small permutation adds only a few bits.


def scrambled(numbers: NDArray[Any]) -> Bits:
    """Returns SplitMix64's output for each of these steps of its counter."""
    bits = numbers.astype(np.uint64)
    bits *= np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    bits ^= bits >> np.uint64(31)
    return bits


def hashed(*numbers: int | NDArray[np.int64]) -> NDArray[np.int64]:
    """Hashes numbers, or arrays of them that broadcast, into an array of 64 random bits each."""
    bits = np.zeros(1, np.uint64)
    for number in numbers:
        bits = scrambled(bits + np.asarray(number, np.int64).view(np.uint64) + np.uint64(1))
    return bits.view(np.int64)


def uniform(bits: NDArray[np.int64]) -> NDArray[np.float64]:
    """Turns random bits into floats in [0, 1)."""
    return (bits.view(np.uint64) >> np.uint64(11)) * 2.0**-53


def below(bits: NDArray[np.int64], stop: int) -> NDArray[np.int64]:
    """Turns random bits into whole numbers in [0, stop)."""
    return (bits.view(np.uint64) % np.uint64(stop)).view(np.int64)


def permuted(positions: NDArray[np.int64], size: int, keys: NDArray[np.int64]) -> NDArray[np.int64]:
    """Returns what a random permutation of `range(size)` has at these positions, with no table.

    `keys` holds the random bits that choose the permutation, for all positions or for each. This
    is a Feistel network over a grid that just covers `size`. A result past it goes round again.
    """
    rows = (math.isqrt(size) + 1) // 2 * 2  # With two odd sides, every permutation would be even.
    sides = np.uint64(rows), np.uint64(max(-(-size // rows), 2))
    rounds = np.arange(_ROUNDS_IF_SMALL if size < _SMALL_SIZE else _ROUNDS)[:, None]
    if len(keys) > 1 and (keys == keys[0]).all():
        keys = keys[:1]
    round_keys = hashed(keys, rounds).view(np.uint64)
    found = _enciphered(positions.astype(np.uint64), sides, round_keys)
    outside = np.flatnonzero(found >= size)
    while len(outside):
        own = round_keys if len(keys) == 1 else round_keys[:, outside]
        found[outside] = _enciphered(found[outside], sides, own)
        outside = outside[found[outside] >= size]
    return found.view(np.int64)


def _enciphered(numbers: Bits, sides: tuple[np.uint64, np.uint64], round_keys: Bits) -> Bits:
    halves, half = list(np.divmod(numbers, sides[1])), np.uint64(32)
    for number, key in enumerate(round_keys):
        side, changed = sides[number % 2], halves[number % 2]
        changed += (scrambled(halves[1 - number % 2] + key) >> half) * side >> half
        np.minimum(changed, changed - side, out=changed)  # Below `side`, the difference wraps.
    result: Bits = halves[0] * sides[1] + halves[1]
    return result
