"""Read only a crop of each cell: a rectangle of its first two axes, at a corner of its own."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crossfeed.loaders.arrays.geometry import Geometry
from crossfeed.loaders.arrays.storage.chunks import Chunks, byte_view
from crossfeed.loaders.arrays.storage.contiguous import CALL_BYTES, CellReader, is_one_block
from crossfeed.loaders.arrays.storage.layouts import DatasetLayout
from crossfeed.loaders.files.base import SourceFile

ReadCrop = Callable[[int, int, int, NDArray[Any]], None]
"""Takes a cell, the crop's top and left, and a contiguous array of the crop's shape to fill."""


class Crops(NamedTuple):
    size: tuple[int, int]
    corners: NDArray[Any]
    """The top and the left for each sample."""


def open_crops(layout: DatasetLayout, geometry: Geometry, source: SourceFile) -> ReadCrop | None:
    """Returns a reader of crops, or None if reading whole cells is no worse or the only way."""
    if not is_one_block(layout, geometry):
        return None
    if layout.access == "contiguous":
        return _from_rows(layout, geometry, source)
    depth = math.prod((layout.chunks or ())[: len(geometry.varying)])
    if layout.access == "chunked" and depth == 1:
        return _from_chunks(layout, geometry, source)
    return None


def crops_of_whole(read_cells: CellReader, geometry: Geometry) -> ReadCrop:
    def read(cell: int, top: int, left: int, out: NDArray[Any]) -> None:
        whole = np.empty((1, *geometry.cell_shape), out.dtype)
        read_cells([(cell, 0, 1)], whole)
        out[...] = whole[0, top : top + out.shape[0], left : left + out.shape[1]]

    return read


def _from_rows(layout: DatasetLayout, geometry: Geometry, source: SourceFile) -> ReadCrop:
    height, width, *rest = geometry.cell_shape
    pixel = math.prod(rest) * layout.dtype.itemsize
    row = width * pixel

    def read(cell: int, top: int, left: int, out: NDArray[Any]) -> None:
        start = layout.offset + (cell * height + top) * row + left * pixel
        rows, used = len(out), out.shape[1] * pixel
        if row - used > CALL_BYTES:
            view = byte_view(out)
            source.read_ranges([(start + n * row, view[n * used :][:used]) for n in range(rows)])
        else:  # Passing over the rest of each row costs less than a call.
            band = np.empty((rows, width, *rest), layout.dtype)
            source.read_ranges([(start, byte_view(band)[: (rows - 1) * row + used])])
            out[...] = band[:, : out.shape[1]]

    return read


def _from_chunks(layout: DatasetLayout, geometry: Geometry, source: SourceFile) -> ReadCrop:
    chunks, leading = Chunks(layout, source), (None,) * len(geometry.varying)

    def read(cell: int, top: int, left: int, out: NDArray[Any]) -> None:
        place = [range(index, index + 1) for index in geometry.coordinates(cell)]
        crop = range(top, top + out.shape[0]), range(left, left + out.shape[1])
        chunks.read([([*place, *crop, *geometry.selection[2:]], out[leading])])

    return read
