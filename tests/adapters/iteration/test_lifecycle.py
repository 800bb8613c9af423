"""Threads end however a pass is left, and errors arrive as they were raised."""

import gc
import os
import signal
import threading
import time
import weakref

import numpy as np
import psutil
import pytest
import tensorflow as tf

import crossfeed as cf
from crossfeed.loaders.tfdata.epoch_variable import plain_function
from tests.adapters.common import Dataset, flat, pass_threads, read_by
from tests.support import KERAS_BACKEND, eventually, every_backend, run_python, write_h5


@pytest.fixture(autouse=True)
def no_earlier_passes():
    """An earlier test's traceback can hold a pass in a cycle, and these tests count threads."""
    if pass_threads():
        gc.collect()


class Source:
    """An endless generator that knows whether a pass still has it open."""

    open = 0

    def generate(self):
        self.open += 1
        try:
            while True:
                yield 1.0
        finally:
            self.open -= 1

    def loader(self, backend, **options):
        dataset = Dataset.from_generator(self.generate, output_signature=tf.TensorSpec([]))
        return cf.Loader(dataset, backend, **options)


@every_backend
@pytest.mark.parametrize("prefetch", [0, 2])
def test_every_way_out_ends_the_pass(backend, prefetch):
    source = Source()
    loader = source.loader(backend, prefetch=prefetch)

    def ended():
        return not source.open and not pass_threads()

    def started(iterable):
        iterator = iter(iterable)
        next(iterator)
        assert source.open
        return iterator

    for _ in loader:
        break
    eventually(ended)

    started(loader).close()
    assert ended()

    with loader:
        live = [started(loader), started(loader.take(99))]
    assert ended()
    assert [list(iterator) for iterator in live] == [[], []]

    cycle = [started(loader)]
    cycle.append(cycle)
    del cycle
    gc.collect()
    eventually(ended)


@pytest.mark.parametrize(("backend", "prefetch"), [("tensorflow", 2), ("numpy", 0), ("numpy", 2)])
def test_a_pass_may_be_collected_in_its_own_reading_thread(backend, prefetch):
    held, dropped, may_drop = [], threading.Event(), threading.Event()

    def read(n):
        if n == 1:
            may_drop.wait(30)
            held.clear()
            dropped.set()
        return n

    loader = cf.Loader(read_by(read, 9).prefetch(2), backend, prefetch=prefetch)
    held.append(iter(loader))
    next(held[0])
    may_drop.set()
    assert dropped.wait(30)
    assert flat(loader) == list(range(9))
    eventually(lambda: not pass_threads())


def test_a_loader_is_freed_without_the_cycle_collector():
    loader = cf.Loader(Dataset.range(9), "numpy")
    next(iter(loader))
    reference = weakref.ref(loader)
    del loader
    assert reference() is None


def test_ctrl_c_interrupts_the_wait_for_a_batch():
    release = threading.Event()

    def read(n):
        if n == 1:
            waiting.wait(30)
            os.kill(os.getpid(), signal.SIGINT)
            release.wait(30)
            finished.append(True)
        return n

    waiting, finished = threading.Event(), []
    iterator = iter(cf.Loader(read_by(read, 5), "numpy"))
    next(iterator)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Timer(0.1, waiting.set).start()
        with pytest.raises(KeyboardInterrupt):
            next(iterator)
        assert not finished
    finally:
        signal.signal(signal.SIGINT, previous)
        release.set()
    eventually(lambda: not pass_threads())


def test_a_loader_that_dies_with_its_class_at_exit_is_silent():
    code = """
        from crossfeed.loaders.core import worker_server

        class Loader:
            def answer(self, request, argument): ...

        loader = Loader()
        loader.cycle = loader
        worker_server.offer(loader.answer)
    """
    assert run_python(code).stderr == ""


def test_the_interpreter_exits_with_live_passes_over_slow_readers():
    code = """
        import time, tensorflow as tf, crossfeed as cf
        from crossfeed.loaders.tfdata.python_call import call_python

        def slow(n):
            time.sleep(0.05)
            return n

        ours = tf.data.Dataset.range(10**6).map(lambda n: call_python(slow, [n], [tf.int64]), 2)
        theirs = tf.data.Dataset.from_generator(
            lambda: map(slow, range(10**6)), output_signature=tf.TensorSpec([])
        )
        live = [iter(ours.prefetch(10**5))]
        for dataset in (ours, theirs):
            live += [iter(cf.Loader(dataset.prefetch(10**5), b)) for b in (None, "numpy")]
        print(len([next(iterator) for iterator in live]))
    """
    result = run_python(code)
    assert result.stdout == "5\n"
    assert "Exception ignored" not in result.stderr


def test_200_epochs_leave_memory_threads_and_files_flat(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"x": np.ones((8, 256, 256), np.float32)})
    loader = cf.Loader(cf.load_hdf5(path, "x", batch_size=4, shuffle=True), KERAS_BACKEND)
    process = psutil.Process()

    def usage_after(epochs):
        for epoch in range(epochs):
            for _ in loader:
                if epoch % 2:
                    break
        loader.close()
        return np.array(
            [process.memory_info().rss / 2**20, process.num_threads(), process.num_fds()]
        )

    before = usage_after(20)
    # One batch left behind in each epoch would be 200 MiB, and one thread or file 200 of them.
    assert (usage_after(200) - before <= [50, 10, 0]).all()


class Unreadable(Exception):
    def __init__(self, path, offset):
        super().__init__(f"{path} at {offset}")


class Worded(Exception):
    def __init__(self, path):
        super().__init__(f"cannot read {path}")


ERRORS = [
    ValueError("two\nlines"),
    KeyError("image"),
    KeyError(3),
    IndexError("past the end"),
    FileNotFoundError(2, "No such file", "a.h5"),
    cf.DataError("Note: a.h5 is damaged"),
    Unreadable("a.h5", 7),
    Worded("a.h5"),
]


def failing(error):
    def read(n):
        if n == 2:
            raise error
        return n

    return read


def caught_after_two(loader):
    iterator = iter(loader)
    assert flat([next(iterator), next(iterator)]) == [0, 1]
    try:
        next(iterator)
    except Exception as error:
        return error
    pytest.fail("Nothing was raised")


@every_backend
def test_a_readers_own_exception_arrives_in_its_turn(backend):
    for error in [Unreadable("a.h5", 7), ValueError("x" * 10**5), OSError("caf\udce9\0.h5")]:
        assert caught_after_two(cf.Loader(read_by(failing(error), 4), backend)) is error
    caught = caught_after_two(cf.Loader(read_by(failing(StopIteration()), 4), backend))
    assert isinstance(caught, RuntimeError)  # Not to be taken for the end of the data.
    eventually(lambda: not pass_threads())


@pytest.mark.parametrize("error", ERRORS, ids=repr)
def test_an_exception_in_a_users_python_keeps_its_type_and_message(error):
    generated = Dataset.from_generator(
        lambda: map(failing(error), range(4)), output_signature=tf.TensorSpec([], tf.int64)
    )
    call = plain_function(lambda n: tf.numpy_function(failing(error), [n], tf.int64))
    in_one_thread = tf.data.Options()
    in_one_thread.autotune.enabled = False
    mapped = Dataset.range(4).map(call)
    for dataset in (generated, mapped, mapped.with_options(in_one_thread)):
        caught = caught_after_two(cf.Loader(dataset, "numpy"))
        assert (type(caught), str(caught)) == (type(error), str(error))


def test_errors_in_methods_are_unwrapped_and_those_in_tf_function_are_not():
    loader = cf.Loader(read_by(failing(cf.DataError("damaged")), 4), "tensorflow")

    def total():
        return loader.reduce(np.int64(0), tf.add)

    with pytest.raises(cf.DataError, match=r"^damaged$"):
        total()
    with pytest.raises(tf.errors.OpError, match="DataError: damaged"):
        tf.function(total)()


def test_tensorflows_own_errors_stay_as_they_are():
    dataset = Dataset.from_tensors("x").map(tf.strings.to_number)
    with pytest.raises(tf.errors.InvalidArgumentError, match="StringToNumber"):
        list(cf.Loader(dataset, "numpy"))


def test_stats_account_for_waiting_and_for_the_step():
    def slow(n):
        time.sleep(0.01)
        return n

    dataset = Dataset.from_generator(
        lambda: map(slow, range(5)), output_signature=tf.TensorSpec([])
    )
    options = tf.data.Options()
    options.autotune.enabled = False
    loader = cf.Loader(dataset.with_options(options), "numpy", prefetch=0)
    assert loader.stats.waiting_share == 0
    for _ in loader:
        time.sleep(0.02)
    stats = loader.stats
    assert stats.first_batch_seconds >= 0.01
    assert stats.waiting_seconds >= 4 * 0.01
    assert stats.elapsed_seconds - stats.waiting_seconds >= 4 * 0.02
    assert str(stats) == f"5 batches, {stats.waiting_share:.1%} of the time waiting for data"


@pytest.mark.one_backend
@pytest.mark.parametrize(("given", "left"), [(None, "true"), ("false", "false")])
def test_tensorflow_takes_gpu_memory_on_demand_unless_the_user_has_chosen(monkeypatch, given, left):
    monkeypatch.delenv("TF_FORCE_GPU_ALLOW_GROWTH")
    chosen = {"TF_FORCE_GPU_ALLOW_GROWTH": given} if given else {}
    code = "import os, crossfeed; print(os.environ['TF_FORCE_GPU_ALLOW_GROWTH'])"
    assert run_python(code, **chosen).stdout.strip() == left
