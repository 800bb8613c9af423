"""Read the entries of a sparse matrix, a few rows at a time, and check them.

A "row" is what `indptr` points to, so in a matrix that is stored by column it is a column.
"""

import itertools
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from crossfeed.errors import DamageError, DataError
from crossfeed.loaders.arrays import dtypes
from crossfeed.loaders.arrays.indexing.indexed_file import IndexedFile
from crossfeed.loaders.arrays.sparse.composites import damaged
from crossfeed.loaders.arrays.sparse.ranges import RangeReader, spread
from crossfeed.loaders.arrays.storage.cells import Resources
from crossfeed.loaders.arrays.storage.layouts import DatasetLayout
from crossfeed.loaders.core.ordering.order import SampleIds

_ENTRIES_AT_ONCE = 2**17  # They are still in the CPU's cache when they are made dense.
_ROWS_AT_ONCE = 2**16
_POINTERS_SHARE_OF_CACHE = 1 / 16  # A larger `indptr` is read piece by piece, like the entries.
# A wrong pointer spoils two rows, but is out of order in only one. So their neighbours count too.
_AROUND_A_ROW = np.arange(-1, 3)


class Entries(NamedTuple):
    """The entries of some rows, end to end. Their indices are not checked yet."""

    which: slice
    """The part of the rows that were asked for."""
    counts: SampleIds
    indices: NDArray[Any]
    values: NDArray[Any]


class Rows(Protocol):
    width: int

    def read(self, rows: SampleIds) -> Iterator[Entries]:
        """Yields the entries of these rows, in parts of a bounded size."""

    def check(self, rows: SampleIds, entries: Entries) -> None:
        """Raises `DamageError` if an index of what `read` gave for these rows lies outside."""


def stored_axis(layout: DatasetLayout) -> int:
    """Returns the axis that `indptr` runs along."""
    return int(layout.composite is not None and layout.composite.encoding == "csc")


def parts_of(layout: DatasetLayout) -> tuple[DatasetLayout, ...]:
    return layout.composite.parts if layout.composite else ()


class StoredRows:
    """Reads a matrix along the axis by which it is stored."""

    def __init__(self, layout: DatasetLayout, file: IndexedFile, resources: Resources) -> None:
        axis, parts = stored_axis(layout), parts_of(layout)
        self.height, self.width = layout.shape[axis], layout.shape[1 - axis]
        self.size, self.dtype = parts[0].shape[0], layout.dtype
        self._where = f"{layout.name!r} in {file.source_of(layout).name!r}"
        self._noun = ("row", "column")[axis]
        self._values, self._indices, self._indptr = (RangeReader(p, file, resources) for p in parts)
        self._longest = resources.limits.item_bytes // max(p.dtype.itemsize for p in parts[:2])
        self._cache, self._key = resources.tiles, object()
        fits = 8 * self.height <= self._cache.budget * _POINTERS_SHARE_OF_CACHE
        self._keeps_pointers = fits and layout.access != "linked"

    def read(self, rows: SampleIds) -> Iterator[Entries]:
        starts, counts = self._extents(rows)
        for some in _bounded(counts):
            ranges = _joined(starts[some], counts[some])
            yield Entries(
                some, counts[some], self._indices.read(*ranges), self._values.read(*ranges)
            )

    def check(self, rows: SampleIds, entries: Entries) -> None:
        indices = entries.indices
        if len(indices) and not 0 <= int(indices.min()) <= int(indices.max()) < self.width:
            entry = int(((indices < 0) | (indices >= self.width)).argmax())
            row = rows[entries.which][entries.counts.cumsum().searchsorted(entry, side="right")]
            reason = f"holds {indices[entry]} for {self._noun} {row}, outside 0 to {self.width - 1}"
            raise damaged(self._where, f"its 'indices' {reason}")

    def scan(self) -> Iterator[tuple[SampleIds, Entries]]:
        """Yields all rows in order, with their checked entries."""
        for first in range(0, self.height, _ROWS_AT_ONCE):
            rows = np.arange(first, min(first + _ROWS_AT_ONCE, self.height))
            for entries in self.read(rows):
                self.check(rows, entries)
                yield rows[entries.which], entries

    def watch(self) -> None:
        for part in (self._values, self._indices, self._indptr):
            part.watch()

    def _extents(self, rows: SampleIds) -> tuple[SampleIds, SampleIds]:
        """Returns the first entry of each row, and its number of entries."""
        wanted = np.minimum(np.maximum(rows[:, None] + _AROUND_A_ROW, 0), self.height)
        pointers = self._pointers(wanted)
        steps = pointers[:, 1:] - pointers[:, :-1]
        if len(rows) and (min(pointers.min(), steps.min()) < 0 or pointers.max() > self.size):
            is_bad = (steps < 0).any(axis=1) | ((pointers < 0) | (pointers > self.size)).any(axis=1)
            near = f"near {self._noun} {rows[is_bad.argmax()]}"
            raise damaged(self._where, f"its 'indptr' does not rise from 0 to {self.size} {near}")
        counts = np.ascontiguousarray(steps[:, 1])
        if self.size > self._longest and counts.max(initial=0) > self._longest:
            raise DataError(
                f"{self._where} has {counts.max()} entries in {self._noun} "
                f"{rows[counts.argmax()]}, past the limit of {self._longest}. If that is right, "
                "raise Limits(item_bytes=)."
            )
        return pointers[:, 1], counts

    def _pointers(self, wanted: SampleIds) -> SampleIds:
        if self._keeps_pointers:
            pointers: SampleIds = self._cache.get(self._key, self._all_pointers, None)[wanted]
            return pointers
        distinct, back = np.unique(wanted.ravel(), return_inverse=True)
        pointers = self._indptr.read(*_joined(distinct, np.ones_like(distinct))).astype(np.int64)
        pointers[((distinct == 0) & (pointers != 0))] = -1
        pointers[(distinct == self.height) & (pointers != self.size)] = -1
        return pointers[back].reshape(wanted.shape)

    def _all_pointers(self, _: None) -> SampleIds:
        """Reads `indptr`, with -1 for what is wrong although it is in order with its neighbours."""
        self._indptr.watch()
        pointers = self._indptr.read(np.array([0]), np.array([self.height + 1])).astype(np.int64)
        # A stretch that was lost reads as zeros, which would pass for empty rows.
        pointers[(pointers == 0) & np.logical_or.accumulate(pointers != 0)] = -1
        pointers[0] = -1 if pointers[0] else 0
        pointers[-1] = self.size if pointers[-1] == self.size else -1
        return pointers


class TransposedRows:
    """Reads a matrix along its other axis, from a copy that the first read makes in memory."""

    def __init__(self, stored: StoredRows) -> None:
        self._stored, self.width = stored, stored.height
        self._arrays: tuple[NDArray[Any], ...] | DamageError | None = None
        self._transposing = threading.Lock()

    @staticmethod
    def bytes_for(layout: DatasetLayout) -> int:
        width, height = layout.shape[stored_axis(layout)], layout.shape[1 - stored_axis(layout)]
        entry = layout.dtype.itemsize + _index_type(width).itemsize
        return parts_of(layout)[0].shape[0] * entry + 8 * (height + 1)

    def read(self, rows: SampleIds) -> Iterator[Entries]:
        pointers, indices, values = self._transposed()
        starts = pointers[rows]
        counts = pointers[rows + 1] - starts
        for some in _bounded(counts):
            places = spread(starts[some], counts[some])
            yield Entries(some, counts[some], indices.take(places), values.take(places))

    def check(self, rows: SampleIds, entries: Entries) -> None:
        """Does nothing, since all entries were checked when they were transposed."""

    def _transposed(self) -> tuple[NDArray[Any], ...]:
        with self._transposing:
            if self._arrays is None:
                try:
                    self._arrays = _transpose(self._stored)
                except DamageError as error:  # Skipping samples would read it all again for each.
                    self._arrays = error
        if isinstance(self._arrays, DamageError):
            raise DamageError(*self._arrays.args)
        return self._arrays


def _transpose(stored: StoredRows) -> tuple[NDArray[Any], ...]:
    """Sorts the entries by their index in two passes, which need little more than the result."""
    stored.watch()
    pointers = np.zeros(stored.width + 2, np.int64)
    for _, entries in stored.scan():
        np.add.at(pointers[2:], entries.indices.astype(np.intp), 1)
    # Each row's pointer starts one place late, and reaches the next row's start as it is filled.
    free = np.cumsum(pointers, out=pointers)[1:]
    indices = np.empty(stored.size, _index_type(stored.height))
    values = np.empty(stored.size, dtypes.native(stored.dtype))
    for rows, entries in stored.scan():
        order = entries.indices.argsort(kind="stable")  # Duplicates are summed in stored order.
        targets = entries.indices[order].astype(np.intp)
        firsts = np.flatnonzero(np.diff(targets, prepend=-1))
        targets, counts = targets[firsts], np.diff(firsts, append=len(order))
        places = spread(free[targets], counts)
        free[targets] += counts
        indices[places], values[places] = rows.repeat(entries.counts)[order], entries.values[order]
    return pointers[:-1], indices, values


def _index_type(width: int) -> np.dtype[Any]:
    return np.dtype(np.uint16 if width <= 2**16 else np.uint32)


def _bounded(counts: SampleIds) -> list[slice]:
    """Divides rows into parts of about `_ENTRIES_AT_ONCE` entries."""
    parts = (counts.cumsum() - counts) // _ENTRIES_AT_ONCE
    edges = (np.flatnonzero(np.diff(parts)) + 1).tolist() if len(parts) and parts[-1] else []
    return list(itertools.starmap(slice, itertools.pairwise([0, *edges, len(counts)])))


def _joined(starts: SampleIds, counts: SampleIds) -> tuple[SampleIds, SampleIds]:
    """Makes one range of those that follow each other."""
    is_new = starts[1:] != starts[:-1] + counts[:-1]
    if is_new.all():
        return starts, counts
    firsts = np.flatnonzero(np.concatenate([[True], is_new]))
    return starts[firsts], np.add.reduceat(counts, firsts)
