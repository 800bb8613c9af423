import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

import crossfeed as cf
from crossfeed.image_sets.preprocessing import read_preprocessing
from crossfeed.loaders.images import splits
from tests.loaders.images.common import noise, save, write_folder
from tests.support import assert_same, batches, counting, joined

LARGE = {"limits": cf.Limits(cache_bytes=1000)}
both_sizes = pytest.mark.parametrize("size", [{}, LARGE], ids=["small", "large"])


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(splits, "SHARD_BYTES", 1000)
    write_folder(tmp_path / "data")
    return tmp_path / "data"


@pytest.fixture
def opened(monkeypatch):
    """Grows by one for each image that Pillow opens."""
    calls, original = [], Image.open
    monkeypatch.setattr(Image, "open", lambda *a, **k: calls.append(1) or original(*a, **k))
    return calls


@both_sizes
def test_a_second_load_decodes_nothing(folder, opened, size):
    first = cf.load_images(folder, preprocess="zca", **size)
    assert opened
    opened.clear()
    second = cf.load_images(folder, preprocess="zca", batch_size=5, seed=3, **size)
    assert_same(joined(second.train), first.arrays())
    images = first.arrays("test")[0]
    assert_same(second.preprocessing.inverse(images), first.preprocessing.inverse(images))
    assert not opened


@pytest.mark.one_backend
def test_every_parameter_has_its_own_entry(folder):
    zca, blocks = {"preprocess": "zca"}, {"preprocess": "zca", "block_size": 2}
    seen = set()
    for options in (
        *({}, {"resolution": 2}, {"channels": 1}, {"preprocess": "standard"}),
        *(zca, {**zca, "regularization": 0.2}),
        *(blocks, {**blocks, "checkerboard": True}, {**blocks, "shared_block": True}),
    ):
        seen.add(cf.load_images(folder, **options).arrays()[0].tobytes())
    assert len(seen) == 9


def test_changed_data_is_never_served_stale(folder, tmp_path):
    def through_steps():
        train = cf.load_images(folder, preprocess="standard", batch_size=20).train
        return joined(cf.steps.cache(train, tmp_path / "steps"))

    through_steps()
    for change in (
        lambda: save(folder / "train/cat/000.png", noise(4, 4, 3, seed=9)),
        lambda: [cat.rename(cat.with_name("lynx")) for cat in list(folder.glob("*/cat"))],
    ):
        change()
        fresh = cf.load_images(folder, preprocess="standard", cache=False)
        assert_same(through_steps(), fresh.arrays())


def test_memory_records_and_source_give_the_same_batches(folder, cache_dir):
    order = {"batch_size": 4, "shuffle": True, "seed": 1, "num_shards": 2, "shard_index": 1}
    options = {"preprocess": "standard", "drop_remainder": True, **order}
    small = cf.load_images(folder, **options)
    assert not list(cache_dir.rglob("*.tfrecord*"))
    assert [len(labels) for _, labels in batches(small.train)] == [4]
    assert_same(joined(small.test)[0], small.arrays("test")[0][1::2])
    for cache in (True, False):
        large = cf.load_images(folder, cache=cache, **options, **LARGE)
        assert large.train.element_spec == small.train.element_spec
        assert len(large.train) == 1
        assert_same(batches(large.train), batches(small.train))
        assert_same(large.arrays(), small.arrays())
    assert len(list(cache_dir.rglob("train-*/*.tfrecord-*-of-00003"))) == 3


@pytest.mark.one_backend
@both_sizes
def test_damaged_entries_are_made_again(folder, cache_dir, opened, size):
    expected = cf.load_images(folder, preprocess="zca", **size).arrays()
    for path in cache_dir.glob("images-v1/*/[!.]*/*"):
        path.write_bytes(path.read_bytes()[:-3])
    assert_same(cf.load_images(folder, preprocess="zca", **size).arrays(), expected)
    opened.clear()
    cf.load_images(folder, preprocess="zca", **size)
    assert not opened


@both_sizes
def test_an_unwritable_cache_costs_speed_only(folder, monkeypatch, size):
    expected = cf.load_images(folder, preprocess="zca").arrays()[0]
    monkeypatch.setenv("CROSSFEED_CACHE_DIR", str(folder / "train/cat/000.png"))
    with pytest.warns(cf.DataWarning, match="cannot be cached"):
        data = cf.load_images(folder, preprocess="zca", batch_size=5, **size)
    assert_allclose(joined(data.train)[0], expected, atol=1e-5)


@pytest.mark.one_backend
def test_loaders_that_start_together_share_the_work(folder, opened):
    def load(_):
        return cf.load_images(folder, resolution=4, channels=3).arrays()

    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(load, range(3))
    assert_same(others, [first, first])
    assert len(opened) == 16


def test_version_1_entries_still_read(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("cache_v1"), tmp_path / "entry")
    expected = counting(2, 1, 2, 1), np.array([1, 0])
    assert_same(splits.InMemory.open(folder).arrays(), expected)
    assert_same(splits.InRecords(folder, 2, (1, 2, 1), cf.Limits()).arrays(), expected)
    assert read_preprocessing(folder)([1.0]) == [2.0]
