"""Read a field whose genes, columns or coordinates lie in another order in some files."""

import numpy as np

from crossfeed.loaders.arrays.frames import FrameReader
from crossfeed.loaders.arrays.storage.cells import Resources
from crossfeed.loaders.arrays.table import Places, SampleTable
from crossfeed.loaders.core.reader import LeafValues


class ReorderingReader(FrameReader):
    """Reads cells in their stored order, and then gives them the `cell_order` of their meaning."""

    reads_in_place = False

    def __init__(
        self, table: SampleTable, index: int, resources: Resources, remedy: str | None
    ) -> None:
        super().__init__(table, index, resources, remedy)
        self._orders = [segment.parts[index].meaning.cell_order for segment in table.segments]

    def read(self, places: Places) -> LeafValues:
        values = super().read(places)
        for segment in set(places.segments.tolist()):
            rows, cell = np.flatnonzero(places.segments == segment), self.cell_shape(segment)
            for axis, indices in self._orders[segment]:
                if isinstance(values, list):
                    for row in rows:
                        cells = self.by_frame(values[row][None], cell)
                        cells[...] = cells.take(indices, 2 + axis)
                else:
                    cells = self.by_frame(values, cell)
                    cells[rows] = cells[rows].take(indices, 2 + axis)
        return values
