"""Which stores a path leads to, and which arrays a key."""

import shutil

import numpy as np
import pytest
import zarr

import crossfeed as cf
from tests.loaders.zarr.stores import everything, write, write_group, zipped
from tests.support import assert_same, write_h5

pytestmark = pytest.mark.one_backend


def values_of(*arguments, **options):
    return everything(cf.open_zarr(*arguments, **options)).tolist()


def put(path, number, version=3):
    return write_group(path, {"x": [number]}, zarr_format=version)


def test_lists_globs_and_folders_of_stores(tmp_path):
    paths = [put(tmp_path / "run10.zarr", 10), put(tmp_path / "run2.zarr", 2, version=2)]
    zipped(put(tmp_path / "run3.zarr", 3), remove=True)
    zipped(paths[0])  # The same arrays.
    put(tmp_path / "sub [1]/no suffix", 20)
    put(tmp_path / ".hidden/a.zarr", -1)
    (tmp_path / "z.zarr").symlink_to(paths[1])
    (tmp_path / "notes.txt").write_text("")
    assert values_of(tmp_path, "x") == [2, 3, 10, 20]
    assert values_of(tmp_path / "run*.zarr", "x") == [2, 10]
    assert values_of(tmp_path / "**/*", "x") == [2, 3, 10, 20]
    assert values_of(paths, "x") == [10, 2]
    assert values_of([paths[0] / "x", f"file://{paths[1]}/x/.zarray"]) == [10, 2]


@pytest.mark.parametrize(
    ("add", "message"),
    [
        (lambda path: shutil.copytree(path, path.with_name("a copy.zarr")), "Left out"),
        (lambda path: shutil.copytree(path, path.with_name("a.zarr.bak")), "Left out"),
        (lambda path: shutil.copytree(path / "x", path.with_name("b.zarr") / "x"), r"b\.zarr"),
        (lambda path: path.with_name("b.zarr").symlink_to("gone"), r"b\.zarr"),
        (lambda path: path.with_name("b.zarr.tar.gz").write_bytes(b"1"), r"b\.zarr\.tar"),
        (lambda path: path.with_name("b.zarr.zip").write_bytes(b"PK\3\4"), r"b\.zarr\.zip"),
    ],
)
def test_what_may_be_doubled_or_lost_is_named(tmp_path, add, message):
    add(put(tmp_path / "a.zarr", 1))
    with pytest.warns(cf.DataWarning, match=message):
        assert values_of(tmp_path, "x") == [1]


def test_a_store_that_is_listed_twice(tmp_path):
    with pytest.warns(cf.DataWarning, match="more than once"):
        assert values_of([put(tmp_path / "a.zarr", 1), tmp_path], "x") == [1, 1]


def test_paths_that_hold_no_store(tmp_path):
    for path in tmp_path, tmp_path / "none", tmp_path / "*.zarr":
        with pytest.raises(FileNotFoundError, match="no Zarr store"):
            cf.open_zarr(path, "x")
    with pytest.raises(TypeError, match="open_arrays"):
        cf.open_zarr(zarr.open_group(), "x")
    with pytest.raises(cf.DataError, match="is no Zarr store"):
        cf.open_zarr(write_h5(tmp_path / "a.h5", {"x": [1]}), "x")


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_patterns_attributes_and_origins(tmp_path, version, packed):
    path = tmp_path / "a.zarr"
    write_group(path, {"e10/x": [3], "e2/x": [1, 2], "e2/y": [0]}, zarr_format=version)
    zarr.consolidate_metadata(path)  # It goes stale here.
    root = zarr.open_group(path, use_consolidated=False)
    root["e10/x"].append(np.array([4]))
    root["e2"].attrs["who"], root["e10"].attrs["who"] = "é", "b"
    key = "e*/x", cf.Attribute("e*", "who"), cf.Origin()
    values, who, origin = everything(cf.open_zarr(zipped(path) if packed else path, key))
    assert values.tolist() == [1, 2, 3, 4]
    assert who.tolist() == ["é".encode()] * 2 + [b"b"] * 2
    assert origin["dataset"].tolist() == [b"e2/x"] * 2 + [b"e10/x"] * 2


@pytest.mark.parametrize(
    ("store", "key", "message"),
    [
        ("", None, "is a group.*'g/x'"),
        ("", "g", "is a group.*'g/x'"),
        ("", "y", "has no dataset 'y'.*'g/x'"),
        ("", "g/x/c", "has no dataset"),
        ("", "zarr.json", "has no dataset"),
        ("g", "../g/x", "has no dataset"),
        ("g/x", "x", "is one array"),
    ],
)
def test_a_wrong_key_says_what_there_is(tmp_path, store, key, message):
    with pytest.raises(cf.DataError, match=message):
        cf.open_zarr(write_group(tmp_path / "a.zarr", {"g/x": [1]}) / store, key)


def test_arrays_without_groups_above_them(tmp_path):
    write(tmp_path / "d/raw/x", np.array([1, 2]))
    write(tmp_path / "d/y.zarr", np.array([3, 4]), zarr_format=2)
    found = everything(cf.open_zarr(tmp_path / "d", ("raw/x", "y.zarr")))
    assert_same(found, (np.array([1, 2]), np.array([3, 4])))


def test_an_array_whose_metadata_was_lost_is_not_passed_over(tmp_path):
    path = write_group(tmp_path / "a.zarr", {"a": [1], "b": [2]}, zarr_format=2)
    (path / "b/.zarray").unlink()
    with pytest.raises(cf.DataError, match=r"'b'.*has chunks, and no"):
        cf.open_zarr(path, "*")


def test_inputs_and_targets_are_not_joined_end_to_end(tmp_path):
    paths = [write(tmp_path / f"{name}.zarr", np.arange(2)) for name in ("images", "masks")]
    with pytest.raises(cf.DataError, match=r"\('images.zarr', 'masks.zarr'\)"):
        cf.open_zarr(tmp_path)
    assert len(cf.open_zarr(tmp_path, ("images.zarr", "masks.zarr"))) == 2
    assert len(cf.open_zarr(paths)) == 4


def test_a_folder_that_is_named_like_a_key_does_not_hide_the_stores(tmp_path):
    (put(tmp_path / "a.zarr", 1).parent / "x").mkdir()
    assert values_of(tmp_path, "x") == [1]


def test_arrays_of_unlike_names_are_joined_with_a_warning(tmp_path):
    paths = [write(tmp_path / name, np.arange(1, 4)) for name in ("u.zarr", "v.zarr")]
    with pytest.warns(cf.DataWarning, match="differ in more than a number"):
        assert len(cf.open_zarr(tmp_path)) == 6
    assert len(cf.open_zarr(paths)) == 6


def test_another_opener_names_open_zarr(tmp_path):
    with pytest.raises(FileNotFoundError, match="open_zarr"):
        cf.open_hdf5(write(tmp_path / "a", np.arange(1, 4), "x"), "x")
