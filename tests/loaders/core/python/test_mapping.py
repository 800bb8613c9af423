"""`Source.map`, on threads and in real processes."""

import gc
import os
import pickle
import random
import signal
import subprocess
import sys
import textwrap
import threading

import numpy as np
import psutil
import pytest
import scipy.stats

import crossfeed as cf
from tests.adapters.test_ways_agree import exactly
from tests.sources import SOURCES, write_files
from tests.support import assert_same, eventually, needs

NUMBERS = cf.as_source(range(70))


def epoch(source, number=0, **order):
    loader = cf.Batches(source, "numpy", **{"batch_size": 8, "seed": 0, **order})
    loader.set_epoch(number)
    return np.concatenate(list(loader))


def test_a_generator_depends_on_the_seed_the_epoch_and_the_sample_alone():
    source = NUMBERS.map(lambda n, rng: np.array([n, rng.integers(2**62)]), random=True)
    first = epoch(source)
    assert len(set(first[:, 1])) == 70
    assert_same(source.read(slice(None)), first)
    assert_same(source.subset([9, 4])[1], first[4])
    shuffled = epoch(source, shuffle=True, batch_size=3, num_shards=2)
    assert_same(shuffled, first[shuffled[:, 0]])
    for other in (epoch(source, 1), epoch(source, seed=1), epoch(source, repeat=2)[70:]):
        assert not set(other[:, 1]) & set(first[:, 1])
    twice = source.map(lambda row, rng: row[1] == rng.integers(2**62), random=True)
    assert not epoch(twice).any()


def drawn(_, rng):
    return rng.integers(2**62)


@pytest.mark.one_backend
def test_a_map_after_a_join_gets_other_numbers_than_one_before_it():
    first = NUMBERS.map(drawn, random=True)
    for joined in (cf.Source.concatenate([first, NUMBERS]), cf.Source.zip((first, NUMBERS))):
        assert not set(joined.map(drawn, random=True).values()) & set(first.values())


@pytest.mark.one_backend
def test_a_map_that_is_not_random_leaves_an_image_and_its_mask_paired():
    parts = tuple(each.map(drawn, random=True) for each in (NUMBERS.map(abs), NUMBERS))
    assert_same(*cf.Source.zip(parts).read(slice(None)))


@pytest.mark.one_backend
@pytest.mark.parametrize("name", ["pairs", "strings", "padded images", "ragged images"])
def test_a_function_gets_what_indexing_gives(tmp_path, name):
    source = SOURCES[name](write_files(tmp_path))
    same = source.map(lambda sample: sample)
    assert exactly(same.read([3, 14, 1])) == exactly(source.read([3, 14, 1]))
    assert exactly(source.map(exactly)[12]) == exactly(exactly(source[12]).encode())


@pytest.mark.one_backend
def test_results_may_vary_if_asked():
    with pytest.raises(cf.DataError, match=r"Mapping sample 2 has the shape \[2\].*shapes='pad'"):
        NUMBERS.map(np.ones).read([0, 2])
    assert NUMBERS.map(np.ones, shapes="pad").read([1, 2]).tolist() == [[1, 0], [1, 1]]
    assert NUMBERS.map(np.ones, shapes="ragged").read([1, 2]).row_splits.tolist() == [0, 1, 3]


@pytest.mark.one_backend
@pytest.mark.parametrize("draw", [random.random, np.random.rand])
def test_global_generators_on_threads_get_a_warning(draw):
    with pytest.warns(cf.DataWarning, match="global generator.*random=True"):
        NUMBERS.map(lambda _: draw())


def test_any_number_of_workers_gives_the_same_batches():
    size = 2**15

    def transform(n, rng):
        return np.resize([n, rng.random(), random.random(), np.random.rand(), os.getpid()], size)

    one, two = (NUMBERS.map(transform, random=True, workers=count) for count in (1, 2))
    first, second = epoch(one), epoch(two, batch_size=5)
    assert_same(first[:, :4], second[:, :4])
    assert_same(first[:, 1], epoch(NUMBERS.map(lambda _, rng: rng.random(), random=True)))
    assert len(set(first[:, 1:4].ravel()) | set(epoch(two, 1)[:, 1:4].ravel())) == 6 * 70

    workers = [psutil.Process(int(pid)) for pid in {*first[:, 4], *second[:, 4]}]
    assert os.getpid() not in [worker.pid for worker in workers]
    del one, two
    gc.collect()
    eventually(lambda: not any(map(is_alive, workers)))


@pytest.mark.one_backend
def test_functions_that_cannot_be_used_say_why():
    with pytest.raises(TypeError, match=r"pickled copy.*lock.*workers=0"):
        NUMBERS.map(lambda n, lock=threading.Lock(): n, workers=1)  # noqa: B008
    with pytest.raises(cf.DataError, match="returns is empty"):
        NUMBERS.map(lambda _: {})


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@needs("torch")
@pytest.mark.one_backend("torch")
def test_torch_is_seeded_even_if_the_function_imports_it():
    def draw():
        import torch

        return torch.rand(2)

    source = NUMBERS.subset([0, 1, 2]).map(lambda n: draw() if n else np.zeros(2, "f4"), workers=1)
    first = source.read([1, 2])
    assert_same(source.read([1, 2]), first)
    assert len(set(first.ravel())) == 4


@needs("albumentations")
@pytest.mark.one_backend("torch")
def test_the_recipe_for_albumentations():
    import albumentations

    compose = albumentations.Compose(
        [albumentations.RandomCrop(4, 4), albumentations.GaussNoise(p=1)]
    )

    def augmented(image, rng):
        compose.set_random_seed(int(rng.integers(2**32)))
        return compose(image=image)["image"]

    images = cf.as_source(np.full((6, 8, 8, 3), 128, "uint8"))
    one, two = (images.map(augmented, random=True, workers=count) for count in (1, 2))
    assert_same(one.read([0, 1, 2, 3]), two.read([3, 2, 1, 0])[::-1])
    assert len(np.unique(one.read(slice(None)), axis=0)) == 6


@pytest.mark.parametrize("workers", [0, 1])
def test_an_exception_keeps_its_type_and_names_the_sample(workers):
    class AwkwardError(Exception):
        def __init__(self, *, code):
            super().__init__(f"code {code}")
            self.code = code

    errors = {5: lambda: AwkwardError(code=3), 6: lambda: KeyError("k"), 7: StopIteration}

    def fail(n):
        if n in errors:
            raise errors[n]()
        return n

    source = NUMBERS.subset(slice(2, None)).map(fail, workers=workers)
    with pytest.raises(AwkwardError, match=r"code 3.*sample 5 \(number 3 of its subset") as caught:
        epoch(source)
    assert caught.value.code == 3
    with pytest.raises(KeyError, match="sample 6"):
        list(cf.Loader(source.subset([0, 4]).dataset().prefetch(1), "numpy"))
    with pytest.raises(RuntimeError, match="StopIteration"):
        epoch(source.subset([0, 5]))


@pytest.mark.one_backend
def test_an_error_names_the_sample_behind_a_draw():
    drawn = cf.Source.mixture(
        [NUMBERS.subset([1]), cf.as_source([1, 1, 0]).weighted([0, 0, 1])], [1, 1]
    )
    with pytest.raises(ZeroDivisionError, match="sample 2 of source 2"):
        drawn.map(lambda n: 1 // int(n))._draws.read(slice(None))


@pytest.mark.one_backend
def test_a_killed_worker_is_an_error_and_the_next_read_has_new_ones():
    source = NUMBERS.map(lambda n: os.kill(os.getpid(), signal.SIGKILL) if n == 9 else n, workers=2)
    with pytest.raises(RuntimeError, match="worker of map has died"):
        source.values()
    assert source[3] == 3


@pytest.mark.one_backend
@pytest.mark.parametrize("end", [signal.SIGKILL, signal.SIGINT])
def test_no_process_outlives_its_parent(end):
    """The script has no `__main__` guard and no file, as in a notebook."""
    code = """
        import signal, sys, time, crossfeed as cf
        signal.signal(signal.SIGINT, signal.default_int_handler)
        source = cf.as_source(range(999)).map(lambda n: time.sleep(999 * (n == 64)) or n, workers=2)
        batches = iter(cf.Batches(source, "numpy", batch_size=64))
        print(len(next(batches)), flush=True)
        sys.stdin.read()
    """
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", textwrap.dedent(code)], **pipes) as parent:
        try:
            assert parent.stdout.readline() == b"64\n"
            children = psutil.Process(parent.pid).children(recursive=True)
            assert len(children) >= 2
            parent.send_signal(end)
            parent.communicate(timeout=60)
        finally:
            parent.kill()
    eventually(lambda: not any(map(is_alive, children)))


@pytest.mark.one_backend
def test_a_samples_generator_is_uniform_and_can_be_spawned_and_pickled():
    def draws(_, rng):
        copy = pickle.loads(pickle.dumps(rng))
        children = [*rng.spawn(2), *rng.spawn(1)]
        return np.array([each.random() for each in (copy, rng, *children)])

    found = cf.as_source(range(2000)).map(draws, random=True).values()
    assert (found[:, 0] == found[:, 1]).all()
    assert scipy.stats.kstest(found[:, 1:].ravel(), "uniform").pvalue > 1e-3
    assert np.abs(np.corrcoef(found[:, 1:].T) - np.eye(4)).max() < 0.1
