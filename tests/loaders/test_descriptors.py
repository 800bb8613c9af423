"""All loaders of a process share one budget of descriptors."""

import concurrent.futures
import gc
import resource
import threading

import numpy as np
import psutil
import pytest

import crossfeed as cf
from crossfeed.loaders import descriptors
from crossfeed.loaders.files.io_pool import IOPool
from tests.support import assert_same, write_h5

FILES, BUDGET = 24, 16
ALL = np.arange(FILES)


@pytest.fixture(autouse=True)
def small_budget(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (8 * BUDGET, 8 * BUDGET))
    gc.collect()
    descriptors.close_descriptors()


def written(folder):
    for number in ALL:
        write_h5(folder / f"{number}.h5", {"x": [number]})
    return folder


def held(folder):
    return {
        (file.path, file.fd)
        for file in psutil.Process().open_files()
        if file.path.startswith(f"{folder}/")
    }


@pytest.mark.one_backend
@pytest.mark.parametrize(("asked", "most"), [(None, BUDGET), (20, 20), (3, BUDGET)])
def test_nine_loaders_hold_what_one_may(tmp_path, either_path, asked, most):
    folder, limits = written(tmp_path), cf.Limits(open_files=asked)
    sources = [cf.open_hdf5(folder, "x", limits=limits) for _ in range(9)]
    for source in sources:
        assert_same(source.read(ALL), ALL)
    assert len(held(folder)) == most
    with concurrent.futures.ThreadPoolExecutor(9) as pool:
        for values in pool.map(lambda source: source.read(ALL), sources * 5):
            assert_same(values, ALL)
    assert len(held(folder)) <= most


@pytest.mark.one_backend
@pytest.mark.parametrize(("idle_seconds", "shares"), [(0, [0, BUDGET]), (3600, [BUDGET // 2] * 2)])
def test_an_idle_loader_gives_way_and_a_busy_one_shares(
    tmp_path, monkeypatch, idle_seconds, shares
):
    monkeypatch.setattr(descriptors, "_IDLE_SECONDS", idle_seconds)
    folders = [written(tmp_path / name) for name in "ab"]
    sources = [cf.open_hdf5(folder, "x") for folder in folders]
    descriptors.close_descriptors()
    for source in sources * 2:
        source.read(ALL)
    assert [len(held(folder)) for folder in folders] == shares


@pytest.mark.one_backend
def test_a_new_loader_never_reads_through_an_old_descriptor(tmp_path):
    old = cf.open_hdf5(write_h5(tmp_path / "a.h5", {"x": [1]}), "x")
    assert old[0] == 1
    write_h5(tmp_path / "b.h5", {"x": [2]}).replace(tmp_path / "a.h5")
    assert cf.open_hdf5(tmp_path / "a.h5", "x")[0] == 2


@pytest.mark.one_backend
def test_loaders_share_the_threads_that_wait_for_storage():
    pools, threads = [IOPool(3) for _ in range(9)], set()
    for pool in pools:
        pool.spread(lambda _: threads.add(threading.current_thread()), 0, 9, 1)
    assert len(threads) <= 3


@pytest.mark.parametrize("kind", ["Batches", "Loader", "Loader of a graph"])
def test_a_closed_loader_holds_none_and_can_go_on(tmp_path, kind):
    source = cf.open_hdf5(written(tmp_path), "x")
    if kind == "Batches":
        loader = cf.Batches(source, "numpy", batch_size=FILES)
    else:
        dataset = source.dataset(batch_size=FILES)
        loader = cf.Loader(dataset.take(1) if "graph" in kind else dataset, "numpy")
    for _ in range(2):
        with loader:
            assert_same(list(loader), [ALL])
            assert held(tmp_path)
        assert not held(tmp_path)
