"""Read cropped samples by choosing each crop first, and then reading only that."""

import dataclasses
import hashlib
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crossfeed.loaders.arrays.cutting.table import Places
from crossfeed.loaders.arrays.reading.frames import Crops, FrameReader
from crossfeed.loaders.arrays.reading.reader import ArrayReader
from crossfeed.loaders.core.buffers import BufferPool
from crossfeed.loaders.core.conversion import Rescale
from crossfeed.loaders.core.ordering.hashing import scrambled
from crossfeed.loaders.core.ordering.order import PassKey, SampleIds
from crossfeed.loaders.core.reader import Leaf, LeafValues

_SALT_SHIFT = 31


class CroppingReader:
    """Crops the samples of `reader`, whose first column reads `frames` with `images_in_front`.

    Each crop has `shape` and goes through `rescale`. Crops lie in the centre, or at random given
    salts from `crop_salt`.
    """

    may_skip = False

    def __init__(
        self,
        reader: ArrayReader,
        frames: FrameReader,
        shape: tuple[Any, ...],
        rescale: Rescale,
        spare_buffers: int,
    ) -> None:
        self._reader, self._frames, self._shape = reader, frames, shape
        self._rescale: Rescale | None = rescale
        if (joined := _in_one_step(frames, rescale)) is not None:
            frames.conversion, self._rescale = joined, None
        self._slack = np.subtract(frames.cell_shape(0)[:2], shape[:2])
        self._outputs = BufferPool(spare_buffers)
        images, others = Leaf(rescale.dtype, shape), reader.columns[1:]
        self.structure = (images, *(each.structure for each in others)) if others else images
        self.size, self.blocks = reader.size, reader.blocks
        self.sample_bytes = math.prod(shape) * rescale.dtype.itemsize

    def read(self, ids: SampleIds, salts: SampleIds | None = None) -> list[LeafValues]:
        crops = Crops(self._shape[:2], self._corners(ids, salts))

        def images(places: Places) -> list[LeafValues]:
            out = values = self._frames.read_crops(places, crops)
            if rescale := self._rescale:
                rescale(values, out := self._outputs.empty(values.shape, rescale.dtype))
            return [out.reshape(len(ids), *self._shape)]

        others = [column.read for column in self._reader.columns[1:]]
        return self._reader.read_with(ids, [images, *others])

    def _corners(self, ids: SampleIds, salts: SampleIds | None) -> NDArray[Any]:
        if salts is None:
            return np.tile(self._slack // 2, (len(ids), 1))
        rows, columns = (self._slack + 1).tolist()
        places = (scrambled(ids ^ salts << _SALT_SHIFT) % (rows * columns)).astype(np.int64)
        return np.stack(np.divmod(places, columns), axis=1)


def _in_one_step(frames: FrameReader, rescale: Rescale) -> Rescale | None:
    """Joins the conversion of `frames` and `rescale`, or returns None if both must be applied."""
    first = frames.conversion
    if not (isinstance(first, Rescale) and first.clip):
        return rescale
    # Integers are clipped to whole numbers, before they become floats.
    return dataclasses.replace(first, target=rescale.target) if first.dtype.kind == "f" else None


def crop_salt(key: PassKey, seed: int | None) -> int:
    """Hashes the seed, epoch and repeat. Without a `seed`, the one that the pass drew is used."""
    text = f"{key.seed if seed is None else seed} {key.epoch} {key.repeat}"
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=4).digest()) | 1
