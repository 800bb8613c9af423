"""Find the patched axes of each field, and the extent and the patches of each volume."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from crossfeed.errors import DataError, listing
from crossfeed.loaders.arrays import geometry
from crossfeed.loaders.arrays.cutting.patches import Patches
from crossfeed.loaders.arrays.cutting.segments import Part, Segment
from crossfeed.loaders.arrays.cutting.table import SampleTable, report_short
from crossfeed.loaders.arrays.fields import Field
from crossfeed.loaders.arrays.geometry import Geometry
from crossfeed.loaders.arrays.indexing.indexed_file import IndexedFile
from crossfeed.loaders.core.ordering.order import SampleIds

Fields = Sequence[tuple[Field, int]]


def as_whole_volumes(fields: Fields, patches: Patches, file: IndexedFile) -> Fields:
    """Gives the fields `axis=None` if a patch takes up the frame axis that they have by default."""
    if any(field.axis or field.frames or field.iterate or field.offset for field, _ in fields):
        return fields
    extents, lengths, cut_axes = set(), set[int](), []
    for field, lookup in fields:
        shape = file.meaning(file.record[lookup][0].found).shape
        whole = dataclasses.replace(field, axis=None)
        lengths.update(shape[: field.axis == 0])
        if axes := _patched_axes(whole, len(shape), patches):
            kept = geometry.cell_axes(whole, len(shape))
            extents.add(tuple(shape[kept[axis]] for axis in axes))
            if field.axis == 0:
                cut_axes.append(tuple(kept[axis] for axis in axes))
    others = [axes for axes in cut_axes if 0 not in axes]
    if len(others) == len(cut_axes) or len(extents) > 1:
        return fields
    if others and len(lengths) == 1:
        raise DataError(
            f"All keys have {lengths.pop()} entries along axis 0 in {file.source.name!r}, and the "
            "patches would also fit if that axis did not count samples. Pass axis=None if each "
            f"dataset is one volume, or Patches(axes={others[0]}) if each entry is."
        )
    return [(dataclasses.replace(field, axis=None), lookup) for field, lookup in fields]


def _patched_axes(field: Field, rank: int, patches: Patches) -> tuple[int, ...]:
    """Returns the axes of a cell that are cut, in the order of `size`; none if it lacks some."""
    kept, count = geometry.cell_axes(field, rank), np.size(patches.size)
    if patches.axes is None:
        return tuple(range(len(kept) - count, len(kept))) if len(kept) >= count else ()
    wanted = {axis % rank if -rank <= axis < rank else -1: None for axis in patches.axes}
    return tuple(map(kept.index, wanted)) if len(wanted.keys() & kept) == count else ()


class Volumes:
    """Measures the volumes of a table whose meanings are settled, and lays a grid over them.

    `axes` has the patched axes of each field's cells, `extents` each row's size along them, and
    `counts` how many patches each window of a row gives.
    """

    def __init__(self, table: SampleTable, patches: Patches) -> None:
        self.patches, self._fields = patches, table.fields
        self.size, self.halo = np.array([patches.size, patches.halo], np.int64)
        before, after = table.windows.sides
        self.edge, self.pads_in_front = after or before, bool(before and not after)
        self.axes = self._axes_in(table.segments[0])
        self._check_fields(table.segments[0])
        extents = [self._extent(segment) for segment in table.segments]
        self._check_uncut(table.segments[0], extents[0])
        self.extents = np.array(extents, np.int64)
        self.slack = np.maximum(self.extents - self.size, 0)
        """How far a patch can move along each axis."""
        self._stride = np.array(patches.stride or self.size, np.int64)
        self._grids = -(-self.slack // self._stride) + 1
        is_short: Any = (self.extents < (1 if self.edge else self.size)).any(axis=1)
        self.pads = bool((self.extents[~is_short] < self.size).any())
        self.counts = [
            0 if short else patches.count or math.prod(grid)
            for short, grid in zip(is_short.tolist(), self._grids.tolist(), strict=True)
        ]
        self._report_short(table, np.flatnonzero(is_short).tolist())

    def padding(self, rows: SampleIds) -> SampleIds:
        """Says how much lies before each volume in its patch, along each axis."""
        return np.asarray(np.maximum(self.size - self.extents[rows], 0) * self.pads_in_front)

    def grid_corners(self, rows: SampleIds, numbers: SampleIds) -> SampleIds:
        """Returns where these patches of the grid start. They are numbered in row-major order."""
        return np.asarray(np.minimum(self._steps(rows, numbers) * self._stride, self.slack[rows]))

    def own_parts(self, rows: SampleIds, numbers: SampleIds) -> tuple[SampleIds, SampleIds]:
        """Returns the start and the stop of what is real in each patch, and in no later one."""
        starts, lengths = self.halo + self.padding(rows), np.minimum(self.size, self.extents[rows])
        if self.patches.count is None:
            steps, slack = self._steps(rows, numbers) * self._stride, self.slack[rows]
            lengths = np.where(steps < slack, np.minimum(self._stride, slack - steps), lengths)
        return starts, starts + lengths

    def is_tiled(self, index: int, layout: Any, cut: Geometry) -> bool:
        """Says whether a patch of a field's dataset can be read without decoding whole cells."""
        stored = [cut.fixed[cut.kept[axis]] for axis in self.axes[index]]
        if layout.chunks is None:
            return bool(stored)
        return any(layout.chunks[axis] < layout.shape[axis] for axis in stored)

    def _steps(self, rows: SampleIds, numbers: SampleIds) -> SampleIds:
        steps = np.empty((len(rows), len(self.size)), np.int64)
        for axis in reversed(range(len(self.size))):
            numbers, steps[:, axis] = np.divmod(numbers, self._grids[rows, axis])
        return steps

    def _axes_in(self, segment: Segment) -> list[tuple[int, ...]]:
        pairs = zip(self._fields, segment.parts, strict=True)
        return [_patched_axes(f, len(part.meaning.shape), self.patches) for (f, _), part in pairs]

    def _check_fields(self, segment: Segment) -> None:
        if any(field.decode for field, _ in self._fields):
            raise ValueError("Encoded images cannot be read in patches. Crop them with map.")
        if not any(self.axes):
            raise DataError(
                f"No field has the {len(self.size)} axes to cut patches from, besides its frames: "
                f"{self._shapes(segment, range(len(self._fields)))}. Check size and axes, or pass "
                "axis=None if each dataset is one volume."
            )
        cuts = (part.geometry for part, axes in zip(segment.parts, self.axes, strict=True) if axes)
        self.patches.check_rank(min(len(cut.cell_shape) for cut in cuts))

    def _check_uncut(self, segment: Segment, extent: tuple[int, ...]) -> None:
        """Refuses a field that spans the volume, and that `axes` misses as its rank is lower."""
        for index, (axes, (_, cut)) in enumerate(zip(self.axes, segment.parts, strict=True)):
            if not axes and len(extent) > 1 and cut.cell_shape[-len(extent) :] == extent:
                raise DataError(
                    f"{self._shapes(segment, [index])} spans the volume but lacks the axes "
                    f"{self.patches.axes}, so it would not be cut. Leave axes out, or count them "
                    "from the end."
                )

    def _extent(self, segment: Segment) -> tuple[int, ...]:
        cut = [index for index, axes in enumerate(self.axes) if axes]
        is_like_first = self._axes_in(segment) == self.axes
        extents = {
            tuple(segment.parts[index].geometry.cell_shape[axis] for axis in self.axes[index])
            for index in (cut if is_like_first else ())
        }
        if len(extents) != 1:
            raise DataError(
                f"Patches cannot cut the same box from {self._shapes(segment, cut)}, as the axes "
                "differ between the keys or from the first file's. Pass axis=None if each dataset "
                "is one volume, and axes= for channels last."
            )
        for index in cut:
            self._prepare(segment, index)
        return extents.pop()

    def _prepare(self, segment: Segment, index: int) -> None:
        """Moves what is done to whole cells after reading into the selection, or refuses it."""
        (meaning, cut), lookup = segment.parts[index], self._fields[index][1]
        gains = segment.found(lookup).convention.scale if meaning.decode else ()
        if len(gains) > 1 and 1 in (cut.fixed[cut.kept[axis]] for axis in self.axes[index]):
            raise DataError(
                f"{segment.describe(lookup)} has a gain for each channel, so patches cannot cut "
                "its channels. Choose them with select, or pass conventions=False."
            )
        if meaning.cell_order:
            selection = list(cut.selection)
            for axis, order in meaning.cell_order:
                selection[cut.kept[axis]] = np.asarray(selection[cut.kept[axis]], np.int64)[order]
            segment.parts[index] = Part(
                dataclasses.replace(meaning, cell_order=()),
                dataclasses.replace(cut, selection=tuple(selection)),
            )

    def _shapes(self, segment: Segment, indices: Sequence[int]) -> str:
        return listing(
            [
                f"{segment.describe(self._fields[index][1])} of shape {meaning.shape}"
                for index in indices
                for meaning in [segment.parts[index].meaning]
            ]
        )

    def _report_short(self, table: SampleTable, rows: list[int]) -> None:
        first = [next(index for index, axes in enumerate(self.axes) if axes)]
        short = list(dict.fromkeys(self._shapes(table.segments[row], first) for row in rows))
        need, remedy = f"a patch has size {self.patches.size}", "edges='repeat' or 'fill' to pad"
        if len(rows) == len(table.segments):
            raise DataError(f"There are no samples, as {need}: {listing(short)}. Pass {remedy}.")
        report_short(short, need, table.windows.skip_short, f", or {remedy} them")
