"""Lossless forms of ragged and sparse tensors, for frameworks that have neither.

Both are named tuples, so JAX and torch treat them as trees of arrays.
"""

import itertools
from typing import Any, NamedTuple


class Ragged(NamedTuple):
    """Holds rows of different lengths: row `i` is `values[row_splits[i]:row_splits[i + 1]]`.

    With several ragged axes, `values` is itself a `Ragged`.
    """

    values: Any
    row_splits: Any

    def rows(self) -> list[Any]:
        """Returns each row as an array, in nested lists if there are several ragged axes."""
        values = self.values.rows() if isinstance(self.values, Ragged) else self.values
        return [values[start:stop] for start, stop in itertools.pairwise(self.row_splits.tolist())]


class Sparse(NamedTuple):
    """Holds an array of shape `dense_shape` that is zero but for `values[i]` at `indices[i]`."""

    indices: Any
    values: Any
    dense_shape: Any
