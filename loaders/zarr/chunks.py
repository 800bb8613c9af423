"""Find an array's chunks as they are read: each in a file of its own, or many in a shard."""

import contextlib
import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crossfeed.errors import DamageError, DataError
from crossfeed.loaders.arrays.geometry import Hyperslab
from crossfeed.loaders.arrays.indexing.indexed_file import changed
from crossfeed.loaders.arrays.indexing.unwritten import Boxes, MissingReport
from crossfeed.loaders.arrays.storage import codecs
from crossfeed.loaders.arrays.storage.chunk_files import Located
from crossfeed.loaders.files.base import PROBE_BYTES, spread
from crossfeed.loaders.zarr.metadata import ArrayMetadata, Sharding
from crossfeed.loaders.zarr.stores import LocalFolder, Store
from crossfeed.loaders.zarr.watching import Stamp, Watch

Places = NDArray[np.int64]

_MAX_WATCHED_PER_TILE = 64
_PROBED_CHUNKS = 8
_SURVEYED_AT_ONCE = 2**16
_INDEX_BYTES = 2**27  # Of the shards of one array. When they are used up, all are read anew.
_MAX_INDEX_BYTES = 2**30  # Of one shard.
_MAX_SHARDS_HELD = 2**16
_ENTRY_BYTES = 16
_NO_CHUNK = 2**64 - 1


class ArrayChunks:
    """The `ChunkFiles` of an array whose chunks each have a file.

    `document` is the array's metadata file. Without a `report`, missing chunks are just filled.
    """

    def __init__(
        self,
        store: Store,
        path: str,
        metadata: ArrayMetadata,
        document: Stamp,
        watch: Watch,
        report: MissingReport | None,
        max_bytes: int,
    ) -> None:
        self.metadata, self.is_local, self.checks = metadata, store.is_local, store.checks
        self._store, self._prefix = store, f"{path}/".lstrip("/")
        self._document, self._watch, self._report = document, watch, report
        self._grid = [-(-a // b) for a, b in zip(metadata.shape, metadata.chunks, strict=True)]
        self._file_grid = self._grid
        self.count = math.prod(self._grid)
        """The number of chunks, including the missing ones."""
        self._max_bytes = max_bytes
        if metadata.filters is not None:
            decoded = math.prod(metadata.chunks) * metadata.dtype.itemsize
            self._max_bytes = codecs.max_stored_bytes(decoded)
        self._has_missing = False

    @property
    def file_count(self) -> int:
        return math.prod(self._file_grid)

    def fetch(self, places: Sequence[int]) -> list[memoryview | None]:
        found = self._fetch(np.array(places, np.int64))
        looks_inside = self.metadata.shard_depth and self._report and self._report.is_wanted
        if any(data is None for data in found) or (
            looks_inside and any(map(self._omits_chunks, places, found))
        ):
            self._note_missing()
        return found

    def _omits_chunks(self, place: int, data: Any) -> bool:
        """Looks inside a shard that zarr-python decodes whole, and would fill without a word."""
        corner = np.multiply(np.unravel_index(place, self._grid), self.metadata.chunks)
        with contextlib.suppress(codecs.ChunkError):  # Decoding it reports that.
            return self.metadata.omits_chunks(data, (self.metadata.shape - corner).tolist())
        return False

    def _fetch(self, places: Places) -> list[memoryview | None]:
        keys = self._keys(places)
        try:
            found = self._store.read(keys, self._max_bytes + 1)
        finally:
            self._watch.used([self._document])
        for key, data in zip(keys, found, strict=True):
            if data is not None and not 0 < len(data) <= self._max_bytes:
                raise self._damaged(key, "it is too large" if data else "it is empty")
        return [None if data is None else memoryview(data) for data in found]

    def locate(self, places: Places) -> Located | None:
        if not self.is_local:
            return None
        try:
            located = self._locate(places)
        except DataError:
            return None
        if not located.table[:, 1].all():
            self._note_missing()
            located.which[located.table[:, 1] == 0] = len(located.sources)
            located.sources.append(b"")
        return located

    def _locate(self, places: Places) -> Located:
        distinct, inverse = np.unique(places, return_inverse=True)
        keys = self._keys(distinct)
        sources, which, table, _ = self._store.locate(keys)
        # Most arrays are complete. The loop gives up at a missing file, and `fetch` notes it.
        if self._has_missing:
            table[[bool(self._store.lacks(key)) for key in keys]] = 0
        return Located(sources, which[inverse], table[inverse], self._noting([]))

    def watch(self, slab: Hyperslab) -> None:
        if not isinstance(self._store, LocalFolder):
            return  # A zip is watched whole, and requests would cost more than the cache saves.
        sharding = self.metadata.sharding
        sizes = np.multiply(self.metadata.chunks, sharding.chunks_per_shard if sharding else 1)
        files = itertools.product(*map(_blocks_touched, slab, sizes.tolist()))
        names = map(self.metadata.key_of, itertools.islice(files, _MAX_WATCHED_PER_TILE))
        self._watch.cached(Stamp.of(self._store, self._prefix + name) for name in names)

    def missing(self) -> Iterator[Places]:
        """Yields the places of all missing chunks, some at a time. It looks at every file."""
        for first in range(0, self.count, _SURVEYED_AT_ONCE):
            places = np.arange(first, min(first + _SURVEYED_AT_ONCE, self.count))
            yield places[self._are_missing(places)]

    def _are_missing(self, places: Places) -> NDArray[np.bool_]:
        def lacks(key: str) -> bool:
            known = self._store.lacks(key)
            return self._store.file(key)[1] is None if known is None else known

        return np.fromiter(map(lacks, self._keys(places)), bool, len(places))

    def incomplete(self) -> Places:
        """Returns the places of the shards that are decoded whole and omit chunks. It reads all."""
        found = []
        for place in range(self.count if self.metadata.shard_depth else 0):
            with contextlib.suppress(DataError):  # Reading its values reports damage.
                (data,) = self._fetch(np.array([place]))
                found += [place] * (data is not None and self._omits_chunks(place, data))
        return np.array(found, np.int64)

    def written(self) -> Boxes | None:
        """Returns a box for each chunk that is there, or None if they all are."""
        with contextlib.suppress(DataError):  # The sample that it affects reports damage.
            if len(missing := np.concatenate([np.empty(0, np.int64), *self.missing()])):
                self._has_missing = True
                return self.boxes_without(missing)
        return None

    def boxes_without(self, places: Places) -> Boxes:
        """Returns a box for each chunk but these."""
        others = np.delete(np.arange(self.count), places)
        indices = np.array(self._indices(others, self._grid), np.int64)
        starts = indices.reshape(len(self._grid), len(others)).T * self.metadata.chunks
        stops = np.minimum(starts + self.metadata.chunks, self.metadata.shape)
        return np.stack([starts, stops], axis=1).astype(np.int64)

    def excerpt(self) -> list[bytes]:
        """Returns the start and the end of a few chunks, which stand for the array's values."""
        parts = []
        for place in spread(self.count - 1, _PROBED_CHUNKS) if self.count else ():
            with contextlib.suppress(DamageError):  # It may be skipped when it is read.
                data = self._fetch(np.array([place]))[0] or b""
                parts += [bytes(data[:PROBE_BYTES]), bytes(data[-PROBE_BYTES:])]
        return parts

    def _note_missing(self) -> None:
        self._has_missing = True
        if self._report and self._report.is_wanted:
            # All chunks are absent from a store that was removed, or that access to has ended.
            if not self._document.holds():
                self._watch.used([self._document])
                raise changed(self._store)
            self._report(self.metadata.where)

    def _noting(self, stamps: list[Stamp]) -> list[Callable[[], None]]:
        return [functools.partial(self._watch.used, [self._document, *stamps])]

    def _keys(self, files: Places) -> list[str]:
        axes = [indices.tolist() for indices in self._indices(files, self._file_grid)]
        indices: Any = zip(*axes, strict=True) if axes else [()] * len(files)
        return list(map(self._prefix.__add__, map(self.metadata.key_of, indices)))

    @staticmethod
    def _indices(places: Places, grid: Sequence[int]) -> Sequence[Places]:
        return np.unravel_index(places, grid) if grid else ()

    def _damaged(self, key: str, reason: str) -> DamageError:
        return DamageError(
            f"The file {key!r} of {self.metadata.where} is damaged: {reason}. Restore it, or pass "
            "skip_damaged='samples'."
        )


class _Shard(NamedTuple):
    key: str
    stamp: Stamp
    path: str = ""
    offset: int = 0
    """Where it begins in the local file `path`."""
    row: int = 0


class _Indexes:
    """Holds the indexes of some shards, each as a row of `entries`. A missing chunk has size 0."""

    def __init__(self, capacity: int, chunks_per_shard: int) -> None:
        self.shards: dict[int, _Shard] = {}
        self.entries = np.empty((capacity, chunks_per_shard, 2), np.int64)


class ShardedChunks(ArrayChunks):
    """The `ChunkFiles` of a sharded array. A shard's index is read when it is first needed."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.checks = ()  # A zip's checksum covers the whole shard.
        self._sharding: Sharding = arguments[2].sharding
        extents = self._sharding.chunks_per_shard
        self._file_grid = [-(-a // b) for a, b in zip(self._grid, extents, strict=True)]
        self._per_shard = math.prod(extents)
        if _ENTRY_BYTES * self._per_shard > _MAX_INDEX_BYTES:
            raise DataError(
                f"{self.metadata.where} has {self._per_shard} chunks in each shard, past the limit "
                f"of {_MAX_INDEX_BYTES // _ENTRY_BYTES}. Write it again with smaller shards."
            )
        room = max(1, _INDEX_BYTES // (_ENTRY_BYTES * self._per_shard))
        self._capacity = min(self.file_count, room, _MAX_SHARDS_HELD)
        self._held, self._lock = _Indexes(0, self._per_shard), threading.Lock()

    def _fetch(self, places: Places) -> list[memoryview | None]:
        shards, which, entries = self._entries(places)
        found: list[memoryview | None] = [None] * len(places)
        ranges: dict[int, list[tuple[int, memoryview]]] = {}
        for number, (shard, (offset, size)) in enumerate(zip(which, entries.tolist(), strict=True)):
            if size > self._max_bytes:
                raise self._damaged(shards[shard].key, f"a chunk claims to take {size} bytes")
            if size:
                found[number] = view = np.empty(size, np.uint8).data
                ranges.setdefault(shard, []).append((offset, view))
        try:
            for shard, wanted in ranges.items():
                shards[shard].stamp.file.read_ranges(wanted)
        finally:
            self._watch.used([self._document, *(shard.stamp for shard in shards)])
        return found

    def _locate(self, places: Places) -> Located:
        shards, which, entries = self._entries(places)
        table = np.zeros((len(places), 3), np.int64)
        table[:, :2] = entries
        table[:, 0] += np.array([shard.offset for shard in shards])[which]
        sources = [shard.path for shard in shards]
        return Located(sources, which, table, self._noting([shard.stamp for shard in shards]))

    def _are_missing(self, places: Places) -> NDArray[np.bool_]:
        return np.asarray(self._entries(places)[2][:, 1] == 0)

    def _entries(self, places: Places) -> tuple[list[_Shard], Places, Places]:
        """Returns the shards that are needed, and each chunk's shard, offset and size."""
        numbers = within = np.zeros(len(places), np.int64)
        axes = self._indices(places, self._grid), self._sharding.chunks_per_shard, self._file_grid
        for indices, extent, count in zip(*axes, strict=True):
            shard, index = np.divmod(indices, extent)
            numbers, within = numbers * count + shard, within * extent + index
        distinct, which = np.unique(numbers, return_inverse=True)
        held, wanted = self._held, distinct.tolist()
        shards = list(map(held.shards.get, wanted))
        if None in shards:
            held = self._loaded(wanted)
            shards = list(map(held.shards.get, wanted))
        found: Any = shards
        rows = np.array([shard.row for shard in found])
        return found, which, held.entries[rows[which], within]

    def _loaded(self, wanted: list[int]) -> _Indexes:
        """Returns indexes that include these. Rows never change, so readers need no lock."""
        held = self._held
        absent = [number for number in wanted if number not in held.shards]
        keys = self._keys(np.array(absent, np.int64))
        read = dict(zip(absent, map(self._read_index, keys), strict=True))
        for number in set(wanted) - read.keys():
            read[number] = held.shards[number], held.entries[held.shards[number].row]
        with self._lock:
            held = self._held
            if len(held.shards) + len(read.keys() - held.shards.keys()) > len(held.entries):
                held = self._held = _Indexes(max(self._capacity, len(read)), self._per_shard)
            for number, (shard, entries) in read.items():
                if number not in held.shards:
                    held.entries[len(held.shards)] = entries
                    held.shards[number] = shard._replace(row=len(held.shards))
        return held

    def _read_index(self, key: str) -> tuple[_Shard, Any]:
        stamp = Stamp.of(self._store, key)
        shard = _Shard(key, stamp)
        if stamp.identity is None:
            return shard, 0
        if self.is_local:
            located = self._store.locate([key])
            if (offset := int(located.table[0, 0])) >= 0:
                shard = shard._replace(path=located.sources[0], offset=offset)
        sharding, size = self._sharding, stamp.identity.size
        length = _ENTRY_BYTES * self._per_shard + codecs.CHECKSUM_BYTES * sharding.has_checksum
        try:
            if size < length:
                raise codecs.ChunkError("it is shorter than its index")
            data = stamp.file.read_bytes(0 if sharding.is_index_first else size - length, length)
            data = codecs.without_crc32c(data) if sharding.has_checksum else data
            entries = np.frombuffer(data, sharding.index_dtype).reshape(-1, 2)
            is_missing = (entries == _NO_CHUNK).all(axis=1)
            entries[is_missing] = 0
            is_sound = (entries <= size).all(axis=1) & (entries.sum(axis=1) <= size)
            if not (is_sound & (is_missing | (entries[:, 1] > 0))).all():
                raise codecs.ChunkError("its index points outside it")
        except codecs.ChunkError as error:
            raise self._damaged(key, str(error)) from None
        finally:
            self._watch.used([stamp])
        return shard, entries


def _blocks_touched(indices: Any, size: int) -> list[int]:
    """Returns the first few blocks of this size that hold any of the indices."""
    if isinstance(indices, range) and indices.step <= size:
        blocks = range(indices[0] // size, indices[-1] // size + 1) if indices else range(0)
        return list(blocks[:_MAX_WATCHED_PER_TILE])
    return sorted({int(index) // size for index in indices[:_MAX_WATCHED_PER_TILE]})
