"""Makes each sample's random generator, and seeds and watches the global ones."""

import contextlib
import functools
import pickle
import random
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence
from numpy.typing import NDArray

from crossfeed.errors import DataWarning, callers_level
from crossfeed.loaders.core.ordering.hashing import Bits, hashed

_STATE_WORDS = 4  # PCG64's state and increment.


def one_for_each(keys: NDArray[np.int64]) -> Iterator[np.random.Generator]:
    """Yields a new generator for each key."""
    for words in hashed(keys[:, None], np.arange(_STATE_WORDS)).view(np.uint64):
        yield np.random.Generator(np.random.PCG64(_HashedSeed(words)))  # type: ignore[arg-type]


class _HashedSeed(ISpawnableSeedSequence):
    """Hands over bits that are random already. NumPy's own mixing costs as much as a small crop."""

    def __init__(self, words: Bits) -> None:
        self._words = words

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        if n_words == _STATE_WORDS and dtype is np.uint64:
            return self._words
        return self._sequence.generate_state(n_words, dtype)

    def spawn(self, n_children: int) -> Any:
        return self._sequence.spawn(n_children)

    @functools.cached_property
    def _sequence(self) -> np.random.SeedSequence:
        return np.random.SeedSequence(self._words.tolist())


def seed_all(bits: int) -> None:
    """Seeds torch too if it is in use. This module never imports it."""
    random.seed(bits)
    # Python and torch would make the same numbers of the same seed, as all three share a method.
    np.random.seed(random.getrandbits(32))
    for_torch = random.getrandbits(63)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(for_torch)


def _states() -> dict[str, bytes]:
    states = {"random": random.getstate(), "numpy.random": np.random.get_state()}
    if torch := sys.modules.get("torch"):
        states["torch"] = torch.default_generator.get_state().numpy()
    return {name: pickle.dumps(state) for name, state in states.items()}


@contextlib.contextmanager
def warning_of_draws(subject: str, remedy: str) -> Iterator[None]:
    """Warns if the block draws from a global generator, which threads share in no fixed order."""
    before = _states()
    yield
    after = _states()
    if used := [name for name in before if before[name] != after[name]]:
        warnings.warn(
            f"{subject} draws from the global generator of {' and '.join(used)}, so its batches "
            f"cannot be repeated or resumed exactly. {remedy}",
            DataWarning,
            stacklevel=callers_level(),
        )
