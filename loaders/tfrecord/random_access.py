"""Read any records of plain files, by their numbers."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from google_crc32c import value as crc32c
from numpy.typing import NDArray

from crossfeed.errors import DamageError
from crossfeed.loaders.arrays.compiled.slabs import read_ranges
from crossfeed.loaders.core.ordering.order import Blocks, SampleIds
from crossfeed.loaders.core.reader import Leaf, LeafValues
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.tfrecord.framing import (
    BAD_CHECKSUM,
    FOOTER_BYTES,
    HEADER_BYTES,
    Damage,
    Place,
    masked,
)
from crossfeed.loaders.tfrecord.index import Index

RECORD = Leaf(np.dtype(object), ())
SMALL_RECORD_BYTES = 4096
"""Below this, reading a record mostly holds the GIL, and threads only get in each other's way."""

_BRIDGED_BYTES = 4096  # Reading across a gap this small is quicker than another system call.
_BLOCK_BYTES = 4 * 2**20
_BLOCKS_IN_USE = 64


class RecordReader:
    """Reads each record's data as a `SampleReader`, and if `located` its place too."""

    may_skip = False

    def __init__(self, index: Index, located: bool) -> None:
        self._files, self._located = index.files, located
        self.size = sum(index.counts)
        self.sample_bytes = index.record_bytes
        self.structure = (RECORD, Leaf(np.dtype(np.int64), (3,))) if located else (RECORD,)

        # Frames are numbered and placed as if all the files were joined into one.
        scans = index.scans
        self._first_frames = np.cumsum([0, *(len(scan.edges) - 1 for scan in scans)])
        self._bases = np.cumsum([0, *(scan.edges[-1] for scan in scans)])
        edges = [scan.edges[1:] + base for scan, base in zip(scans, self._bases, strict=False)]
        self._edges = np.concatenate([np.zeros(1, np.int64), *edges])
        lost = [
            scan.skipped + first for scan, first in zip(scans, self._first_frames, strict=False)
        ]
        skipped = np.concatenate([np.zeros(0, np.int64), *lost])
        self._sound_before_skipped = skipped - np.arange(len(skipped))

    def blocks(self) -> Blocks:
        return record_blocks(self.size, self.sample_bytes)

    def read(self, ids: SampleIds) -> Sequence[LeafValues]:
        frames = ids + self._sound_before_skipped.searchsorted(ids, side="right")
        ascending = frames.argsort()
        records = np.empty(len(ids), object)
        if len(ids):
            records[ascending] = self._read_ascending(frames[ascending])
        return [records, self._places(frames)] if self._located else [records]

    def _files_of(self, frames: SampleIds) -> SampleIds:
        return self._first_frames.searchsorted(frames, side="right") - 1

    def _places(self, frames: SampleIds) -> NDArray[np.int64]:
        files = self._files_of(frames)
        offsets = self._edges[frames] - self._bases[files]
        return np.stack([files, frames - self._first_frames[files], offsets], axis=1)

    def _read_ascending(self, frames: SampleIds) -> NDArray[Any]:
        starts, stops = self._edges[frames] + HEADER_BYTES, self._edges[frames + 1]
        buffer, positions = self._fetch(self._files_of(frames), starts, stops)
        ends = positions + (stops - starts - FOOTER_BYTES)
        bounds = zip(positions.tolist(), ends.tolist(), strict=True)
        if self.sample_bytes < SMALL_RECORD_BYTES:  # One more copy saves an object per record.
            content = buffer.tobytes()
            records = [content[start:end] for start, end in bounds]
        else:
            records = [buffer[start:end].tobytes() for start, end in bounds]

        stored = buffer[ends[:, None] + np.arange(FOOTER_BYTES)].view("<u4")[:, 0]
        wrong = stored != masked(np.fromiter(map(crc32c, records), np.int64, len(records)))
        if wrong.any():
            file, number, offset = self._places(frames[wrong])[0].tolist()
            place = Place(self._files[file].source.name, number, offset)
            raise DamageError(
                f"{Damage(place, BAD_CHECKSUM, False)}, though it did when the file was indexed. "
                "Copy or write the file again, and build the loader again."
            )
        return np.fromiter(records, object, len(records))

    def _fetch(
        self, files: SampleIds, starts: SampleIds, stops: SampleIds
    ) -> tuple[NDArray[np.uint8], SampleIds]:
        """Read the ranges, joining near ones. Returns the bytes, and where each range is there."""
        opens = np.ones(len(starts) + 1, bool)
        opens[1:-1] = (starts[1:] - stops[:-1] > _BRIDGED_BYTES) | (files[1:] != files[:-1])
        span_starts, span_files = starts[opens[:-1]], files[opens[:-1]]
        sizes = stops[opens[1:]] - span_starts
        ends = sizes.cumsum()
        buffer = np.empty(ends[-1], np.uint8)
        offsets = span_starts - self._bases[span_files]
        cuts = [0, *(np.flatnonzero(np.diff(span_files)) + 1).tolist(), len(sizes)]
        for some in itertools.starmap(slice, itertools.pairwise(cuts)):
            file = self._files[span_files[some.start]]
            try:
                _read(file.source, offsets[some], ends[some], sizes[some], buffer)
            finally:
                file.check_unchanged()
        return buffer, starts + (ends - sizes - span_starts)[opens[:-1].cumsum() - 1]


def record_blocks(count: int, record_bytes: int) -> Blocks:
    """Divides records into the runs that `shuffle="blocks"` keeps close."""
    step = max(1, _BLOCK_BYTES // max(record_bytes, 1))
    return Blocks(np.arange(0, count, step, dtype=np.int64), _BLOCKS_IN_USE)


def _read(
    source: SourceFile, offsets: SampleIds, ends: SampleIds, sizes: SampleIds, out: NDArray[Any]
) -> None:
    starts = ends - sizes
    if read_ranges(source, offsets, starts, sizes, out):
        return
    spans = zip(offsets.tolist(), starts.tolist(), ends.tolist(), strict=True)
    source.read_ranges([(offset, out.data[start:end]) for offset, start, end in spans])
