"""Every kind of source, and any composition of them, keeps the promises of a plain loader."""

import collections
import itertools
import json
import pickle

import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

import crossfeed as cf
from crossfeed.loaders.core import plan
from tests.adapters.test_ways_agree import EXAMPLES, some
from tests.loaders.zarr.stores import write_group
from tests.support import KERAS_BACKEND, aged, write_h5

SIZE = 21
READ = []


class Logged:
    """Notes which samples are read, in a list that its copies share."""

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        READ.append(index)
        return {"n": 200 + index, "x": np.float32([200 + index, 1])}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder, numbers = tmp_path_factory.mktemp("every"), np.arange(SIZE)
    values = np.stack([numbers, np.ones(SIZE)], 1).astype("float32")
    for part, rows in enumerate((slice(9), slice(9, None))):
        datasets = {"n": numbers[rows], "x": values[rows]}
        write_h5(folder / "h5" / f"{part}.h5", datasets, chunks=True, compression="gzip")
    examples = ({"n": n + 100, "x": x + np.float32([100, 0])} for n, x in enumerate(values))
    aged(*cf.write_tfrecord(folder / "a.tfrecord", examples))
    write_group(folder / "a.zarr", {"n": numbers + 300, "x": values + np.float32([300, 0])})
    return {
        "zarr": cf.open_zarr(folder / "a.zarr", {"n": "n", "x": "x"}),
        "hdf5": cf.open_hdf5(folder / "h5", {"n": "n", "x": "x"}),
        "records": cf.open_tfrecord(folder / "a.tfrecord"),
        "object": cf.as_source(Logged(), name="logged"),
    }


def noisy(sample, rng):
    return {**sample, "x": sample["x"] + rng.random(2, "float32")}


def first_of_two(pair):
    return {"n": pair[0]["n"], "x": pair[0]["x"] + pair[1]["x"]}


def reversed_pairs(source):
    return cf.Source.zip((source, source.subset(slice(None, None, -1))))


ON_ANY = {
    "map": lambda s, _: s.map(dict),
    "random map": lambda s, _: s.map(noisy, random=True),
    "rescale": lambda s, _: s.rescale((0, 512), fields="x", outside="keep"),
    "standardize": lambda s, _: s.standardize(([3, 0], [2, 0]), fields="x"),
    "mixture": lambda s, other: cf.Source.mixture([s, other], [2, 1]),
}
ON_NUMBERED = {
    "slice": lambda s, _: s.subset(slice(1, None)),
    "subset": lambda s, _: s.subset(np.arange(19) * 5 % len(s)),
    "split": lambda s, _: s.split([0.8, 0.2], by=np.arange(len(s)) // 2)[0],
    "fold": lambda s, _: s.folds(4, by=np.arange(len(s)), stratify=np.arange(len(s)) % 2)[1][0],
    "zip": lambda s, _: reversed_pairs(s).map(first_of_two),
    "concatenate": lambda s, other: cf.Source.concatenate([s, other]),
    "weighted": lambda s, _: s.weighted(np.arange(len(s)), size=25),
    "uniform": lambda s, _: s.weighted(None),
    "balanced": lambda s, _: s.balanced(np.arange(len(s)) < 3),
}
STEPS = ON_ANY | ON_NUMBERED


def samples_in(batches):
    return collections.Counter(sample for batch in batches for sample in some(_rows(batch)))


def _rows(batch):
    return zip(*cf.testing.to_numpy(batch).values(), strict=True)


def assert_keeps_the_promises(source, shuffle=True, shards=(2, 3), stop=2):
    order = {"batch_size": 3, "shuffle": shuffle, "seed": 4}

    def at_epoch_2(source=source, backend="numpy", **more):
        loader = cf.Batches(source, backend, **order | more)
        loader.set_epoch(2)
        return loader

    # A length, and the same batches in every way.
    whole = list(at_epoch_2())
    assert len(whole) == len(at_epoch_2()) == -(-len(source) // 3)
    assert samples_in(whole).total() == len(source)
    assert some(at_epoch_2(pickle.loads(pickle.dumps(source)))) == some(whole)
    in_graph = cf.Loader(source.dataset(**order).prefetch(1), KERAS_BACKEND)
    in_graph.set_epoch(2)
    assert some(in_graph) == some(at_epoch_2(backend=KERAS_BACKEND))
    for ours, theirs in zip(at_epoch_2(backend=KERAS_BACKEND), whole, strict=True):
        np.testing.assert_array_equal(cf.testing.to_numpy(ours)["x"], theirs["x"], strict=True)

    # An exact resume, in either way.
    stopped = at_epoch_2()
    iterator = iter(stopped)
    some(iterator, stop)
    state = json.loads(json.dumps(stopped.state_dict()))
    expected = some(iterator), some(stopped)
    assert expected[0] == some(whole[stop:])
    resumed = cf.Batches(source, "numpy", **order)
    resumed.load_state_dict(state)
    assert (some(resumed), some(resumed)) == expected
    in_graph = cf.Loader(source.dataset(**order).prefetch(1), "numpy")
    in_graph.load_state_dict(state)
    assert some(in_graph) == expected[0]

    # Disjoint shards, and going on with another number of them.
    before, after = ([{"num_shards": n, "shard_index": i} for i in range(n)] for n in shards)
    assert samples_in(b for rank in before for b in at_epoch_2(**rank)) == samples_in(whole)
    seen = []
    for rank in before:
        stopped = at_epoch_2(**rank, batch_size=1)
        iterator = iter(stopped)
        seen += itertools.islice(iterator, stop)
        state = stopped.state_dict()
    for rank in after:
        resumed = cf.Batches(source, "numpy", **order, **rank)
        resumed.load_state_dict(state)
        seen += resumed
    assert samples_in(seen) == samples_in(whole)


@pytest.mark.parametrize("name", ["hdf5", "zarr", "records", "object"])
def test_each_base(bases, name):
    assert_keeps_the_promises(bases[name], "lazy")


@pytest.mark.parametrize(("step", "base"), list(zip(STEPS, itertools.cycle(["hdf5", "records"]))))
def test_each_method(bases, step, base):
    assert_keeps_the_promises(STEPS[step](bases[base], bases["object"]))


def test_a_map_in_workers(bases):
    source = bases["hdf5"].map(lambda s: {**s, "x": s["x"] + np.random.rand()}, workers=1)
    assert_keeps_the_promises(source)


@pytest.mark.parametrize("step", STEPS)
def test_resuming_reads_nothing_that_was_delivered(bases, step):
    source = STEPS[step](bases["object"], bases["object"])
    stopped, resumed = (cf.Batches(source, "numpy", shuffle=True, seed=0) for _ in range(2))
    iterator = iter(stopped)
    some(iterator, 11)
    resumed.load_state_dict(stopped.state_dict())
    some(iterator)
    READ.clear()
    assert len(some(resumed)) * (1 + (step == "zip")) == len(READ) > 0


@seed(KERAS_BACKEND)
@settings(max_examples=2 * EXAMPLES)
@given(
    st.lists(st.sampled_from(["hdf5", "records", "object"]), min_size=2, max_size=2),
    st.lists(st.sampled_from(list(STEPS)), min_size=2, max_size=4),
    st.sampled_from([True, False, "blocks", "lazy"]),
    st.tuples(st.integers(1, 3), st.integers(1, 4)),
    st.sampled_from([2**16, 4]),
)
def test_any_composition(bases, names, steps, shuffle, shards, piece):
    source, other = map(bases.get, names)
    for step in steps:
        if isinstance(source, cf.Source) or step in ON_ANY:
            source = STEPS[step](source, other)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "_PIECE_SAMPLES", piece)
        assert_keeps_the_promises(source, shuffle, shards)


@pytest.mark.parametrize("shuffle", [False, True, "lazy", "blocks"])
def test_a_pass_of_many_pieces(bases, monkeypatch, shuffle):
    order = {"shuffle": shuffle, "seed": 4, "batch_size": 3}
    expected = some(cf.Batches(bases["hdf5"], "numpy", repeat=2, **order))
    monkeypatch.setattr(plan, "_PIECE_SAMPLES", 4)
    assert some(cf.Batches(bases["hdf5"], "numpy", repeat=2, **order)) == expected
    assert some(cf.Loader(bases["hdf5"].dataset(**order).repeat(2), "numpy")) == expected


@pytest.mark.parametrize(
    "make",
    [
        lambda s, n: s.subset([n, 5, 6]),
        lambda s, n: s.subset(slice(n, n + 9)),
        lambda s, n: s.split([0.5, 0.5], seed=n)[0],
        lambda s, n: s.weighted(np.arange(SIZE) + n),
        lambda s, n: s.standardize((n, 1), fields="x"),
        lambda s, n: cf.Source.mixture([s, s.subset([0])], [1, 1 + n]),
        lambda s, n: cf.Source.concatenate([s, s.subset([n])]),
        lambda s, n: cf.Source.zip({"a": s, "b": s.subset(np.roll(np.arange(SIZE), n))}),
        lambda s, n: cf.as_source(Logged(), name=f"version {n}"),
    ],
)
def test_a_state_tells_apart_what_has_one_size(bases, make):
    first, same, other = (cf.Batches(make(bases["hdf5"], n), "numpy", seed=0) for n in (0, 0, 1))
    same.load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="from another pipeline"):
        other.load_state_dict(first.state_dict())
