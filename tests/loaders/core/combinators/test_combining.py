"""Subsets, zips, concatenations and whole fields, over every kind of leaf."""

import pickle

import h5py
import numpy as np
import pytest

import crossfeed as cf
from crossfeed.loaders.arrays.storage.gather import Gatherer
from tests.adapters.test_ways_agree import exactly
from tests.sources import COUNT, SOURCES, write_files
from tests.support import aged, assert_same, counting, joined, needs, write_h5

pytestmark = pytest.mark.filterwarnings("ignore:Skipped sample")
SOUND = [name for name in SOURCES if name != "damaged"]
OF_ARRAYS = [name for name in SOUND if name != "sparse records"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("combining"))


@pytest.mark.one_backend
@pytest.mark.parametrize("name", SOUND)
def test_a_subset_of_any_source(folder, name):
    source = SOURCES[name](folder)
    mask = np.arange(len(source)) % 3 == 0
    for chosen in ([4, -1, 4, 0], mask, slice(7, 1, -2), range(2, 6), np.uint8([3])):
        subset, expected = source.subset(chosen), np.arange(len(source))[chosen]
        assert exactly(subset.read(slice(None))) == exactly(source.read(expected))
        assert exactly(subset[-1]) == exactly(source[expected[-1]])
    assert exactly(pickle.loads(pickle.dumps(subset))[0]) == exactly(source[3])


@pytest.mark.one_backend
@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("name", OF_ARRAYS)
def test_joining_any_source(folder, name):
    source, picks = SOURCES[name](folder), [7, 0, 8, 3, 5]
    halves = cf.Source.concatenate([source.subset(slice(4)), source.subset(slice(4, None))])
    assert exactly(halves.read(picks)) == exactly(source.read(picks))
    assert exactly(halves.read([])) == exactly(source.read([]))
    zipped = cf.Source.zip({"b": source, "a": [cf.as_source(range(len(source)))]})
    assert exactly(zipped.read(picks)) == exactly(
        {"b": source.read(picks), "a": (np.array(picks),)}
    )
    assert exactly(zipped[3]["b"]) == exactly(source[3])
    assert exactly(zipped.values("b")) == exactly(source.read(slice(None)))


def test_a_subset_of_sparse_records_runs_in_a_graph_too(folder):
    source = SOURCES["sparse records"](folder)
    (batch,) = cf.Loader(source.subset([5, 2]).dataset(batch_size=2), "numpy")
    assert exactly(batch) == exactly(source.read([5, 2]))
    with pytest.raises(ValueError, match=r"'row' is sparse.*RaggedFeature"):
        source.map(dict)


def test_skipped_samples_leave_the_others_in_order(folder):
    damaged = SOURCES["damaged"](folder)
    sound = [n for n in range(COUNT) if n // 2 not in (1, 7)]
    both = cf.Source.concatenate([damaged, damaged.subset([20, 3, 0])])
    assert both.read([23, 1, 24, 2, 4, 25])[0].tolist() == [20, 1, 4, 0]
    doubled = damaged.subset(slice(2, None)).map(lambda pair: 2 * pair[0])
    assert np.concatenate(list(cf.Batches(doubled, "numpy", batch_size=4))).tolist() == [
        2 * n for n in sound[2:]
    ]
    with pytest.raises(cf.DataError, match="would not line up"):
        damaged.values(0)


@pytest.mark.one_backend
def test_values_reads_that_field_alone(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"x": counting(9, 4), "y": np.arange(9)}, fletcher32=True)
    with h5py.File(path) as file:
        offset = file["x"].id.get_chunk_info(0).byte_offset
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(b"1234")
    source = cf.open_hdf5(aged(path), ("x", "y"))
    for derived in (
        source,
        source.rescale((0, 99)).standardize((0, 1)),
        cf.Source.concatenate([source.subset([0, 1]), source.subset(slice(2, None))]),
        cf.Source.zip((source, cf.open_hdf5(path, "y"))),
    ):
        assert_same(derived.values(1), np.arange(9))
        with pytest.raises(cf.DataError, match="'x'"):
            derived.values(0)
    assert_same(source.rescale((0, 8), fields=1).values(1), np.arange(9, dtype="float32") / 8)


@pytest.mark.parametrize(
    "derive",
    [
        lambda s: s.split([0.8, 0.2])[0],
        lambda s: s.subset(np.random.default_rng(0).permutation(len(s))),
        lambda s: cf.Source.concatenate(
            [s.subset(slice(200, None)), s.subset(slice(199, None, -1))]
        ),
        lambda s: cf.Source.zip((cf.as_source(range(len(s))), s)).map(lambda pair: pair[1]),
        lambda s: s.subset(slice(None, None, -1)).subset(np.arange(1, 400)[::-1]),
    ],
)
def test_blocks_work_through_combinators(tmp_path, decoded, monkeypatch, derive):
    monkeypatch.setattr("crossfeed.loaders.core.plan._GROUP_SAMPLES", 8)
    values = np.arange(400).repeat(256).reshape(400, 256)
    path = write_h5(tmp_path / "a.h5", {"x": values}, chunks=(10, 256), compression="gzip")
    limits = cf.Limits(cache_bytes=10 * values[:10].nbytes, threads=1)
    source = derive(cf.open_hdf5(path, "x", limits=limits))
    expected = sorted(source.values()[:, 0])
    decoded.clear()
    found = [row[0] for row in cf.Batches(source, "numpy", shuffle="blocks", seed=0)]
    assert sorted(found) == expected != found
    assert len(decoded) <= 44  # There are 40 chunks.


@pytest.mark.parametrize(
    "derive",
    [
        lambda s: s.split([0.5, 0.5])[0].balanced(1),
        lambda s: cf.Source.mixture([s, s.subset([1, 2])], [1, 1]),
        lambda s: cf.Source.zip((cf.Source.concatenate([s, s]),)).map(lambda one: one[0]),
    ],
)
def test_reads_stay_in_the_compiled_loop(tmp_path, monkeypatch, derive):
    path = write_h5(tmp_path / "a.h5", {"x": counting(20, 3, dtype="u1"), "y": np.arange(20) % 2})
    monkeypatch.setattr(Gatherer, "read", lambda *_: pytest.fail("NumPy had to read."))
    source = derive(cf.open_hdf5(path, ("x", "y")).rescale((0, 64)))
    x, y = joined(cf.Loader(source.dataset(batch_size=5, shuffle=True)))
    np.testing.assert_array_equal(x[:, 0] * 64 // 3 % 2, y)


@needs("torch")
@pytest.mark.one_backend("torch")
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.filterwarnings("ignore:.*a map that may draw")
def test_combined_sources_work_in_forked_workers(folder):
    from torch.utils.data import DataLoader

    pairs = cf.Source.zip((SOURCES["numbers"](folder), SOURCES["dense records"](folder)))
    source = pairs.subset([3, 9]).map(lambda pair: pair[0] + pair[1]["n"], workers=1)
    loader = DataLoader(source, batch_size=2, num_workers=1, multiprocessing_context="fork")
    assert [batch.tolist() for batch in loader] == [[6, 18]]


@pytest.mark.one_backend
def test_a_cache_never_serves_one_split_for_another(tmp_path):
    source = cf.open_hdf5(write_h5(tmp_path / "a.h5", {"x": np.arange(20)}), "x")
    named = (cf.as_source(range(start, start + 10), name=f"from {start}") for start in (0, 50))
    for part in (*source.split([0.5, 0.5]), *named):
        cached = cf.steps.cache(part.dataset(batch_size=10), tmp_path / "cache")
        assert next(iter(cached)).numpy().tolist() == part.values().tolist()
    for unknown, reason in (
        (source.map(np.negative), "maps a Python"),
        (cf.as_source([1]), "name"),
    ):
        with pytest.raises(ValueError, match=reason):
            cf.steps.cache(unknown.dataset(), tmp_path / "cache")


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda s, _: s.subset([0, 23]), IndexError, "no sample 23 in a source of 23"),
        (lambda s, _: s.subset(range(30)), IndexError, "no sample 29 in a source of 23"),
        (lambda s, _: s.subset([True] * 22), ValueError, "22 entries for 23 samples"),
        (lambda s, _: s.subset([]), ValueError, "0 of the 23"),
        (lambda s, _: s.subset(slice(30, None)), ValueError, "0 of the 23"),
        (lambda s, _: s.subset([0.0]), TypeError, "integers"),
        (lambda s, _: cf.Source.zip((s, s.subset([0]))), ValueError, "23 samples and another 1"),
        (lambda s, f: cf.Source.zip((s, SOURCES["damaged"](f))), ValueError, "2 of 2 skips"),
        (lambda s, _: cf.Source.zip((s, [1, 2])), TypeError, "as_source"),
        (lambda s, _: cf.Source.zip(s), TypeError, "tuple or a dict"),
        (lambda s, f: cf.Source.concatenate([s, SOURCES["pairs"](f)]), ValueError, "int64.*uint8"),
        (
            lambda _, f: cf.Source.zip((SOURCES["ragged"](f), SOURCES["padded"](f))),
            ValueError,
            "Open them alike",
        ),
    ],
)
def test_refusals(folder, call, error, message):
    with pytest.raises(error, match=message):
        call(SOURCES["numbers"](folder), folder)


@pytest.mark.one_backend
def test_booleans_that_are_objects_are_a_mask_and_never_indices():
    source, mask = cf.as_source(range(4)), np.array([False, True, False, True], object)
    assert source.subset(mask).values().tolist() == [1, 3]
    with pytest.raises(TypeError, match="list of integers"):
        source.read(mask)


@pytest.mark.one_backend
@pytest.mark.parametrize("name", ["zip", "concatenate", "mixture"])
def test_joining_on_a_source_does_not_drop_that_source(name):
    with pytest.raises(TypeError, match=f"Source.{name} on the class"):
        getattr(cf.as_source([1]), name)([cf.as_source([2])])
