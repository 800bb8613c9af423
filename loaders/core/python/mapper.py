"""Applies the user's function to the samples of a batch, in this process or in a worker."""

import pickle
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from crossfeed.loaders.core.collate import Collator, scalar
from crossfeed.loaders.core.ordering.sequences import SampleIds
from crossfeed.loaders.core.python import generators, samples
from crossfeed.loaders.core.reader import LeafValues


class Failure(NamedTuple):
    """Holds what went wrong with one sample of a batch."""

    row: int
    error: Exception


class Mapper:
    """Holds a function with how to call it. It pickles even if that is a lambda or a closure."""

    def __init__(
        self,
        function: Callable[..., Any],
        takes_generator: bool,
        seeds_globals: bool,
        given: Collator,
    ) -> None:
        self._function, self._given = function, given
        self.takes_generator, self.seeds_globals = takes_generator, seeds_globals
        self.draws = takes_generator or seeds_globals

    def __getstate__(self) -> bytes:
        return bytes(cloudpickle.dumps(vars(self)))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(state))

    def __call__(
        self, values: Sequence[LeafValues], keys: SampleIds, structure: Any
    ) -> Sequence[Any] | Failure:
        """Returns the leaves of the results, or with no `structure` each result as arrays."""
        stacker = None if structure is None else samples.Stacker(structure)
        outputs = stacker.empty(len(keys)) if stacker else []
        had_torch = "torch" in sys.modules
        given, rngs = self._given.copies(values), generators.one_for_each(keys)
        for row, key in enumerate(keys.view(np.uint64).tolist()):
            sample = self._given.tree.unflatten(map(scalar, given[row]))
            try:
                if self.seeds_globals:
                    generators.seed_all(key)
                rng = [next(rngs)] if self.takes_generator else []
                result = self._function(sample, *rng)
                if stacker:
                    stacker.put(outputs, row, result)
                else:
                    outputs.append(samples.as_arrays(result))
            except Exception as error:
                return Failure(row, error)
        if self.seeds_globals and not had_torch and "torch" in sys.modules:
            return self(values, keys, structure)  # The function imported it after the seeding.
        return outputs
