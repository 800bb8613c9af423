import numpy as np

import crossfeed as cf
from tests.cli.common import encoded_image, write_examples
from tests.support import aged, batches, write_h5


def size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_it_knows_all_that_the_loaders_store(run, tmp_path, cache_dir):
    patches = cf.Patches((1,), count=1, foreground=("x", 1.0))
    path = aged(write_h5(tmp_path / "a.h5", {"x": np.ones(2**18, np.uint8)}))
    cf.open_hdf5(path, "x", axis=None, patches=patches)[0]
    cf.load_tfrecord(aged(write_examples(tmp_path / "a.tfrecord", [{"x": [1]}])))
    np.savez(tmp_path / "a.npz", np.ones(3))
    cf.open_npy(aged(tmp_path / "a.npz"))
    (tmp_path / "set/train/cat").mkdir(parents=True)
    (tmp_path / "set/train/cat/a.png").write_bytes(encoded_image(np.zeros((4, 4), np.uint8)))
    aged(tmp_path / "set/train/cat/a.png")
    batches(cf.load_images(tmp_path / "set").train)
    kinds = run("cache", "list", "--json").json["kinds"]
    assert [kind for kind in kinds if kinds[kind]["bytes"]] == [
        "hdf5-index",
        "tfrecord-index",
        "npy-index",
        "foreground-index",
        "images",
    ]
    assert sum(kind["bytes"] for kind in kinds.values()) == size(cache_dir)

    run("cache", "clear", "images", "hdf5-index", "npy-index", "foreground-index")
    assert size(cache_dir) == kinds["tfrecord-index"]["bytes"]
    run("cache", "clear", "--all")
    assert list(cache_dir.iterdir()) == []


def test_it_deletes_nothing_else(run, refusal, tmp_path, cache_dir):
    kept = [cache_dir / "thesis.tex", cache_dir / "images/a.png", tmp_path / "mine/a.png"]
    for path in [*kept, tmp_path / "disk/copy"]:
        path.parent.mkdir(exist_ok=True)
        path.write_text("12345")
    (cache_dir / "downloads-v1").symlink_to(tmp_path / "disk")
    (cache_dir / "archives-v1").mkdir()
    (cache_dir / "archives-v1/link").symlink_to(tmp_path / "mine")
    assert "or pass --all" in refusal("cache", "clear", status=2)
    assert "Freed 5 B" in run("cache", "clear", "--all").out
    assert all(path.exists() for path in kept)
    assert list((cache_dir / "downloads-v1").iterdir()) == []


def test_a_missing_folder_is_empty_and_stays_missing(run, cache_dir):
    cache_dir.rmdir()
    assert f"{cache_dir}: 0 B" in run("cache").out
    run("cache", "clear", "--all")
    assert not cache_dir.exists()


def test_it_knows_the_indexes_of_version_1(run, cache_dir):
    (cache_dir / "tfrecord-index-v1").mkdir()
    for name in ("hdf5-index-v1.sqlite", "tfrecord-index-v1/a", "tfrecord-index-v2.sqlite"):
        (cache_dir / name).write_text("12345")
    kinds = run("cache", "list", "--json").json["kinds"]
    assert (kinds["hdf5-index"]["bytes"], kinds["tfrecord-index"]["bytes"]) == (5, 10)
    run("cache", "clear", "hdf5-index", "tfrecord-index")
    assert list(cache_dir.iterdir()) == []
