"""Resize overlapping samples frame by frame, and cache each result in place of its original."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crossfeed.loaders.arrays.compiled.in_memory import stack
from crossfeed.loaders.arrays.frames import FrameReader
from crossfeed.loaders.arrays.table import Places
from crossfeed.loaders.core.conversion import Rescale, UnfitValueError
from crossfeed.loaders.core.reader import Leaf, LeafValues
from crossfeed.zea.bilinear import Bilinear

_FLOAT = np.dtype(np.float32)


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
        cells = frames.cells_of(places)[1].reshape(targets.shape[:2]).tolist()
        segments, cached = places.segments.tolist(), self._gatherer.cached

        def fill(samples: slice) -> None:
            resized: list[NDArray[Any]] = []
            for sample in range(samples.start, samples.stop):
                try:
                    resized += [cached(segments[sample], n, self._resized) for n in cells[sample]]
                except UnfitValueError as error:
                    raise frames.unfit(places, sample, error) from None
            stack(resized, targets[samples])

        frames.overlap.run(fill, count, count)
        return [out]

    def _resized(self, place: tuple[int, int]) -> NDArray[Any]:
        frames = self._frames
        values = np.empty((1, *self._cell), frames.dtype)
        self._gatherer.read(np.array(place[:1]), np.array(place[1:]), values)
        if conversion := frames.conversion:
            stored, same = values, conversion.dtype == values.dtype
            values = values if same else np.empty(values.shape, conversion.dtype)
            conversion(stored, values)
        resized = self._resize(values[0])
        self._rescale(resized, resized)
        return resized
