import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import tensorflow as tf

import crossfeed as cf
from crossfeed.cli.hdf5 import to_tfrecord, writing
from crossfeed.loaders.tfrecord.writing import encoding
from tests.cli.common import flip_byte, write_examples, write_rows
from tests.cli.test_rechunk import everything
from tests.support import assert_same, counting, joined, load_all, write_h5

VERSION_1 = Path(__file__).with_name("version_1.h5")
RAGGED = [
    {"id": [1], "row": [1, 2], "words": [b"a", b"bc"], "raw": [b"\0\xff"], "steps": [[1], [2, 3]]},
    {"id": [2], "row": [3], "words": [b"d"], "raw": [b""], "steps": [[4, 5, 6]]},
]


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_there_and_back(run, tmp_path, monkeypatch):
    monkeypatch.setattr(to_tfrecord, "_MAX_SAMPLES_READ", 2)
    monkeypatch.setattr("crossfeed.cli.tfrecord.to_hdf5._MAX_RECORDS_AT_ONCE", 2)
    datasets = {
        "a/images": counting(5, 3, 2, dtype="uint8"),
        "big": counting(5, dtype="uint64", start=2**60),
        "flags": counting(5) > 2,
        "floats": np.float16([[np.nan, -0.0]] * 5),
        "waves": counting(5, 2, dtype="complex64") * 1j,
        "text": ["", "a", "\u732b", "bc", "d"],
    }
    with h5py.File(write_h5(tmp_path / "old.h5", datasets), "a") as file:
        write_rows(file, "rows", [np.arange(n, dtype="int16") for n in (2, 2, 0, 1, 3)])
    run("convert", "old.h5", "middle.tfrecord")
    run("convert", "middle.tfrecord", "new.h5", "--compression=gzip")
    assert everything(tmp_path / "new.h5") == everything(tmp_path / "old.h5")
    assert names(tmp_path) == ["middle.tfrecord", "new.h5", "old.h5"]


def test_tensorflow_reads_the_shards(run, tmp_path):
    table = np.array([(n, n / 2) for n in range(3)], [("id", ">i8"), ("half", "f4")])
    episodes = {f"demo_{n}/{name}": table for n in (0, 1) for name in ("obs", "next")}
    write_h5(tmp_path / "a.h5", episodes | {"other": [1]})
    out = run("convert", "a.h5", "b.tfrecord.gz", "--num-shards=2").out
    assert "b.tfrecord.gz@2: 2 files" in out
    assert "Left out, as they do not pair with those: other." in out
    records = tf.data.TFRecordDataset(sorted(map(str, tmp_path.glob("b.*"))), "GZIP")
    features = [tf.train.Example.FromString(each.numpy()).features.feature for each in records]
    assert [each["obs/id"].int64_list.value[0] for each in features] == [0, 2, 1, 1, 0, 2]
    assert features[1]["next/half"].float_list.value == [1]


def test_ragged_features_are_padded_only_on_request(run, refusal, tmp_path):
    write_examples(tmp_path / "a.tfrecord", RAGGED)
    assert "ragged 'steps', 'words'. Pass --pad" in refusal("convert", "a.tfrecord", "b.h5")
    run("convert", "a.tfrecord", "b.h5", "--pad")
    assert everything(tmp_path / "b.h5") == everything(VERSION_1)


def test_version_1_stays_readable(run):
    with h5py.File(VERSION_1) as file:
        assert json.loads(file.attrs["__crossfeed__"]) == {"from": "tfrecord", "version": 1}
    expected = {
        "id": [1, 2],
        "raw": [[0, 255], [0, 0]],
        "row": [[1, 2], [3, 0]],
        "steps": [[[1, 0, 0], [2, 3, 0]], [[4, 5, 6], [0, 0, 0]]],
        "steps.lengths1": [2, 1],
        "steps.lengths2": [[1, 2], [3, 0]],
        "words": [[b"a", b"bc"], [b"d", b""]],
        "words.lengths1": [2, 1],
    }
    loaded = load_all(VERSION_1, {name: name for name in expected}, shapes="pad")
    assert {name: values.tolist() for name, values in loaded.items()} == expected
    run("convert", VERSION_1, "again.tfrecord", "-k", "steps")
    again = joined(cf.load_tfrecord("again.tfrecord", batch_size=2))
    assert_same(again, {"steps": loaded["steps"]})


@pytest.mark.parametrize("target", ["b.h5", "b.tfrecord"])
def test_a_later_version_is_refused(refusal, tmp_path, target):
    with h5py.File(shutil.copy(VERSION_1, tmp_path / "a.h5"), "a") as file:
        file.attrs["__crossfeed__"] = '{"version": 2}'
    assert "Upgrade crossfeed" in refusal("convert", "a.h5", target)


@pytest.mark.parametrize(
    ("source", "target"), [("a.h5", "b.h5"), ("a.h5", "b.tfrecord"), ("a.tfrecord", "b.h5")]
)
def test_only_a_verified_file_replaces_another_and_only_on_request(
    run, refusal, tmp_path, monkeypatch, source, target
):
    write_h5(tmp_path / "a.h5", {"x": counting(3, 2)}, chunks=True)
    cf.write_tfrecord("a.tfrecord", [{"x": row} for row in counting(3, 2)])
    (tmp_path / target).write_text("mine")
    assert "exists. Pass --overwrite" in refusal("convert", source, target)
    with monkeypatch.context() as faulty:
        write, serialize = writing.write, encoding.serialize
        faulty.setattr(writing, "write", lambda to, piece, values: write(to, piece, values + 1))
        wrong = {"x": ("float_list", [0, 0])}
        faulty.setattr(encoding, "serialize", lambda features: serialize(features | wrong))
        assert "reads back with other values" in refusal("convert", source, target, "--overwrite")
    assert (tmp_path / target).read_text() == "mine"
    assert names(tmp_path) == ["a.h5", "a.tfrecord", target]
    run("convert", source, target, "--overwrite")
    run("verify", target)


def test_no_file_is_passed_over(refusal, tmp_path):
    write_h5(tmp_path / "d/a.h5", {"x": [1, 2]})
    other = write_h5(tmp_path / "d/b.h5", {"y": [1]})
    assert "'x' is not in" in refusal("convert", "d", "out.tfrecord")
    other.write_text("")
    assert "b.h5' is not an HDF5 file" in refusal("convert", "d", "out.tfrecord")
    flip_byte(write_examples(tmp_path / "c.tfrecord", RAGGED), -10)
    assert "record 1" in refusal("convert", "c.tfrecord", "out.h5")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("d/a.h5 d/a.h5 --overwrite", "only ever read"),
        ("d/a.h5 link.h5 --overwrite", "only ever read"),
        ("d d/new", "every sample twice"),
        ("d one.h5", "DST must be a folder"),
        ("d/a.h5 out.bin", "--to hdf5"),
        ("d/a.h5 out.h5 --num-shards=2", "--num-shards applies only"),
        ("d/a.h5 out.tfrecord --compression=lz4", "one of none, gzip, zlib"),
        ("d/a.h5 out.h5 --key=z", "The keys are: 'x'"),
        ("d/a.h5 d/a.h5/out.h5", "a.h5'"),
        ("c.tfrecord out.tfrecord", "TFRecord already"),
        ("c.tfrecord out.h5", "'a/b' would lie in a group"),
    ],
)
def test_refusals(refusal, tmp_path, arguments, message):
    (tmp_path / "link.h5").symlink_to(write_h5(tmp_path / "d/a.h5", {"x": [1]}))
    write_examples(tmp_path / "c.tfrecord", [{"a": [1], "a/b": [2]}])
    assert message in refusal("convert", *arguments.split())
    assert (names(tmp_path), names(tmp_path / "d")) == (["c.tfrecord", "d", "link.h5"], ["a.h5"])


def test_a_master_beside_its_part_is_converted_once(run, tmp_path):
    write_h5(tmp_path / "d/part.h5", {"x": [1, 2]})
    with h5py.File(tmp_path / "d/all.h5", "w") as file:
        file["x"] = h5py.ExternalLink("part.h5", "x")
    assert "2 records" in run("convert", "d", "a.tfrecord").out
