from pathlib import PurePosixPath

import h5py
import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import crossfeed as cf
from crossfeed.cli import calls
from crossfeed.cli.arrays import patterns
from tests.cli.common import (
    encoded_image,
    flip_byte,
    opened_by,
    pasted,
    write_byte_rows,
    write_examples,
)
from tests.support import SAMPLES, assert_same, counting, needs_samples, write_h5


def by_key(result):
    return {entry["key"]: entry for entry in result.json["keys"]}


def test_it_reports_what_h5py_wrote(run, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.attrs.update(site="north", gains=[1.5, np.nan], large=np.zeros(100))
        file.create_dataset(
            "x", data=counting(40, 64, 64), chunks=(10, 64, 64), compression="gzip", shuffle=True
        )
        file.create_dataset("scaled", data=counting(40, dtype="int32"), scaleoffset=0)
        file["text"], file["gain"] = ["a", "bc"], 2.5
    result = run("inspect", "a.h5", "--json")
    keys = by_key(result)
    assert list(keys) == ["gain", "scaled", "text", "x"]
    assert keys["x"] == {
        "key": "x",
        "files": 1,
        "datasets": 1,
        "samples": 40,
        "sample_shape": [64, 64],
        "dtype": "float32",
        "images": None,
        "bytes": 40 * 64 * 64 * 4,
        "convention": None,
        "layout": "chunked",
        "chunks": [10, 64, 64],
        "filters": ["shuffle", "gzip"],
        "fast_path": True,
        "over_read": 1,
        "over_read_uncached": 10,
    }
    assert (keys["scaled"]["filters"], keys["scaled"]["fast_path"]) == (["scaleoffset"], False)
    assert (keys["text"]["dtype"], keys["gain"]["samples"]) == ("bytes", 1)
    assert result.json["attributes"] == {
        "gains": [1.5, "nan"],
        "large": "<float64 of shape (100,)>",
        "site": "north",
    }
    assert "1x (10x uncached)" in run("inspect", "a.h5").out


def test_chunks_too_deep_for_the_cache_get_a_block_shuffle(run, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:  # 4 GiB, none of it written.
        file.create_dataset("x", (2**16, 256, 256), "uint8", chunks=(64, 256, 256))
    report = run("inspect", "a.h5", "--json").json
    assert report["keys"][0]["over_read"] == 64 * 0.75
    assert 'shuffle="blocks"' in report["call"]


def test_files_that_differ_are_named(run, tmp_path):
    for name in "abc":
        write_h5(tmp_path / f"d/{name}.h5", {"x": counting(3, 4), "y": [1, 2, 3]})
    write_h5(tmp_path / "d/wide.h5", {"x": counting(3, 5, dtype="int8"), "y": [1, 2, 3]})
    write_h5(tmp_path / "d/notes.h5", {"z": [1]})
    (tmp_path / "d/cut.h5").write_bytes((tmp_path / "d/a.h5").read_bytes()[:1000])
    report = run("inspect", "d", "--json").json
    assert report["differences"] == [
        "d/notes.h5: has no x",
        "d/wide.h5: x has samples of shape (5,), not (4,)",
        "d/wide.h5: x has type int8, not float32",
        "d/notes.h5: has no y",
        "d/notes.h5: has z, unlike most",
    ]
    (problem,) = report["problems"]
    assert "cut.h5' is truncated" in problem
    with pytest.warns(cf.DataWarning, match="cut.h5"):
        ((x, y),), _ = pasted(run("inspect", "d").out)
    assert (x.shape, sorted(y)) == ((12, 5), sorted([1, 2, 3] * 4))


def test_the_call_pairs_training_keys_only(run, tmp_path):
    datasets = {"x_test": counting(6, 9), "y_test": counting(6), "classes": [b"cat", b"dog"]}
    write_h5(tmp_path / "a.h5", datasets | {"x_train": counting(6, 2), "y_train": counting(6) * 2})
    ((x, y),), _ = pasted(run("inspect", "a.h5").out)
    np.testing.assert_array_equal(x[:, 0], y)
    assert sorted(y) == [0, 2, 4, 6, 8, 10]
    (y,), _ = pasted(run("inspect", "a.h5", "--key", "/y_test").out)
    assert sorted(y) == [0, 1, 2, 3, 4, 5]


def test_episodes_are_one_key(run, tmp_path):
    names = ("obs/state", "actions", "rewards")
    episodes = {f"data/demo_{n}/{name}": counting(n + 1, 2) for n in range(3) for name in names}
    write_h5(tmp_path / "a.h5", episodes | {"mask/valid": [b"demo_0"]})
    entry = by_key(run("inspect", "a.h5", "--json"))["data/demo_*/obs/state"]
    assert (entry["datasets"], entry["samples"]) == (3, 6)
    (batch,), _ = pasted(run("inspect", "a.h5").out)
    assert {name: value.shape for name, value in batch.items()} == dict.fromkeys(names, (6, 2))
    (batch,), _ = pasted(run("inspect", "a.h5", "-k", "data/demo_2/actions", "--axis", "-1").out)
    assert batch.shape == (2, 3)


@pytest.mark.one_backend
def test_the_printed_call_suits_a_model_and_the_json_keeps_the_released_one(run, tmp_path):
    episodes = {f"data/demo_{n}/actions": np.full((n + 1, 2), n / 3) for n in range(3)}
    lists = {"mask/train": [b"demo_0", b"demo_2"], "mask/20_percent_train": [b"demo_0"]}
    write_h5(tmp_path / "a.h5", episodes | lists | {"mask/valid": [b"demo_1"]})
    out, report = run("inspect", "a.h5").out, run("inspect", "a.h5", "--json").json
    assert_same(opened_by(out), np.float32([[0, 0]] + [[2 / 3, 2 / 3]] * 3))
    assert out.endswith(report["program"])
    assert "the 4 samples of the groups that mask/train lists" in out
    released = 'dataset = cf.load_hdf5("a.h5", "data/demo_*/actions", batch_size=32, shuffle=True,'
    assert released in report["call"]
    write_h5(tmp_path / "b.h5", episodes | {"mask/train": [b"demo_0", b"gone"]})
    out = run("inspect", "b.h5").out
    assert (len(opened_by(out)), 'groups=["demo_0"]' in out, "lacks 1 of" in out) == (1, True, True)
    assert "pass frames=n" in out
    write_h5(tmp_path / "c.h5", episodes | {"mask/train": [b"demo_1", b"gone"]})
    out = run("inspect", "b.h5", "c.h5").out
    assert (len(opened_by(out)), "names 2 that are not there" in out) == (12, True)


@pytest.mark.one_backend
def test_only_float64_that_is_no_time_becomes_float32(run, tmp_path):
    write_h5(tmp_path / "a.h5", {"x": [[0.5, 1]], "timestamp": [1e9 + 1], "y": [2**40]})
    expected = {
        "x": np.float32([[0.5, 1]]),
        "timestamp": np.array([1e9 + 1]),
        "y": np.array([2**40]),
    }
    assert_same(opened_by(run("inspect", "a.h5").out), expected)


parts = st.sampled_from(["a", "a1", "a2", "a1b", "ab", "a*", *map(str, range(10))])


@hypothesis.given(st.lists(st.lists(parts, min_size=1, max_size=3).map("/".join), max_size=30))
@hypothesis.example([f"{n}/x" for n in (1, 2, "meta")])
@hypothesis.example([*map(str, range(10)), "labels"])
def test_a_folded_key_matches_exactly_its_own_names(names):
    folded = patterns.fold(names)
    for key in (key for name, key in folded.items() if key != name):
        matched = {name for name in names if PurePosixPath("/", name).match(f"/{key}")}
        assert matched == {name for name in names if folded[name] == key}


@pytest.mark.parametrize(
    ("names", "keys"),
    [
        (["1/x", "2/x", "meta/y"], ["*/x", "meta/y"]),
        ([f"{name}/x" for name in "abcdefgh"], ["*/x"]),
        ([f"image_{n}" for n in range(8)] + ["labels"], ["image_*", "labels"]),
        (["sen1", "sen2", "train/x", "test/x"], ["sen1", "sen2", "test/x", "train/x"]),
    ],
)
def test_what_is_folded(names, keys):
    assert sorted(set(patterns.fold(names).values())) == keys


def test_links_are_followed_and_loops_end(run, tmp_path):
    write_h5(tmp_path / "far.h5", {"inner/y": [7, 8]})
    with h5py.File(write_h5(tmp_path / "a.h5", {"z/x": counting(2, 3)}), "a") as file:
        file["alias"], file["z/loop"] = h5py.SoftLink("/z"), file["/"]
        file["y"] = h5py.ExternalLink("far.h5", "/inner/y")
        file["gone"] = h5py.ExternalLink("gone.h5", "/y")
        file["refs"] = np.array([file["z"].ref] * 2, h5py.ref_dtype)
    result = run("inspect", "a.h5", "--json")
    assert list(by_key(result)) == ["refs", "y", "z/x"]
    gone, refs = result.json["problems"]
    assert "a link to 'gone.h5:/y'" in gone
    assert refs == "refs cannot be loaded: no tensor holds references."
    ((_, y),), _ = pasted(run("inspect", "a.h5").out)
    assert sorted(y) == [7, 8]


@pytest.mark.parametrize(("widths", "shape"), [((6, 6), (2, 5, 6, 3)), ((6, 9), (2, 5, 9, 3))])
def test_encoded_images_are_decoded_by_the_call(run, tmp_path, widths, shape):
    images = [encoded_image(np.full((5, width, 3), 9, np.uint8)) for width in widths]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        write_byte_rows(file, "png", images)
    (batch,), _ = pasted(run("inspect", "a.h5").out)
    assert (batch.shape, batch.max()) == (shape, 9)
    write_examples(tmp_path / "a.tfrecord", [{"png": [each], "label": [1]} for each in images])
    (batch,), dataset = pasted(run("inspect", "a.tfrecord").out)
    assert (dataset.element_spec["png"].shape[-1], list(batch["label"])) == (3, [1, 1])


HOSTILE = "x\x1b[31m [bold]'\"\\\n\u202e); raise SystemExit #"


def test_text_from_files_stays_text(run, tmp_path):
    path = write_h5(tmp_path / f"{HOSTILE}.h5", {HOSTILE: [1, 2], b"caf\xe9": [3, 4]})
    with h5py.File(path, "a") as file:
        file.attrs[HOSTILE] = HOSTILE
    out = run("inspect", path).out
    assert all(char.isprintable() or char == "\n" for char in out)
    assert "[bold]" in out
    (batch,), _ = pasted(out)
    assert sorted(np.concatenate(batch)) == [1, 2, 3, 4]
    assert HOSTILE in by_key(run("inspect", path, "--json"))


texts = st.text(st.characters(exclude_categories=()), max_size=30)
values = st.recursive(
    texts | st.integers() | st.none(),
    lambda each: st.lists(each) | st.lists(each).map(tuple) | st.dictionaries(texts, each),
    max_leaves=12,
)


@pytest.mark.one_backend
@hypothesis.given(values)
def test_printed_python_gives_the_value_back(value):
    assert eval(calls.source(value)) == value


def test_a_tfrecord_schema_and_its_odd_files(run, tmp_path):
    examples = [{"id": [n], "words": [b"w"] * n, "steps": [[1, 2]] * 3} for n in (1, 2)]
    for name in "ab":
        write_examples(tmp_path / f"{name}.tfrecord", examples)
    write_examples(tmp_path / "c.tfrecord", [{"id": [3], "steps": [[1, 2]] * 3}], "GZIP")
    flip_byte(write_examples(tmp_path / "d.tfrecord", examples), 20)
    result = run("inspect", ".", "--json")
    assert {name: (k["dtype"], k["sample_shape"]) for name, k in by_key(result).items()} == {
        "id": ("int64", []),
        "steps": ("int64", [3, 2]),
        "words": ("bytes", [None]),
    }
    assert (result.json["records"], result.json["fast_path"]) == (5, False)
    assert result.json["differences"] == [
        "c.tfrecord: has compression GZIP, where others have compression none",
        "c.tfrecord: has no words, where others have words of string",
    ]
    assert "d.tfrecord', record 0" in result.json["problems"][0]
    with pytest.warns(cf.DataWarning, match="d.tfrecord"):
        (batch,), _ = pasted(run("inspect", ".").out)
    assert sorted(batch["id"]) == [1, 1, 2, 2, 2, 3]


def test_a_feature_that_changes_kind_is_left_out_of_the_call(run, tmp_path):
    write_examples(tmp_path / "a", [{"id": [1], "odd": [1]}, {"id": [2], "odd": [b"x"]}])
    out = run("inspect", "a").out
    assert "feature 'odd' is of kind bytes_list" in out
    assert list(pasted(out)[0][0]) == ["id"]


@needs_samples
@pytest.mark.parametrize(
    "path",
    [
        "hdf5/ml/robomimic_lift_low_dim.hdf5",
        "hdf5/matlab/array.mat",
        "hdf5/netcdf",
        "tfrecord/dmlab",
        "tfrecord/magenta",
    ],
)
def test_the_call_runs_on_public_files(run, path):
    assert pasted(run("inspect", SAMPLES / path).out)[0]


@pytest.mark.parametrize(
    ("names", "are_mixed"),
    [
        (["set_train.h5", "set_test.h5"], True),
        (["training/0.h5", "validation/0.h5"], True),
        (["train-0.h5", "train-1.h5", "latest.h5"], False),
    ],
)
def test_files_of_several_splits_get_a_note(run, tmp_path, names, are_mixed):
    for name in names:
        write_h5(tmp_path / "test" / name, {"x": [1]})
    assert ("several splits" in run("inspect", "test").out) == are_mixed


def test_a_file_that_may_be_one_sample_gets_a_note(run, tmp_path):
    write_h5(tmp_path / "a.h5", {"depth": counting(48, 64), "rgb": counting(3, 48, 64)})
    assert "pass --axis none" in run("inspect", "a.h5").out
    ((first, second),), _ = pasted(run("inspect", "a.h5", "--axis=none").out)
    assert (first.shape, second.shape) == ((1, 3, 48, 64), (1, 48, 64))


def test_convert_takes_the_same_samples_and_shares_the_doubts(run, tmp_path):
    datasets = {"data/b0": counting(3, 2), "data/b1": counting(1, 2, start=6)}
    write_h5(tmp_path / "a.h5", datasets | {HOSTILE: counting(2, 2)})
    (batch,), _ = pasted(run("inspect", "a.h5").out)
    assert sorted(batch.ravel()) == list(range(8))
    result = run("convert", "a.h5", "a.tfrecord")
    assert "4 records" in result.out
    assert "There may be more samples" in result.err
