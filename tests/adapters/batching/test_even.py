"""Ranks that are evened out have the same number of batches, and count no sample twice."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import crossfeed as cf
from tests.adapters.common import Dataset, flat
from tests.adapters.iteration.common import assert_resumes, hdf5, records
from tests.support import batches, trains


def ranks(build, count=4, **options):
    shards = (build(num_shards=count, shard_index=index) for index in range(count))
    return [cf.Loader(shard, "numpy", **options) for shard in shards]


def prepared(_, total, batch_size, **shard):
    options = {"batch_size": batch_size, "training": True, "seed": 0}
    return cf.steps.prepare(Dataset.range(total), **options, **shard)


SOURCES = [
    hdf5,
    prepared,
    lambda folder, total, **order: records(folder, total, "gzip", **order),
    lambda _, total, batch_size, num_shards, shard_index: (
        Dataset.range(total).shard(num_shards, shard_index).batch(batch_size)
    ),
]


@settings(max_examples=8)
@given(st.sampled_from(SOURCES), st.integers(3, 30), st.integers(2, 3), st.integers(1, 5))
def test_any_sizes(tmp_path_factory, source, total, count, batch_size):
    folder = tmp_path_factory.mktemp("even")
    shards = [
        source(folder, total, batch_size=batch_size, num_shards=count, shard_index=index)
        for index in range(count)
    ]
    training = [cf.Loader(shard, "numpy", even=True) for shard in shards]
    passes = list(map(batches, training))
    assert len({tuple(map(len, each)) for each in passes}) == 1
    assert len(passes[0]) == len(training[0])
    seen = [n for each in passes for n in flat(each)]
    assert len(seen) == len(set(seen)) == total - total % count

    passes = [batches(cf.Loader(shard, "numpy", even=True, last_batch="pad")) for shard in shards]
    assert len(set(map(len, passes))) == 1
    assert sorted(n for each in passes for x, mask in each for n in x[mask]) == list(range(total))


def test_103_samples_on_4_ranks(tmp_path):
    def build(**shard):
        return hdf5(tmp_path, 103, batch_size=5, **shard)

    assert [len(rank) for rank in ranks(build)] == [6, 6, 6, 5]
    assert [len(rank) for rank in ranks(build, even=True, last_batch="drop")] == [5] * 4
    padded = ranks(build, even=True, last_batch="pad")
    assert [len(rank) for rank in padded] == [6] * 4
    assert sorted(n for rank in padded for x, mask in rank for n in x[mask]) == list(range(103))


@trains
def test_weights_give_the_unpadded_loss_over_all_ranks(tmp_path):
    def build(**shard):
        ds = hdf5(tmp_path, 103, batch_size=5, **shard)
        return ds.map(
            lambda n: (tf.cast(n[:, None], tf.float32), tf.zeros_like(n[:, None], tf.float32))
        )

    model = keras.Sequential([keras.Input([1]), keras.layers.Identity()])
    model.compile(loss="mae")
    losses = [
        model.evaluate(r, verbose=0) for r in ranks(build, even=True, last_batch="pad_weighted")
    ]
    assert np.mean(losses) == pytest.approx(np.arange(103).mean(), rel=1e-5)


@pytest.mark.parametrize("last_batch", ["keep", "pad"])
def test_evened_ranks_resume(tmp_path, last_batch):
    def build():
        shard = hdf5(tmp_path, 31, num_shards=2, shard_index=int(last_batch == "pad"))
        return cf.Loader(shard, "numpy", even=True, last_batch=last_batch)

    assert len(assert_resumes(build, 4)) == {"keep": 1, "pad": 2}[last_batch]


def test_ragged_and_sparse_rows_are_cut_too(tmp_path):
    def build(**shard):
        rows = hdf5(tmp_path, 7, batch_size=None, **shard).map(lambda n: tf.range(n + 1))
        return rows.ragged_batch(5).map(lambda ragged: (ragged, ragged.to_sparse()))

    for ((ragged, sparse),) in map(batches, ranks(build, 2, even=True)):
        assert len(ragged.rows()) == sparse.dense_shape[0] == 3


def test_what_cannot_be_evened(tmp_path):
    def filtered(**shard):
        return hdf5(tmp_path, **shard).filter(lambda n: n[0] > 3)

    with pytest.raises(ValueError, match="after a Filter operation"):
        ranks(filtered, even=True)
    assert len(ranks(lambda **shard: filtered(**shard).repeat().take(9), even=True)[0]) == 9
    with pytest.raises(ValueError, match="would get no batch"):
        ranks(lambda **shard: hdf5(tmp_path, 3, **shard), even=True)


def test_an_input_context_shards_and_evens(tmp_path):
    def loader(index):
        shard = cf.auto_shard(tf.distribute.InputContext(2, index, 2))
        return cf.Loader(hdf5(tmp_path, 7, **shard), "numpy")

    first, second = flat(loader(0)), flat(loader(1))
    assert len(first) == len(second) == len(set(first) - set(second)) == 3
    policy = loader(0).options().experimental_distribute.auto_shard_policy
    assert policy == tf.data.experimental.AutoShardPolicy.OFF

    def of_context(context):
        return cf.Loader(hdf5(tmp_path, **cf.auto_shard(context)))

    strategy = tf.distribute.MirroredStrategy(["CPU:0"])
    assert sorted(flat(strategy.distribute_datasets_from_function(of_context))) == list(range(23))


def test_without_an_engine(monkeypatch):
    assert cf.auto_shard() == {"num_shards": 1, "shard_index": 0}
    with pytest.raises(RuntimeError, match=r"jax\.distributed is not running"):
        cf.auto_shard("jax")
    with pytest.raises(TypeError, match="source must be"):
        cf.auto_shard(4)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="init_process_group"):
        cf.auto_shard()


def test_padding_brings_back_what_an_earlier_loader_dropped(tmp_path):
    evened = ranks(lambda **shard: hdf5(tmp_path, **shard), 2, even=True)
    padded = [cf.Loader(rank, "numpy", even=True, last_batch="pad") for rank in evened]
    seen = [n for rank in padded for values, mask in batches(rank) for n in values[mask]]
    assert sorted(seen) == list(range(23))
    with pytest.raises(ValueError, match="padding cannot bring back"):
        cf.Loader(evened[0].map(tf.negative), "numpy", even=True, last_batch="pad")


def test_shuffled_batches_are_not_cut(tmp_path):
    def shuffled(**shard):
        return hdf5(tmp_path, 22, batch_size=5, **shard).shuffle(3, seed=0)

    for rank in ranks(shuffled, 2, even=True):
        for _ in range(4):
            assert sorted(map(len, batches(rank))) == [1, 5, 5]
    with pytest.raises(ValueError, match="drop_remainder=True"):
        ranks(shuffled, 2, even=True, last_batch="drop")


@pytest.mark.parametrize("total", [60, 61])
def test_rows_that_a_map_has_made_are_not_cut(tmp_path, total):
    def doubled(**shard):
        return hdf5(tmp_path, total, batch_size=8, **shard).map(lambda n: tf.concat([n, n], 0))

    passes = list(map(batches, ranks(doubled, 2, even=True)))
    assert list(map(len, passes)) == [4, 4]
    assert sorted(flat(passes[0] + passes[1])) == sorted([*range(total)] * 2)
