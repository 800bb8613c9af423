"""Seeds and watches the global random generators of Python, NumPy and torch."""

import contextlib
import pickle
import random
import sys
import warnings
from collections.abc import Iterator

import numpy as np

from crossfeed.errors import DataWarning, callers_level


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
