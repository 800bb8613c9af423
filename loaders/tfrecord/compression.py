"""Tell a file's compression from its content, and stream its bytes in bounded pieces."""

import functools
import zlib
from collections.abc import Callable, Iterator
from typing import Any, Literal

from isal import igzip_lib

from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.tfrecord.framing import HEADER_BYTES, BrokenStreamError, starts_with_frame

Compression = Literal["", "GZIP", "ZLIB"]
"""The kinds of compression, as TensorFlow spells them."""

WINDOW_BITS = {"GZIP": 31, "ZLIB": 15}

_PIECE_BYTES = 2**20
_COMPRESSED_PIECE_BYTES = 2**18
_FIRST_PIECE_BYTES = 2**14  # A peek at the first record should be cheap.
_CAREFUL_INPUT_BYTES, _CAREFUL_OUTPUT_BYTES = 4096, 16
_IsalError: type[Exception] = igzip_lib.IsalError  # type: ignore[assignment]
_ISAL_FLAGS = {"GZIP": igzip_lib.DECOMP_GZIP, "ZLIB": igzip_lib.DECOMP_ZLIB}


def detect(head: bytes) -> Compression:
    # The frame comes first: a record of 35,615 bytes begins with the magic number of gzip.
    if len(head) < 2 or starts_with_frame(head):
        return ""
    if head.startswith(b"\x1f\x8b"):
        return "GZIP"
    is_zlib = head[0] & 0x8F == 8 and int.from_bytes(head[:2], "big") % 31 == 0
    return "ZLIB" if is_zlib else ""


def compression_of(source: SourceFile, size: int) -> Compression:
    return detect(bytes(source.read_bytes(0, min(size, HEADER_BYTES)))) if size else ""


def content(
    source: SourceFile,
    size: int,
    compression: Compression,
    on_read: Callable[[int], None] = lambda position: None,
) -> Iterator[bytes]:
    """Yields the first `size` bytes of a file in pieces, inflated if need be."""
    largest_step = _COMPRESSED_PIECE_BYTES if compression else _PIECE_BYTES

    def stored() -> Iterator[bytes]:
        offset, step = 0, _FIRST_PIECE_BYTES
        while offset < size:
            piece = bytes(source.read_bytes(offset, min(step, size - offset)))
            offset, step = offset + len(piece), largest_step
            on_read(offset)
            yield piece

    return inflated(stored, compression) if compression else stored()


def inflated(stored: Callable[[], Iterator[bytes]], compression: Compression) -> Iterator[bytes]:
    """Yields what a compressed stream holds, up to any damage. `stored` starts the stream anew."""
    bits, delivered = WINDOW_BITS[compression], 0
    # Unlike `decompressobj`, it fills a piece in one go, and so takes the GIL back only once.
    quick = functools.partial(igzip_lib.IgzipDecompressor, _ISAL_FLAGS[compression])
    try:
        for piece in _inflate(stored(), quick, lambda: _PIECE_BYTES):
            delivered += len(piece)
            yield piece
        return
    except (_IsalError, BrokenStreamError):
        pass

    # A call that fails loses all its output. Return to that point and go on in small steps, to
    # save the records before the damage and to name the right one.
    def step() -> int:
        return min(delivered, _PIECE_BYTES) or _CAREFUL_OUTPUT_BYTES

    small_pieces = (
        piece[start : start + _CAREFUL_INPUT_BYTES]
        for piece in stored()
        for start in range(0, len(piece), _CAREFUL_INPUT_BYTES)
    )
    try:
        for piece in _inflate(small_pieces, lambda: zlib.decompressobj(bits), step):
            if delivered:
                delivered -= len(piece)
            else:
                yield piece
    except zlib.error as error:
        raise BrokenStreamError(f"the {compression} stream is damaged ({error})") from None


def _inflate(
    stored: Iterator[bytes], new_inflater: Callable[[], Any], step: Callable[[], int]
) -> Iterator[bytes]:
    inflater = new_inflater()
    for data in stored:
        while True:
            if inflater.eof:
                data = data.lstrip(b"\0")  # Padding to a block size, which gzip ignores too.
                if not data:
                    break
                inflater = new_inflater()  # Files joined with `cat` hold several streams.
            piece = inflater.decompress(data, step())
            tail = getattr(inflater, "unconsumed_tail", b"")  # ISA-L keeps it for its next call.
            data = inflater.unused_data if inflater.eof else tail
            if piece:
                yield piece
            elif not data:
                break
    if not inflater.eof:
        raise BrokenStreamError("the compressed file is truncated")
