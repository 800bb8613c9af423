"""Framing and inflating, on any bytes however they are cut into pieces."""

import gzip
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from crossfeed.loaders.tfrecord.compression import detect, inflated
from crossfeed.loaders.tfrecord.framing import framed
from tests.loaders.tfrecord.records import COMPRESS, write_records
from tests.loaders.tfrecord.reference import actual_split, cut, expected_split, frame

pytestmark = pytest.mark.one_backend

# A record may itself hold frames, and none of those may ever be served.
RECORDS = st.lists(st.binary(max_size=40) | st.binary(max_size=5).map(frame), max_size=6)
PIECE_SIZES = st.integers(1, 200)
compressed = pytest.mark.parametrize("compression", ["GZIP", "ZLIB"])


@st.composite
def damaged(draw, content):
    content = bytearray(content)
    if content:
        places = st.integers(0, len(content) - 1)
        for place in draw(st.lists(places, max_size=2)):
            content[place] ^= draw(st.integers(1, 255))
        content = content[: draw(st.none() | places)]
    return bytes(content)


def test_frames_are_tensorflows(tmp_path):
    records = [b"", b"a", bytes(range(256)) * 3]
    written = write_records(tmp_path / "a", records).read_bytes()
    assert written == b"".join(map(frame, records)) == b"".join(map(framed, records))


@given(RECORDS, PIECE_SIZES, st.binary(max_size=20), st.data())
def test_any_damage_is_found_where_it_is(records, size, tail, data):
    content = data.draw(damaged(b"".join(map(frame, records)))) + tail
    assert actual_split(cut(content, size)) == expected_split(content)


@compressed
@given(RECORDS, PIECE_SIZES, st.integers(0, 100), st.integers(0, 30))
def test_joined_and_padded_streams(compression, records, size, joint, padding):
    content = b"".join(map(frame, records))
    parts = [COMPRESS[compression](part) for part in (content[:joint], content[joint:])]
    packed = b"".join(parts) + bytes(padding)
    assert detect(packed[:12]) == compression
    assert b"".join(inflated(lambda: cut(packed, size), compression)) == content


@compressed
@given(RECORDS, PIECE_SIZES, st.data())
def test_a_damaged_stream_loses_nothing_unreported(compression, records, size, data):
    packed = data.draw(damaged(COMPRESS[compression](b"".join(map(frame, records)))))
    found, damage = actual_split(inflated(lambda: cut(packed, size), compression))
    served = [record for record, _, _ in found]
    assert all(record in records for record in served)
    assert damage or served == records


def test_inflating_holds_little_however_well_a_file_compresses():
    packed = gzip.compress(bytes(2**22)) * 16
    tracemalloc.start()
    try:
        total = sum(map(len, inflated(lambda: iter([packed]), "GZIP")))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert total == 2**26
    assert peak < 2**23
