"""Choose how a dataset's cells are read, and read those that come in hyperslabs or tiles."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crossfeed.loaders.arrays.compiled.slabs import compiled_first
from crossfeed.loaders.arrays.geometry import Geometry, HyperslabReader
from crossfeed.loaders.arrays.indexing.indexed_file import IndexedFile
from crossfeed.loaders.arrays.storage import contiguous
from crossfeed.loaders.arrays.storage.chunks import Chunks
from crossfeed.loaders.arrays.storage.contiguous import CellReader, Runs, each_cell
from crossfeed.loaders.arrays.storage.layouts import DatasetLayout
from crossfeed.loaders.arrays.storage.tile_cache import TileCache
from crossfeed.loaders.files.io_pool import IOPool
from crossfeed.loaders.files.local import OpenFiles
from crossfeed.loaders.limits import Limits

_TILES_IN_CACHE = 2  # A tile is cached only if at least this many fit.
_UNCHUNKED_TILE_BYTES = 16 * 2**20


class Resources:
    """The budgets, open files, cache and threads that the readers of one loader share.

    `keep_samples` caches every cell without limit, not only cells that are decoded together.
    """

    def __init__(self, limits: Limits, keep_samples: bool = False) -> None:
        self.limits, self.keep_samples = limits, keep_samples
        self.open_files = OpenFiles(limits.open_files)
        self.tiles = TileCache(math.inf if keep_samples else limits.cache_bytes)
        self.io_pool = IOPool(limits.reads_in_flight)
        self.matrices: dict[object, Any] = {}
        self.matrix_tiles = self.tiles
        """An open sparse matrix serves all its readers, so it keeps its cache in any copy."""

    @functools.cached_property
    def uncached(self) -> "Resources":
        """The same resources with no cache, for readers that are used once."""
        other = copy.copy(self)
        other.tiles, other.keep_samples = TileCache(0), False
        return other


def tile_extents(layout: DatasetLayout, geometry: Geometry) -> tuple[int, ...]:
    """Returns how many cells, along each varying axis, are best decoded together as a tile."""
    if layout.chunks is not None:
        return tuple(min(layout.chunks[axis], layout.shape[axis]) for axis in geometry.varying)
    if layout.access == "contiguous" and contiguous.cheapest_split(layout, geometry) is None:
        # The cells are interleaved, so reading one passes over its neighbours anyway.
        room = max(1, _UNCHUNKED_TILE_BYTES // max(1, geometry.cell_size * layout.dtype.itemsize))
        extents = {}
        for axis in sorted(geometry.varying, reverse=True):
            extents[axis] = max(1, min(layout.shape[axis], room))
            room //= extents[axis]
        return tuple(extents[axis] for axis in geometry.varying)
    return (1,) * len(geometry.varying)


def cached_tile(
    layout: DatasetLayout, geometry: Geometry, resources: Resources, reused: bool
) -> tuple[int, ...] | None:
    """Returns `tile_extents` if the cells go through the cache. `reused` is as in `open_cells`."""
    extents = tile_extents(layout, geometry)
    tile_bytes = math.prod(extents) * geometry.cell_size * layout.dtype.itemsize
    # The page cache has the cells of a contiguous dataset.
    shared = math.prod(extents) > 1 or (reused and layout.access != "contiguous")
    fits = tile_bytes * _TILES_IN_CACHE <= resources.tiles.budget
    # Variable-length values have no size that the budget could count.
    wanted = resources.keep_samples or (shared and not layout.dtype.hasobject)
    is_cached = layout.access not in ("linked", "memory", "composite")
    return extents if wanted and fits and is_cached else None


def open_hyperslabs(layout: DatasetLayout, file: IndexedFile) -> HyperslabReader:
    if layout.access == "chunked":
        return Chunks(layout, file.source_of(layout)).read
    return file.open_fallback(layout)


def open_cells(
    layout: DatasetLayout, geometry: Geometry, file: IndexedFile, resources: Resources, reused: bool
) -> CellReader:
    """Returns a reader of cells. `reused` says that several samples of a pass share a cell."""
    if layout.composite:  # Its reader opens the parts through this function.
        from crossfeed.loaders.arrays.sparse.cells import open_composite

        return open_composite(layout, geometry, file, resources)
    source, read = file.source_of(layout), open_hyperslabs(layout, file)
    cells: CellReader | None = None
    if layout.access == "contiguous":
        if contiguous.is_one_block(layout, geometry):
            cells = contiguous.block_reader(layout, geometry, source)
        elif (split := contiguous.cheapest_split(layout, geometry)) is not None:
            cells = contiguous.scattered_reader(layout, geometry, source, split)
    if (extents := cached_tile(layout, geometry, resources, reused)) is None:
        return cells or functools.partial(read_as_hyperslabs, geometry, read)
    read = compiled_first(layout, source, read)

    def decode(tile: int) -> NDArray[Any]:
        grid = [-(-count // extent) for count, extent in zip(geometry.counts, extents, strict=True)]
        corner = np.unravel_index(tile, grid) if grid else ()
        ranges = [
            range(int(index) * extent, min((int(index) + 1) * extent, count))
            for index, extent, count in zip(corner, extents, geometry.counts, strict=True)
        ]
        sizes = [len(run) for run in ranges]
        values = np.empty((*(sizes or [1]), *geometry.cell_shape), layout.dtype)
        if layout.files:
            layout.files.watch(geometry.hyperslab(ranges))
        if cells is None:
            read([(geometry.hyperslab(ranges), geometry.stored_view(values, sizes))])
        else:
            cells([(tile, 0, 1)], values.reshape(1, *geometry.cell_shape))
        return values

    return _TiledCells(geometry, extents, resources.tiles, decode)


def read_as_hyperslabs(
    geometry: Geometry, read: HyperslabReader, runs: Runs, out: NDArray[Any]
) -> None:
    """Reads each run of cells as a hyperslab of its own."""
    if len(geometry.varying) != 1:  # Consecutive cells then need not form a hyperslab.
        runs = [(cell, row, 1) for cell, row in each_cell(runs)]
    requests = []
    for cell, row, count in runs:
        ranges = [range(index, index + count) for index in geometry.coordinates(cell)]
        view = geometry.stored_view(out[row : row + count], [count] * len(ranges))
        requests.append((geometry.hyperslab(ranges), view))
    read(requests)


class _TiledCells:
    """Copies cells out of cached tiles.

    A tile is one chunk deep along the varying axes and holds whole cells, so a sample costs one
    copy however many chunks it was cut into.
    """

    def __init__(
        self,
        geometry: Geometry,
        extents: tuple[int, ...],
        cache: TileCache,
        decode: Callable[[int], NDArray[Any]],
    ) -> None:
        self._geometry, self._extents, self._cache, self._decode = geometry, extents, cache, decode
        self.key = object()

    def tile(self, number: int) -> NDArray[Any]:
        return self._cache.get((self.key, number), self._decode, number)

    def __call__(self, runs: Runs, out: NDArray[Any]) -> None:
        if len(self._extents) == 1:
            self._read_frames(runs, out)
            return
        for cell, row in each_cell(runs):
            number, within = 0, []
            places = self._geometry.coordinates(cell), self._extents, self._geometry.counts
            for index, extent, count in zip(*places, strict=True):
                number = number * -(-count // extent) + index // extent
                within.append(index % extent)
            place: Any = (*(within or [0]), ...)
            out[row, ...] = self.tile(number)[place]

    def _read_frames(self, runs: Runs, out: NDArray[Any]) -> None:
        extent, latest = self._extents[0], -1
        for cell, row, count in runs:
            while count:
                number, first = divmod(cell, extent)
                if number != latest:
                    tile, latest = self.tile(number), number
                some = min(count, extent - first)
                out[row : row + some] = tile[first : first + some]
                cell, row, count = cell + some, row + some, count - some
