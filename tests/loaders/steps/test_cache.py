"""Filling, reading, listing and clearing. test_cache_names.py tests the names."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import crossfeed as cf
from crossfeed.loaders import progress
from crossfeed.loaders.steps.caching import cache_store
from crossfeed.loaders.steps.caching.cache import stored_elements
from crossfeed.loaders.tfdata.python_call import call_python
from crossfeed.steps import cache, clear_caches, list_caches
from tests.adapters.common import flat, read_by
from tests.loaders.steps.helpers import Dataset, elements, epochs
from tests.support import write_h5

NUMBERS = list(range(10))


def counted(calls, count=10, before=lambda x: None):
    def note(x):
        before(x)
        calls.append(int(x))
        return x

    return Dataset.range(count).map(lambda x: tf.numpy_function(note, [x], tf.int64))


@pytest.mark.parametrize("fill", [False, True])
@pytest.mark.parametrize("on_disk", [False, True])
def test_elements_are_computed_once(tmp_path, on_disk, fill):
    calls, folder = [], tmp_path / "new [1] é" if on_disk else None
    ds = cache(counted(calls), folder, key="v1", fill=fill)
    assert (len(ds), len(calls)) == (10, 10 * fill)
    assert epochs(ds, 3) == [NUMBERS] * 3
    assert elements(cache(counted(calls), folder, key="v1")) == NUMBERS
    assert len(calls) == (10 if on_disk else 20)


@pytest.mark.one_backend
@pytest.mark.parametrize("fill", [False, True])
def test_any_structure_and_empty_input(tmp_path, fill):
    ragged = tf.ragged.constant([[[1], []], [[2, 3]]])
    ds = Dataset.from_tensor_slices({"r": ragged, "t": (["a", "b"], np.float16([1, 2]))})
    for _ in range(2):
        cached = cache(ds, tmp_path, fill=fill)
        assert cached.element_spec == ds.element_spec
        found = [(x["r"].to_list(), x["t"][0].numpy(), x["t"][1].numpy()) for x in cached]
        assert found == [([[1], []], b"a", 1), ([[2, 3]], b"b", 2)]
        assert elements(cache(Dataset.range(0), tmp_path, fill=fill)) == []


def test_the_pass_after_a_dropped_one_fills_the_cache(tmp_path):
    ds = cache(Dataset.range(10), tmp_path)
    assert elements(ds.take(3)) == [0, 1, 2]
    assert list_caches(tmp_path) == []
    assert elements(ds) == NUMBERS
    assert os.listdir(tmp_path) == [info.name for info in list_caches(tmp_path)] != []


def test_taking_exactly_the_length_completes_the_cache(tmp_path):
    iterator = iter(cache(Dataset.range(10), tmp_path))
    assert [int(next(iterator)) for _ in NUMBERS] == NUMBERS
    assert list_caches(tmp_path)


def test_passes_that_overlap_neither_fail_nor_wait(tmp_path):
    ds = cache(Dataset.range(10), tmp_path)
    first = iter(ds)
    assert next(first) == 0
    assert elements(Dataset.zip(ds, ds)) == [(x, x) for x in NUMBERS]
    assert clear_caches(tmp_path) == 0
    assert elements(cache(Dataset.range(10), tmp_path, fill=True)) == NUMBERS
    assert [int(x) for x in first] == NUMBERS[1:]
    assert len(os.listdir(tmp_path)) == 1


@pytest.mark.parametrize("fill", [False, True])
def test_a_failing_source_raises_its_own_error_and_stores_nothing(tmp_path, fill):
    ds = Dataset.range(10).map(lambda x: call_python(lambda n: 1 // int(n - 7), [x], [tf.int64])[0])
    with pytest.raises(ZeroDivisionError):
        epochs(cache(ds, tmp_path, key="v1", fill=fill))
    assert list_caches(tmp_path) == []


@pytest.mark.one_backend
@pytest.mark.parametrize("bad", [0, 9])
def test_a_pass_that_skipped_errors_is_not_kept(tmp_path, bad):
    ds = counted([], before=lambda x: 1 // int(x - bad)).filter(lambda _: True)
    assert {*NUMBERS} - {*elements(cache(ds, tmp_path, key="v1").ignore_errors())} == {bad}
    assert list_caches(tmp_path) == []


@pytest.mark.one_backend
@pytest.mark.parametrize(
    "endless",
    [
        lambda ds: ds.repeat(),
        lambda ds: ds.repeat().filter(lambda x: x > 0).batch(2),
        lambda ds: cf.steps.augment(ds.repeat().filter(lambda x: x > 0), abs),
        lambda ds: ds.filter(lambda x: x > 0).concatenate(ds.repeat()),
    ],
)
def test_endless_input_is_refused(endless):
    ds = endless(Dataset.range(3))
    with pytest.raises(ValueError, match="endless"):
        cache(ds)
    assert len(elements(cache(ds.take(5), freeze=True))) == 5


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        (lambda ds: ds.shuffle(9, seed=0).batch(2), "reshuffles"),
        (lambda ds: ds.map(lambda x: tf.random.uniform([])), "draws random"),
        (lambda ds: cf.steps.augment(ds, abs), "draws random"),
        (lambda ds: cf.steps.prepare(ds, batch_size=2, training=True), "reshuffles"),
    ],
)
def test_freezing_must_be_asked_for(vary, message):
    ds = vary(Dataset.range(9))
    with pytest.raises(ValueError, match=f"{message}.*freeze=True"):
        cache(ds)
    first, second = epochs(cache(cache(ds, freeze=True)))
    assert first == second


def test_the_first_epoch_is_the_one_frozen(tmp_path):
    ds = cf.load_hdf5(write_h5(tmp_path / "a.h5", {"x": NUMBERS}), "x", shuffle=True, seed=0)
    first, _ = epochs(ds)
    assert epochs(cache(ds, tmp_path, freeze=True)) == [first, first]


def test_the_progress_bar_counts_elements(monkeypatch, capsys):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    cache(Dataset.range(70), fill=True)
    assert "Filling the cache" in (shown := capsys.readouterr().err)
    assert "/70" in shown


@pytest.mark.one_backend
def test_listing_and_clearing(tmp_path):
    source = write_h5(tmp_path / "a.h5", {"x": NUMBERS})
    assert list_caches(tmp_path / "absent") == []
    filled = cache(cf.load_hdf5(source, "x"), tmp_path, key="mine", fill=True)
    lazy = cache(Dataset.range(10), tmp_path)
    assert elements(lazy) == NUMBERS
    first, second = list_caches(tmp_path)
    assert (first.key, first.files, second.key) == ("mine", (str(source),), None)
    assert first.size_bytes > 80
    assert "int64" in first.elements
    assert clear_caches(tmp_path, first.name) == 1
    assert list_caches(tmp_path) == [second]
    with pytest.raises(ValueError, match=r"no cache named 'a\.h5'"):
        clear_caches(tmp_path, "a.h5")
    assert clear_caches(tmp_path) == 1
    assert os.listdir(tmp_path) == ["a.h5"]
    assert elements(lazy) == NUMBERS
    with pytest.raises(tf.errors.OpError, match=first.name):
        elements(filled)


@pytest.mark.one_backend
@pytest.mark.parametrize("part", ["manifest.json", "elements.index", "elements.data*"])
def test_a_truncated_cache_is_filled_again(tmp_path, part):
    cache(Dataset.range(10), tmp_path, fill=True)
    (path,) = tmp_path.glob(f"*/{part}")
    os.truncate(path, 20)
    assert list_caches(tmp_path) == []
    assert elements(cache(Dataset.range(10), tmp_path)) == NUMBERS
    assert len(list_caches(tmp_path)) == 1


def test_damaged_elements_are_never_served(tmp_path):
    ds = cache(Dataset.range(10), tmp_path, fill=True)
    (path,) = tmp_path.glob("*/elements.data*")
    path.write_bytes(path.read_bytes()[::-1])
    with pytest.raises(tf.errors.DataLossError):
        elements(ds)


@pytest.mark.one_backend
def test_too_little_room_or_an_unwritable_folder(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match=r"at most 9,999,999 elements.*Batch before"):
        cache(Dataset.range(10**7), tmp_path)
    huge, usage = Dataset.range(10**7 - 1), shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=10**6))
    with pytest.raises(OSError, match="needs 79,999,992 bytes") as caught:
        cache(huge, tmp_path, fill=True)
    assert caught.value.errno == errno.ENOSPC
    with pytest.warns(cf.DataWarning, match="Nothing is cached.*are free"):
        assert elements(cache(huge, tmp_path).take(10)) == NUMBERS
    assert os.listdir(tmp_path) == []
    (tmp_path / "file").touch()
    with pytest.warns(cf.DataWarning, match="Nothing is cached"):
        assert elements(cache(Dataset.range(10), tmp_path / "file" / "below")) == NUMBERS


@pytest.mark.one_backend
@pytest.mark.parametrize("fill", [False, True])
def test_a_cache_on_disk_states_the_length_of_its_source(tmp_path, fill):
    for source in (Dataset.range(9).filter(lambda n: n > 2), Dataset.range(5), Dataset.range(0)):
        for _ in range(2):  # The second time, the cache is found.
            cached = cache(source, tmp_path, fill=fill)
            assert int(cached.cardinality()) == int(source.cardinality())
            assert elements(cached) == elements(source)


def test_a_source_that_is_longer_than_it_states_is_not_cut(tmp_path):
    stale = Dataset.range(5).unique().apply(tf.data.experimental.assert_cardinality(0))
    with pytest.raises(tf.errors.FailedPreconditionError, match="expected to contain 0"):
        list(cache(stale, tmp_path))
    assert not list_caches(tmp_path)


def test_format_version_1_is_still_read(tmp_path):
    shutil.copytree(Path(__file__).parent / "cache_v1", tmp_path, dirs_exist_ok=True)
    (info,) = list_caches(tmp_path)
    spec = tf.TensorSpec([], tf.int32), tf.TensorSpec([], tf.string)
    stored = stored_elements(cache_store.prefix_in(info.path), spec, 2)
    assert (info.key, elements(stored)) == ("fixture", [(1, b"a"), (2, b"b")])


FILLER = """
    import resource, signal, sys
    import tensorflow as tf, crossfeed as cf
    folder, log, role = sys.argv[1:]

    def note(x):
        if x == 5:
            print("halfway", flush=True)
            sys.stdin.readline()
        with open(log, "a") as file:
            file.write(role)
        return x

    ds = tf.data.Dataset.range(10).map(lambda x: tf.numpy_function(note, [x], tf.int64))
    print("ready", flush=True)
    sys.stdin.readline()
    print(sum(cf.steps.cache(ds, folder, key="v1", fill=True).as_numpy_iterator()), flush=True)

    if role == "b":  # From here on, the disk is full for this process.
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        sys.dont_write_bytecode = True  # Python would keep a file cut short.
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16))
        large = tf.data.Dataset.range(40).map(lambda x: tf.fill([2**16], x))
        try:
            cf.steps.cache(large, folder, fill=True)
        except OSError as error:
            print(error.errno)
        try:
            list(cf.steps.cache(large, folder))
        except tf.errors.OpError as error:
            print(folder in error.message)
"""


@pytest.mark.one_backend
def test_real_processes_that_race_die_and_run_out_of_room(tmp_path):
    folder, log = tmp_path / "caches", tmp_path / "log"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    command = [sys.executable, "-c", textwrap.dedent(FILLER), folder, log]
    killed, filler, waiter = processes = [
        subprocess.Popen([*command, role], **pipes) for role in "kab"
    ]

    def advance(process):
        process.stdin.write("\n")
        return process.stdout.readline().strip()

    try:
        assert [process.stdout.readline() for process in processes] == ["ready\n"] * 3
        assert advance(killed) == "halfway"
        killed.send_signal(signal.SIGKILL)
        killed.wait()
        assert os.listdir(folder)
        assert list_caches(folder) == []
        assert advance(filler) == "halfway"
        waiter.stdin.write("\n")
        with pytest.raises(subprocess.TimeoutExpired):
            waiter.wait(0.5)
        assert advance(filler) == "45"
        assert waiter.stdout.read().split() == ["45", str(errno.EFBIG), "True"]
    finally:
        for process in processes:
            process.kill()
            process.communicate()
    assert log.read_text() == "k" * 5 + "a" * 10
    calls = []
    assert (elements(cache(counted(calls), folder, key="v1")), calls) == (NUMBERS, [])
    assert len(os.listdir(folder)) == 1


@pytest.mark.one_backend
@pytest.mark.parametrize("fill", [False, True])
def test_a_file_system_without_locks(tmp_path, monkeypatch, fill):
    def refuse(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", refuse)
    assert elements(cache(Dataset.range(10), tmp_path, fill=fill)) == NUMBERS
    assert clear_caches(tmp_path) == 1


def test_drafts_that_any_version_left_are_swept(tmp_path):
    for ending in ("now.lock", "now.partial/x", "pass.partial-0123456789abcdef/x"):
        path = tmp_path / f"crossfeed-{'0' * 32}.{ending}"
        path.parent.mkdir(exist_ok=True)
        path.touch()
    assert (clear_caches(tmp_path), os.listdir(tmp_path)) == (0, [])


def test_leaving_the_loop_after_a_prefetch_leaves_no_cache_half_filled():
    waiting = threading.Event()

    def read(n):
        if n == 4 and not waiting.is_set():
            waiting.set()
            time.sleep(0.3)
        return n

    ds = cache(read_by(read, 16).prefetch(2)).batch(4).prefetch(2)
    for _ in ds:
        assert waiting.wait(30)
        break
    assert flat(ds) == list(range(16))
