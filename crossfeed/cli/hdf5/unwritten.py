"""Find the rows of a dataset that were never written, and so read as its fill value."""

import collections
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import h5py

from crossfeed.cli.hdf5.reading import visit_written_chunks
from crossfeed.cli.terminal import short_path
from crossfeed.errors import listing
from crossfeed.loaders.hdf5 import linked

_BARE_DIMENSION = b"This is a netCDF dimension but not a netCDF variable"
_MAX_RUNS_LISTED = 4


class Unwritten(NamedTuple):
    file: str
    key: str
    runs: list[range]  # The rows that lack some or all of their values.
    length: int  # The number of all rows.
    is_partial: bool  # Whether any of those rows has some of its values.

    @property
    def rows(self) -> int:
        return sum(run.stop - run.start for run in self.runs)

    def as_json(self) -> dict[str, Any]:
        ranges = [[run.start, run.stop] for run in self.runs]
        return {"file": self.file, "key": self.key, "rows": self.rows, "ranges": ranges}

    def __str__(self) -> str:
        spans = [
            f"{run.start}" + f" to {run.stop - 1}" * (run.stop - run.start > 1) for run in self.runs
        ]
        verb = "was" if self.rows == 1 else "were"
        return (
            f"{short_path(self.file)}: {self.rows:,} of {self.length:,} rows of {self.key!r} "
            f"{verb} never written"
            f"{', in whole or in part' * self.is_partial}: "
            f"{listing(spans, most=_MAX_RUNS_LISTED)}. The fill value is read there."
        )


def unwritten_rows(
    dataset: h5py.Dataset, file: str, key: str, axis: int | None = 0
) -> Unwritten | None:
    """Returns the rows along `axis` for which the file has no storage, or None if there are none.

    Within a chunk, or within a contiguous dataset, HDF5 does not record what was written.
    """
    # netCDF leaves dimensions and scalars unwritten on purpose, as holders of attributes.
    if not dataset.shape or not dataset.size or dataset.external:
        return None
    axis = axis % dataset.ndim if axis is not None and -dataset.ndim <= axis < dataset.ndim else 0
    length = dataset.shape[axis]
    if dataset.is_virtual:
        whole = [(0, size) for size in dataset.shape]
        bounds = [(mapping.bounds or whole)[axis] for mapping in linked.mappings(dataset)]
        written, is_partial = [range(first, last + 1) for first, last in bounds], False
    elif dataset.chunks:
        written, is_partial = _rows_with_all_chunks(dataset, axis)
    else:
        written, is_partial = [range(length)] * bool(dataset.id.get_storage_size()), False
    runs = _gaps(written, length)
    if not runs or _is_bare_dimension(dataset):
        return None
    return Unwritten(file, key, runs, length, is_partial)


def _rows_with_all_chunks(dataset: h5py.Dataset, axis: int) -> tuple[list[range], bool]:
    grid = [-(-size // chunk) for size, chunk in zip(dataset.shape, dataset.chunks, strict=True)]
    if dataset.id.get_num_chunks() >= math.prod(grid):
        return [range(dataset.shape[axis])], False
    counts = collections.Counter[int]()
    visit_written_chunks(dataset, lambda corner: counts.update([corner[axis]]))
    needed, depth = math.prod(grid) // grid[axis], dataset.chunks[axis]
    written = [range(start, start + depth) for start, count in counts.items() if count >= needed]
    return written, len(written) < len(counts)


def _gaps(runs: Iterable[range], length: int) -> list[range]:
    gaps, covered = [], 0
    for run in [*sorted(runs, key=lambda run: run.start), range(length, length)]:
        if covered < (start := min(run.start, length)):
            gaps.append(range(covered, start))
        covered = max(covered, run.stop)
    return gaps


def _is_bare_dimension(dataset: h5py.Dataset) -> bool:
    name = dataset.attrs.get("NAME") if dataset.is_scale else None
    return isinstance(name, bytes) and name.startswith(_BARE_DIMENSION)
