"""Check the size of the chunks that h5py is about to decode.

HDF5 lets a filter grow its output without limit, and takes whatever comes out for the chunk: a
short one is filled up with stray memory.
"""

import bz2
import itertools
import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import h5py
import numpy as np

from crossfeed.loaders.arrays.storage import codecs
from crossfeed.loaders.arrays.storage.codecs import ChunkError

SZIP, NBIT, SCALEOFFSET, BZIP2, BITSHUFFLE, BLOSC2 = 4, 5, 6, 307, 32008, 32026

_MAX_REMEMBERED_CHUNKS = 2**28
_SCALEOFFSET_HEADER_BYTES = 21
_STATED_SIZES = {SZIP: struct.Struct("<I"), BITSHUFFLE: struct.Struct(">Q")}
_BLOSC2_SIZE = struct.Struct(">30xq")


class _Step(NamedTuple):
    code: int
    values: Sequence[int]


class _Size(NamedTuple):
    """How many bytes a filter was given when the chunk was written."""

    least: int
    most: int

    def check(self, size: int) -> None:
        if not self.least <= size <= self.most:
            raise ChunkError(
                f"it decodes to {'less' if size < self.least else 'more'} than its declared size"
            )


class BadChunkError(Exception):
    """A chunk is unsafe to read. The arguments are its first index on each axis, and the reason."""


class ChunkGuard:
    """Checks each chunk of one dataset the first time that it is read."""

    def __init__(self, dataset: h5py.Dataset) -> None:
        creation = dataset.id.get_create_plist()
        found = map(creation.get_filter, range(creation.get_nfilters()))
        self._steps = [_Step(code, values) for code, _, values, _ in found]
        if not self._steps:
            return
        self._shape, self._chunks = dataset.shape, dataset.chunks
        size = math.prod(self._chunks) * dataset.id.get_type().get_size()
        # A pointer to variable-length data takes up to twice as much in the file as in memory.
        self._size = _Size(0, 2 * size) if dataset.dtype.hasobject else _Size(size, size)
        grid = [-(-a // b) for a, b in zip(self._shape, self._chunks, strict=True)]
        remembers = math.prod(grid) <= _MAX_REMEMBERED_CHUNKS
        self._sound = np.zeros(grid, bool) if remembers else None

    def check(self, dataset: h5py.Dataset, runs: Sequence[range]) -> None:
        """Raises `BadChunkError` unless it is safe to read these indices of each axis."""
        if not self._steps:
            return
        for place in itertools.product(*map(_chunks_under, runs, self._chunks)):
            if self._sound is not None and self._sound[place]:
                continue
            corner = tuple(index * size for index, size in zip(place, self._chunks, strict=True))
            try:
                self._check_chunk(dataset, corner)
            except ChunkError as error:
                raise BadChunkError(corner, str(error)) from error
            if self._sound is not None:
                self._sound[place] = True

    def _check_chunk(self, dataset: h5py.Dataset, corner: tuple[int, ...]) -> None:
        room = np.empty(codecs.max_stored_bytes(self._size.most), np.uint8)
        try:
            mask, data = dataset.id.read_direct_chunk(corner, out=room)
        except ValueError as error:
            if not dataset.id.get_storage_size():
                return  # HDF5 makes up a size when no chunk at all has been written.
            raise ChunkError("it takes far more room than its declared size") from error
        except (OSError, RuntimeError):
            return  # It was never written, or else h5py is about to fail in the same way.
        at_edge = any(np.add(corner, self._chunks) > self._shape)
        if not data or (at_edge and len(data) == self._size.least):
            return  # Some writers leave partial edge chunks unfiltered.
        steps = [step for place, step in enumerate(self._steps) if not mask >> place & 1]
        try:
            _check_steps(memoryview(data), steps, self._size, len(corner))
        except (EOFError, OSError, RuntimeError, ValueError, struct.error) as error:
            raise ChunkError(f"it does not decode to its declared size ({error})") from error


def _chunks_under(run: range, size: int) -> Sequence[int]:
    if run.step > size or not run:
        return [index // size for index in run]
    return range(run[0] // size, run[-1] // size + 1)


def _check_steps(data: memoryview, steps: Sequence[_Step], chunk: _Size, rank: int) -> None:
    """Undo the filters from the outside in, as far as sizes can be known."""
    sizes = list(itertools.accumulate(steps, _size_after, initial=chunk))[:-1]
    for step, size in zip(reversed(steps), reversed(sizes), strict=True):
        inner = _undone(data, step, size, rank)
        if inner is None:
            return
        size.check(len(inner))
        data = inner
    if not steps:
        chunk.check(len(data))


def _size_after(size: _Size, step: _Step) -> _Size:
    if step.code == codecs.FLETCHER32:
        return _Size(size.least + codecs.CHECKSUM_BYTES, size.most + codecs.CHECKSUM_BYTES)
    return size if _only_reorders(step) else _Size(0, codecs.max_stored_bytes(size.most))


def _only_reorders(step: _Step) -> bool:
    compresses = any(step.values[4:5])
    return step.code == codecs.SHUFFLE or (step.code == BITSHUFFLE and not compresses)


def _undone(data: memoryview, step: _Step, size: _Size, rank: int) -> memoryview | None:
    """Returns the filter's input, or None if at most its header can be checked."""
    code = step.code
    if code == codecs.FLETCHER32:
        if len(data) < codecs.CHECKSUM_BYTES:
            raise ChunkError("it is too short to hold its checksum")
        return data[: -codecs.CHECKSUM_BYTES]
    if code == BZIP2:
        decoder = bz2.BZ2Decompressor()
        inner = decoder.decompress(data, size.most + 1)
        if decoder.needs_input and not decoder.eof:
            raise EOFError("its bzip2 stream is cut short")
        return memoryview(inner)
    if codecs.is_compressor(code):
        return codecs.decompress(code, data, size.most)
    if _only_reorders(step):
        size.check(len(data))
    elif code in _STATED_SIZES:
        size.check(_STATED_SIZES[code].unpack_from(data)[0])
    elif code == BLOSC2:  # It pads each axis to whole blocks, which at most doubles it.
        _Size(size.least, size.most * 2**rank).check(_BLOSC2_SIZE.unpack_from(data)[0])
    elif code in (NBIT, SCALEOFFSET) and len(data) < _packed_bytes(data, step, size):
        raise ChunkError("it decodes to less than its declared size")
    return None


def _packed_bytes(data: Any, step: _Step, size: _Size) -> int:
    """Returns how many bytes a filter that packs values into fewer bits is going to read."""
    if len(step.values) < 7:
        return 0
    _, setting, count, kind, itemsize, _, precision = step.values[:7]
    if step.code == NBIT:  # `setting` says that there was nothing to pack; kind 1 is a number.
        return size.least if setting else (count * precision + 7) // 8 * (kind == 1)
    if kind == 0 and setting == 8 * itemsize:  # Integers at their full width have no header.
        return size.least
    bits = int.from_bytes(data[:4], "little")
    return _SCALEOFFSET_HEADER_BYTES + (count * bits + 7) // 8
