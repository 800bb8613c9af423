"""File systems that number a file anew, and files that really are replaced on them."""

import errno
import itertools
import os
import stat

import h5py
import numpy as np
import pytest
from PIL import Image

import crossfeed as cf
from crossfeed.loaders.files.finding.find import find_files
from crossfeed.loaders.files.local import OpenFiles
from tests.support import aged, assert_same, counting, write_h5

pytestmark = pytest.mark.one_backend

VALUES = counting(4, 5)


class Mount:
    """Changes what `os.stat` says of the files in a folder."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.has_times = folder, True
        self._shifts, self._stat = itertools.repeat(10**9), os.stat
        monkeypatch.setattr(os, "stat", self._changed_stat)

    def renumber(self, at_every_look=False):
        shift = next(self._shifts) + 10**9
        self._shifts = itertools.count(shift, 10**9) if at_every_look else itertools.repeat(shift)

    def _changed_stat(self, path, **options):
        real = self._stat(path, **options)
        if not str(path).startswith(str(self.folder)) or stat.S_ISDIR(real.st_mode):
            return real
        names = "st_atime_ns", "st_mtime_ns", "st_ctime_ns"
        times = {name: getattr(real, name) if self.has_times else 10**9 for name in names}
        return os.stat_result((real[0], real.st_ino + next(self._shifts), *real[2:]), times)


@pytest.fixture
def mount(tmp_path, monkeypatch):
    (tmp_path / "mount").mkdir()
    return Mount(tmp_path / "mount", monkeypatch)


def write(path, values):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".h5":
        return write_h5(path, {"x": values})
    cf.write_tfrecord(path, [{"x": row} for row in values])
    return aged(path)


def opened(path):
    return cf.open_hdf5(path, {"x": "x"}) if path.suffix == ".h5" else cf.open_tfrecord(path)


def values(source):
    return source.read(range(len(source)))["x"]


either_format = pytest.mark.parametrize("name", ["a.h5", "a.tfrecord"])


@either_format
@pytest.mark.parametrize("at_every_look", [False, True])
def test_a_renumbered_file_is_read_on(mount, either_path, name, at_every_look):
    mount.renumber(at_every_look)
    path = write(mount.folder / name, VALUES)
    for source in opened(path), opened(path):  # The second finds the index.
        for _ in range(3):
            assert_same(values(source), VALUES)
            mount.renumber(at_every_look)


def test_the_target_of_a_link_is_renumbered(mount):
    write(mount.folder / "a.h5", VALUES)
    with h5py.File(mount.folder / "b.h5", "w") as file:
        file["x"] = h5py.ExternalLink("a.h5", "x")
    source = opened(mount.folder / "b.h5")
    mount.renumber()
    assert_same(values(source), VALUES)


def test_a_renumbered_file_may_still_be_edited_in_place(mount):
    path = write_h5(mount.folder / "a.h5", {"x": VALUES}, chunks=(4, 5))
    source = opened(path)
    for factor in (2, 3):
        mount.renumber()
        values(source)
        with h5py.File(path, "r+") as file:
            dataset = file["x"]
            dataset[...] = factor * VALUES
            os.utime(path, (factor, factor))
            assert_same(values(source), factor * VALUES)  # They are not flushed yet.
        assert_same(values(source), factor * VALUES)


def test_an_index_outlasts_the_numbers(mount, monkeypatch):
    path = write(mount.folder / "a.h5", VALUES)
    opened(path)
    mount.renumber()
    monkeypatch.setattr(h5py, "File", None)
    assert_same(values(opened(path)), VALUES)


def test_a_warm_index_opens_no_file_that_kept_its_number(tmp_path, monkeypatch):
    path = write(tmp_path / "a.h5", VALUES)
    opened(path)
    paths, real = [], open
    monkeypatch.setattr("builtins.open", lambda *a, **k: paths.append(a[0]) or real(*a, **k))
    opened(path)
    assert str(path) not in paths


def by_renaming(live, other):
    for path in other.iterdir():
        before = (live / path.name).stat()
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        path.replace(live / path.name)


def by_swapping_folders(live, other):
    live.rename(live.with_name("old"))
    other.rename(live)


def by_a_link(live, other):
    live.rename(live.with_name("old"))
    live.symlink_to(other)


every_replacement = pytest.mark.parametrize(
    "replace", [by_renaming, by_swapping_folders, by_a_link]
)


@either_format
@every_replacement
@pytest.mark.parametrize("has_times", [True, False])
@pytest.mark.parametrize("is_warm", [False, True])
def test_a_replaced_file_of_the_same_size_is_caught(mount, name, replace, has_times, is_warm):
    mount.has_times = has_times
    path, other = write(mount.folder / "live" / name, VALUES), mount.folder / "other"
    write(other / name, -VALUES)
    source = [opened(path) for _ in range(1 + is_warm)][-1]
    replace(path.parent, other)
    for _ in range(2):
        with pytest.raises(cf.DataError, match="replaced"):
            values(source)
        mount.renumber()


@every_replacement
@pytest.mark.parametrize("has_times", [True, False])
def test_the_index_of_a_replaced_file_is_not_served(mount, replace, has_times):
    mount.has_times = has_times
    path = write_h5(mount.folder / "live/a.h5", {"x": VALUES, "y": -VALUES})
    other = write_h5(mount.folder / "other/a.h5", {"y": -VALUES, "x": VALUES})
    assert path.stat().st_size == other.stat().st_size
    opened(path)
    replace(path.parent, other.parent)
    assert_same(values(opened(path)), VALUES)


def test_a_replacement_that_differs_in_one_value_is_caught(mount):
    first, second = np.zeros((2, 100, 1000), "f4")
    second[20, 0] = 1
    path = write(mount.folder / "live/a.h5", first)
    source = opened(path)
    by_renaming(path.parent, write(mount.folder / "other/a.h5", second).parent)
    with pytest.raises(cf.DataError, match="replaced"):
        values(source)


@every_replacement
@pytest.mark.parametrize("reader", ["ours", "TensorFlow's"])
def test_a_cache_outlasts_the_numbers_but_not_the_file(mount, tmp_path, replace, reader):
    import tensorflow as tf

    mount.has_times = False
    path = write(mount.folder / "live/a.tfrecord", VALUES)
    other = write(mount.folder / "other/a.tfrecord", -VALUES)

    def count_caches():
        dataset = cf.load_tfrecord(path) if reader == "ours" else tf.data.TFRecordDataset(path)
        cf.steps.cache(dataset, tmp_path / "caches", fill=True)
        return len(cf.steps.list_caches(tmp_path / "caches"))

    mount.renumber(at_every_look=True)
    assert count_caches() == count_caches() == 1
    replace(path.parent, other.parent)
    assert count_caches() == 2


def test_a_link_is_no_second_file_whatever_the_numbers(mount):
    path = write(mount.folder / "a.h5", VALUES)
    (mount.folder / "b.h5").symlink_to(path)
    mount.renumber(at_every_look=True)
    assert [file.name for file in find_files(mount.folder, [".h5"], OpenFiles())] == [str(path)]


@either_format
def test_a_lost_permission_is_not_called_a_change(mount, monkeypatch, name):
    source = opened(write(mount.folder / name, VALUES))

    def refuse(path, **options):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))

    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", refuse)
        with pytest.raises(cf.DataError, match="Permission denied"):
            values(source)


def test_processed_images_outlast_the_numbers(mount, cache_dir):
    (mount.folder / "train/cat").mkdir(parents=True)
    for shade in range(3):
        Image.new("L", (4, 4), shade).save(mount.folder / f"train/cat/{shade}.png")
    mount.renumber(at_every_look=True)
    for _ in range(2):
        cf.load_images(mount.folder, preprocess="standard")
        assert len(list(cache_dir.glob("images-v1/*"))) == 1
