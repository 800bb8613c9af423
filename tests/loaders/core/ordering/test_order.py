"""Which samples come, and when: over shards, epochs and seeds."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import crossfeed as cf
from crossfeed.loaders.core.ordering.order import Blocks, Order, PassKey
from tests.support import batches, joined, run_python, write_h5

SIZE = 103
numbers = st.integers(0, 2**40)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_h5(tmp_path_factory.mktemp("order") / "a.h5", {"x": np.arange(SIZE)})


def loader_of(path, **order):
    return cf.Loader(cf.load_hdf5(path, "x", **{"batch_size": 10, "shuffle": True, **order}))


def one_pass(loader):
    return joined(loader).tolist()


@given(
    total=st.integers(0, 200),
    shards=st.integers(1, 9),
    shuffle=st.sampled_from([False, True, "blocks", "lazy"]),
    seed=st.none() | numbers,
    deal=numbers,
    block=st.integers(1, 30),
    data=st.data(),
)
def test_shards_split_the_samples_whatever_their_epochs(
    total, shards, shuffle, seed, deal, block, data
):
    blocks = Blocks(np.arange(0, max(total, 1), block), data.draw(st.integers(1, 5)))
    parts = []
    for index in range(shards):
        order = Order(shuffle=shuffle, seed=seed, num_shards=shards, shard_index=index)
        drawn = data.draw(numbers) if seed is None else seed
        parts.append(order.sample_ids(total, PassKey(drawn, deal, data.draw(numbers), 0), blocks))
        assert len(parts[-1]) == order.shard_size(total)
    assert sorted(np.concatenate(parts)) == list(range(total))
    assert np.ptp([len(part) for part in parts]) <= 1


@pytest.mark.one_backend
def test_the_shuffle_is_uniform():
    orders = [tuple(Order(shuffle=True).sample_ids(4, PassKey(0, 0, e, 0))) for e in range(2400)]
    counts = np.array([orders.count(each) for each in itertools.permutations(range(4))])
    assert ((counts - 100) ** 2 / 100).sum() < 49.7  # Chi-squared, 23 degrees, p = 0.001.


def test_unshuffled_shards_interleave(path):
    for index in range(3):
        loader = loader_of(path, shuffle=False, num_shards=3, shard_index=index)
        assert one_pass(loader) == list(range(index, SIZE, 3))


@pytest.mark.parametrize("seed", [None, 5])
def test_each_pass_reshuffles(path, seed):
    bare = cf.load_hdf5(path, "x", batch_size=10, shuffle=True, seed=seed)
    loader = loader_of(path, seed=seed)
    for passes in (
        [np.concatenate(list(bare)).tolist() for _ in range(3)],
        [one_pass(loader) for _ in range(3)],
    ):
        assert all(sorted(each) == list(range(SIZE)) for each in passes)
        assert len(set(map(tuple, passes))) == 3


@pytest.mark.parametrize("seed", [None, 5])
def test_shards_stay_disjoint_when_one_rank_runs_ahead(path, seed):
    ranks = [loader_of(path, seed=seed, num_shards=3, shard_index=index) for index in range(3)]
    next(iter(ranks[0]))
    next(iter(ranks[0]))
    one_pass(ranks[1])
    assert sorted(sample for rank in ranks for sample in one_pass(rank)) == list(range(SIZE))


def test_set_epoch_picks_the_order_and_deals_anew(path):
    ranks = [loader_of(path, seed=1, num_shards=2, shard_index=index) for index in range(2)]
    seen = []
    for epoch in (3, 4, 3):
        for rank in ranks:
            rank.set_epoch(epoch)
        seen.append([one_pass(rank) for rank in ranks])
        assert sorted(seen[-1][0] + seen[-1][1]) == list(range(SIZE))
    assert seen[0] == seen[2]
    assert set(seen[0][0]) != set(seen[1][0])


def test_the_first_look_is_free_and_later_ones_are_not(path):
    untouched, looked_at = loader_of(path, seed=2), loader_of(path, seed=2)
    next(iter(looked_at))
    assert one_pass(looked_at) == one_pass(untouched)
    looks = [tuple(np.asarray(next(iter(looked_at)))) for _ in range(4)]
    assert len(set(looks)) == 4


def test_live_iterators_are_full_passes_of_their_own(path):
    loader, reference = loader_of(path, seed=3), loader_of(path, seed=3)
    pairs = list(zip(loader, loader, strict=True))
    for side in zip(*pairs, strict=True):
        assert np.concatenate(side).tolist() == one_pass(reference)


def test_repeats_and_branches_derive_from_the_pinned_epoch(path):
    twice = one_pass(loader_of(path, seed=4).repeat(2))
    assert twice[:SIZE] == one_pass(loader_of(path, seed=4))
    assert twice[:SIZE] != twice[SIZE:]

    dataset = cf.load_hdf5(path, "x", batch_size=10, shuffle=True)
    zipped = cf.Loader(tf.data.Dataset.zip(dataset, dataset.map(lambda x: -x)))
    for _ in range(2):
        plain, negated = joined(zipped)
        np.testing.assert_array_equal(plain, -negated)


def test_threads_batch_size_process_and_global_seeds_play_no_part(path):
    expected = one_pass(loader_of(path, seed=6))
    assert one_pass(loader_of(path, seed=6, batch_size=3, limits=cf.Limits(threads=7))) == expected
    code = """
        import sys, keras, crossfeed as cf
        keras.utils.set_random_seed(99)
        dataset = cf.load_hdf5(sys.argv[1], "x", shuffle=True, seed=6)
        print([int(x) for x in cf.Loader(dataset, "numpy")])
    """
    assert run_python(code, path).stdout.strip() == str(expected)


@pytest.mark.parametrize("batch_size", [None, 1, 10, 103, 2000])
@pytest.mark.parametrize("drop_remainder", [False, True])
@pytest.mark.filterwarnings("ignore:Every epoch will be empty")
def test_length_and_static_shape(path, batch_size, drop_remainder):
    dataset = cf.load_hdf5(path, "x", batch_size=batch_size, drop_remainder=drop_remainder)
    expected = tf.data.Dataset.range(SIZE)
    if batch_size:
        expected = expected.batch(batch_size, drop_remainder)
        assert dataset.element_spec.shape.rank == 1
    if drop_remainder or not batch_size:
        assert dataset.element_spec == expected.element_spec
    assert len(dataset) == len(expected)
    assert [x.tolist() for x in batches(dataset)] == [x.numpy().tolist() for x in expected]


def test_more_shards_than_samples(path):
    loader = loader_of(path, num_shards=200, shard_index=150)
    assert len(loader) == 0
    assert batches(loader) == []
