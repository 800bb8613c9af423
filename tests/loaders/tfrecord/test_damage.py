"""Damage is named with its file, record and offset, and skipped only on request."""

import bz2
import gzip
import os
import zlib

import numpy as np
import pytest
import tensorflow as tf

import crossfeed as cf
from tests.loaders.tfrecord.records import (
    COMPRESS,
    COMPRESSIONS,
    ID,
    example,
    ids,
    write_ids,
    write_records,
)
from tests.loaders.tfrecord.reference import frame, header
from tests.support import aged, batches, joined

FRAMES = [frame(example(id=[number])) for number in range(6)]
SOUND, SIZE = b"".join(FRAMES), len(FRAMES[0])
UNSCANNED = {"scan": False, "features": ID}
scanned_or_not = pytest.mark.parametrize("options", [{}, UNSCANNED], ids=["scanned", "unscanned"])


def flipped(content, *places):
    changed = bytearray(content)
    for place in places:
        changed[place] ^= 1
    return bytes(changed)


def saved(path, content):
    path.write_bytes(content)
    return aged(path)


@scanned_or_not
@pytest.mark.parametrize("compression", ["", "GZIP"])
@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (SOUND[: 3 * SIZE + 5], "truncated"),
        (SOUND[: 4 * SIZE - 1], "truncated"),
        (flipped(SOUND, 3 * SIZE + 6), "length does not match"),
        (flipped(SOUND, 3 * SIZE + 14), "data does not match"),
        (SOUND[: 3 * SIZE] + header(2**60), f"declares {2**60} bytes.*item_bytes"),
    ],
    ids=["cut header", "cut data", "length", "data", "too long"],
)
def test_damage_is_located(tmp_path, options, compression, content, reason):
    path = saved(tmp_path / "bad", COMPRESS[compression](content))
    with pytest.raises(cf.DataError, match=f"bad', record 3 at offset {3 * SIZE}: .*{reason}"):
        batches(cf.load_tfrecord(path, **options))


@pytest.mark.parametrize("compression", ["GZIP", "ZLIB"])
@pytest.mark.parametrize("fault", ["cut", "garbled"])
def test_records_before_a_broken_stream_are_saved(tmp_path, compression, fault):
    noise = np.random.default_rng(0).bytes
    records = [example(id=[number], noise=[noise(30_000)]) for number in range(50)]
    content = write_records(tmp_path / "a", records).read_bytes()
    offset = sum(len(record) + 16 for record in records[:45])
    deflater = zlib.compressobj(wbits={"GZIP": 31, "ZLIB": 15}[compression])
    packed = deflater.compress(content[: offset + 100]) + deflater.flush(zlib.Z_FULL_FLUSH)
    path = saved(tmp_path / "a", packed + b"\xff" * 50 * (fault == "garbled"))
    with pytest.raises(cf.DataError, match=f"record 45 at offset {offset}: .*(truncated|damaged)"):
        cf.load_tfrecord(path)
    with pytest.warns(cf.DataWarning, match="unreadable rest of 1 file"):
        dataset = cf.load_tfrecord(path, features=["id"], skip_damaged=True)
    assert ids(dataset) == list(range(45))


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"id,label\n1,2\n3,4\n", "no TFRecord"),
        (b"x", "no TFRecord"),
        (b"x^ is also how a ZLIB stream begins", "no TFRecord"),
        (bytes(100), "no TFRecord"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html><title>Sign in</title>", "a web page"),
        (b"\x89HDF\r\n\x1a\n" + bytes(20), "load_hdf5"),
        (gzip.compress(gzip.compress(SOUND, mtime=0), mtime=0), "compressed twice"),
        (bz2.compress(SOUND), "bzip2"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_other_files_are_refused(tmp_path, content, reason):
    with pytest.raises(cf.DataError, match=f"a.tfrecord', record 0 at offset 0: .*{reason}"):
        cf.load_tfrecord(saved(tmp_path / "a.tfrecord", content))


def test_a_change_of_kind_names_both_records(tmp_path):
    saved(tmp_path / "9.tfrecord", SOUND)
    saved(tmp_path / "10.tfrecord", frame(example(x=[1])) + frame(example(id=[1.0])))
    where = r"10.tfrecord', record 1 at offset \d+: feature 'id' is of kind float_list, but of kind"
    with pytest.raises(cf.DataError, match=f"{where} int64_list in .*9.tfrecord', record 0"):
        cf.load_tfrecord(tmp_path)


def test_all_damaged_files_are_reported_at_once(tmp_path):
    for name, content in {"a": SOUND[:-1], "b": SOUND, "c": SOUND[1:]}.items():
        saved(tmp_path / f"{name}.tfrecord", content)
    with pytest.raises(cf.DataError, match=r"(?s)2 files cannot.*a\.tfrecord.*c\.tfrecord"):
        cf.load_tfrecord(tmp_path)


@scanned_or_not
@pytest.mark.parametrize("compression", ["", "ZLIB"])
def test_skipping_counts_what_it_leaves_out(tmp_path, options, compression):
    contents = [
        flipped(SOUND, 14, 2 * SIZE + 14, 3 * SIZE + 14, 5 * SIZE + 14),
        b"this is no TFRecord",
        flipped(SOUND, SIZE + 14, 3 * SIZE),
    ]
    for number, content in enumerate(contents):
        saved(tmp_path / f"{number}.tfrecord", COMPRESS[compression](content))
    for _ in ("fresh", "cached"):
        with pytest.warns(cf.DataWarning, match="5 damaged records and the unreadable rest of 2"):
            found = ids(cf.load_tfrecord(tmp_path, skip_damaged=True, batch_size=3, **options))
        assert found == [1, 4, 0, 2]
    with pytest.raises(cf.DataError, match="checksum"):
        batches(cf.load_tfrecord(tmp_path, **options))


def test_the_limit_on_a_record_holds_for_a_cached_index(tmp_path):
    path = saved(tmp_path / "a", SOUND)
    assert len(cf.load_tfrecord(path, limits=cf.Limits(item_bytes=SIZE - 16))) == 6
    with pytest.raises(cf.DataError, match="item_bytes"):
        cf.load_tfrecord(path, limits=cf.Limits(item_bytes=SIZE - 17))


@scanned_or_not
def test_empty_files_and_mixed_compressions(tmp_path, options):
    for number, compression in enumerate(COMPRESSIONS):
        write_records(tmp_path / f"{number}.tfrecord.gz", [example(id=[number])], compression)
        write_records(tmp_path / f"empty{number}.tfrecord", [], compression)
    assert ids(cf.load_tfrecord(tmp_path, **options)) == [0, 1, 2]


@pytest.mark.parametrize("graph_only", [False, True])
def test_no_records_at_all(tmp_path, graph_only):
    write_ids(tmp_path, [0, 0])
    with pytest.raises(cf.DataError, match="There is no record"):
        cf.load_tfrecord(tmp_path)
    assert ids(cf.load_tfrecord(tmp_path, features=ID, shuffle=True, graph_only=graph_only)) == []


@pytest.mark.parametrize("magic", [b"\x1f\x8b\x08", b"\x78\x9c"])
def test_a_plain_file_may_begin_like_a_compressed_one(tmp_path, magic):
    record = b"x" * int.from_bytes(magic, "little")
    path = write_records(tmp_path / "a", [record])
    assert path.read_bytes().startswith(magic)
    assert joined(cf.load_tfrecord(path, features="raw", batch_size=1)).tolist() == [record]


@pytest.mark.parametrize("compression", ["", "GZIP"])
@pytest.mark.parametrize("change", ["removed", "replaced", "grown", "garbled"])
def test_a_file_that_changes_under_a_loader(tmp_path, compression, change):
    content = COMPRESS[compression](SOUND)
    path = saved(tmp_path / "a", content)
    dataset = cf.load_tfrecord(path)
    os.utime(path)
    assert ids(dataset) == list(range(6))
    if change == "removed":
        path.unlink()
    elif change == "replaced":
        saved(tmp_path / "b", content).replace(path)
    else:
        saved(path, content * 2 if change == "grown" else flipped(content, 50))
    with pytest.raises(cf.DataError, match=f"{path}'"):
        ids(dataset)


@pytest.mark.parametrize("cause", ["shortened", "joined"])
def test_graph_only_notices_a_file_that_ends_early(tmp_path, cause):
    path = saved(tmp_path / "a", COMPRESS["ZLIB"](SOUND) * 2 if cause == "joined" else SOUND * 2)
    dataset = cf.load_tfrecord(path, graph_only=True, batch_size=1)
    if cause == "shortened":
        saved(path, SOUND)
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"{path}.*fewer records"):
        list(dataset)
    assert ids(dataset.ignore_errors()) == list(range(6))


def test_a_damaged_file_of_unusual_name_is_not_left_out_silently(tmp_path):
    saved(tmp_path / "val.bin", SOUND)
    saved(tmp_path / "train.bin", flipped(SOUND, 0))
    with pytest.warns(cf.DataWarning, match="do not begin with a record: .*train.bin"):
        assert len(cf.load_tfrecord(tmp_path)) == 6


@pytest.mark.parametrize(
    "feature",
    ["1a060a01010a0102", "1a030a01011a030a0102", "1a050a01010802", "0a030a01610a030a0162"],
    ids=["two runs", "two lists", "packed and not", "two lists of bytes"],
)
def test_values_that_tensorflow_would_cut_short_are_refused(tmp_path, feature):
    def field(tag, content):
        return bytes([tag, len(content)]) + content

    record = field(10, field(10, field(10, b"x") + field(18, bytes.fromhex(feature))))
    (values,) = tf.train.Example.FromString(record).features.feature["x"].ListFields()
    assert len(values[1].value) == 2
    with pytest.raises(cf.DataError, match="record 0 at offset 0: it is neither"):
        cf.load_tfrecord(write_records(tmp_path / "a", [record]))


def test_names_from_a_file_cannot_control_the_terminal(tmp_path):
    path = write_records(tmp_path / "a", [example(**{"\x1b[2J": [n]}) for n in (1, 1.0)])
    with pytest.raises(cf.DataError) as caught:
        cf.load_tfrecord(path)
    assert r"'\x1b[2J'" in str(caught.value)
    assert str(caught.value).isprintable()
