"""Resize overlapping samples frame by frame, and cache each result in place of its original."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crossfeed.loaders.arrays.compiled.in_memory import stack
from crossfeed.loaders.arrays.cutting.table import Places
from crossfeed.loaders.arrays.reading.frames import FrameReader
from crossfeed.loaders.core.conversion import Rescale, UnfitValueError
from crossfeed.loaders.core.ordering.order import SampleIds
from crossfeed.loaders.core.reader import Leaf, LeafValues
from crossfeed.zea.bilinear import Bilinear

_FLOAT = np.dtype(np.float32)
_BYTES_AT_ONCE = 2**19  # Each step of a resize hands the GIL over, so frames share them.


class ResizedClips:
    """Reads the samples of `frames`, which must have `images_in_front`, as a resized column.

    A frame goes through the conversion of `frames`, the resize, and then `rescale`.
    """

    def __init__(self, frames: FrameReader, size: tuple[int, int], rescale: Rescale) -> None:
        self._frames, self._rescale = frames, rescale
        self._shape: Any = size + frames.shape[2:]
        self._cell = frames.cell_shape(0)
        self.structure = Leaf(_FLOAT, self._shape)
        self.sample_bytes = math.prod(self._shape) * _FLOAT.itemsize
        self._resize = Bilinear(self._cell, size)
        self._gatherer = frames.gatherer.for_single_use()

    def read(self, places: Places) -> list[LeafValues]:
        frames, count = self._frames, len(places.segments)
        out = frames.outputs.empty((count, *self._shape), _FLOAT)
        targets = frames.by_frame(out, self._shape[:2] + self._cell[2:])

        def fill(samples: slice) -> None:
            some = places.take(samples)
            make = functools.partial(self._resized, some)
            stack(self._gatherer.cached(*frames.cells_of(some), make), targets[samples])

        frames.overlap.run(fill, count, count)
        return [out]

    def _resized(
        self, places: Places, segments: SampleIds, cells: SampleIds
    ) -> Iterator[NDArray[Any]]:
        """Yields these frames of the samples at `places`, each in memory of its own."""
        frames = self._frames
        step = max(1, _BYTES_AT_ONCE // (math.prod(self._cell) * frames.dtype.itemsize))
        for first in range(0, len(cells), step):
            some = slice(first, first + step)
            values = np.empty((len(cells[some]), *self._cell), frames.dtype)
            self._gatherer.read_once(segments[some], cells[some], values)
            try:
                if conversion := frames.conversion:
                    stored, same = values, conversion.dtype == values.dtype
                    values = values if same else np.empty(values.shape, conversion.dtype)
                    conversion(stored, values)
            except UnfitValueError as error:
                owners, numbers = frames.cells_of(places)
                is_it = (owners == segments[some][error.row]) & (numbers == cells[some][error.row])
                sample = int(is_it.argmax()) // frames.field.frame_count
                raise frames.unfit(places, sample, error) from None
            resized = self._resize.each(values)
            self._rescale(resized, resized)
            yield from map(np.copy, resized)
