"""The frame around each record: its length, a checksum of that, the data, a checksum of that."""

import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from google_crc32c import value as crc32c

from crossfeed.errors import DamageError, DataError
from crossfeed.loaders.tfrecord.foreign_files import recognise

_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")
HEADER_BYTES, FOOTER_BYTES = _HEADER.size, _FOOTER.size
FRAME_BYTES = HEADER_BYTES + FOOTER_BYTES

BAD_CHECKSUM = "its data does not match its checksum"
_NO_TFRECORD = "the file is no TFRecord (plain, GZIP or ZLIB), or its first bytes are damaged"
_REMEDY = "Copy or write the file again, or pass skip_damaged=True to leave out what is lost."

Record = tuple[bytes, str, int, int]
"""The data, then the fields of its `Place`. A plain tuple, since millions are made."""


class Place(NamedTuple):
    file: str
    number: int
    """Counted from 0 within the file."""
    offset: int
    """Where the frame starts. In a compressed file, this counts inflated bytes."""

    def __str__(self) -> str:
        return f"{self.file!r}, record {self.number} at offset {self.offset}"


class Damage(NamedTuple):
    place: Place
    reason: str
    ends_file: bool
    """Whether the frames after it are lost too."""
    remedy: str = _REMEDY

    def __str__(self) -> str:
        return f"{self.place}: {self.reason}"

    def error(self) -> DamageError:
        return DamageError(f"{self}. {self.remedy}")


class BrokenStreamError(Exception):
    """The bytes of a file cannot be had from some point on."""


def masked(checksum: Any) -> Any:
    """Returns a CRC-32C in the form that files store. It takes an integer or an int64 array."""
    return ((checksum >> 15 | checksum << 17) + 0xA282EAD8) & 0xFFFFFFFF


def framed(data: bytes) -> bytes:
    length = len(data).to_bytes(8, "little")
    checksums = [_FOOTER.pack(masked(crc32c(part))) for part in (length, data)]
    return b"".join([length, checksums[0], data, checksums[1]])


def starts_with_frame(head: bytes) -> bool:
    return len(head) >= HEADER_BYTES and masked(crc32c(head[:8])) == _HEADER.unpack_from(head)[1]


def refuse(damage: Damage) -> None:
    raise damage.error()


def split_records(
    pieces: Iterable[bytes],
    file: str,
    max_bytes: int,
    on_damage: Callable[[Damage], None] = refuse,
) -> Iterator[Record]:
    """Yields the sound records of a stream of bytes, however it is cut into pieces.

    If `on_damage` returns, a record with bad data is passed over. Any other damage ends the
    stream: a search for the next frame could find one that is merely part of a record's data.
    """
    number = offset = held = 0
    waiting: list[bytes] = []
    needed = HEADER_BYTES
    checked_header, length = b"", 0

    def report(reason: str, ends_file: bool = True) -> None:
        on_damage(Damage(Place(file, number, offset), reason, ends_file))

    def report_header(head: bytes) -> None:
        if number:
            report("its length does not match its checksum")
        elif known := recognise(head):
            reason = f"the file is no TFRecord, but {known[0]}"
            on_damage(Damage(Place(file, 0, 0), reason, True, known[1]))
        else:
            report(_NO_TFRECORD)

    try:
        for piece in pieces:
            waiting.append(piece)
            held += len(piece)
            if held < needed:
                continue
            data, start, needed = b"".join(waiting), 0, HEADER_BYTES
            while start + HEADER_BYTES <= held:
                header = data[start : start + HEADER_BYTES]
                if header != checked_header:
                    if not starts_with_frame(header):
                        return report_header(data)
                    checked_header, length = header, _HEADER.unpack(header)[0]
                    if length > max_bytes:
                        raise too_long(Place(file, number, offset), length, max_bytes)
                stop = start + HEADER_BYTES + length
                if stop + FOOTER_BYTES > held:
                    needed = length + FRAME_BYTES
                    break
                record = data[start + HEADER_BYTES : stop]
                if masked(crc32c(record)) == _FOOTER.unpack_from(data, stop)[0]:
                    yield record, file, number, offset
                else:
                    report(BAD_CHECKSUM, ends_file=False)
                number += 1
                offset += length + FRAME_BYTES
                start = stop + FOOTER_BYTES
            held -= start
            waiting = [data[start:]] if held else []
    except BrokenStreamError as error:
        return report(str(error) if offset or held else f"{error}; it may be no TFRecord")
    if held and not number and held < HEADER_BYTES:
        report("the file is too short for one record, so it is truncated or no TFRecord")
    elif held:
        report("the file is truncated within this record")


def too_long(place: Place, length: int, max_bytes: int) -> DataError:
    return DataError(
        f"{place}: it declares {length} bytes, and the limit is {max_bytes}. "
        "If the record is sound, raise Limits(item_bytes=...)."
    )
