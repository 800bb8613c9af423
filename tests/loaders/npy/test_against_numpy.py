"""Every way to store an array gives NumPy's values, and the batches that HDF5 gives."""

import pickle

import numpy as np
import pytest

import crossfeed as cf
from crossfeed.loaders.arrays.compiled import loop
from crossfeed.loaders.arrays.storage import contiguous
from tests.support import assert_same, counting, write_h5


class Slices:
    """Takes nothing but slices."""

    def __init__(self, values):
        self._values, self.shape = values, values.shape

    def __getitem__(self, index):
        assert all(type(each) is slice for each in (index if type(index) is tuple else [index]))
        return self._values[index]


def _saved(save):
    def opened(folder, values, key, **options):
        save(folder / "a.npz", x=values)
        return cf.open_npy(folder / "a.npz", key, **options)

    return opened


def _npy(folder, values, key, **options):
    np.save(folder / "x.npy", values)
    return cf.open_npy(folder / "x.npy", key, **options)


def _raw(folder, values, key, **options):
    values.astype(values.dtype.newbyteorder("<")).tofile(folder / "x.bin")
    raw = cf.RawArray(values.dtype.name, values.shape[1:])
    return cf.open_npy(folder / "x.bin", key, raw=raw, **options)


def _in_memory(view):
    return lambda _, values, key, **options: cf.open_arrays({"x": view(values)}, key, **options)


WAYS = {
    "npy": _npy,
    "stored": _saved(np.savez),
    "compressed": _saved(np.savez_compressed),
    "raw": _raw,
    "memory": _in_memory(np.asarray),
    "strided": _in_memory(lambda values: np.repeat(values, 2, -1)[..., 1::2]),
    "backwards": _in_memory(lambda values: values[::-1].copy()[::-1]),
    "sliceable": _in_memory(Slices),
}
every_way = pytest.mark.parametrize("way", WAYS)


def random_case(rng):
    """Returns an array, the options of a field, and its samples as NumPy cuts them."""
    shape = rng.integers(2, 7, rng.integers(1, 5))
    dtype = rng.choice(["u1", "<i2", ">i2", ">u4", "<i8", "<f2", ">f4", "<f8", ">c8", "?"])
    values = np.asarray(rng.integers(0, 100, shape).astype(dtype), order=rng.choice(["C", "F"]))
    axis, select, chosen = int(rng.integers(len(shape))), {}, values
    for other in reversed(range(len(shape))):
        if other != axis and rng.random() < 0.5:
            options = [-1, slice(1, None), slice(None, None, 2), slice(None, None, -1), [1, 0, 1]]
            select[other] = options[rng.integers(len(options))]
            chosen = chosen[(slice(None),) * other + (select[other],)]
    dropped = sum(other < axis and each == -1 for other, each in select.items())
    samples = np.moveaxis(chosen, axis - dropped, 0).astype(values.dtype.newbyteorder("="))
    frames = int(rng.integers(1, len(samples) + 1)) if rng.random() < 0.5 else None
    if frames:
        samples = np.stack([samples[n : n + frames] for n in range(len(samples) - frames + 1)])
    return values, {"axis": axis, "select": select, "frames": frames, "shift": 1}, samples


@pytest.mark.one_backend
@every_way
@pytest.mark.parametrize("compiled", [True, False])
def test_random_cuts(tmp_path, monkeypatch, way, compiled):
    monkeypatch.setattr(loop, "is_on", loop.is_on and compiled)
    rng = np.random.default_rng(compiled)
    for _ in range(40):
        values, options, samples = random_case(rng)
        source = WAYS[way](tmp_path, values, "x", **options)
        ids = rng.integers(0, len(samples), 5)
        assert len(source) == len(samples)
        assert_same(source.read(ids), samples[ids])


@pytest.mark.one_backend
@pytest.mark.parametrize("cache_bytes", [0, 2**30])
@pytest.mark.parametrize("select", [{}, {1: [40, 3, 3]}, {1: slice(5, None, 9), 2: 1}])
def test_large_fortran_arrays_without_the_loop(tmp_path, monkeypatch, cache_bytes, select):
    monkeypatch.setattr(loop, "is_on", False)
    monkeypatch.setattr(contiguous, "_SCRATCH_BYTES", 5000)
    values = np.asfortranarray(counting(2000, 50, 2, dtype=">i4"))
    source = _npy(tmp_path, values, None, select=select, limits=cf.Limits(cache_bytes=cache_bytes))
    expected = values[:, select.get(1, slice(None))][:, :, select.get(2, slice(None))]
    assert_same(source.read([1999, 0, 1, 700]), expected[[1999, 0, 1, 700]].astype("i4"))


@pytest.mark.one_backend
@pytest.mark.skipif(not loop.is_on, reason="the loop is not built")
@pytest.mark.parametrize("way", ["npy", "stored", "compressed", "raw", "memory", "strided"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_the_loop_does_the_reading(tmp_path, monkeypatch, way, order):
    values = np.asarray(counting(9, 4, 3, dtype=">u2"), order=order)
    source = WAYS[way](tmp_path, values, "x", frames=2, shift=1, dtype="float32")
    monkeypatch.setattr("crossfeed.loaders.arrays.storage.gather.Gatherer.read", None)
    assert_same(source.read([5, 0]), values[[[5, 6], [0, 1]]].astype("float32"))


@every_way
@pytest.mark.parametrize("shuffle", [True, "lazy"])
def test_seeded_batches_are_those_of_hdf5_and_resume(tmp_path, way, shuffle):
    values, options = counting(41, 3, 2, dtype="int16"), {"frames": 3, "shift": 2}
    order = {"batch_size": 4, "shuffle": shuffle, "seed": 5, "num_shards": 2, "shard_index": 1}
    hdf5 = cf.open_hdf5(write_h5(tmp_path / "a.h5", {"x": values}), "x", **options)
    expected = list(cf.Batches(hdf5, "numpy", **order))
    source = WAYS[way](tmp_path, values, "x", **options)
    with cf.Batches(source, "numpy", **order) as batches:
        first, state = next(iter(batches)), batches.state_dict()
    with cf.Batches(pickle.loads(pickle.dumps(source)), "numpy", **order) as resumed:
        resumed.load_state_dict(state)
        assert_same([first, *resumed], expected)
    parts = zip(*(each.split([0.7, 0.3], by="time") for each in (source, hdf5)), strict=True)
    for ours, theirs in parts:
        assert_same(ours.read(slice(None)), theirs.read(slice(None)))


@pytest.mark.one_backend
@every_way
@pytest.mark.parametrize("order", ["C", "F"])
def test_edges_and_patches_are_those_of_hdf5(tmp_path, way, order):
    values = np.asarray(counting(7, 6, 5) * (counting(7, 6, 5) % 11 > 8), ">i2", order)
    path = write_h5(tmp_path / "a.h5", {"x": values})
    for options in (
        {"frames": 3, "edges": ("fill", "repeat"), "axis": 1},
        {"axis": None, "patches": cf.Patches((4, 4, 3), stride=3, halo=1)},
        {"patches": cf.Patches((3, 2), count=4, foreground=("x", 0.7), seed=0)},
    ):
        expected = cf.open_hdf5(path, "x", **options).read(slice(None))
        assert_same(WAYS[way](tmp_path, values, "x", **options).read(slice(None)), expected)


@pytest.mark.one_backend
@pytest.mark.parametrize("way", [way for way in WAYS if way != "raw"])
@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_structured_types_text_and_times(tmp_path, way):
    inner = [("t", ">M8[s]"), ("b", "S2")]
    members = [("n", "u1"), ("xy", ">f4", (2,)), ("名", ">U3"), ("in", inner)]
    values = np.zeros(4, np.dtype(members, align=True))
    values[2] = 7, [1, 2], "é😀", ("1970-01-02", b"ab")
    expected = {
        "n": np.uint8([7]),
        "xy": np.float32([[1, 2]]),
        "名": np.array(["é😀".encode()], object),
        "in": {"t": np.int64([86400]), "b": np.array([b"ab"], object)},
    }
    assert_same(WAYS[way](tmp_path, values, "x").read([2]), expected)
    assert_same(WAYS[way](tmp_path, values["名"], "x").read([2]), expected["名"])
    assert_same(WAYS[way](tmp_path, values["in"]["t"], "x").read([2]), expected["in"]["t"])
