"""Links and virtual datasets give each sample once."""

import pickle

import h5py
import numpy as np
import pytest

import crossfeed as cf
from tests.support import aged, write_h5

pytestmark = pytest.mark.one_backend


def values(paths, key):
    source = cf.open_hdf5(paths, key)
    return np.array(source.read(np.arange(len(source)))).tolist()


def write_parts(folder, key="x", suffix="h5"):
    return [write_h5(folder / f"p{n}.{suffix}", {key: [2 * n, 2 * n + 1]}) for n in range(2)]


def write_master(path, parts, key="x", rows=slice(None)):
    sources = [h5py.VirtualSource(part.name, key, (2,))[rows] for part in parts]
    size = sources[0].shape[0]
    layout = h5py.VirtualLayout((size * len(parts),), "i8")
    for number, source in enumerate(sources):
        layout[size * number : size * (number + 1)] = source
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("x", layout)
    return aged(path)


def test_links_to_groups_and_datasets(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"e/1/x": [1], "e/2/x": [2], "d/a": [3], "d/b": [4]})
    with h5py.File(path, "a") as file:
        file["e/0"], file["e/3"] = h5py.SoftLink("/e/2"), file["e/1"]
        file["d/c"], file["d/d"] = file["d/a"], h5py.SoftLink("/d/b")
    aged(path)
    for _ in ("indexed", "cached"):
        assert values(path, "e/*/x") == [1, 2]
        assert values(path, "d/*") == [3, 4]
    assert values(path, "e/0/x") == [2]


def test_groups_may_share_a_dataset(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"1/x": [1], "2/x": [2], "1/time": [7]})
    with h5py.File(path, "a") as file:
        file["2/time"] = file["1/time"]
    aged(path)
    assert values(path, ("*/x", "*/time")) == [[1, 2], [7, 7]]
    for _ in range(2):
        with pytest.warns(cf.DataWarning, match="'2' in .* repeats '1' in"):
            assert values(path, "*/time") == [7, 7]


@pytest.mark.parametrize(("key", "suffix"), [("x", "h5"), ("d", "h5"), ("x", "dat")])
def test_a_virtual_master_beside_its_parts(tmp_path, key, suffix):
    write_master(tmp_path / "all.h5", write_parts(tmp_path, key, suffix), key)
    for _ in ("indexed", "cached"):
        assert values(tmp_path, "x") == [0, 1, 2, 3]
    assert len(pickle.loads(pickle.dumps(cf.open_hdf5(tmp_path, "x")))) == 4


def test_a_linking_master_beside_its_parts(tmp_path):
    parts = write_parts(tmp_path, "g/x")
    with h5py.File(tmp_path / "all.h5", "w") as file:
        for part in parts:
            file[part.stem] = h5py.ExternalLink(part.name, "g")
    assert values(tmp_path, "*/x") == values(tmp_path / "all.h5", "*/x") == [0, 1, 2, 3]


def test_a_master_that_is_listed_with_its_parts(tmp_path):
    parts = write_parts(tmp_path)
    master = write_master(tmp_path / "all.h5", parts)
    with pytest.warns(cf.DataWarning, match="either a master file or its parts"):
        assert values([master, parts[0]], "x") == [0, 1, 2, 3, 0, 1]


def test_views_of_parts(tmp_path):
    parts = write_parts(tmp_path)
    views = [write_master(tmp_path / f"{n}.h5", parts, rows=slice(n, n + 1)) for n in range(2)]
    assert values(views, "x") == [0, 2, 1, 3]
    assert values(tmp_path, "x") == [0, 1, 2, 3]


def test_files_may_share_a_calibration(tmp_path):
    write_h5(tmp_path / "a.h5", {"x": [0], "gain": 5})
    with h5py.File(write_h5(tmp_path / "b.h5", {"x": [1]}), "a") as file:
        file["gain"] = h5py.ExternalLink("a.h5", "gain")
    assert values(tmp_path, ("x", "gain")) == [[0, 1], [5, 5]]


def test_a_file_that_lends_a_dataset_still_needs_every_key(tmp_path):
    write_h5(tmp_path / "a.h5", {"x": [0], "gain": 5})
    with h5py.File(write_h5(tmp_path / "b.h5", {"x": [1], "y": [1]}), "a") as file:
        file["gain"] = h5py.ExternalLink("a.h5", "gain")
    with pytest.raises(cf.DataError, match="has no dataset 'y'"):
        cf.open_hdf5(tmp_path, ("x", "y", "gain"))


def test_a_virtual_dataset_beside_its_sources_in_one_file(tmp_path):
    with h5py.File(write_h5(tmp_path / "a.h5", {"part": [1, 2]}), "a") as file:
        layout = h5py.VirtualLayout((2,), "i8")
        layout[:] = h5py.VirtualSource(".", "part", (2,))
        file.create_virtual_dataset("all", layout)
    with pytest.warns(cf.DataWarning, match="narrow the key"):
        assert values(tmp_path, "*") == [1, 2, 1, 2]
