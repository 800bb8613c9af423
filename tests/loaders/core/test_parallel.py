"""The ordered parallel map is bounded, keeps the order, and ends however it is left."""

import itertools
import threading
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from crossfeed.loaders.core.parallel import OrderedMap
from tests.adapters.common import pass_threads
from tests.support import eventually

pytestmark = pytest.mark.one_backend("numpy")


@given(st.lists(st.integers(0, 3), max_size=20), st.integers(1, 5), st.integers(1, 8))
def test_results_come_in_order(pauses, threads, ahead):
    def slowly(task):
        time.sleep(task[1] * 1e-4)
        return task

    with OrderedMap(slowly, enumerate(pauses), threads=threads, ahead=ahead) as results:
        assert list(results) == list(enumerate(pauses))
        assert list(results) == []


def test_threads_work_together_but_never_further_ahead():
    together, begun = threading.Barrier(3, timeout=30), []

    def work(task):
        begun.append(task)
        return together.wait() if task < 3 else 0

    with OrderedMap(work, itertools.count(), threads=3, ahead=5) as results:
        for taken in range(4):
            eventually(lambda taken=taken: len(begun) >= taken + 5)
            time.sleep(0.01)
            assert len(begun) == taken + 5
            next(results)


@pytest.mark.parametrize("in_tasks", [False, True])
def test_the_first_error_comes_in_its_turn_and_ends_the_map(in_tasks):
    def work(task):
        time.sleep(0.02 * (task == 2))
        if task >= 2:
            raise KeyError(task)
        return task

    tasks = map(work, range(9)) if in_tasks else range(9)
    results = OrderedMap(int if in_tasks else work, tasks, threads=4, ahead=6)
    assert [next(results), next(results)] == [0, 1]
    with pytest.raises(KeyError, match="2"):
        next(results)
    assert list(results) == []
    eventually(lambda: not pass_threads())


def test_a_stop_iteration_does_not_pass_for_the_end():
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        list(OrderedMap(next, [iter([1]), iter([])], threads=2, ahead=2))


def test_leaving_closes_the_tasks():
    closed = []

    def tasks():
        try:
            yield from itertools.count()
        finally:
            closed.append(True)

    with OrderedMap(abs, tasks(), threads=3, ahead=4) as results:
        next(results)
    assert closed
    assert not pass_threads()


def test_stopping_from_another_thread_leaves_no_gap():
    for turn in range(200):
        results = OrderedMap(abs, itertools.count(), threads=3, ahead=8)
        threading.Timer(turn % 5 * 1e-4, results.stop).start()
        taken = list(results)
        assert taken == list(range(len(taken)))
        assert not results.is_complete
