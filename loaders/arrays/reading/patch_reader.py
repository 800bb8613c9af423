"""Read one field's patches, with their halos and with what pads a small volume."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from crossfeed.loaders.arrays.cutting.table import Places, SampleTable
from crossfeed.loaders.arrays.cutting.volumes import Volumes
from crossfeed.loaders.arrays.reading.frames import Crops, FrameReader
from crossfeed.loaders.arrays.storage.cells import Resources
from crossfeed.loaders.core.ordering.order import SampleIds
from crossfeed.loaders.core.ordering.sequences import rows_of_each


class PatchReader(FrameReader):
    """A `FrameReader` whose cells are the boxes that start at the corners of the places."""

    def __init__(
        self,
        table: SampleTable,
        index: int,
        resources: Resources,
        remedy: str | None,
        volumes: Volumes,
    ) -> None:
        self._volumes, self._axes = volumes, list(volumes.axes[index])
        self._full = volumes.size + 2 * volumes.halo
        super().__init__(table, index, resources, remedy)
        self.reads_in_place = not (volumes.pads or volumes.halo.any())
        self.fills = self.fills or (volumes.pads and volumes.edge == "fill")

    def cell_shape(self, segment: int) -> tuple[int, ...]:
        return self._resized(super().cell_shape(segment), self._full)

    def pad(self, places: Places, values: NDArray[Any], value: Any) -> None:
        super().pad(places, values, value)
        volumes = self._volumes
        is_small = volumes.extents[places.segments] < volumes.size
        for row, axis in np.argwhere(is_small & (volumes.edge == "fill")).tolist():
            place = places.take(slice(row, row + 1))
            indices, extent = self._indices(place, axis), volumes.extents[place.segments[0], axis]
            cell = (*self.cell_shape(place.segments[0]), *values.shape[1 + len(self.shape) :])
            cells = self.by_frame(values[row : row + 1], cell)
            np.moveaxis(cells, 2 + self._axes[axis], 0)[(indices < 0) | (indices >= extent)] = value

    def _fill_inside(self, places: Places, out: NDArray[Any], rows: SampleIds) -> bool:
        return False

    def _read_inside(self, places: Places) -> NDArray[Any]:
        if places.corners is None or not len(places.corners):
            return self.outputs.empty((0, *self._shapes[0]), self.delivered)
        first, extents = int(places.segments[0]), self._volumes.extents[places.segments]
        cell, wanted = self.cell_shape(first), places.corners - self._volumes.halo
        # A box that is moved inside still holds all that is reflected or repeated.
        sizes = np.minimum(extents, self._full)
        starts = np.clip(wanted, 0, extents - sizes)
        corners = np.zeros((len(starts), len(cell)), np.int64)
        corners[:, self._axes] = starts
        is_odd = (starts != wanted) | (sizes != self._full)
        if (sizes == self._full).all():
            out = self.read_crops(places, Crops(cell, corners))
            boxes = dict(enumerate(self.by_frame(out, cell))) if is_odd.any() else {}
        else:
            out = self.outputs.empty((len(starts), *self._shapes[first]), self.delivered)
            boxes, is_odd = {}, np.ones_like(is_odd)
            for _, rows in rows_of_each(np.unique(sizes, axis=0, return_inverse=True)[1].ravel()):
                size = self._resized(cell, sizes[rows[0]])
                values = self.read_crops(places.take(rows), Crops(size, corners[rows]))
                boxes.update(zip(rows.tolist(), self.by_frame(values, size), strict=True))
        for row in np.flatnonzero(is_odd.any(axis=1)).tolist():
            box, place = boxes[row], places.take(slice(row, row + 1))
            for axis in np.flatnonzero(is_odd[row]).tolist():
                indices = self._indices(place, axis).clip(0, extents[row, axis] - 1)
                box = box.take(indices - starts[row, axis], 1 + self._axes[axis])
            self.by_frame(out, cell)[row] = box
        return out

    def _indices(self, place: Any, axis: int) -> SampleIds:
        """Says which index of its volume each one of a patch shows. Padding lies outside."""
        volumes = self._volumes
        length = max(int(volumes.extents[place.segments[0], axis]), int(volumes.size[axis]))
        indices = np.arange(self._full[axis]) + place.corners[0, axis] - volumes.halo[axis]
        period = max(2 * length - 2, 1)
        reflected = np.minimum(indices % period, -indices % period)
        return np.asarray(reflected - volumes.padding(place.segments)[0, axis])

    def _resized(self, cell: tuple[int, ...], sizes: SampleIds) -> tuple[int, ...]:
        own = dict(zip(self._axes, sizes.tolist(), strict=True))
        return tuple(own.get(axis, size) for axis, size in enumerate(cell))
