"""Reads one field's samples with the loop: in one call for all datasets that are stored alike."""

import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, cast

import numpy as np
from numpy.typing import NDArray

from crossfeed.errors import DataError
from crossfeed.loaders.arrays import dtypes
from crossfeed.loaders.arrays.compiled import loop
from crossfeed.loaders.arrays.compiled.chunk_grid import strides_of
from crossfeed.loaders.arrays.compiled.slabs import SlabReader, can_read, kind_of
from crossfeed.loaders.arrays.cutting.table import Places
from crossfeed.loaders.arrays.geometry import MAX_CELLS_AT_ONCE, Geometry
from crossfeed.loaders.arrays.storage.kept_chunks import KeptChunks
from crossfeed.loaders.arrays.storage.layouts import DatasetLayout, Decoder, Unpacking
from crossfeed.loaders.arrays.storage.tile_cache import SHARE_HELD
from crossfeed.loaders.core.conversion import Conversion
from crossfeed.loaders.core.ordering.order import SampleIds
from crossfeed.loaders.files.base import SourceFile


class Dataset(NamedTuple):
    """Says where and how the field is stored in one segment."""

    segment: int
    source: SourceFile
    layout: DatasetLayout
    geometry: Geometry
    decode: Decoder | None
    tile: tuple[int, ...] | None
    """The extents of a tile, if the cells go through the cache."""
    kept: KeptChunks | None = None
    """Where its decoded chunks go instead, if each sample reads only some of them."""

    def kind(self, is_patched: bool) -> tuple[Any, ...]:
        """Returns what datasets must have in common to be read in one call."""
        geometry, selection = self.geometry, cast(tuple[range, ...], self.geometry.selection)
        if self.tile is not None:
            stored: Any = self.layout.dtype, geometry.cell_shape
        elif is_patched:  # Each read names its whole box, so the volumes' sizes do not matter.
            starts = tuple((indices.start, indices.step) for indices in selection)
            stored = kind_of(self.layout), starts, tuple(geometry.kept), self.kept is None
        else:
            stored = kind_of(self.layout), selection, geometry.cell_shape
        decoder = self.decode and repr(self.layout.convention)
        return stored, geometry.varying, geometry.fixed, decoder

    def suits_the_loop(self) -> bool:
        """Says whether the loop can copy the cells, from their file or from tiles."""
        if self.tile is not None:
            return loop.is_on and not self.layout.dtype.hasobject
        evenly = all(isinstance(indices, range) for indices in self.geometry.selection)
        return evenly and can_read(self.source, self.layout)


Crop = tuple[int, ...]
"""The size of a box in the first axes of a cell, or () for the whole cell."""

GetTiles = Callable[[list[Dataset], list[int], list[int]], list[NDArray[Any]]]
"""Takes datasets, and for each tile the index of its dataset and its number."""


class _Reader(Protocol):
    def read(
        self,
        places: Places,
        corners: SampleIds | None,
        out: NDArray[Any],
        kernel: loop.Kernel,
        rows: SampleIds | None,
    ) -> bool:
        """Fills `out`, or these `rows` of it. The segments are counted within the reader's kind."""


class _Kind:
    """Stands for datasets that are stored alike. Their reader is built when first needed."""

    def __init__(
        self, first: Dataset, dtype: np.dtype[Any], build: Callable[[Crop], _Reader]
    ) -> None:
        self.stored, self._dtype = first.layout.dtype, dtype
        fits = dtypes.native(self.stored) == dtype and loop.kernel_for(self.stored)
        self.retype: Decoder | None = first.decode or (None if fits else np.asarray)
        """What NumPy must do to bring the stored values into the field's type, if anything."""
        self._build, self._building = functools.cache(build), threading.Lock()

    def reader(self, crop: Crop) -> _Reader:
        with self._building:  # Each thread would join the tables of chunks for itself.
            return self._build(crop)

    def kernel(self, conversion: Conversion | None) -> loop.Kernel | None:
        if self.retype is None:
            return loop.kernel_for(self.stored, conversion)
        fused = None
        if isinstance(self.retype, Unpacking) and self.retype.dtype == self._dtype:
            fused = loop.unpacking_kernel(self.stored, self.retype, conversion)
        return fused or (None if conversion else loop.kernel_for(dtypes.native(self.stored)))


class CompiledSamples:
    """Reads these `frames` of samples of one shape, as `dtype` or through a conversion.

    If it `is_patched`, every read has corners along all axes of a cell.
    """

    def __init__(
        self,
        frames: range,
        datasets: Sequence[Dataset],
        dtype: np.dtype[Any],
        get_tiles: GetTiles,
        cache_bytes: float,
        is_patched: bool = False,
    ) -> None:
        groups: dict[Any, list[Dataset]] = {}
        for dataset in datasets:
            groups.setdefault(dataset.kind(is_patched), []).append(dataset)
        self._kind_of, self._numbers = np.empty((2, len(datasets)), np.int64)
        self._kinds: list[_Kind] = []
        for alike in groups.values():
            first, segments = alike[0], [each.segment for each in alike]
            self._kind_of[segments], self._numbers[segments] = len(self._kinds), range(len(alike))
            reader: Callable[[Crop], _Reader] = (
                functools.partial(_FromFiles, frames, alike)
                if first.tile is None
                else functools.partial(_FromTiles, frames, alike, get_tiles, cache_bytes)
            )
            self._kinds.append(_Kind(first, dtype, reader))
        self._kernels: dict[Conversion | None, list[Any]] = {}

    def kernels_for(self, conversion: Conversion | None) -> list[loop.Kernel]:
        """Returns what `read` needs in order to convert, or nothing if the loop cannot."""
        if (found := self._kernels.get(conversion)) is None:
            found = [kind.kernel(conversion) for kind in self._kinds]
            found = self._kernels[conversion] = found if all(found) else []
        return found

    def read(
        self,
        places: Places,
        corners: SampleIds | None,
        out: NDArray[Any],
        kernels: list[loop.Kernel],
        into: SampleIds | None = None,
    ) -> bool:
        """Fills a view of shape (samples, frames, *cell), or the rows `into`. False is a fault.

        With `corners`, each row gets a box that starts there, along the first axes of its cell.
        """
        crop = () if corners is None else out.shape[2 : 2 + corners.shape[1]]
        if len(kernels) == 1 and not self._kinds[0].retype:
            return self._kinds[0].reader(crop).read(places, corners, out, kernels[0], into)
        kinds = self._kind_of[places.segments]
        for number in set(kinds.tolist()):
            kind, rows = self._kinds[number], np.flatnonzero(kinds == number)
            some = Places(
                self._numbers[places.segments[rows]], places.starts[rows], places.inner[rows]
            )
            crops = None if corners is None else corners[rows]
            retype = None if loop.gives_floats(kernels[number]) else kind.retype
            rows = rows if into is None else into[rows]
            values = np.empty((len(rows), *out.shape[1:]), kind.stored) if retype else out
            targets = None if retype else rows
            if not kind.reader(crop).read(some, crops, values, kernels[number], targets):
                return False
            try:
                if retype:
                    out[rows] = retype(values)
            except DataError:  # It names the first file of the kind, which may be sound.
                return False
        return True


def _iterated(places: Places, counts: SampleIds) -> list[SampleIds]:
    """Returns each sample's index along each iterated axis, given each segment's `counts`."""
    indices: list[SampleIds] = []
    rest = places.inner
    for axis in range(counts.shape[1] - 1, 0, -1):
        rest, index = np.divmod(rest, counts[places.segments, axis])
        indices.insert(0, index)
    return indices


class _FromFiles:
    """Reads each sample as one hyperslab of its file."""

    def __init__(self, frames: range, datasets: list[Dataset], crop: Crop) -> None:
        geometry = datasets[0].geometry
        self._varying = varying = geometry.varying
        self._counts = np.array([each.geometry.counts for each in datasets], np.int64)
        slab: list[Any] = geometry.hyperslab([frames, *[range(1)] * len(varying)][: len(varying)])

        # An axis that an integer selects is in the dataset, and not in a cell.
        index: list[Any] = [slice(None), slice(None) if varying else 0, *[None] * len(varying[1:])]
        cell_axes = [geometry.fixed[place] for place in geometry.kept]
        index += [slice(None) if axis in cell_axes else None for axis in geometry.fixed]
        self._index = tuple(index)
        self._order = (0, *(1 + np.argsort(varying + geometry.fixed)).tolist())

        self._cropped = [(axis, slab[axis].step) for axis in cell_axes[: len(crop)]]
        for axis, size in zip(cell_axes, crop, strict=False):
            start, step = slab[axis].start, slab[axis].step
            slab[axis] = range(start, start + size * step, step)
        kept = [each.kept for each in datasets if each.kept]
        self._slabs = SlabReader([(each.source, each.layout) for each in datasets], slab, kept)

    def read(
        self,
        places: Places,
        corners: SampleIds | None,
        out: NDArray[Any],
        kernel: loop.Kernel,
        rows: SampleIds | None,
    ) -> bool:
        indices = places.starts, *_iterated(places, self._counts)
        moves = list(zip(self._varying, indices, strict=False))
        if corners is not None:
            moves += [(axis, corners[:, n] * step) for n, (axis, step) in enumerate(self._cropped)]
        as_stored = out[self._index].transpose(self._order)
        return self._slabs.read(places.segments, moves, as_stored, kernel, rows)


class _FromTiles:
    """Copies each frame of each sample out of a cached tile, which holds whole cells in order."""

    def __init__(
        self,
        frames: range,
        datasets: list[Dataset],
        get_tiles: GetTiles,
        cache_bytes: float,
        _: Crop,
    ) -> None:
        layout, geometry = datasets[0].layout, datasets[0].geometry
        self._datasets, self._get_tiles = datasets, get_tiles
        self._counts = np.array([each.geometry.counts for each in datasets], np.int64)
        self._extents = np.array([each.tile for each in datasets], np.int64)
        self._grids = -(-self._counts // self._extents)
        self._most_tiles = max(map(math.prod, self._grids.tolist()))
        self._frames = frames
        self._cell_bytes = geometry.cell_size * layout.dtype.itemsize
        self._strides = strides_of(geometry.cell_shape, layout.dtype.itemsize)
        tile_bytes = int(self._extents.prod(axis=1).max()) * max(self._cell_bytes, 1)
        held = min(cache_bytes, 2**40) * SHARE_HELD
        self._tiles_at_once = max(1, math.floor(held / tile_bytes))

    def read(
        self,
        places: Places,
        corners: SampleIds | None,
        out: NDArray[Any],
        kernel: loop.Kernel,
        rows: SampleIds | None,
    ) -> bool:
        if len(self._datasets) * self._most_tiles >= 2**63:  # The keys below would overflow.
            return False
        step = max(1, MAX_CELLS_AT_ONCE // len(places.segments))
        parts = (slice(first, first + step) for first in range(0, len(self._frames), step))
        return all(
            self._read_frames(self._frames[some], places, corners, out[:, some], kernel, rows)
            for some in parts
        )

    def _read_frames(
        self,
        wanted: range,
        places: Places,
        corners: SampleIds | None,
        out: NDArray[Any],
        kernel: loop.Kernel,
        rows: SampleIds | None,
    ) -> bool:
        segments, frames = places.segments[:, None], len(wanted)
        offsets = np.arange(wanted.start, wanted.stop, wanted.step)
        indices = [index[:, None] for index in _iterated(places, self._counts)]
        tiles = cells = np.zeros((len(segments), frames), np.int64)
        for axis, index in enumerate([places.starts[:, None] + offsets, *indices]):
            if axis < self._counts.shape[1]:
                extents = self._extents[segments, axis]
                tile, within = np.divmod(index, extents)
                sizes = np.minimum(extents, self._counts[segments, axis] - tile * extents)
                tiles, cells = tiles * self._grids[segments, axis] + tile, cells * sizes + within
        starts = cells * self._cell_bytes
        if corners is not None:
            starts += (corners @ self._strides[: corners.shape[1]])[:, None]

        keys = (segments * self._most_tiles + tiles).ravel()
        order = keys.argsort(kind="stable")
        keys, starts = keys[order], starts.ravel()[order]
        is_new = np.concatenate([[True], keys[1:] != keys[:-1]])
        which, edges = is_new.cumsum() - 1, [*np.flatnonzero(is_new).tolist(), len(keys)]
        owners, numbers = (part.tolist() for part in np.divmod(keys[is_new], self._most_tiles))
        targets = order if rows is None else rows[order // frames] * frames + order % frames
        for first in range(0, len(owners), self._tiles_at_once):
            stop = min(first + self._tiles_at_once, len(owners))
            held = self._get_tiles(self._datasets, owners[first:stop], numbers[first:stop])
            some = slice(edges[first], edges[stop])
            boxes = which[some] - first, starts[some], self._strides
            if not loop.extension.copy(held, {}, *boxes, out, kernel, targets[some], *[None] * 3):
                return False
        return True
