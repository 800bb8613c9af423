"""Read a batch in the fewest steps, from local files in which each cell is one range of bytes.

A shuffled batch draws on as many files as it has samples, so a few Python calls per file would
hold the GIL for as long as the reading takes. These loops make none. They diagnose nothing either:
at any trouble they give up, and the general path reads again, retries, and names the cause.
"""

import itertools
import os
import resource
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crossfeed.loaders.arrays.geometry import Geometry
from crossfeed.loaders.arrays.storage import codecs
from crossfeed.loaders.arrays.storage.chunks import byte_view
from crossfeed.loaders.arrays.storage.contiguous import is_one_block
from crossfeed.loaders.arrays.storage.layouts import DatasetLayout
from crossfeed.loaders.core.order import SampleIds
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.files.kernel_reads import read_many
from crossfeed.loaders.files.local import LocalFile

_READS_WORTH_ONE_CALL = 12
# Each thread keeps the files of one call open, so together they may take a quarter of `ulimit -n`.
_DESCRIPTORS_PER_HELD_FILE = 64
_MAX_HELD_FILES = 16


def open_fast_path(
    datasets: Sequence[tuple[SourceFile, DatasetLayout, Geometry]], reused: bool
) -> "ContiguousFastPath | ChunkFastPath | None":
    """Returns a fast path if one suits every dataset. `reused` says that samples share cells."""
    files = [source for source, _, _ in datasets if isinstance(source, LocalFile)]
    layouts = {(each.access, each.chunks, id(cut)): (each, cut) for _, each, cut in datasets}
    if len(files) < len(datasets) or not all(is_one_block(*each) for each in layouts.values()):
        return None
    if all(layout.access == "contiguous" for layout, _ in layouts.values()):
        return ContiguousFastPath(files, [layout.offset for _, layout, _ in datasets])
    if not reused and all(_chunk_is_cell(*each) for each in layouts.values()):
        return ChunkFastPath(files, [layout for _, layout, _ in datasets])
    return None


def _chunk_is_cell(layout: DatasetLayout, geometry: Geometry) -> bool:
    leading = len(geometry.varying)
    return layout.access == "chunked" and layout.chunks == (1,) * leading + layout.shape[leading:]


class ContiguousFastPath:
    def __init__(self, files: list[LocalFile], offsets: list[int]) -> None:
        numbers = {file: number for number, file in enumerate(dict.fromkeys(files))}
        self._files, self._offsets = list(numbers), np.array(offsets)
        self._file_of = np.array([numbers[file] for file in files])  # One may hold many segments.
        allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._files_at_once = min(max(allowed // _DESCRIPTORS_PER_HELD_FILE, 1), _MAX_HELD_FILES)

    def read(self, segments: SampleIds, cells: SampleIds, out: NDArray[Any]) -> bool:
        """Fill row `i` of `out` with cell `cells[i]` of segment `segments[i]`, or return False."""
        return self.read_at(segments, cells * (out.nbytes // len(out)), out)

    def read_at(self, segments: SampleIds, skips: SampleIds, out: NDArray[Any]) -> bool:
        """Works like `read`, but row `i` starts `skips[i]` bytes into its segment's dataset."""
        view, size = byte_view(out), out.nbytes // len(out)
        files, offsets = self._file_of[segments], self._offsets[segments] + skips
        starts = np.arange(0, out.nbytes + 1, size)
        joins = (offsets[1:] - offsets[:-1] == size) & (files[1:] == files[:-1])
        if joins.any():
            kept = np.flatnonzero(np.concatenate(([True], ~joins, [True])))
            files, offsets, starts = files[kept[:-1]], offsets[kept[:-1]], starts[kept]
        try:
            if len(files) >= _READS_WORTH_ONE_CALL and self._read_together(
                files, offsets, starts, view
            ):
                return True
            sources, preadv = self._files, os.preadv
            reads = files.tolist(), offsets.tolist(), itertools.pairwise(starts.tolist())
            for file, offset, (start, stop) in zip(*reads, strict=True):
                descriptor = sources[file].descriptor()
                if preadv(descriptor.number, (view[start:stop],), offset) != stop - start:
                    return False
        except OSError:
            return False
        return True

    def _read_together(
        self, files: SampleIds, offsets: SampleIds, starts: SampleIds, view: memoryview
    ) -> bool:
        """Reads several files with each system call. Returns False if that saves too little."""
        distinct, at_once = sorted(set(files.tolist())), self._files_at_once
        firsts = range(0, len(distinct), at_once)
        if len(files) < _READS_WORTH_ONE_CALL * len(firsts):
            return False
        ranks, sizes = np.searchsorted(distinct, files), starts[1:] - starts[:-1]
        for first in firsts:
            held = [self._files[file].descriptor() for file in distinct[first : first + at_once]]
            some = ranks // at_once == first // at_once if len(firsts) > 1 else slice(None)
            numbers = np.array([descriptor.number for descriptor in held])[ranks[some] - first]
            if not read_many(numbers, offsets[some], starts[:-1][some], sizes[some], view):
                return False
            del held
        return True


class ChunkFastPath:
    def __init__(self, files: list[LocalFile], datasets: list[DatasetLayout]) -> None:
        self._segments: list[Any] = [
            (file, layout.table, layout.filters)
            for file, layout in zip(files, datasets, strict=True)
        ]

    def read(self, segments: SampleIds, cells: SampleIds, out: NDArray[Any]) -> bool:
        """Works like `ContiguousFastPath.read`, and decodes each chunk straight into its row."""
        view, size, itemsize = byte_view(out), out.nbytes // len(out), out.itemsize
        starts, most = range(0, out.nbytes, size), codecs.max_stored_bytes(size)
        try:
            for segment, cell, start in zip(segments.tolist(), cells.tolist(), starts, strict=True):
                file, table, codes = self._segments[segment]
                offset, length, mask = table.item(cell)
                if not 0 < length <= most:
                    return False
                descriptor = file.descriptor()
                data = os.pread(descriptor.number, length, offset)
                if len(data) != length:
                    return False
                codecs.decode(memoryview(data), codes, mask, itemsize, view[start : start + size])
        except (OSError, codecs.ChunkError):
            return False
        return True
