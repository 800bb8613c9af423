"""The release's pickles name its internal modules, and must load wherever those have gone."""

import pickle

import numpy as np
import pytest

import crossfeed as cf
from tests.released import files, pickled
from tests.support import assert_same, batches, counting, joined, run_python


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    """The values, as a process gives them back that had imported nothing of crossfeed before.

    In this one, what other tests have imported could hide that an old module cannot be found.
    """
    code = """
        import pathlib, pickle, sys
        paths = sorted(pathlib.Path(sys.argv[1]).glob("*.pickle"))
        values = {path.stem: pickle.loads(path.read_bytes()) for path in paths}
        pathlib.Path(sys.argv[2]).write_bytes(pickle.dumps(values))
    """
    result = tmp_path_factory.mktemp("pickles") / "values"
    run_python(code, files.PICKLES, result)
    return pickle.loads(result.read_bytes())


def test_plain_values_equal_new_ones(loaded):
    for name, new in pickled.plain_values().items():
        assert type(loaded[name]) is type(new), name
        assert loaded[name] == new, name


def test_the_parts_of_a_key_and_limits_are_accepted(loaded, data):
    key = loaded["field"], loaded["field-defaults"]
    windows, ids = batches(cf.load_hdf5(data / "numbers", key, limits=loaded["limits"]))[0]
    assert_same(windows, np.array([[5, 3], [11, 9]], "int16"))
    assert ids == 0
    assert loaded["limits"].thread_count == 2

    key = "runs/*/step", loaded["attribute"], loaded["origin"]
    dataset = cf.load_hdf5(data / "kinds.h5", key, batch_size=11, remote=loaded["remote"])
    _, scores, origins = joined(dataset)
    assert scores.tolist() == [0] * 4 + [7] * 3 + [14] * 4
    assert origins["frame"].tolist() == [0, 1, 2, 3, 0, 1, 2, 0, 1, 2, 3]


def test_features_are_accepted(loaded, data):
    features = {"depth": loaded["raw-array"], "photo": loaded["encoded-image"]}
    first = batches(cf.load_tfrecord(data / "foreign.tfrecord", features=features))[0]
    assert_same(first["depth"], counting(2, 3, dtype="int16"))
    assert (first["photo"].shape, first["photo"].dtype) == ((2, 3, 3), np.uint8)


def test_ragged_and_sparse_keep_their_types_and_values(loaded):
    for name, new in pickled.containers().items():
        assert_same(loaded[name], new)
    rows = [[row.tolist() for row in rows] for rows in loaded["ragged"].rows()]
    assert rows == [[[0], [1, 2]], [[3, 4, 5]]]


def test_a_zca_whitens_inverts_and_saves(loaded, tmp_path):
    for name, new in pickled.whitenings().items():
        old, path = loaded[name], tmp_path / f"{name}.npz"
        assert type(old) is cf.ZCA
        white = old(pickled.IMAGES)
        np.testing.assert_allclose(white, new(pickled.IMAGES), atol=1e-3)
        np.testing.assert_allclose(old.inverse(white), pickled.IMAGES, atol=1e-4)
        old.save(path)
        np.testing.assert_allclose(cf.ZCA.load(path)(pickled.IMAGES), white, atol=1e-5)


def test_an_image_sets_info_and_preprocessing_fit_its_images(loaded, data):
    new, info, old = pickled.image_set(data), loaded["image-info"], loaded["preprocessing"]
    assert info == new.info
    assert (info.class_names, info.num_classes) == (("cat", "dog", "eel"), 3)
    assert (type(old), type(old.zca)) == (cf.Preprocessing, cf.ZCA)
    assert old.mean + old.std == pytest.approx(new.preprocessing.mean + new.preprocessing.std)
    raw, white = cf.load_images(data / "images").arrays()[0], new.arrays()[0]
    np.testing.assert_allclose(old(raw), white, atol=1e-3)
    np.testing.assert_allclose(old.inverse(white), raw, atol=1e-3)


def test_stats_keep_their_figures(loaded, data):
    stats = loaded["stats"]
    assert type(stats) is type(cf.Loader(cf.load_hdf5(data / "numbers", "id"), "numpy").stats)
    assert stats.first_batch_seconds > 0
    assert stats.waiting_share == stats.waiting_seconds / stats.elapsed_seconds
    assert str(stats).startswith("6 batches, ")


def test_a_shard_from_auto_shard_still_turns_even_on(loaded, data):
    assert loaded["auto-shard"] == {"num_shards": 2, "shard_index": 0}
    dataset = cf.load_hdf5(data / "numbers", "id", batch_size=4, **loaded["auto-shard"])
    assert joined(dataset).tolist() == list(range(0, 22, 2))
