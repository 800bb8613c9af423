"""Read all of a small dataset that describes others, such as a list of names or of times."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crossfeed.errors import DataError
from crossfeed.loaders.arrays import geometry
from crossfeed.loaders.arrays.fields import Field
from crossfeed.loaders.arrays.indexing.indexed_file import IndexedFile
from crossfeed.loaders.arrays.storage.cells import Resources, open_cells
from crossfeed.loaders.arrays.storage.layouts import DatasetLayout

_WHOLE = Field("whole", axis=None)


def read_whole(file: IndexedFile, layout: DatasetLayout, resources: Resources) -> NDArray[Any]:
    """Returns a dataset's values as they are stored."""
    size = max(map(math.prod, (layout.shape, layout.chunks or ()))) * layout.dtype.itemsize
    if size > (limit := resources.limits.item_bytes):
        raise DataError(
            f"Reading {layout.name!r} in {file.source.name!r} takes {size} bytes, past the limit "
            f"of {limit}. If that is right, raise Limits(item_bytes=)."
        )
    values = np.empty((1, *layout.shape), layout.dtype)
    if values.size:
        cut = geometry.cut(_WHOLE, layout.shape, False)
        open_cells(layout, cut, file, resources, False)([(0, 0, 1)], values)
    return values[0, ...]
