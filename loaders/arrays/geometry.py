"""Work out how a field cuts a dataset into cells.

A cell is what is left when the frame axis and the iterated axes, the "varying" axes, are fixed:
usually one frame. A sample is one or more cells. Cells are numbered in row-major order of the
varying axes, the frame axis first.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crossfeed.loaders.arrays.fields import Field, Selector

Indices = range | NDArray[np.int64]
"""What to read along one axis. A range has a positive step."""

Hyperslab = list[Indices]
"""What to read along each axis of a stored dataset."""

Request = tuple[Hyperslab, NDArray[Any]]
HyperslabReader = Callable[[Sequence[Request]], None]
"""Fills each request's array, which has the stored dtype, with the values of its hyperslab."""

MAX_CELLS_AT_ONCE = 2**19
"""How many cells are located in one step. Each takes about a hundred bytes meanwhile."""

_MAX_REVERSED = 2**27  # A reversed axis is held as a list of its indices.


class UnfitShapeError(Exception):
    """A field's axes or selection do not exist in a dataset."""


@dataclass(frozen=True)
class Geometry:
    varying: tuple[int, ...]
    """Stored axes: the frame axis, then the iterated ones. A whole dataset has no frame axis."""
    counts: tuple[int, ...]
    """The size of each varying axis."""
    fixed: tuple[int, ...]
    """The other stored axes, in the order that a cell has them."""
    selection: tuple[Indices, ...]
    """What to read along each fixed axis."""
    cell_shape: tuple[int, ...]
    """The shape of a cell, which lacks the axes that an integer selects."""

    @property
    def cell_size(self) -> int:
        return math.prod(self.cell_shape)

    @property
    def kept(self) -> list[int]:
        """For each axis of a cell, its place in `fixed`. Axes of one index are interchangeable."""
        places: list[int] = []
        for place, indices in enumerate(self.selection):
            if self.cell_shape[len(places) :][:1] == (len(indices),):
                places.append(place)
        return places

    def cropped(self, corner: Sequence[int], size: tuple[int, ...]) -> "Geometry":
        """Returns the geometry of a box in the first axes of each cell."""
        selection = list(self.selection)
        for place, start, length in zip(self.kept, corner, size, strict=False):
            selection[place] = selection[place][start : start + length]
        shape = size + self.cell_shape[len(size) :]
        return replace(self, selection=tuple(selection), cell_shape=shape)

    def coordinates(self, cell: int) -> list[int]:
        found = []
        for count in reversed(self.counts):
            cell, index = divmod(cell, count)
            found.append(index)
        return found[::-1]

    def hyperslab(self, varying: Sequence[Indices]) -> Hyperslab:
        """Returns the hyperslab that holds the cells at these indices of the varying axes."""
        by_axis = dict(zip(self.varying + self.fixed, [*varying, *self.selection], strict=True))
        return [by_axis[axis] for axis in range(len(by_axis))]

    def stored_view(self, cells: NDArray[Any], extents: Sequence[int]) -> NDArray[Any]:
        """Returns a view of contiguous cells that has the axes of the stored dataset."""
        shaped = cells.reshape((*extents, *map(len, self.selection)))
        axes = self.varying + self.fixed
        return shaped.transpose(sorted(range(len(axes)), key=axes.__getitem__))


def cut(field: Field, shape: tuple[int, ...], reversed_axes: bool) -> Geometry:
    """Returns the field's geometry. `shape` is the user's, which may be the stored one reversed."""
    rank = len(shape)
    varying = [_axis(axis, rank) for axis in varying_axes(field, rank)]
    selectors = {_axis(axis, rank): selector for axis, selector in field.select.items()}
    if len({*varying, *selectors}) != len(varying) + len(field.select):
        raise UnfitShapeError("the frame axis, the iterated axes and the selected axes must differ")
    fixed = [axis for axis in range(rank) if axis not in varying]
    selection = [_indices(selectors.get(axis, slice(None)), shape[axis], axis) for axis in fixed]
    kept = [not isinstance(selectors.get(axis), int) for axis in fixed]

    def stored(axes: list[int]) -> tuple[int, ...]:
        return tuple(rank - 1 - axis if reversed_axes else axis for axis in axes)

    return Geometry(
        stored(varying),
        tuple(shape[axis] for axis in varying),
        stored(fixed),
        tuple(selection),
        tuple(len(indices) for indices, keep in zip(selection, kept, strict=True) if keep),
    )


def varying_axes(field: Field, rank: int) -> tuple[int, ...]:
    # A scalar has no frames, so it can only mean one value for its whole group.
    if field.axis is None or not (rank or field.frames or field.iterate):
        return tuple(field.iterate)
    return field.axis, *field.iterate


def cell_axes(field: Field, rank: int) -> list[int]:
    """Returns the axis of the user's dataset that each axis of a cell is."""
    picked = (axis for axis, selector in field.select.items() if isinstance(selector, int))
    gone = {axis % max(rank, 1) for axis in (*varying_axes(field, rank), *picked)}
    return [axis for axis in range(rank) if axis not in gone]


def span(indices: Indices) -> range:
    """Returns the shortest range that covers the indices."""
    if not len(indices):
        return range(0)
    if isinstance(indices, range):
        return range(indices[0], indices[-1] + 1)
    return range(int(indices.min()), int(indices.max()) + 1)


def chunk_runs(indices: NDArray[np.int64], size: int) -> NDArray[np.intp]:
    """Returns where each run of indices starts that lie in one chunk of this size."""
    chunks = indices // size
    return np.flatnonzero(np.concatenate([[len(chunks) > 0], chunks[1:] != chunks[:-1]]))


def count_chunks(indices: Indices, size: int) -> int:
    """Counts the chunks of this size that hold any of the indices."""
    if not isinstance(indices, range):
        return len(np.unique(indices[chunk_runs(indices, size)] // size))
    if indices.step >= size or not indices:
        return len(indices)
    return indices[-1] // size - indices[0] // size + 1


def pick(values: NDArray[Any], slab: Sequence[Indices], origin: Sequence[int]) -> NDArray[Any]:
    """Takes a hyperslab out of `values`, a part of the dataset that starts at `origin`."""
    for axis, (indices, start) in enumerate(zip(slab, origin, strict=True)):
        if isinstance(indices, range):
            wanted = slice(indices.start - start, indices.stop - start, indices.step)
            values = values[(slice(None),) * axis + (wanted,)]
        else:
            values = values.take(indices - start, axis)
    return values


def _axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise UnfitShapeError(f"there is no axis {axis}")
    return axis % rank


def _indices(selector: Selector, size: int, axis: int) -> Indices:
    if isinstance(selector, slice):
        chosen = range(size)[selector]
        if chosen.step > 0:
            return chosen
        if len(chosen) > _MAX_REVERSED:
            raise UnfitShapeError(
                f"select can reverse at most {_MAX_REVERSED} indices of axis {axis}, so read them "
                "forwards and flip the batch"
            )
        return np.arange(chosen.start, chosen.stop, chosen.step, dtype=np.int64)
    listed = [selector] if isinstance(selector, int) else selector
    for index in listed:
        if not -size <= index < size:
            raise UnfitShapeError(f"axis {axis} has no index {index}")
    if len(listed) == 1:
        return range(listed[0] % size, listed[0] % size + 1)
    return np.array([index % size for index in listed], np.int64)
