"""Passes that overlap on a pipeline whose second part starts late."""

import threading

import pytest
import tensorflow as tf

import crossfeed as cf
from crossfeed.loaders.tfdata.python_call import call_python
from tests.adapters.common import Dataset, epochs_of, flat, numbers, read_by


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("numbers")


@pytest.fixture(scope="module")
def orders(folder):
    return epochs_of(numbers(folder), 3)


class Gated:
    """Two elements and then shuffled numbers. The first pass stalls just before those."""

    def __init__(self, folder):
        self.reached, self.opened = threading.Event(), threading.Event()
        head = read_by(self._read, 3).filter(lambda n: n < 2).batch(1)
        self.arrived = threading.Event()
        tail = numbers(folder).map(lambda n: call_python(self._arrive, [n], [tf.int64])[0])
        self.dataset = head.concatenate(tail)

    def _arrive(self, batch):
        self.arrived.set()
        return batch.astype("int64")

    def _read(self, n):
        if n == 2 and not self.reached.is_set():
            self.reached.set()
            self.opened.wait(30)
        return n

    def stalled_pass(self, loader):
        batches = iter(loader)
        assert flat([next(batches), next(batches)]) == [0, 1]
        assert self.reached.wait(30)
        return batches


def test_a_pass_keeps_its_epoch_when_another_starts_during_its_read(folder, orders):
    gated = Gated(folder)
    loader = cf.Loader(gated.dataset, "numpy")
    first = gated.stalled_pass(loader)
    threading.Timer(0.2, gated.opened.set).start()
    second = flat(loader)
    assert [flat(first), second] == [orders[0], [0, 1, *orders[1]]]


@pytest.mark.parametrize("second_takes", [1, 8])
def test_an_epoch_taken_by_tf_datas_read_ahead_is_reported(folder, second_takes):
    gated = Gated(folder)
    loader = cf.Loader(gated.dataset.prefetch(1), "numpy", prefetch=0)
    first = gated.stalled_pass(loader)
    second = iter(loader)
    for _ in range(second_takes):
        next(second)
    gated.arrived.clear()
    gated.opened.set()
    assert gated.arrived.wait(30)
    with pytest.raises(RuntimeError, match="Build the dataset anew"):
        flat(first)


@pytest.mark.parametrize("backend", ["numpy", "tensorflow"])
def test_an_idle_pass_disturbs_no_other(folder, orders, backend):
    head = Dataset.range(9, output_type=tf.int32).batch(1)
    loader = cf.Loader(head.concatenate(numbers(folder)), backend)
    outer = iter(loader)
    next(outer)
    assert [flat(loader)[9:], flat(loader)[9:], flat(outer)[8:]] == [*orders[1:], orders[0]]


def test_parity_of_a_concatenation_that_reads_ahead(folder):
    joined = numbers(folder, 8).concatenate(numbers(folder)).prefetch(2)
    cf.testing.assert_parity(joined, backends=["numpy", "tensorflow"])


def test_a_cached_pass_is_not_blamed_for_its_sources_other_passes(folder, orders):
    source = numbers(folder)
    with pytest.warns(cf.DataWarning, match="follows a shuffle"):
        cached = cf.Loader(source.concatenate(source.map(tf.negative)).cache(), "numpy")
    stored = flat(cached)
    outer = iter(cached)
    first = next(outer)
    assert flat(cf.Loader(source, "numpy")) == orders[0]
    assert flat([first, *outer]) == stored
