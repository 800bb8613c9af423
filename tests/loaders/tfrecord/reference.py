"""A slow, plain reading of the framing, for the property tests and the fuzzer to compare with."""

import struct

from crossfeed.loaders.tfrecord.framing import split_records


def _remainder(byte):
    for _ in range(8):
        byte = byte >> 1 ^ 0x82F63B78 * (byte & 1)
    return byte


_TABLE = [_remainder(byte) for byte in range(256)]


def checksum(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _TABLE[(crc ^ byte) & 255] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def header(length):
    return struct.pack("<Q", length) + checksum(struct.pack("<Q", length))


def frame(data):
    return header(len(data)) + data + checksum(data)


def expected_split(content):
    """The sound records as (data, number, offset), and the damage as (number, offset, is_last)."""
    records, damage, number, offset = [], [], 0, 0
    while offset < len(content):
        length = int.from_bytes(content[offset : offset + 8], "little")
        stop = offset + 12 + length
        if content[offset : offset + 12] != header(length) or stop + 4 > len(content):
            return records, [*damage, (number, offset, True)]
        data = content[offset + 12 : stop]
        if content[stop : stop + 4] == checksum(data):
            records.append((data, number, offset))
        else:
            damage.append((number, offset, False))
        number, offset = number + 1, stop + 4
    return records, damage


def actual_split(pieces):
    damage = []
    records = [(data, *at) for data, _, *at in split_records(pieces, "", 2**64, damage.append)]
    return records, [(*each.place[1:], each.ends_file) for each in damage]


def cut(content, size):
    return (content[start : start + size] for start in range(0, len(content), size))
