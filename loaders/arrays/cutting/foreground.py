"""Keep a bounded random sample of each volume's non-zero voxels, in memory and between runs."""

import contextlib
import functools
import math

import numpy as np
from numpy.typing import NDArray

from crossfeed.errors import DataError
from crossfeed.loaders.arrays.cutting.table import Places, SampleTable
from crossfeed.loaders.arrays.cutting.volumes import Volumes
from crossfeed.loaders.arrays.indexing.indexed_file import IndexedFile
from crossfeed.loaders.arrays.reading.frames import Crops, FrameReader
from crossfeed.loaders.arrays.storage.cells import Resources
from crossfeed.loaders.arrays.storage.layouts import DatasetLayout
from crossfeed.loaders.core.fingerprint import digest, text_of
from crossfeed.loaders.core.ordering.hashing import below, scrambled
from crossfeed.loaders.core.ordering.order import SampleIds
from crossfeed.loaders.core.ordering.sequences import rows_of_each
from crossfeed.loaders.files.base import Identity
from crossfeed.loaders.files.index_store import IndexStore

_VERSION = 1
_MAX_VOXELS = 2**13  # Of each volume. Seeded patches depend on it.
_VOXELS_AT_ONCE = 2**24
_VOXELS_HASHED_AT_ONCE = 2**20
_MIN_VOXELS_TO_STORE = 2**18  # A smaller volume is scanned faster than the store answers.


class Foreground:
    """Draws non-zero voxels of the field that `frames` reads. A volume is scanned when needed."""

    def __init__(
        self, table: SampleTable, volumes: Volumes, frames: FrameReader, resources: Resources
    ) -> None:
        self._table, self._index, self._tiles = table, frames.index, resources.tiles
        self._axes = list(volumes.axes[frames.index])
        if not self._axes or frames.dtype.kind not in "biuf":
            raise DataError(
                f"{frames.describe(0)} cannot be the foreground, which needs numbers along the "
                "axes of the patches. Name the field that holds the labels."
            )
        # Of a window of labels, the frame that is nearest to the anchor counts.
        offsets = frames.field.offsets
        self._frame = frames.field.at(int(offsets[np.abs(offsets).argmin()]))
        self._frames = frames.singly()

    def draw(self, places: Places, bits: SampleIds) -> tuple[SampleIds, NDArray[np.bool_]]:
        """Returns a voxel of each sample's volume along the patched axes, and which have any."""
        table, index = self._table, self._index
        if not self._frame.is_whole:
            places = table.frames_of(self._frame, places)
        cells = table.cell_numbers(index, table.seen_by(index, places, 0))
        cells = cells * self._frames.is_framed[places.segments]
        volumes = np.unique([places.segments, cells], axis=1, return_inverse=True)[1].ravel()
        voxels, has_any = (
            np.zeros((len(bits), len(self._axes)), np.int64),
            np.zeros(len(bits), bool),
        )
        for _, rows in rows_of_each(volumes):
            place, cell = places.take(rows[:1]), int(cells[rows[0]])
            segment = table.segments[place.segments[0]]
            key = self, segment.file.version, int(place.segments[0]), cell
            known = self._tiles.get(key, functools.partial(self._voxels, place), cell)
            if len(known):
                shape = segment.parts[index].geometry.cell_shape
                found = np.unravel_index(known[below(bits[rows], len(known))], shape)
                voxels[rows], has_any[rows] = np.transpose(found)[:, self._axes], True
        return voxels, has_any

    def _voxels(self, place: Places, cell: int) -> SampleIds:
        segment = self._table.segments[place.segments[0]]
        file, (meaning, cut) = segment.file, segment.parts[self._index]
        layout = segment.found(self._table.fields[self._index][1])
        if cut.cell_size < _MIN_VOXELS_TO_STORE or not file.covers_its_values():
            return self._scanned(place)
        decoding = meaning.dtype.str, bool(meaning.decode), bool(meaning.gaps), self._frames.dtype
        query = digest(text_of([_VERSION, layout.name, cut, cell, decoding]))
        name, identity = file.source_of(layout).name, _identity(file, layout)
        with contextlib.closing(IndexStore("foreground", query)) as store:
            known = store.get(name, identity, lambda _, table: np.frombuffer(table, "<i8"))
            if known is None:
                known = self._scanned(place)
                file.refresh()
                if _identity(file, layout) == identity:
                    store.put(name, identity, None, known.astype("<i8").tobytes())
        return known

    def _scanned(self, place: Places) -> SampleIds:
        """Keeps the voxels with the lowest hashes, which no chunking or format can change."""
        segment = self._table.segments[place.segments[0]]
        cut = segment.parts[self._index].geometry
        chunks = segment.found(self._table.fields[self._index][1]).chunks
        shape, kept = cut.cell_shape, np.empty(0, np.int64)
        axis = next(n for n in range(len(shape)) if math.prod(shape[n + 1 :]) <= _VOXELS_AT_ONCE)
        plane = math.prod(shape[axis + 1 :])
        depth, chunk = (
            _VOXELS_AT_ONCE // max(plane, 1),
            chunks[cut.fixed[cut.kept[axis]]] if chunks else 1,
        )
        depth = depth - depth % chunk or depth
        for number, outer in enumerate(np.ndindex(shape[:axis])):
            for start in range(0, shape[axis], depth):
                size = (*[1] * axis, min(depth, shape[axis] - start), *shape[axis + 1 :])
                corner = np.array([[*outer, start, *[0] * len(shape)][: len(shape)]])
                values = self._frames.read_crops(place, Crops(size, corner))
                flat, first = values.ravel(), (number * shape[axis] + start) * plane
                for at in range(0, len(flat), _VOXELS_HASHED_AT_ONCE):
                    some = flat[at : at + _VOXELS_HASHED_AT_ONCE]
                    found = np.flatnonzero((some != 0) & (some == some)) + first + at
                    kept = np.concatenate([kept, found])
                    if len(kept) > _MAX_VOXELS:
                        kept = kept[scrambled(kept + 1).argpartition(_MAX_VOXELS)[:_MAX_VOXELS]]
        return np.sort(kept)


def _identity(file: IndexedFile, layout: DatasetLayout) -> Identity:
    return file.holders[layout.holder][1] if layout.holder else file.identity_of(layout)
