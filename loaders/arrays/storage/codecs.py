"""Undo a chunk's filters with codecs that release the GIL. None writes past the declared size."""

import struct
from collections.abc import Callable, Sequence
from typing import Any

import google_crc32c
import imagecodecs
import numpy as np

DEFLATE, SHUFFLE, FLETCHER32, LZF, BLOSC, LZ4, ZSTD = 1, 2, 3, 32000, 32001, 32004, 32015
"""HDF5's numbers for its filters."""
GZIP, LZ4_BLOCK, CRC32C = range(2**16, 2**16 + 3)
"""Zarr's codecs that HDF5 lacks, numbered beyond its filters."""
LISTED_CRC32 = 2**16 + 3
"""A zip's checksum, which only the compiled loop takes: in the upper half of a chunk's mask."""

CHECKSUM_BYTES = 4
_CHECKSUMS = (FLETCHER32, CRC32C)
_BLOSC_HEADER = struct.Struct("<4xI4xI")
_LZ4_HEADER = struct.Struct(">QI")


class ChunkError(Exception):
    """A chunk does not decode to its declared size."""


def _headerless(name: str) -> Callable[[memoryview, memoryview], int]:
    """Returns a decoder that looks its codec up when called, as that loads the codec's library."""
    return lambda data, out: len(getattr(imagecodecs, name)(data, out=out))


def _blosc(data: memoryview, out: memoryview) -> int:
    size, stored = _BLOSC_HEADER.unpack_from(data)
    if size != len(out) or stored > len(data):  # Blosc trusts its header.
        raise ChunkError("its Blosc header gives the wrong size")
    return len(imagecodecs.blosc_decode(data, out=out, numthreads=1))


def _lz4(data: memoryview, out: memoryview) -> int:
    size, block = _LZ4_HEADER.unpack_from(data)
    if size != len(out) or not block:
        raise ChunkError("its LZ4 header gives the wrong size")
    position = _LZ4_HEADER.size
    for start in range(0, size, block):
        (stored,) = struct.unpack_from(">I", data, position)
        piece, target = data[position + 4 : position + 4 + stored], out[start : start + block]
        position += 4 + stored
        if stored == len(target):  # A block that did not shrink is stored as it is.
            target[:] = piece
        elif len(imagecodecs.lz4_decode(piece, out=target)) != len(target):
            raise ChunkError("an LZ4 block is too short")
    return int(size)


def _lz4_block(data: memoryview, out: memoryview) -> int:
    if struct.unpack_from("<I", data) != (len(out),):
        raise ChunkError("its LZ4 header gives the wrong size")
    return len(imagecodecs.lz4_decode(data[4:], out=out))


_DECOMPRESSORS: dict[int, Callable[[memoryview, memoryview], int]] = {
    DEFLATE: _headerless("deflate_decode"),
    LZF: _headerless("lzf_decode"),
    BLOSC: _blosc,
    LZ4: _lz4,
    LZ4_BLOCK: _lz4_block,
    GZIP: _headerless("gzip_decode"),
    ZSTD: _headerless("zstd_decode"),
}


def max_stored_bytes(decoded_bytes: int) -> int:
    return 2 * decoded_bytes + 4096  # No filter grows data more than that.


def is_compressor(code: int) -> bool:
    return code in _DECOMPRESSORS


def decompress(code: int, data: memoryview, max_bytes: int) -> memoryview:
    """Undo one compressor whose output has no known size, only a limit."""
    header = {BLOSC: _BLOSC_HEADER, LZ4: _LZ4_HEADER}.get(code)
    size = min(max_bytes, header.unpack_from(data)[0]) if header else max_bytes
    out = np.empty(size, np.uint8).data
    return out[: _DECOMPRESSORS[code](data, out)]


def can_decode(filters: Sequence[int]) -> bool:
    """Says whether `decode` can undo these: one compressor at most, and no shuffle after it."""
    compressors = [place for place, code in enumerate(filters) if code in _DECOMPRESSORS]
    known = all(code in _DECOMPRESSORS or code in (SHUFFLE, *_CHECKSUMS) for code in filters)
    return known and len(compressors) <= 1 and all(SHUFFLE not in filters[p:] for p in compressors)


def decode(
    data: memoryview, filters: Sequence[int], mask: int, itemsize: int, out: memoryview
) -> None:
    """Fill `out` with one chunk. A bit set in `mask` marks a filter that the writer skipped."""
    applied = [
        code
        for place, code in enumerate(filters)
        if not mask >> place & 1 and (code != SHUFFLE or itemsize > 1)
    ]
    try:
        while applied:
            code = applied.pop()
            if code in _CHECKSUMS:
                data = _verified(data) if code == FLETCHER32 else without_crc32c(data)
                continue
            size = len(out) + CHECKSUM_BYTES * sum(map(applied.count, _CHECKSUMS))
            target = np.empty(size, np.uint8).data if applied else out
            if code == SHUFFLE:
                _unshuffle(data, itemsize, target)
            elif _DECOMPRESSORS[code](data, target) != size:
                raise ChunkError("it decodes to less than its declared size")
            data = target
    except (RuntimeError, ValueError, struct.error) as error:
        raise ChunkError(f"it does not decode to its declared size ({error})") from error
    if data is not out:
        if len(data) != len(out):
            raise ChunkError(f"it holds {len(data)} bytes instead of {len(out)}")
        out[:] = data


def _verified(data: memoryview) -> memoryview:
    payload, stored = data[:-CHECKSUM_BYTES], bytes(data[-CHECKSUM_BYTES:])
    computed = struct.pack("<I", imagecodecs.h5checksum_fletcher32(payload))
    # HDF5 before 1.6.3 swapped the bytes of each half, and the library still accepts that.
    if stored not in (computed, bytes(computed[index] for index in (1, 0, 3, 2))):
        raise ChunkError("its fletcher32 checksum does not match")
    return payload


def without_crc32c(data: memoryview) -> memoryview:
    """Returns what comes before the checksum at the end, if that matches."""
    payload = data[:-CHECKSUM_BYTES]
    if bytes(data[-CHECKSUM_BYTES:]) != struct.pack("<I", google_crc32c.value(bytes(payload))):
        raise ChunkError("its crc32c checksum does not match")
    return payload


def _unshuffle(data: memoryview, itemsize: int, out: memoryview) -> None:
    source: Any = np.frombuffer(data, np.uint8)
    target: Any = np.frombuffer(out, np.uint8)
    if len(source) != len(target):
        raise ChunkError(f"it holds {len(source)} bytes instead of {len(target)}")
    whole = len(source) - len(source) % itemsize
    elements = target[:whole].reshape(-1, itemsize)
    for byte, plane in enumerate(source[:whole].reshape(itemsize, -1)):
        elements[:, byte] = plane  # Several times faster than one transposing copy.
    target[whole:] = source[whole:]
