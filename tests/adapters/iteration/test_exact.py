"""A restored loader gives what the unbroken one goes on to give."""

import copy
import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import crossfeed as cf
from crossfeed.loaders.arrays.reading.reader import ArrayReader
from crossfeed.loaders.tfrecord.random_access import RecordReader
from tests.adapters.common import Dataset, flat
from tests.adapters.iteration.common import (
    assert_resumes,
    hdf5,
    records,
    rest_of,
    state_after,
    take,
)
from tests.support import KERAS_BACKEND, assert_same, batches, counting, write_h5


def noisy(ds):
    def add_noise(n):
        return tf.cast(n, tf.float32) + tf.random.uniform(tf.shape(n))

    return cf.steps.augment(ds, add_noise)


def doubled_in_python(n):
    return tf.numpy_function(lambda values: values * 2, [n], n.dtype)


SEEKING = {
    "plain": hdf5,
    "unseeded": lambda f: hdf5(f, seed=None),
    "blocks": lambda f: hdf5(f, shuffle="blocks", num_shards=1),
    "map and prefetch": lambda f: hdf5(f).map(tf.negative, 2).prefetch(3),
    "chained on the loader": lambda f: cf.Loader(hdf5(f), "numpy").map(tf.negative).prefetch(3),
    "unseeded augmentation": lambda f: noisy(hdf5(f)),
    "batched later": lambda f: noisy(hdf5(f, batch_size=None)).batch(3),
    "prepared": lambda f: cf.steps.prepare(hdf5(f, batch_size=None), batch_size=3, training=True),
    "zipped": lambda f: (lambda d: Dataset.zip(d.map(tf.negative), d))(hdf5(f)),
    "padded": lambda f: cf.Loader(hdf5(f), "numpy", last_batch="pad"),
    "records": records,
    "single records": lambda f: records(f, batch_size=None).batch(3),
}
REPLAYING = {
    "gzip records": lambda f: records(f, compression="gzip", seed=None),
    "single gzip records": lambda f: records(f, compression="gzip", batch_size=None),
    "skipping damage": lambda f: hdf5(f, skip_damaged=True),
    "filter": lambda f: hdf5(f, batch_size=None).filter(lambda n: n % 3 > 0).batch(2),
    "take": lambda f: hdf5(f).take(6),
    "enumerate": lambda f: hdf5(f).enumerate(),
    "checked length": lambda f: hdf5(f).apply(tf.data.experimental.assert_cardinality(8)),
    "concatenate": lambda f: hdf5(f, 10).concatenate(hdf5(f, seed=None)),
    "scan": lambda f: hdf5(f).scan(0, lambda total, n: (total + n[0], n + total)),
    "python": lambda f: hdf5(f).map(doubled_in_python),
    "dropped": lambda f: cf.Loader(hdf5(f), "numpy", last_batch="drop"),
    "ragged": lambda f: hdf5(f, batch_size=None).map(tf.range).ragged_batch(3).take(7),
    "mixture": lambda f: Dataset.sample_from_datasets([hdf5(f), hdf5(f, 10)], seed=1),
    "one shuffle": lambda f: hdf5(f).shuffle(4, seed=1, reshuffle_each_iteration=False),
    "frozen": lambda f: cf.steps.cache(hdf5(f), freeze=True),
    "generator": lambda _: Dataset.from_generator(
        lambda: iter(range(9)), output_signature=tf.TensorSpec([], tf.int64)
    ),
    "prepared from arrays": lambda _: cf.steps.prepare(
        Dataset.from_tensor_slices(np.arange(20)), batch_size=3, training=True, cache=True
    ),
}


@pytest.fixture
def samples_read(monkeypatch):
    seen = []
    for reader in (ArrayReader, RecordReader):

        def read(self, ids, original=reader.read):
            seen.extend(ids.tolist())
            return original(self, ids)

        monkeypatch.setattr(reader, "read", read)
    return seen


@pytest.mark.parametrize("name", [*SEEKING, *REPLAYING])
def test_pipelines(tmp_path, name):
    assert assert_resumes(lambda: {**SEEKING, **REPLAYING}[name](tmp_path), 5)


@pytest.mark.parametrize("name", SEEKING)
def test_seeking_reads_nothing_that_was_delivered(tmp_path, name, samples_read):
    def loader():
        return cf.Loader(SEEKING[name](tmp_path), "numpy")

    with loader() as first:
        state = state_after(first, 5)
    samples_read.clear()
    resumed = loader()
    resumed.load_state_dict(state)
    assert len(batches(resumed)) == 3
    assert len(set(samples_read)) == 23 - 5 * 3


@settings(max_examples=10)
@given(
    stop=st.integers(0, 14),
    batch_size=st.sampled_from([None, 1, 2, 5]),
    drop_remainder=st.booleans(),
    shard=st.sampled_from([(1, 0), (2, 1), (3, 0)]),
    inner=st.sampled_from([1, 2, -1]),
    outer=st.sampled_from([1, 3, -1]),
    late_batch=st.sampled_from([None, 2]),
)
def test_any_stop_batch_size_shard_and_repeat(
    tmp_path_factory, stop, batch_size, drop_remainder, shard, inner, outer, late_batch
):
    path = write_h5(tmp_path_factory.mktemp("any") / "a.h5", {"x": counting(16, 3, 3)})

    def build():
        ds = cf.make_dataloader(
            path,
            batch_size,
            "x",
            drop_remainder=drop_remainder,
            num_shards=shard[0],
            shard_index=shard[1],
            dataset_repetitions=inner,
            resize_type="random_crop",
            image_size=(2, 2),
            wrap_in_keras=False,
        )
        ds = ds if outer == 1 else ds.repeat(outer)
        return ds.batch(late_batch) if late_batch and batch_size is None else ds

    whole = cf.Loader(build(), "numpy")
    assert_resumes(build, min(stop, len(take(iter(whole), 15))), most=60)


def test_another_backend_goes_on_with_the_same_crops_and_layers(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"x": counting(14, 6, 6)})

    def build():
        layer = keras.layers.RandomFlip()
        options = {"resize_type": "random_crop", "image_size": (4, 4), "wrap_in_keras": False}
        return cf.make_dataloader(path, 2, "x", augmentation=layer, **options)

    assert len(assert_resumes(build, 4, backends=("numpy", KERAS_BACKEND))) == 3
    assert len(assert_resumes(build, 2, backends=(KERAS_BACKEND, "tensorflow"))) == 5


def test_an_augmentation_that_draws_from_tensorflow(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"x": np.zeros((10, 2, 2), "float32")})

    def noisy(images):
        return images + tf.random.uniform(tf.shape(images))

    def build():
        return cf.make_dataloader(path, 2, "x", augmentation=noisy, wrap_in_keras=False)

    assert len(np.unique(assert_resumes(build, 2))) == 3 * 2 * 2 * 2


def test_the_last_batch_leaves_an_empty_pass_and_the_end_leaves_none(tmp_path):
    assert assert_resumes(lambda: hdf5(tmp_path), 8) == []
    loader = cf.Loader(hdf5(tmp_path), "numpy")
    batches(loader)
    assert_same(rest_of(hdf5(tmp_path), loader.state_dict()), batches(loader))


def test_set_epoch_and_a_look_keep_the_restored_place(tmp_path):
    def loader():
        return cf.Loader(hdf5(tmp_path, 60, num_shards=2), "numpy")

    unbroken, resumed = loader(), loader()
    unbroken.set_epoch(4)
    iterator = iter(unbroken)
    take(iterator, 3)
    state = unbroken.state_dict()
    assert (state["deal"], state["epoch"], state["batches"]) == (4, 4, 3)
    resumed.load_state_dict(state)
    assert resumed.state_dict() == state
    resumed.set_epoch(4)
    rest = take(iterator, 99)
    assert_same(next(iter(resumed)), rest[0])
    assert_same(batches(copy.copy(resumed)), rest)
    assert_same(batches(resumed), rest)
    resumed.load_state_dict(state)
    with pytest.warns(cf.DataWarning, match="drops the restored place"):
        resumed.set_epoch(2)
    unbroken.set_epoch(2)
    assert_same(batches(resumed), batches(unbroken))


@pytest.mark.parametrize("name", ["plain", "filter"])
def test_a_resumed_run_can_be_resumed(tmp_path, name):
    def loader():
        return cf.Loader({**SEEKING, **REPLAYING}[name](tmp_path), "numpy")

    second = loader()
    second.load_state_dict(state_after(loader(), 2))
    assert_same(rest_of(loader(), state_after(second, 4)), batches(loader())[6:])


def test_chained_loaders_count_for_and_go_on_from_their_parent(tmp_path):
    whole = batches(hdf5(tmp_path, batch_size=None))
    loader = cf.Loader(hdf5(tmp_path, batch_size=None), "numpy")
    take(iter(loader.map(tf.negative).batch(2)), 5)
    state = loader.state_dict()
    assert state["batches"] == 10
    for chain, expected in [
        (lambda: loader.batch(5), whole[10:]),
        (lambda: loader.batch(3), whole[10:]),
        (lambda: loader.take(4), whole[10:14]),
    ]:
        loader.load_state_dict(state)
        assert flat(chain()) == flat(expected)
    assert loader.state_dict()["batches"] == 14
    take(iter(loader.filter(lambda n: n > 3)), 2)
    with pytest.raises(RuntimeError, match="on the loader that you iterate"):
        loader.state_dict()


def test_a_graph_reads_on_from_the_restored_place_but_is_not_counted(tmp_path):
    for build in (SEEKING["plain"], REPLAYING["take"]):
        loader = cf.Loader(build(tmp_path), "tensorflow")
        loader.load_state_dict(state_after(cf.Loader(build(tmp_path), "numpy"), 5))
        assert flat([tf.function(lambda it: next(it))(iter(loader))]) == flat(
            batches(build(tmp_path))[5:6]
        )
        with pytest.raises(RuntimeError, match=r"inside a tf\.function"):
            loader.state_dict()


def test_the_data_folder_may_move(tmp_path):
    for part in range(2):
        write_h5(tmp_path / "old" / f"{part}.h5", {"n": np.arange(10) + 10 * part})

    def load(folder):
        return cf.load_hdf5(tmp_path / folder, "n", batch_size=3, shuffle=True, seed=0)

    state, whole = state_after(cf.Loader(load("old"), "numpy"), 4), batches(load("old"))
    shutil.copytree(tmp_path / "old", tmp_path / "new", copy_function=shutil.copyfile)
    shutil.rmtree(tmp_path / "old")
    assert_same(rest_of(load("new"), state), whole[4:])


def test_version_1_states_still_load():
    folder = Path(__file__).parent / "version_1"
    order = {"batch_size": 2, "shuffle": True, "seed": 3}
    pipelines = {
        "hdf5": lambda: cf.load_hdf5(folder / "a.h5", "n", **order),
        "unseeded": lambda: cf.load_hdf5(folder / "a.h5", "n", batch_size=2, shuffle=True),
        "tfrecord": lambda: cf.load_tfrecord(folder / "a.tfrecord", **order).map(lambda e: e["n"]),
        "make_dataloader": lambda: cf.make_dataloader(folder / "a.h5", key="image", **order),
    }
    cases = json.loads((folder / "states.json").read_text())
    assert cases.keys() == pipelines.keys()
    for name, case in cases.items():
        assert flat(rest_of(pipelines[name](), case["state"])) == case["rest"]
