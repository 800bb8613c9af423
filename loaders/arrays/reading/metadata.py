"""The columns that read no values: attributes, origins, and masks of real frames."""

import math
from typing import Any

import numpy as np

from crossfeed.loaders.arrays import dtypes, geometry
from crossfeed.loaders.arrays.cutting.table import Places, SampleTable
from crossfeed.loaders.arrays.fields import Attribute, Field, Origin
from crossfeed.loaders.arrays.reading import agreement
from crossfeed.loaders.arrays.reading.columns import TEXT, VARYING_REMEDY
from crossfeed.loaders.core.ordering.order import SampleIds
from crossfeed.loaders.core.ordering.sequences import rows_of_each
from crossfeed.loaders.core.reader import Leaf, LeafValues

_INDEX = np.dtype(np.int64)


class AttributeColumn:
    """Repeats an attribute, which the index holds, for each sample of its segment."""

    def __init__(
        self, table: SampleTable, attribute: Attribute, lookup: int, may_vary: bool
    ) -> None:
        def describe(segment: int) -> str:
            return f"Attribute {attribute.name!r} in {table.segments[segment].file.source.name!r}"

        found = [segment.found(lookup) for segment in table.segments]
        types = [dtypes.VARIABLE_TEXT if value.dtype == TEXT else value.dtype for value in found]
        distinct = {dtype: dtype for dtype in types}
        dtype = agreement.common_dtype([distinct[each] for each in types], describe)
        shapes = [value.shape for value in found]
        shape = agreement.common_shape(shapes, describe, may_vary, VARYING_REMEDY)
        self.structure = Leaf(TEXT if dtype.hasobject else dtype, shape)
        values = [value.astype(self.structure.dtype) for value in found]
        self._values: LeafValues = values if None in shape else np.stack(values)
        self.sample_bytes = max(map(math.prod, shapes)) * dtype.itemsize

    def read(self, places: Places) -> list[LeafValues]:
        if isinstance(self._values, list):
            return [[self._values[segment].copy() for segment in places.segments]]
        return [self._values[places.segments]]


class OriginColumn:
    """Gives each sample's file, dataset and frame in `table.fields[index]`, following links."""

    sample_bytes = 128

    def __init__(self, table: SampleTable, origin: Origin, index: int) -> None:
        self.structure = {
            "dataset": Leaf(TEXT, ()),
            "file": Leaf(TEXT, ()),
            "frame": Leaf(_INDEX, ()),
        }
        field, lookup = table.fields[index]
        found = [(segment.found(lookup), segment.file) for segment in table.segments]
        names = [(layout.name, file.source_of(layout).name) for layout, file in found]
        encoded = [[name.encode(errors="surrogateescape") for name in pair] for pair in names]
        self._datasets, self._files = np.array(encoded, object).T
        # Where windows cross edges, only the anchor is sure to lie in the anchor's file.
        self._offset = 0 if table.may_cross else max(field.offset, 0)
        cuts = [segment.parts[index].geometry for segment in table.segments]
        self._framed = np.array([bool(cut.varying) and not field.is_whole for cut in cuts])
        self._positions = _Positions(table, index) if origin.position else None
        if self._positions:
            leaf = Leaf(_INDEX, self._positions.shapes.shape[1:])
            self.structure |= {"position": leaf, "shape": leaf}

    def read(self, places: Places) -> list[LeafValues]:
        rows = places.segments
        frames = (places.starts + self._offset) * self._framed[rows]
        values: list[LeafValues] = [self._datasets[rows], self._files[rows], frames]
        if self._positions:
            values += [self._positions.of(places, self._offset), self._positions.shapes[rows]]
        return values


class _Positions:
    """Finds where samples start along each axis of a field's dataset, as the user sees it."""

    def __init__(self, table: SampleTable, index: int) -> None:
        self._table, self._index, self._field = table, index, table.fields[index][0]
        lookup, parts = table.fields[index][1], [each.parts[index] for each in table.segments]
        ranks = [(len(part.meaning.shape),) for part in parts]
        (rank,) = agreement.common_shape(
            ranks, lambda row: f"The rank of {table.segments[row].describe(lookup)}", False, ""
        )
        self._rank = rank or 0
        # A file that is read in the first file's order of coordinates counts in that order too.
        shapes = [
            (part.meaning.shape, part.meaning.reversed_axes, part.geometry.fixed) for part in parts
        ]
        cuts = {each: self._as_delivered(*each) for each in set(shapes)}
        self._cuts = [cuts[each][1] for each in shapes]
        self.shapes = np.array([cuts[each][0] for each in shapes], _INDEX)

    def _as_delivered(
        self, shape: tuple[int, ...], reversed_axes: bool, fixed: tuple[int, ...]
    ) -> tuple[tuple[int, ...], geometry.Geometry]:
        """Returns the shape and the cut of a dataset whose `fixed` axes may be stored swapped."""
        if not reversed_axes:
            moved = dict(zip(sorted(fixed), fixed, strict=True))
            shape = tuple(shape[moved.get(axis, axis)] for axis in range(len(shape)))
        return shape, geometry.cut(self._field, shape, reversed_axes)

    def of(self, places: Places, offset: int) -> SampleIds:
        table, found = self._table, np.empty((len(places.segments), self._rank), _INDEX)
        own = table.seen_by(self._index, places, offset)
        volumes, cells = table.volumes, table.cell_numbers(self._index, own)
        for row, samples in rows_of_each(places.segments):
            meaning, cut = table.segments[row].parts[self._index].meaning, self._cuts[row]
            firsts = (next(iter(indices), 0) for indices in cut.selection)
            stored: dict[int, Any] = dict(zip(cut.fixed, firsts, strict=True))
            if cut.varying:
                stored.update(
                    zip(cut.varying, np.unravel_index(cells[samples], cut.counts), strict=True)
                )
            if volumes and places.corners is not None:
                padding = volumes.padding(places.segments[samples])
                for number, axis in enumerate(volumes.axes[self._index]):
                    indices, corners = (
                        cut.selection[cut.kept[axis]],
                        places.corners[samples, number],
                    )
                    starts = _picked(indices, corners) - padding[:, number]
                    stored[cut.fixed[cut.kept[axis]]] = starts
            for axis, index in stored.items():
                found[samples, ~axis if meaning.reversed_axes else axis] = index
        return found


def _picked(indices: geometry.Indices, places: SampleIds) -> SampleIds:
    return indices.start + places * indices.step if isinstance(indices, range) else indices[places]


class MaskColumn:
    """Says which frames of a field lie within their series."""

    def __init__(self, table: SampleTable, field: Field) -> None:
        self._table, self._field, self.sample_bytes = table, field, field.frame_count
        self.structure = Leaf(np.dtype(bool), (field.frames,) if field.frames else ())

    def read(self, places: Places) -> list[LeafValues]:
        before, after = self._table.outside(self._field, places)
        is_real = ~(before | after) | self._field.is_whole
        return [is_real if self._field.frames else is_real[:, 0]]
