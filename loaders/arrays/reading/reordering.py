"""Read a field whose genes, columns or coordinates lie in another order in some files."""

from typing import Any

from numpy.typing import NDArray

from crossfeed.loaders.arrays.cutting.table import Places, SampleTable
from crossfeed.loaders.arrays.reading.frames import FrameReader
from crossfeed.loaders.arrays.storage.cells import Resources
from crossfeed.loaders.core.ordering.sequences import rows_of_each


class ReorderingReader(FrameReader):
    """Reads cells in their stored order, and then gives them the `cell_order` of their meaning."""

    reads_in_place = False

    def __init__(
        self, table: SampleTable, index: int, resources: Resources, remedy: str | None
    ) -> None:
        super().__init__(table, index, resources, remedy)
        self._orders = [segment.parts[index].meaning.cell_order for segment in table.segments]

    def _read_inside(self, places: Places) -> NDArray[Any]:
        values = super()._read_inside(places)
        for segment, rows in rows_of_each(places.segments):
            cells = self.by_frame(values, self.cell_shape(segment))
            for axis, indices in self._orders[segment]:
                cells[rows] = cells[rows].take(indices, 2 + axis)
        return values
