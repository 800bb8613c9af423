"""Reads overlap while storage keeps them waiting, and the batches stay the same."""

import gc
import os
import threading
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import crossfeed as cf
from crossfeed.loaders.arrays.compiled import loop
from crossfeed.loaders.files.io_pool import IOPool, Overlap
from tests.support import assert_same, counting, eventually, load_all, write_h5

VALUES = counting(128, 50)
LAYOUTS = [{}, {"chunks": (1, 50), "compression": "gzip"}, {"chunks": (2, 25)}]


@pytest.fixture
def in_flight(monkeypatch):
    """Makes each read wait, and lists how many were under way as it began."""
    counts, reading = [], set()

    def slowed(read):
        def slow(*arguments):
            reading.add(threading.get_ident())
            counts.append(len(reading))
            time.sleep(0.003)
            reading.discard(threading.get_ident())
            return read(*arguments)

        return slow

    for module, name in [(os, "preadv"), (loop.extension, "copy")]:
        monkeypatch.setattr(module, name, slowed(getattr(module, name)))
    return counts


def shuffled(path, **limits):
    order = {"batch_size": 8, "shuffle": True, "seed": 0}
    limits = cf.Limits(threads=1, **limits)
    values, origin = load_all(path, ("x", cf.Origin()), limits=limits, **order)
    assert_same(values, VALUES[origin["frame"]])
    return origin["frame"]


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("storage", LAYOUTS)
def test_more_reads_are_in_flight_than_batches(tmp_path, storage, in_flight, monkeypatch):
    monkeypatch.setattr("crossfeed.loaders.core.plan._GROUP_SAMPLES", 8)
    path = write_h5(tmp_path / "a.h5", {"x": VALUES}, **storage)
    order = shuffled(path, reads_in_flight=1)
    assert max(in_flight) == 1
    assert_same(shuffled(path, reads_in_flight=4), order)
    assert 1 < max(in_flight) <= 4


@settings(max_examples=30)
@given(st.integers(0, 200), st.integers(0, 50), st.integers(1, 40), st.integers(1, 9))
def test_spreading_covers_each_row_once_within_the_step(rows, first, step, threads):
    parts = []
    IOPool(threads).spread(parts.append, first, first + rows + 1, step)
    covered = [row for part in parts for row in range(part.start, part.stop)]
    assert sorted(covered) == list(range(first, first + rows + 1))
    assert max(part.stop - part.start for part in parts) <= step


def test_reads_that_do_not_wait_stay_in_their_thread(monkeypatch):
    monkeypatch.setattr(time, "monotonic", time.thread_time)  # As if no other work got in between.
    overlap, calls = Overlap(IOPool(8)), []
    for _ in range(3):
        overlap.run(lambda some: calls.append((some, threading.get_ident())), 10, 6)
    here = threading.get_ident()
    assert calls == [(slice(0, 6), here), (slice(6, 10), here)] * 3


def test_the_first_rows_error_is_raised_and_the_threads_end():
    def read(some):
        time.sleep(0.02 if some.start == 10 else 0.002)
        if some.stop > 10:
            raise KeyError(some.start)

    before, overlap = set(threading.enumerate()), Overlap(IOPool(16))
    with pytest.raises(KeyError, match="10"):
        overlap.run(read, 20, 1)
    started = set(threading.enumerate()) - before
    assert started
    del overlap
    gc.collect()
    eventually(lambda: not any(thread.is_alive() for thread in started))
