"""The commands never replace what they read, and leave no old data among the new."""

import json
import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import tensorflow as tf

from tests.support import counting, write_h5

VALUES = counting(4, 8, 8)


def contents(folder="."):
    return {str(path): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def refer(how, path, target):
    """Makes a file whose "x" has the values of the target's."""
    with h5py.File(path, "w") as file:
        if how == "link":
            file["x"] = h5py.ExternalLink(target, "x")
        elif how == "group":
            file["g"], file["x"] = h5py.ExternalLink(target, "/"), h5py.SoftLink("/g/x")
        elif how == "virtual":
            layout = h5py.VirtualLayout(VALUES.shape, VALUES.dtype)
            layout[:] = h5py.VirtualSource(target, "x", VALUES.shape)
            file.create_virtual_dataset("x", layout)
        else:
            VALUES.tofile(Path(path).with_name(target))
            pieces = [(target, 0, VALUES.nbytes)]
            file.create_dataset("x", VALUES.shape, VALUES.dtype, external=pieces)


def read(path):
    with h5py.File(path) as file:
        return file["x"][()]


@pytest.mark.one_backend
@pytest.mark.parametrize("first", ["link", "group", "virtual"])
@pytest.mark.parametrize("second", ["link", "virtual", "storage"])
def test_no_file_of_a_chain_is_replaced(run, refusal, first, second):
    write_h5(Path("d/end.png"), {"x": VALUES})
    refer(second, "d/middle.png", "end.png")
    refer(first, "d/start.h5", "middle.png")
    os.symlink("d", "alias")
    os.symlink("d/start.h5", "start.h5")
    before = contents()
    for source, target in [("d/start.h5", "alias/end.png"), ("start.h5", "d/middle.png")]:
        for to in ("hdf5", "tfrecord"):
            assert "only ever read" in refusal("convert", source, target, "--to", to, "--overwrite")
        assert "only ever read" in refusal("preview", source, "-o", target)
    assert contents() == before


@pytest.mark.one_backend
def test_the_search_path_of_links_is_followed(refusal, monkeypatch):
    write_h5(Path("far/t.h5"), {"x": VALUES})
    refer("link", "m.h5", "t.h5")
    monkeypatch.setenv("HDF5_EXT_PREFIX", os.path.abspath("far"))
    assert "only ever read" in refusal("convert", "m.h5", "far/t.h5", "--overwrite")


@pytest.mark.one_backend
@pytest.mark.parametrize("source", ["d/m.h5", "alias.h5"])
def test_a_namesake_of_a_linked_file_is_replaced(run, source):
    write_h5(Path("d/t.h5"), {"x": VALUES})
    write_h5(Path("out/t.h5"), {"x": [0]})
    refer("link", "d/m.h5", "t.h5")
    os.symlink("d/m.h5", "alias.h5")
    assert run("convert", source, "out/t.h5", "--overwrite").err == ""
    np.testing.assert_array_equal(read("out/t.h5"), VALUES)


@pytest.mark.one_backend
def test_a_hard_link_to_the_source_is_replaced_without_harm(run, refusal):
    before = write_h5(Path("a.h5"), {"x": VALUES}, chunks=True).read_bytes()
    os.link("a.h5", "b.h5")
    assert "only ever read" in refusal("convert", "a.h5", "./a.h5", "--overwrite")
    assert run("convert", "a.h5", "b.h5", "--overwrite").err == ""
    assert Path("a.h5").read_bytes() == before
    np.testing.assert_array_equal(read("b.h5"), VALUES)


@pytest.mark.one_backend
def test_links_lead_to_the_new_copy_where_a_symlink_was(run):
    write_h5(Path("src/t.h5"), {"x": VALUES})
    refer("link", "src/m.h5", "t.h5")
    os.mkdir("dst")
    os.symlink(write_h5(Path("old.h5"), {"x": [0]}).absolute(), "dst/t.h5")
    assert "keeps the old data" in run("convert", "src", "dst", "--overwrite").err
    np.testing.assert_array_equal(read("dst/m.h5"), VALUES)


@pytest.fixture
def mirrored(run):
    """`dst` holds copies of two files, of which `src` has lost one."""
    for name in ("a.h5", "sub/b.h5"):
        write_h5(Path("src", name), {"x": VALUES})
    run("convert", "src", "dst")
    os.remove("src/sub/b.h5")


@pytest.mark.one_backend
def test_copies_of_removed_files_are_removed(run, mirrored):
    Path("dst/notes.txt").write_text("mine")
    os.chmod("dst/a.h5", 0o600)
    result = run("convert", os.path.abspath("src"), "dst/", "--overwrite")
    assert (result.err, sorted(contents("dst"))) == ("", ["dst/a.h5", "dst/notes.txt"])
    assert "Removed from an earlier conversion: dst/sub/b.h5" in result.out
    assert os.stat("dst/a.h5").st_mode & 0o777 == 0o600


@pytest.mark.one_backend
@pytest.mark.parametrize("source", ["src/a.h5", "src/*.h5"])
def test_part_of_a_folder_removes_nothing(run, mirrored, source):
    assert run("convert", source, "dst", "--overwrite").err == ""
    assert sorted(contents("dst")) == ["dst/a.h5", "dst/sub/b.h5"]


@pytest.mark.one_backend
def test_other_files_stay_with_one_warning(run, mirrored):
    write_h5(Path("other/c.h5"), {"x": VALUES})
    assert run("convert", "other", "dst").err == ""
    write_h5(Path("dst/mine.h5"), {"x": VALUES})
    shutil.move("dst/sub/b.h5", "dst/kept.h5")
    (line,) = run("convert", "src", "dst", "--overwrite").err.splitlines()
    assert "other HDF5 files: 'dst/c.h5', 'dst/kept.h5', 'dst/mine.h5'" in line
    assert len(contents("dst")) == 4


@pytest.mark.one_backend
def test_a_copy_of_unknown_origin_is_not_removed(refusal, mirrored):
    with h5py.File("dst/sub/b.h5", "a") as file:
        file.attrs["__crossfeed__"] = json.dumps({"from": "hdf5", "version": 1})
    before = contents()
    assert "came from: 'dst/sub/b.h5'" in refusal("convert", "src", "dst", "--overwrite")
    assert contents() == before


@pytest.mark.one_backend
def test_a_stale_copy_that_is_being_read_is_not_removed(refusal, mirrored):
    refer("virtual", "src/v.h5", "../dst/sub/b.h5")
    assert "only ever read" in refusal("convert", "src", "dst", "--overwrite")
    np.testing.assert_array_equal(read("src/v.h5"), VALUES)


def test_shards_of_another_count_are_removed(run):
    write_h5(Path("a.h5"), {"x": VALUES})
    run("convert", "a.h5", "out/b.tfrecord.gz", "--num-shards=3")
    result = run("convert", "a.h5", "out/b.tfrecord.gz", "--overwrite", "--compression=none")
    assert "named like a gzip file" in result.err
    assert os.listdir("out") == ["b.tfrecord.gz"]
    assert len(list(tf.data.TFRecordDataset("out/b.tfrecord.gz"))) == len(VALUES)


@pytest.mark.one_backend
def test_a_glob_points_out_copies_of_removed_files(run):
    for name in ("a.h5", "b.h5"):
        write_h5(Path("src", name), {"x": VALUES})
    run("convert", "src/*.h5", "dst/")
    os.remove("src/b.h5")
    assert "none for: 'dst/b.h5'" in run("convert", "src/*.h5", "dst/", "--overwrite").err
    assert len(contents("dst")) == 2


@pytest.mark.one_backend
def test_a_master_that_is_copied_with_its_parts_is_pointed_out(run):
    write_h5(Path("src/t.h5"), {"x": VALUES})
    refer("virtual", "src/m.h5", "t.h5")
    assert "gives them twice" in run("convert", "src", "dst").err
    assert run("convert", "src/m.h5", "whole.h5").err == ""
