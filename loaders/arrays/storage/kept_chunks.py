"""Cache the decoded chunks of a dataset one by one, for samples that touch only some of them."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crossfeed.loaders.arrays.geometry import Hyperslab, HyperslabReader, Request
from crossfeed.loaders.arrays.storage.chunks import copy_piece, pieces_of
from crossfeed.loaders.arrays.storage.layouts import DatasetLayout
from crossfeed.loaders.arrays.storage.tile_cache import SHARE_HELD, TileCache


def chunks_at_once(layout: DatasetLayout, cache_bytes: float) -> int:
    """Says how many chunks a thread may hold. With 0, they are too large to be cached."""
    held = min(cache_bytes, 2**40) * SHARE_HELD
    return int(held / max(1, math.prod(layout.chunks or ()) * layout.dtype.itemsize))


class KeptChunks:
    """Stands for the chunks of one dataset in a cache, under the keys `(self, place)`.

    A place is a chunk's row-major number in the grid. Each chunk is whole, flat and as stored.
    """

    def __init__(self, layout: DatasetLayout, cache: TileCache) -> None:
        self.cache, self._layout, self._shape = cache, layout, layout.chunks or ()
        self._grid = [-(-a // b) for a, b in zip(layout.shape, self._shape, strict=True)]
        self.size = math.prod(self._shape)
        self.at_once = chunks_at_once(layout, cache.budget)

    def watch(self, place: int) -> None:
        """Must be called before a chunk is read for the cache."""
        if self._layout.files:
            self._layout.files.watch(self._hyperslab(place))

    def read(self, decode: HyperslabReader, requests: Sequence[Request]) -> None:
        """Fills the requests from the cache, which gets from `decode` what it lacks."""

        def decoded(keys: list[Any]) -> list[NDArray[Any]]:
            for _, place in keys:
                self.watch(place)
            chunks = [np.empty(self.size, self._layout.dtype) for _ in keys]
            slabs = [self._hyperslab(place) for _, place in keys]
            boxes = (tuple(slice(len(indices)) for indices in slab) for slab in slabs)
            targets = (self._shaped(chunk)[box] for chunk, box in zip(chunks, boxes, strict=True))
            decode(list(zip(slabs, targets, strict=True)))
            return chunks

        for slab, out in requests:
            parts = itertools.product(*map(pieces_of, slab, self._shape))
            while some := list(itertools.islice(parts, self.at_once)):
                indices = np.array([[piece[0] for piece in part] for part in some])
                places = np.ravel_multi_index(tuple(indices.T), self._grid)
                chunks = self.cache.get_many([(self, place) for place in places.tolist()], decoded)
                for chunk, part in zip(chunks, some, strict=True):
                    copy_piece(self._shaped(chunk), part, out)

    def _shaped(self, chunk: NDArray[Any]) -> NDArray[Any]:
        order = self._layout.chunk_order or range(len(self._shape))
        stored = chunk.reshape([self._shape[axis] for axis in order])
        return stored.transpose(np.argsort(order).tolist())

    def _hyperslab(self, place: int) -> Hyperslab:
        corner = map(int, np.unravel_index(place, self._grid))
        axes = zip(corner, self._shape, self._layout.shape, strict=True)
        return [range(index * size, min((index + 1) * size, end)) for index, size, end in axes]
