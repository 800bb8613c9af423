"""A `Loader` wherever TensorFlow expects a dataset, and the epochs that it hands out."""

import copy
import itertools
import pickle

import numpy as np
import pytest
import tensorflow as tf

import crossfeed as cf
from tests.adapters.common import Dataset, epochs_of, flat, numbers
from tests.support import every_backend, run_python


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("numbers")


@pytest.fixture(scope="module")
def orders(folder):
    found = epochs_of(numbers(folder), 6)
    assert len(set(map(tuple, found))) == 6
    assert all(sorted(order) == list(range(24)) for order in found)
    return found


@every_backend
def test_methods_return_loaders(backend):
    loader = cf.Loader(Dataset.range(10), backend)
    chained = loader.map(lambda n: n * 2).filter(lambda n: n > 2).apply(lambda d: d.batch(3))
    assert isinstance(chained, cf.Loader)
    assert chained.backend == backend
    assert not isinstance(chained.dataset, cf.Loader)
    assert flat(chained) == list(range(4, 20, 2))
    assert int(loader.reduce(np.int64(0), lambda total, n: total + n)) == 45
    assert [type(n) for n in loader.take(1).as_numpy_iterator()] == [np.ndarray]


@every_backend
def test_tf_data_takes_a_loader(backend):
    loader, plain = cf.Loader(Dataset.range(3), backend), Dataset.range(10, 13)
    assert list(Dataset.zip(loader, plain).as_numpy_iterator()) == [(0, 10), (1, 11), (2, 12)]
    assert flat(plain.concatenate(loader)) == [10, 11, 12, 0, 1, 2]
    assert flat(loader.concatenate(loader)) == [0, 1, 2, 0, 1, 2]
    assert sorted(flat(Dataset.sample_from_datasets([loader, plain]))) == [0, 1, 2, 10, 11, 12]
    assert flat(Dataset.range(2).flat_map(lambda _: loader)) == [0, 1, 2, 0, 1, 2]


@every_backend
def test_tf_function_takes_a_loader(backend):
    loader = cf.Loader(Dataset.range(5), backend)

    def total(dataset):
        result = tf.constant(0, tf.int64)
        for n in dataset:
            result += n
        return result

    assert int(tf.function(total)(loader)) == 10
    assert int(tf.function(lambda: total(loader))()) == 10
    assert int(tf.function(lambda: total(loader.map(tf.square)))()) == 30
    assert int(tf.function(lambda: next(iter(loader.skip(3))))()) == 3


def test_a_tensorflow_pass_is_a_tf_iterator(folder, orders):
    loader = cf.Loader(numbers(folder), "tensorflow")
    step = tf.function(lambda iterator: next(iterator))
    for order in orders[:2]:
        iterator = iter(loader)
        assert isinstance(iterator, tf.data.Iterator)
        taken = [step(iterator), iterator.get_next(), iterator.get_next_as_optional().get_value()]
        assert flat([*taken, step(iterator), *iterator]) == order
        assert not iterator.get_next_as_optional().has_value()
        with pytest.raises(tf.errors.OutOfRangeError):
            iterator.get_next()
    assert step.experimental_get_tracing_count() == 1


def test_tf_distribute_counts_epochs_on_from_set_epoch(folder, orders):
    code = """
        import sys, tensorflow as tf, crossfeed as cf
        (cpu,) = tf.config.list_physical_devices("CPU")
        halves = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(cpu, halves)
        strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
        with strategy.scope():
            loader = cf.Loader(cf.load_hdf5(sys.argv[1], "n", batch_size=4, shuffle=True, seed=7))
        spread = strategy.experimental_distribute_dataset(loader)
        for epoch in (None, None, 4, None):
            if epoch:
                loader.set_epoch(epoch)
            print([int(n) for batch in spread for half in batch.values for n in half])
    """
    printed = run_python(code, folder / "24.h5").stdout.splitlines()
    assert printed == [str(orders[epoch]) for epoch in (0, 1, 4, 5)]


def test_len_bool_and_repr():
    loader = cf.Loader(Dataset.range(5), "numpy")
    assert (len(loader), len(loader.batch(2)), len(loader.take(0))) == (5, 3, 0)
    for endless, word in [
        (loader.repeat(), "infinite"),
        (loader.filter(lambda n: n > 1), "unknown"),
    ]:
        with pytest.raises(TypeError, match=word):
            len(endless)
        assert endless
        assert f"length={word}" in repr(endless)
    assert list(loader.take(0)) == []
    assert repr(loader).startswith("<Loader backend='numpy' length=5 spec=TensorSpec(")
    with pytest.raises(TypeError, match="Build it in the process"):
        pickle.dumps(loader)


@every_backend
@pytest.mark.parametrize("prefetch", [0, 2])
def test_each_pass_takes_the_next_epoch(folder, orders, backend, prefetch):
    loader = cf.Loader(numbers(folder), backend, prefetch=prefetch)
    assert [flat(loader), flat(loader.map(tf.identity).prefetch(3))] == orders[:2]
    loader.set_epoch(4)
    iter(loader)  # Never used, so it takes no epoch.
    assert [flat(loader), flat(loader)] == orders[4:6]


@every_backend
def test_one_look_is_free(folder, orders, backend):
    loader = cf.Loader(numbers(folder), backend)
    assert [flat([next(iter(loader))]) for _ in range(4)] == [orders[n][:4] for n in (0, 0, 1, 2)]
    loader.set_epoch(1)
    next(iter(loader))
    assert flat(loader) == orders[1]
    loader.set_epoch(1)
    assert flat(itertools.islice(loader, 4)) == orders[1][:16]
    assert flat(loader) == orders[2]


@every_backend
def test_nested_loops_are_independent(folder, orders, backend):
    loader = cf.Loader(numbers(folder), backend)
    outer, inner = [], []
    for number, batch in enumerate(loader):
        outer.append(batch)
        if number < 2:
            inner.append(flat(loader))
    assert [flat(outer), *inner] == orders[:3]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, cf.Loader])
def test_a_copy_counts_on_by_itself(folder, orders, duplicate):
    loader = cf.Loader(numbers(folder), "numpy")
    flat(loader)
    twin = duplicate(loader)
    assert [flat(twin), flat(twin), flat(loader)] == [orders[1], orders[2], orders[1]]


def test_branches_of_a_zip_stay_paired(folder, orders):
    dataset = numbers(folder)
    loader = cf.Loader(Dataset.zip(dataset.map(tf.negative).prefetch(2), dataset), "numpy")
    for order in orders[:3]:
        negated, plain = zip(*loader, strict=True)
        assert [-n for n in flat(negated)] == flat(plain) == order


def test_repeats_and_concatenated_parts_follow_the_epoch(folder, orders):
    loader = cf.Loader(numbers(folder).repeat(2).concatenate(numbers(folder)), "numpy")
    loader.set_epoch(3)
    seen = flat(loader)
    assert seen[:24] == seen[48:] == orders[3] != seen[24:48]
    loader.set_epoch(3)
    assert flat(loader) == seen


def test_set_epoch_cannot_reach_a_captured_loader_or_tf_datas_own_shuffle(folder):
    captured = numbers(folder)
    for dataset in (
        Dataset.range(1).flat_map(lambda _: captured),
        Dataset.range(24).shuffle(24, 0),
    ):
        loader, seen = cf.Loader(dataset, "numpy"), []
        for _ in range(2):
            loader.set_epoch(0)
            seen.append(flat(loader))
        assert seen[0] != seen[1]
        assert sorted(seen[0]) == sorted(seen[1]) == list(range(24))
