"""Find the rows of a dataset that were never written, and so read as its fill value."""

import math
from typing import Any, NamedTuple

import numpy as np

from crossfeed.cli.terminal import counted, short_path
from crossfeed.errors import listing
from crossfeed.loaders.arrays.indexing.unwritten import Boxes

_MAX_RUNS_LISTED = 4


class Unwritten(NamedTuple):
    file: str
    key: str
    runs: list[range]  # The rows that lack some or all of their values.
    length: int  # The number of all rows.
    is_partial: bool  # Whether any of those rows has some of its values.
    chunks: tuple[int, int] | None = None  # How many are missing, of how many files.
    shards: tuple[int, int] | None = None  # How many omit an unknown number, of how many.

    @property
    def rows(self) -> int:
        return sum(run.stop - run.start for run in self.runs)

    def as_json(self) -> dict[str, Any]:
        ranges = [[run.start, run.stop] for run in self.runs]
        found = {"file": self.file, "key": self.key, "rows": self.rows, "ranges": ranges}
        return found | ({"missing_chunks": self.chunks[0]} if self.chunks else {})

    def __str__(self) -> str:
        spans = [
            f"{run.start}" + f" to {run.stop - 1}" * (run.stop - run.start > 1) for run in self.runs
        ]
        if self.shards:
            incomplete, total = self.shards
            return (
                f"{short_path(self.file)}: chunks are missing from {incomplete:,} of "
                f"{counted(total, 'shard')} of {self.key!r}, within row{'s' * (self.rows > 1)} "
                f"{listing(spans, most=_MAX_RUNS_LISTED)}. The fill value is read there."
            )
        if self.chunks:
            missing, total = self.chunks
            return (
                f"{short_path(self.file)}: {missing:,} of {counted(total, 'chunk')} of "
                f"{self.key!r} {'is' if missing == 1 else 'are'} missing, in "
                f"row{'s' * (self.rows > 1)} {listing(spans, most=_MAX_RUNS_LISTED)}. "
                "The fill value is read there."
            )
        verb = "was" if self.rows == 1 else "were"
        return (
            f"{short_path(self.file)}: {self.rows:,} of {self.length:,} rows of {self.key!r} "
            f"{verb} never written"
            f"{', in whole or in part' * self.is_partial}: "
            f"{listing(spans, most=_MAX_RUNS_LISTED)}. The fill value is read there."
        )


def rows_outside(
    written: Boxes, shape: tuple[int, ...], file: str, key: str, axis: int | None = 0
) -> Unwritten | None:
    """Returns the rows along `axis` that lack any of their values, or None if there are none."""
    axis = axis % len(shape) if axis is not None and -len(shape) <= axis < len(shape) else 0
    length, ends = shape[axis], written[:, :, axis]
    areas = np.delete(written[:, 1] - written[:, 0], axis, 1).prod(axis=1)
    # From one edge of a box to the next, all rows have equally many values.
    edges = np.union1d(ends, [0, length])
    changes = np.zeros(len(edges), np.int64)
    np.add.at(changes, edges.searchsorted(ends), areas[:, None] * [1, -1])
    values = changes.cumsum()[:-1]
    lacks = values < math.prod(shape) // length
    bounds = edges[np.diff(lacks, prepend=False, append=False)].tolist()
    runs = list(map(range, bounds[::2], bounds[1::2]))
    return Unwritten(file, key, runs, length, bool(values[lacks].any())) if runs else None
