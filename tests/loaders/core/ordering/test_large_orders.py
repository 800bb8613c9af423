"""Orders that need no table, and tables that are sorted a band at a time."""

import itertools

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import crossfeed as cf
from crossfeed.loaders.core.ordering import blocks
from crossfeed.loaders.core.ordering.hashing import hashed, permuted
from crossfeed.loaders.core.ordering.order import Blocks, Order, PassKey
from tests.support import aged

HUGE = 10**10


def lazy(total, epoch=0):
    return Order(shuffle="lazy").sample_ids(total, PassKey(0, 0, epoch, 0))


@pytest.mark.one_backend
@given(st.integers(1, 20_000), st.integers(0, 2**62))
def test_the_lazy_order_is_a_permutation(total, epoch):
    np.testing.assert_array_equal(np.sort(lazy(total, epoch)), np.arange(total))


@pytest.mark.one_backend
def test_the_lazy_order_is_frozen():
    assert lazy(10).tolist() == [8, 3, 2, 5, 6, 4, 9, 7, 1, 0]
    assert lazy(HUGE)[:3].tolist() == [4296200778, 4403463719, 5042873092]


@pytest.mark.one_backend
@pytest.mark.parametrize(("size", "limit"), [(3, 20.5), (4, 49.7), (5, 172.4)])
def test_small_lazy_orders_are_uniform(size, limit):
    count = len(list(itertools.permutations(range(size))))
    keys = hashed(np.arange(100 * count)).repeat(size)
    orders = permuted(np.tile(np.arange(size), 100 * count), size, keys).reshape(-1, size)
    found = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(found) == count
    assert ((found - 100) ** 2 / 100).sum() < limit  # Chi-squared, at p = 0.001.


@pytest.mark.one_backend
@pytest.mark.parametrize("total", [50_000, 2**20, HUGE])
def test_the_lazy_order_mixes(total):
    """No tenth of the data says anything about the next sample's, or its own in the next epoch."""
    ids, later = (np.asarray(lazy(total, epoch)[:50_000]) for epoch in (0, 1))
    tenths, places = ids * 10 // total, np.arange(len(ids))
    for first, second in (
        (tenths[:-1], tenths[1:]),
        (tenths, later * 10 // total),
        (tenths, places // 5000),
        (ids % 10, places % 10),
        (ids[:-1] % 10, ids[1:] % 10),
    ):
        table = np.bincount(first * 10 + second)
        assert ((table - table.mean()) ** 2 / table.mean()).sum() < 148.2  # 99 degrees, p = 0.001.


@pytest.mark.one_backend
@given(st.integers(1, 300), st.integers(1, 20), st.integers(1, 40), st.integers(1, 3))
def test_bands_change_no_order(total, block, window, shards):
    order = Order(shuffle="blocks", seed=1, num_shards=shards)
    arguments = total, PassKey(1, 2, 3, 0), Blocks(np.arange(0, total, block), window)
    at_once = order.sample_ids(*arguments).tolist()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "_SAMPLES_AT_ONCE", 3)
        assert order.sample_ids(*arguments).tolist() == at_once


@pytest.fixture(scope="module")
def huge(tmp_path_factory):
    path = tmp_path_factory.mktemp("huge") / "a.h5"
    with h5py.File(path, "w") as file:
        file.create_dataset("x", (HUGE,), "u1", fill_time="never")[-1] = 7  # A sparse file.
    return cf.open_hdf5(aged(path), ("x", cf.Origin()))


def frames(batches, count):
    return [batch[1]["frame"].tolist() for batch in itertools.islice(batches, count)]


@pytest.mark.parametrize("shuffle", [False, "lazy"])
def test_ten_billion_samples(huge, shuffle):
    order = {"batch_size": 4, "shuffle": shuffle, "seed": 0, "num_shards": 1024, "shard_index": 5}
    loader = cf.Batches(huge, "numpy", **order)
    assert (len(loader), huge[-1][0]) == (-(-HUGE // 1024 // 4), 7)
    first = frames(iterator := iter(loader), 3)
    assert first == frames(cf.Loader(huge.dataset(**order).prefetch(1), "numpy"), 3)
    assert np.max(first) > 2**32 if shuffle else first[0] == [5, 1029, 2053, 3077]

    elsewhere = cf.Batches(huge, "numpy", **order | {"num_shards": 512})
    elsewhere.load_state_dict(loader.state_dict())
    # The rest of 1,024 shards, taking turns, goes to 512: every other sample stays with its rank.
    assert frames(elsewhere, 1)[0][::2] == frames(iterator, 1)[0][:2]

    late = {**loader.state_dict(), "batches": len(loader) - 1}
    loader.load_state_dict(late)
    assert len(frames(loader, 9)) == 1


def test_subsets_and_draws_of_ten_billion_samples(huge):
    odd = huge.subset(slice(1, None, 2))
    mixed = cf.Source.mixture([odd, huge.subset(slice(0, None, 2)).weighted(None)], [3, 1])
    (batch,) = frames(cf.Batches(mixed, "numpy", batch_size=400, num_shards=9, shard_index=8), 1)
    assert len(mixed) == HUGE
    assert sum(frame % 2 for frame in batch) == 300
    assert len(set(batch)) == 400


@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_a_table_that_large_is_refused(huge, shuffle):
    with pytest.raises(cf.DataError, match=r"10,000,000,000 samples.*shuffle='lazy'"):
        cf.Batches(huge, "numpy", shuffle=shuffle)
