"""A pass can be left while tf.data is still looking for its next element."""

import gc
import threading
import time

import pytest
import tensorflow as tf

import crossfeed as cf
from tests.adapters.common import Dataset, flat, pass_threads, read_by
from tests.support import eventually, run_python

PROGRAM = """
    import atexit, os, signal, threading, time

    def live():
        return [each for each in threading.enumerate() if each.name == "crossfeed-prefetch"]

    atexit.register(lambda: print("threads at exit:", len(live())))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    import tensorflow as tf, crossfeed as cf

    def slow_and_interrupted():
        for n in range(10**6):
            time.sleep(0.01)
            if n == 3:
                os.kill(os.getpid(), signal.SIGINT)
            yield n

    slow = tf.data.Dataset.from_generator(slow_and_interrupted, output_signature=tf.TensorSpec([]))
    filling = cf.steps.prepare(slow, batch_size=2, training=True)
    never = slow.take(9).concatenate(tf.data.Dataset.from_tensors(0.0).repeat())
    dries_up = tf.data.Dataset.range(9).repeat().enumerate().filter(lambda n, _: n < 2)
    held = []
    for backend, prefetch in [("tensorflow", 2), ("tensorflow", 0), ("numpy", 2), ("numpy", 0)]:
        for dataset in filling, never.filter(lambda n: n < 0):
            with cf.Loader(dataset, backend, prefetch=prefetch) as loader:
                try:
                    next(iter(loader))
                except KeyboardInterrupt:
                    pass
            print(len(live()))
    for bare in filling, filling.take(1):
        try:
            next(bare.as_numpy_iterator())
        except KeyboardInterrupt:
            print(len(live()))
    for backend in "tensorflow", "numpy":
        held.append(iter(cf.Loader(dries_up, backend)))
        next(held[-1]), next(held[-1])
    time.sleep(0.1)
    print("done")
"""


@pytest.mark.one_backend
def test_ctrl_c_and_exit_end_a_filling_buffer_and_a_filter_that_never_matches():
    result = run_python(PROGRAM, TF_CPP_MIN_LOG_LEVEL="1")
    assert result.stdout.splitlines() == [*"0" * 10, "done", "threads at exit: 0"]
    assert "Traceback" not in result.stderr


def test_leaving_the_loop_ends_a_search_and_the_next_pass_is_whole():
    dries_up = Dataset.range(9).repeat().enumerate().filter(lambda n, _: n < 2)
    loader = cf.Loader(dries_up, "numpy")
    for _ in range(2):
        assert [int(n) for _, (n, _) in zip(range(2), loader, strict=False)] == [0, 1]
        eventually(lambda: not pass_threads())


@pytest.mark.parametrize("autotune", [False, True])
def test_cancelling_never_calls_a_sequential_function_twice_at_once(autotune):
    inside, overlaps, searching = threading.Lock(), [], threading.Event()

    def read(n):
        if not inside.acquire(blocking=False):
            overlaps.append(n)
            return n
        if n:
            searching.set()
            time.sleep(0.3)
        inside.release()
        return n

    options = tf.data.Options()
    options.autotune.enabled = autotune
    stateful = Dataset.range(10**6).map(
        tf.autograph.experimental.do_not_convert(lambda n: tf.numpy_function(read, [n], tf.int64))
    )
    dataset = stateful.filter(lambda n: n < 1).batch(1).with_options(options)
    with cf.Loader(dataset, "numpy") as loader:
        iterator = iter(loader)
        next(iterator)
        assert searching.wait(30)
    assert not overlaps
    assert not pass_threads()


@pytest.mark.parametrize("prefetches", [False, True])
def test_leaving_the_loop_leaves_no_cache_half_filled(prefetches):
    count, waiting = 8 if prefetches else 2, threading.Event()

    def read(n):
        if n == 1 and not waiting.is_set():
            waiting.set()
            time.sleep(0.5)
        return n

    options = tf.data.Options()
    options.autotune.enabled = False
    dataset = read_by(read, count).with_options(options)
    loader = cf.Loader((dataset.prefetch(2) if prefetches else dataset).cache(), "numpy")
    for _ in loader:
        assert waiting.wait(30)
        time.sleep(0.05)  # By now the pass has asked for the slow element.
        break
    assert flat(loader) == list(range(count))


def stalling_at_4(seconds):
    """Returns 16 numbers, and a function that leaves a loop while number 4 is being read."""
    waiting = threading.Event()

    def read(n):
        if n == 4 and not waiting.is_set():
            waiting.set()
            time.sleep(seconds)
        return n

    def break_off(loader):
        for _ in loader:
            assert waiting.wait(30)
            time.sleep(0.05)
            break

    return read_by(read, 16), break_off


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("start", ["step", "loader"])
def test_a_users_cache_after_a_prefetch_is_never_cut_short(tmp_path, start, on_disk):
    numbers, break_off = stalling_at_4(0.3)
    if start == "step":
        ahead = cf.steps.prepare(numbers, batch_size=None, training=False)
    else:
        ahead = cf.Loader(numbers, "tensorflow").prefetch(2)
    cached = ahead.cache(str(tmp_path / "cache") if on_disk else "")
    loader = cf.Loader(cached.batch(4), "tensorflow")
    break_off(loader)
    assert flat(loader) == list(range(16))


def test_that_guard_leaves_the_state_as_it_was():
    plain = cf.as_source(list(range(16))).dataset()
    states = [cf.Loader(ds.cache(), "numpy").state_dict() for ds in (plain, plain.prefetch(2))]
    assert states[0] == states[1]


def test_a_foreign_cache_that_was_cut_short_is_reported(tmp_path):
    def cached(count):
        return cf.Loader(Dataset.range(count).prefetch(2).cache(str(tmp_path / "cache")), "numpy")

    assert flat(cached(5)) == list(range(5))
    with pytest.warns(cf.DataWarning, match="after 5 of 16"):
        list(cached(16))


def test_a_cancelled_pass_unlocks_its_file_cache_without_the_cycle_collector(tmp_path):
    numbers, break_off = stalling_at_4(0.7)
    parallel = numbers.map(tf.identity, num_parallel_calls=2)
    loader = cf.Loader(parallel.cache(str(tmp_path / "cache")).batch(4), "numpy")
    gc.disable()
    try:
        break_off(loader)
        assert flat(loader) == list(range(16))
    finally:
        gc.enable()


@pytest.mark.one_backend
def test_the_iterator_of_a_bare_shuffled_dataset_is_still_tensorflows():
    prepared = cf.steps.prepare(Dataset.range(4), batch_size=4, training=True)
    for take in next, tf.function(lambda iterator: iterator.get_next(), autograph=False):
        assert sorted(take(iter(prepared)).numpy()) == [0, 1, 2, 3]
    assert list(prepared.take(0)) == []
