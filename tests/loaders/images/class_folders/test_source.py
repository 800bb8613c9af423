"""An image folder keeps the promises of a source, on disk and behind a URL."""

import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import crossfeed as cf
from tests.loaders.files.servers import Web, serving
from tests.loaders.files.test_object_stores import GS, HF, S3
from tests.loaders.images.common import noise, save
from tests.support import assert_same, joined, needs, run_python

COUNT = 24
IMAGES, LABELS = noise(COUNT, 4, 5, 3), np.arange(COUNT) // 8
NAMES = [f"{('a b', 'c', 'é')[n // 8]}/patient{n // 2:02d}/{n % 2}.png" for n in range(COUNT)]
ORDER = {"batch_size": 5, "shuffle": True, "seed": 3}


def write(root):
    for name, image in zip(NAMES, IMAGES, strict=True):
        save(root / name, image)
    return root


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "set")


def numbers(batches):
    """Tells which samples these are, and checks that each has its label."""
    known, found = [image.tobytes() for image in IMAGES], []
    for images, labels in batches:
        found += (own := [known.index(np.asarray(image).tobytes()) for image in images])
        assert labels.tolist() == LABELS[own].tolist()
    return found


def test_shards_resuming_and_tf_data(folder, tmp_path):
    source = cf.open_image_folder(folder)
    assert_same(source.read(slice(None)), (IMAGES, LABELS))
    whole = numbers(cf.Batches(source, "numpy", **ORDER))
    assert sorted(whole) == list(range(COUNT)) != whole
    assert numbers([joined(source.dataset(**ORDER).prefetch(1))]) == whole
    shards = (cf.Batches(source, "numpy", **ORDER, num_shards=3, shard_index=n) for n in range(3))
    assert sorted(number for shard in shards for number in numbers(shard)) == sorted(whole)

    stopped = cf.Batches(source, "numpy", **ORDER)
    next(iterator := iter(stopped))
    state = stopped.state_dict()
    assert numbers(iterator) == whole[5:]
    moved = shutil.copytree(folder, tmp_path / "moved")
    resumed = cf.Batches(cf.open_image_folder(moved), "numpy", **ORDER)
    resumed.load_state_dict(state)
    assert numbers(resumed) == whole[5:]
    for options in {"classes": source.classes[::-1]}, {"size": 3}, {"channels": 1}:
        other = cf.Batches(cf.open_image_folder(folder, **options), "numpy", **ORDER)
        with pytest.raises(ValueError, match="from another pipeline"):
            other.load_state_dict(state)


def test_batches_go_on_past_damage_but_not_past_a_missing_file(folder):
    (folder / NAMES[0]).write_bytes(b"")
    source = cf.open_image_folder(folder, skip_damaged=True)
    with pytest.warns(cf.DataWarning, match="Skipped sample 0"):
        assert sorted(numbers(cf.Batches(source, "numpy", **ORDER))) == list(range(1, COUNT))
    (folder / NAMES[1]).unlink()
    with pytest.raises(cf.DataError, match=r"1\.png' cannot be read"):
        source[1]


@pytest.mark.one_backend
def test_paths_and_labels_need_no_file(folder):
    source = cf.open_image_folder(folder)
    shutil.rmtree(folder)
    assert source.paths == tuple(str(folder / name) for name in NAMES)
    patients = [Path(path).parent.name for path in source.paths]
    train, held_out = source.split([0.75, 0.25], by=patients, stratify=1)
    assert sorted(train.paths + held_out.paths) == sorted(source.paths)
    assert not set(map(os.path.dirname, train.paths)) & set(map(os.path.dirname, held_out.paths))
    assert held_out.values(1).tolist() == [0, 0, 1, 1, 2, 2]
    assert held_out.categories(1) == {0: "a b", 1: "c", 2: "é"}
    assert len(source.balanced(1)) == COUNT


@pytest.mark.one_backend
def test_paths_follow_their_samples(folder):
    source = cf.open_image_folder(folder)
    mixed = cf.Source.concatenate([source.subset([9, 2, 9]), source.split([0.5, 0.5])[1]])
    numbered = cf.as_source(range(len(mixed)))
    zipped = cf.Source.zip((numbered, mixed.rescale((0, 255)).map(lambda pair: pair[0])))
    for path, (_, image) in zip(zipped.paths, zipped, strict=True):
        expected = IMAGES[NAMES.index(os.path.relpath(path, folder))]
        np.testing.assert_allclose(image, expected / 255, rtol=1e-6)
    assert set(numbered.paths) == {None}
    np.testing.assert_allclose(source.statistics(axis=(0, 1)).mean, IMAGES.mean((0, 1, 2)))


@pytest.mark.one_backend
def test_a_pickle_has_the_same_samples_whatever_was_added(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    pickled = pickle.dumps(cf.open_image_folder("set").subset(slice(3, None)))
    monkeypatch.chdir("/")
    save(folder / "0/new.png", IMAGES[0])
    assert_same(pickle.loads(pickled).read(slice(None)), (IMAGES[3:], LABELS[3:]))


@pytest.mark.one_backend
def test_a_forked_child_reads_and_no_framework_is_imported(folder):
    code = """
        import os, sys, crossfeed as cf
        source = cf.open_image_folder(sys.argv[1], size=3)
        before = [int(x.sum()) for x, _ in cf.Batches(source, "numpy")]
        if not os.fork():
            os._exit(before != [int(x.sum()) for x, _ in source])
        print(os.wait()[1], {"tensorflow", "keras", "jax", "torch"} & sys.modules.keys())
    """
    assert run_python(code, folder).stdout.strip() == "0 set()"


@needs("aiohttp")
@pytest.mark.one_backend
@pytest.mark.parametrize(("ranges", "download"), [(True, False), (True, True), (False, False)])
def test_on_a_web_server(tmp_path, cache_dir, ranges, download):
    with serving(Web, tmp_path / "site") as server:
        server.ranges, root = ranges, write(server.folder / "my set")
        (root / "b").mkdir()
        save(root / "c/.ipynb_checkpoints/1.png", IMAGES[0])
        with pytest.warns(cf.DataWarning, match="no images: 'b'"):
            source = cf.open_image_folder(
                f"{server.url}/my set/", remote=cf.Remote(download=download)
            )
        assert source.classes == ["a b", "b", "c", "é"]
        assert source.paths[8] == f"{server.url}/my set/{NAMES[8]}"
        expected = IMAGES, LABELS + (LABELS > 0)
        assert_same(pickle.loads(pickle.dumps(source)).read(slice(None)), expected)
        assert any(cache_dir.glob("downloads*")) == (download or not ranges)
        with pytest.raises(NotADirectoryError, match="no folder"):
            cf.open_image_folder(source.paths[8])


@needs("aiohttp")
@pytest.mark.one_backend
def test_a_failed_request_is_not_skipped_as_damage(tmp_path):
    with serving(Web, tmp_path / "site") as server:
        write(server.folder)
        source = cf.open_image_folder(server.url, size=2, skip_damaged=True)
        server.fault = lambda request: 404
        with pytest.raises(cf.DataError, match=r"0\.png' does not exist"):
            source.read([0])


@pytest.mark.one_backend
@pytest.mark.parametrize("opened", [S3, GS, HF])
def test_in_an_object_store(tmp_path, opened):
    with opened(tmp_path / "store") as store:
        for name, image in zip(NAMES[::8], IMAGES, strict=False):
            save(store.folder / "set" / name, image)
            store._upload(f"set/{name}")
        source = cf.open_image_folder(f"{store.url}/set", remote=store.remote())
        assert source.classes == ["a b", "c", "é"]
        assert_same(source.read([0, 1, 2]), (IMAGES[:3], np.arange(3)))
