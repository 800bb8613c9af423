"""Each mistake gets its own error when the loader is built."""

import gzip

import h5py
import numpy as np
import pytest

import crossfeed as cf
from tests.support import counting, write_h5

pytestmark = pytest.mark.one_backend


@pytest.fixture
def path(tmp_path):
    return write_h5(tmp_path / "a.h5", {"x": counting(6, 40, 40), "g/y": counting(5)})


def test_missing_paths(tmp_path):
    for missing in (tmp_path / "b.h5", f"{tmp_path}/*.h5"):
        with pytest.raises(FileNotFoundError, match="does not exist"):
            cf.load_hdf5(missing, "x")
    with pytest.raises(FileNotFoundError, match=r"no files ending in \.h5"):
        cf.load_hdf5(tmp_path, "x")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"a,b\n1,2\n", "some other format"),
        (b"CDF\1" + bytes(60), "nccopy"),
        (b"MATLAB 5.0 MAT-file", "-v7.3"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (gzip.compress(b"x", mtime=0), "gzip"),
    ],
    ids=range(6),
)
def test_a_file_that_is_not_hdf5(tmp_path, content, cause):
    (tmp_path / "b.h5").write_bytes(content)
    with pytest.raises(cf.DataError, match=rf"b\.h5' is not an HDF5 file.*{cause}"):
        cf.load_hdf5(tmp_path, "x")


@pytest.mark.parametrize("kept", [9, 100, 20000])
def test_a_truncated_file(path, kept):
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(cf.DataError, match=r"a\.h5' is (truncated|damaged)"):
        cf.load_hdf5(path, "x")


@pytest.mark.parametrize("key", ["g", "/g/", "g*"])
def test_a_key_that_names_a_group_lists_what_is_in_it(path, key):
    with pytest.raises(cf.DataError, match=r"is a group, not a dataset.* are: 'g.?/y'\."):
        cf.open_hdf5(path, key)


@pytest.mark.parametrize("key", ["z", "x/y", "h/*"])
def test_a_wrong_key_lists_those_present(path, key):
    with pytest.raises(cf.DataError, match="Its datasets are: 'g/y', 'x'"):
        cf.load_hdf5(path, key)


def test_names_from_the_file_stay_text(tmp_path):
    write_h5(tmp_path / "\x1b[2J.h5", {"\x1b[31m\nred": [1]})
    with pytest.raises(cf.DataError) as caught:
        cf.load_hdf5(tmp_path, "x")
    assert str(caught.value).isprintable()


def test_every_offender_is_reported_at_once(path):
    write_h5(path.with_name("b.h5"), {"other": [1]})
    path.with_name("c.h5").write_text("text")
    with pytest.raises(cf.DataError, match=r"(?s)2 files cannot be loaded.*b\.h5.*c\.h5"):
        cf.load_hdf5(path.parent, "x")


def test_unequal_lengths_and_shapes(path):
    with pytest.raises(cf.DataError, match=r"unequal lengths.*'x' has 6, 'g/y' has 5"):
        cf.load_hdf5(path, ("x", "g/y"))
    write_h5(path.with_name("b.h5"), {"x": counting(6, 40, 41)})
    with pytest.raises(cf.DataError, match=r"a\.h5' has \(40, 40\).*b\.h5' has \(40, 41\)"):
        cf.load_hdf5(path.parent, "x")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"axis": 3}, "no axis 3"),
        ({"select": {1: 40}}, "axis 1 has no index 40"),
        ({"select": {-3: 0}}, "must differ"),
        ({"frames": 7}, "no samples"),
        ({"decode": True}, "not encoded images"),
    ],
)
def test_options_that_the_data_does_not_fit(path, options, message):
    with pytest.raises(cf.DataError, match=message):
        cf.load_hdf5(path, "x", **options)


def test_datasets_without_values(tmp_path):
    write_h5(tmp_path / "a.h5", {"null": h5py.Empty("f4"), "none": np.zeros((0, 3))})
    for key, message in (("null", "null dataspace"), ("none", "'none' is empty")):
        with pytest.raises(cf.DataError, match=message):
            cf.load_hdf5(tmp_path, key)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("batch_size", 0),
        ("batch_size", 2.0),
        ("drop_remainder", "no"),
        ("shuffle", "yes"),
        ("shuffle", 1000),
        ("seed", -1),
        ("num_shards", 0),
        ("shard_index", 1),
        ("frames", 0),
        ("stride", 0),
        ("shift", 0),
        ("channels", 3),
        ("decode", "rgb"),
        ("iterate", 1),
        ("select", [0]),
        ("dtype", str),
        ("decode", "jpeg"),
        ("short", "pad"),
        ("shapes", "any"),
        ("skip_damaged", "records"),
        ("file_filter", "*.h5"),
        ("limits", 5),
        ("remote", {}),
        ("key", 3),
        ("key", ()),
        ("paths", []),
    ],
)
def test_a_bad_argument_is_named(path, name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        cf.load_hdf5(**{"paths": path, "key": "x", name: value})
