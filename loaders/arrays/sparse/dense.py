"""Make dense rows of the entries of a sparse matrix, with the compiled loop or with NumPy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from crossfeed.loaders.arrays.compiled import loop
from crossfeed.loaders.arrays.geometry import Indices
from crossfeed.loaders.arrays.sparse.matrix import Entries, Rows
from crossfeed.loaders.core.ordering.order import SampleIds

_COMPILED_TYPES = frozenset(map(np.dtype, ("f4", "f8", *(k + n for k in "iu" for n in "1248"))))
_INDEX_TYPES = np.dtype(np.int32), np.dtype(np.int64)


class DenseRows:
    """Reads some `columns` of a matrix. Entries with the same index are summed, as in SciPy."""

    def __init__(self, matrix: Rows, columns: Indices) -> None:
        self._matrix = matrix
        self._places: NDArray[np.uint32] | None = None
        self._repeats: NDArray[np.intp] | None = None
        if isinstance(columns, range) and columns == range(len(columns)):
            return
        listed = as_array(columns)
        self._places = np.zeros(matrix.width, np.uint32)
        self._places[listed] = numbers = np.arange(1, len(listed) + 1)
        if ((places := self._places[listed]) != numbers).any():
            self._repeats = places.astype(np.intp) - 1

    def read(self, rows: SampleIds, targets: SampleIds, out: NDArray[Any]) -> None:
        """Fills row `targets[i]` of a contiguous matrix with row `rows[i]`."""
        for entries in self._matrix.read(rows):
            into = targets[entries.which]
            if not self._scatter_compiled(entries, into, out):
                self._matrix.check(rows, entries)
                self._scatter(entries, into, out)
        if self._repeats is not None:
            out[targets] = out[targets][:, self._repeats]

    def _scatter_compiled(self, entries: Entries, targets: SampleIds, out: NDArray[Any]) -> bool:
        _, counts, indices, values = entries
        if not (loop.is_on and out.dtype in _COMPILED_TYPES and values.dtype == out.dtype):
            return False
        if indices.dtype not in _INDEX_TYPES:
            indices = indices.astype(np.int32 if indices.itemsize < 4 else np.int64)
        stored = values, out.dtype.kind == "f", indices, indices.itemsize
        width = self._matrix.width
        return loop.extension.scatter(*stored, counts, targets, self._places, width, out)

    def _scatter(self, entries: Entries, targets: SampleIds, out: NDArray[Any]) -> None:
        _, counts, indices, values = entries
        columns, width = indices.astype(np.int64), out.shape[1]
        if self._places is not None:
            columns = self._places[columns].astype(np.int64) - 1
        places = (targets * width).repeat(counts) + columns
        if self._places is not None or width < self._matrix.width:
            is_kept = (columns >= 0) & (columns < width)
            places, values = places[is_kept], values[is_kept]
        out[targets] = 0
        with np.errstate(over="ignore", invalid="ignore"):
            np.add.at(out.reshape(-1), places, values)


def as_array(indices: Indices) -> SampleIds:
    if isinstance(indices, range):
        return np.arange(indices.start, indices.stop, indices.step)
    return indices
