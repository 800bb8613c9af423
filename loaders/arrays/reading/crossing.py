"""Read the windows that reach past their segment, into another file or past their series."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crossfeed.errors import DataError
from crossfeed.loaders.arrays.cutting.segments import Segment
from crossfeed.loaders.arrays.cutting.table import Places, SampleTable
from crossfeed.loaders.arrays.geometry import MAX_CELLS_AT_ONCE
from crossfeed.loaders.core.ordering.order import SampleIds

_MAX_FRAMES = 2**22  # All frames of a window are located at once.

ReadInto = Callable[[Places, NDArray[Any], SampleIds], None]
"""Reads the single frames at some places into these rows of an array."""


class Crossing:
    """Completes the windows of `table.fields[index]` from single frames, and from padding."""

    def __init__(self, table: SampleTable, index: int) -> None:
        self._table, (self._field, lookup) = table, table.fields[index]
        field, (before, after) = self._field, table.windows.sides
        self._fills = before == "fill" and field.offset < 0, after == "fill" and field.reach > 1
        self.fills = any(self._fills)
        if field.frame_count > _MAX_FRAMES:
            raise DataError(
                f"A sample of {table.segments[0].describe(lookup)} has {field.frame_count} frames, "
                f"past the limit of {_MAX_FRAMES} with edges or join. Ask for fewer frames."
            )
        for row in np.flatnonzero(np.diff(table.series) == 0).tolist():
            _check_alike(table.segments[row], table.segments[row + 1], index, lookup)

    @classmethod
    def if_needed(cls, table: SampleTable, index: int) -> "Crossing | None":
        field = table.fields[index][0]
        return (
            cls(table, index) if table.may_cross and (field.offset < 0 or field.reach > 1) else None
        )

    def read(self, places: Places, out: NDArray[Any], rows: SampleIds, read_into: ReadInto) -> None:
        """Fills these rows of `out`, a view of shape (samples, frames, *cell), from `places`."""
        count = self._field.frame_count
        step = max(1, MAX_CELLS_AT_ONCE // count)
        for some in np.split(rows, range(step, len(rows), step)):
            frames = self._table.frames_of(self._field, places.take(some))
            if out.flags.c_contiguous:
                targets = (some[:, None] * count + np.arange(count)).ravel()
                self._read_frames(frames, out.reshape(-1, *out.shape[2:]), targets, read_into)
            else:
                cells = np.empty((len(some) * count, *out.shape[2:]), out.dtype)
                self._read_frames(frames, cells, np.arange(len(cells)), read_into)
                out[some] = cells.reshape(len(some), *out.shape[1:])

    def pad(self, places: Places, values: NDArray[Any], axis: int, value: Any) -> None:
        """Sets the frames that are filled, in contiguous samples that have them along `axis`."""
        if self.fills and values.size:
            before, after = self._table.outside(self._field, places)
            outer = math.prod(values.shape[1 : 1 + axis])
            apart = values.reshape(len(values), outer, self._field.frame_count, -1)
            apart.swapaxes(1, 2)[before & self._fills[0] | after & self._fills[1]] = value

    def _read_frames(
        self, frames: Places, out: NDArray[Any], rows: SampleIds, read_into: ReadInto
    ) -> None:
        """Reads a frame that stands for several only once."""
        is_new = np.ones(len(rows), bool)
        is_new[1:] = (np.diff(frames.starts) != 0) | (np.diff(frames.segments) != 0)
        is_new[:: self._field.frame_count] = True
        read_into(frames.take(is_new), out, read := rows[is_new])
        out[rows[~is_new]] = out[read[is_new.cumsum()[~is_new] - 1]]


def _check_alike(one: Segment, other: Segment, index: int, lookup: int) -> None:
    """Raises unless the frames of one segment can continue those of the other."""
    (meaning, cut), (_, other_cut) = one.parts[index], other.parts[index]
    if cut.cell_shape != other_cut.cell_shape:
        raise DataError(
            f"The frames of {one.describe(lookup)} have shape {cut.cell_shape}, and those of "
            f"{other.describe(lookup)} {other_cut.cell_shape}, so no window can hold both. Load "
            "them without join."
        )
    conventions = one.found(lookup).convention, other.found(lookup).convention
    if not (meaning.terms and all(each and each.axes for each in conventions)):
        return
    # Only the axes of a cell are brought into one order.
    for axis in cut.varying[1:]:
        own, others = (each.axes[axis] for each in conventions)
        labels_differ = own.labels and others.labels and own.labels != others.labels
        if labels_differ or own.direction * others.direction < 0:
            raise DataError(
                f"{other.describe(lookup)} has other entries along {own.name!r} than "
                f"{one.describe(lookup)}, or another order, so a window would mix them. Leave "
                "that axis out of iterate, or load the files without join."
            )
