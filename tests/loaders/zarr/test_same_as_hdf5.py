"""The same arrays give the same batches as in HDF5, and keep the promises of any source."""

import multiprocessing
import pickle
import shutil

import numpy as np
import pytest
import zarr

import crossfeed as cf
from tests.loaders.zarr.stores import NO_CACHE, everything, flip, write, write_group, zipped
from tests.support import assert_same, batches, counting, write_h5

PARTS = counting(13, 4, 6, start=1), counting(9, 4, 6, start=1000)
ORDER = {"batch_size": 3, "shuffle": True, "seed": 5}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("same")
    for number, values in enumerate(PARTS):
        write_h5(folder / f"h5/{number}.h5", {"x": values}, chunks=(2, 4, 3))
        options = {"zarr_format": 2, "order": "F"} if number else {"shards": (4, 4, 6)}
        write(folder / f"zarr/{number}.zarr", values, "x", chunks=(2, 4, 3), **options)
    return folder


def one_pass(source, **order):
    with cf.Batches(source, "numpy", **ORDER | order) as loader:
        return list(loader)


@pytest.mark.parametrize(
    ("options", "order"),
    [
        ({}, {}),
        ({}, {"shuffle": "lazy", "num_shards": 2, "shard_index": 1}),
        ({"limits": cf.Limits(cache_bytes=1200)}, {"shuffle": "blocks"}),
        (
            {"frames": 3, "shift": 1, "select": {2: [5, 0]}, "dtype": "float64"},
            {"shuffle": "blocks"},
        ),
        ({"frames": 4, "edges": "repeat", "join": True}, {}),
        ({"axis": None, "patches": cf.Patches((3, 2, 4), count=5, foreground=("x", 0.5))}, {}),
        ({"axis": 1, "iterate": [0], "limits": NO_CACHE}, {}),
    ],
)
def test_the_same_seeded_batches(folder, options, order):
    expected = one_pass(cf.open_hdf5(folder / "h5", "x", **options), **order)
    assert_same(one_pass(cf.open_zarr(folder / "zarr", "x", **options), **order), expected)


def test_a_state_follows_a_store_that_moves_and_no_other(tmp_path):
    def loader(path):
        return cf.Batches(cf.open_zarr(path, "x"), "numpy", **ORDER)

    path = write_group(tmp_path / "a.zarr", {"x": PARTS[0]})
    expected = one_pass(cf.open_zarr(path, "x"))
    with loader(path) as first:
        next(iterator := iter(first))
        state = first.state_dict()
        del iterator
    moved = shutil.copytree(path, tmp_path / "elsewhere/b.zarr")
    write(moved, np.arange(3), "predictions")
    for other in moved, zipped(path):
        with loader(other) as resumed:
            resumed.load_state_dict(state)
            assert_same(list(resumed), expected[1:])
    other = write_group(tmp_path / "c.zarr", {"x": PARTS[0] + 1})
    with loader(other) as resumed, pytest.raises(ValueError, match="data"):
        resumed.load_state_dict(state)


def test_a_step_cache_is_not_served_after_one_chunk_changes(tmp_path):
    def cached():
        dataset = cf.open_zarr(tmp_path / "a.zarr").dataset(batch_size=40)
        return batches(cf.steps.cache(dataset, tmp_path / "cache"))[0]

    values = counting(30, start=1)
    write(tmp_path / "a.zarr", values)
    assert_same(cached(), values)
    zarr.open_array(tmp_path / "a.zarr", mode="r+")[1] = values[1] = -1
    assert_same(cached(), values)


@pytest.mark.one_backend
def test_a_stored_foreground_is_not_served_after_one_chunk_changes(tmp_path, monkeypatch):
    def centres():
        patches = cf.Patches((1, 1, 1), count=3, foreground=("/", 1), seed=0)
        source = cf.open_zarr(path, axis=None, patches=patches, missing_chunks="fill")
        return everything(source).ravel().tolist()

    monkeypatch.setattr("crossfeed.loaders.files.base._SETTLED_NS", 0)
    labels = np.zeros((64, 64, 64), "uint8")
    labels[3, 4, 5] = 1
    path = write(tmp_path / "a.zarr", labels, chunks=(32, 64, 64))
    assert centres() == centres() == [1, 1, 1]
    zarr.open_array(path, mode="r+")[3, 4, 5:7] = 0, 2
    assert centres() == [2, 2, 2]


def test_damaged_samples_can_be_skipped(tmp_path):
    path = write(tmp_path / "a.zarr", counting(4, start=1), compressors={"name": "crc32c"})
    flip(path / "c/2", 0)
    with pytest.warns(cf.DataWarning, match="Skipped sample 2.*crc32c"):
        found = one_pass(cf.open_zarr(path, skip_damaged=True), shuffle=False)
    assert np.concatenate(found).tolist() == [1, 2, 4]


@pytest.mark.one_backend
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_source_is_pickled_and_forked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bz2 = {"name": "numcodecs.bz2", "configuration": {}}  # It needs zarr-python's own thread.
    write(tmp_path / "a.zarr", PARTS[0][:3], compressors=bz2)
    source = cf.open_zarr("*.zarr")
    assert_same(source[0], PARTS[0][0])
    write(tmp_path / "b.zarr", PARTS[1][:1])
    monkeypatch.chdir("/")
    assert_same(everything(pickle.loads(pickle.dumps(source))), PARTS[0][:3])
    fork = multiprocessing.get_context("fork")
    child = fork.Process(target=lambda: assert_same(everything(source), PARTS[0][:3]))
    child.start()
    child.join()
    assert child.exitcode == 0
