import json
import warnings

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf

import crossfeed as cf
from tests.support import KERAS_BACKEND, assert_same, batches, counting, joined, write_h5

FRAMES = counting(12, 4, 5)


@pytest.fixture
def scan(tmp_path):
    return write_h5(tmp_path / "scan.hdf5", {"data/image": FRAMES})


def ordered(paths, batch_size=5, **options):
    return cf.make_dataloader(paths, batch_size, **{"shuffle": False, **options})


def test_the_headline_call_yields_the_backends_own_tensors(tmp_path):
    values = np.random.default_rng(0).uniform(-60, 0, (3, 20, 8, 6)).astype("f4")
    for number, frames in enumerate(values):
        write_h5(tmp_path / f"{number}.hdf5", {"data/image": frames})
    loader = cf.make_dataloader(tmp_path, 32, image_range=(-60, 0), normalization_range=(0, 1))
    module = {"jax": "jaxlib"}.get(KERAS_BACKEND, KERAS_BACKEND)
    assert [type(x).__module__.split(".")[0] for x in loader] == [module] * len(loader)
    assert loader.element_spec == tf.TensorSpec((None, 8, 6, 1), tf.float32)
    expected = (values.reshape(60, -1) + 60) / 60
    assert_same(np.unique(joined(loader).reshape(60, -1), axis=0), np.unique(expected, axis=0))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, FRAMES[..., None]),
        ({"key": "image", "limit_n_samples": 3}, FRAMES[:3, ..., None]),
        ({"n_frames": 5}, np.stack([FRAMES[0:5], FRAMES[5:10]]).transpose(0, 2, 3, 1)),
        ({"n_frames": 2, "limit_n_frames": 5, "frame_axis": 0}, FRAMES[:4].reshape(2, 2, 4, 5)),
        (
            {"n_frames": 2, "frame_index_stride": 3, "overlapping_blocks": True, "frame_axis": 1},
            np.stack([FRAMES[:7], FRAMES[3:10]], axis=2),
        ),
        (
            {"n_frames": 2, "insert_frame_axis": False},
            np.concatenate([FRAMES[::2], FRAMES[1::2]], axis=-1)[..., None],
        ),
        ({"initial_frame_axis": -1}, FRAMES.transpose(2, 0, 1)[..., None]),
        ({"additional_axes_iter": (2,)}, FRAMES.transpose(0, 2, 1).reshape(60, 4, 1, 1)),
        ({"num_shards": 5, "shard_index": 1}, FRAMES[1::5, ..., None]),
        (
            {"dataset_repetitions": 3, "drop_remainder": True},
            np.tile(FRAMES, (3, 1, 1))[:35, ..., None],
        ),
        ({"image_range": (10, 20), "clip_image_range": True}, FRAMES.clip(10, 20)[..., None]),
        (
            {"image_range": (0, 2), "normalization_range": (-1, 3), "assert_image_range": False},
            FRAMES[..., None] * 2 - 1,
        ),
        ({"image_size": (2, 3), "cache": True, "prefetch": False}, FRAMES[:, 1:3, 1:4, None]),
        (
            {"image_size": (3, 2), "resize_axes": (2, 1), "n_frames": 2, "frame_axis": 0},
            FRAMES.reshape(6, 2, 4, 5)[:, :, 1:3, 1:4],
        ),
    ],
)
def test_options_against_numpy(scan, options, expected):
    loader = ordered(scan, **options)
    assert len(loader) == -(-len(expected) // 5)
    assert_same(joined(loader), expected)


@pytest.mark.parametrize("batch_size", [None, 0])
def test_no_batching(scan, batch_size):
    dataset = ordered(scan, batch_size, image_size=(2, 3), wrap_in_keras=False)
    assert not isinstance(dataset, cf.Loader)
    assert_same(np.stack(batches(dataset)), FRAMES[:, 1:3, 1:4, None])


@pytest.mark.parametrize(
    ("stored", "delivered"),
    [("f8", "f4"), ("f2", "f4"), ("c16", "c8"), ("u1", "u1"), (">i2", "i2"), ("?", "?")],
)
def test_types(tmp_path, stored, delivered):
    values = counting(3, 2, 2, dtype=stored)
    write_h5(tmp_path / "a.h5", {"data/image": values})
    assert_same(joined(ordered(tmp_path)), values.astype(delivered)[..., None])
    if stored != "c16":
        scaled = ordered(tmp_path, image_range=(-0.5, 15.5), normalization_range=(0, 1))
        assert_same(joined(scaled), (values.astype("f4")[..., None] + 0.5) / 16)


def test_a_later_file_is_not_cut_to_the_first_ones_type(tmp_path):
    write_h5(tmp_path / "a.h5", {"data/image": np.full((1, 2, 2), 9, "u1")})
    write_h5(tmp_path / "b.h5", {"data/image": np.full((1, 2, 2), 300.7, "f4")})
    assert_same(joined(ordered(tmp_path))[:, 0, 0, 0], np.float32([9, 300.7]))
    write_h5(tmp_path / "a.h5", {"data/image": np.full((1, 2, 2), 2**24 + 1, "i4")})
    with pytest.raises(cf.DataError, match=r"a\.h5.*int32.*b\.h5"):
        ordered(tmp_path)


def test_clipping_integers_keeps_them_within_fractional_bounds(tmp_path):
    write_h5(tmp_path / "a.h5", {"data/image": counting(1, 2, 3, dtype="u1")})
    clipped = ordered(tmp_path, image_range=(0.5, 300.5), clip_image_range=True)
    assert_same(joined(clipped).ravel(), np.uint8([1, 1, 2, 3, 4, 5]))


@pytest.mark.parametrize("value", [240.5, np.nan])
def test_a_value_out_of_range_names_the_file_the_frame_and_the_value(scan, value):
    with h5py.File(scan, "r+") as file:
        file["data/image"][7, 1, 1] = value
    remedy = "Repair the file" if np.isnan(value) else "clip_image_range"
    with pytest.raises(cf.DataError, match=rf"Frame 7 of .*scan\.hdf5.* {value}.*{remedy}"):
        batches(cf.make_dataloader(scan, 4, image_range=(0, 240)))


@pytest.mark.parametrize(
    ("method", "size", "options", "layer"),
    [
        ("resize", (7, 3), {}, "Resizing"),
        ("resize", (7, 3), {"interpolation": "nearest"}, "Resizing"),
        ("resize", (3, 6), {"crop_to_aspect_ratio": True}, "Resizing"),
        ("center_crop", (3, 2), {}, "CenterCrop"),
        ("center_crop", (6, 3), {}, "CenterCrop"),
        ("random_crop", (9, 4), {}, "RandomCrop"),
    ],
)
def test_resizing_evens_out_files_as_the_keras_layers_do(tmp_path, method, size, options, layer):
    files = [FRAMES[:3], counting(2, 8, 7, dtype="u1")]
    expected = []
    for number, frames in enumerate(files):
        write_h5(tmp_path / f"{number}.h5", {"data/image": frames})
        one_by_one = tf.data.Dataset.from_tensor_slices(frames[..., None].astype("f4"))
        expected += batches(one_by_one.map(getattr(keras.layers, layer)(*size, **options)))
    resizing = {"resize_type": method, "image_size": size, "resize_kwargs": options}
    np.testing.assert_allclose(joined(ordered(tmp_path, **resizing)), expected, rtol=1e-6)
    np.testing.assert_allclose(
        joined(ordered(tmp_path / "0.h5", **resizing)), expected[:3], rtol=1e-6
    )


@pytest.mark.parametrize(
    "options", [{"constant_values": -3}, {"mode": "reflect"}, {"mode": "symmetric"}]
)
def test_crop_or_pad_then_normalise(scan, options):
    loader = ordered(
        scan,
        resize_type="crop_or_pad",
        image_size=(15, 2),
        resize_kwargs=options,
        image_range=(0, 256),
        normalization_range=(0, 1),
    )
    padded = np.pad(FRAMES, [(0, 0), (5, 6), (0, 0)], **options)
    assert_same(joined(loader), padded[:, :, 1:3, None] / 256)


def test_random_crops_are_windows_that_vary_by_sample_and_epoch(scan):
    def corners(loader):
        crops = joined(loader)[..., 0]
        tops, lefts = np.divmod((crops[:, 0, 0] - FRAMES[:, 0, 0]).astype(int), 5)
        windows = [f[t : t + 2, c : c + 2] for f, t, c in zip(FRAMES, tops, lefts, strict=True)]
        assert_same(crops, np.stack(windows))
        return list(zip(tops, lefts, strict=True))

    loader, twin = (
        ordered(scan, resize_type="random_crop", image_size=(2, 2), seed=1) for _ in "ab"
    )
    epochs = [corners(loader) for _ in range(8)]
    assert len({corner for epoch in epochs for corner in epoch}) == 3 * 4
    assert epochs[0] != epochs[1]
    assert [corners(twin), corners(twin)] == epochs[:2]


def test_keras_augmentation_follows_the_epoch_and_not_the_history(scan):
    def build():
        layers = [keras.layers.RandomFlip(), keras.layers.RandomBrightness(0.1)]
        return ordered(scan, 2, augmentation=keras.Sequential(layers), seed=3)

    loader, other = build(), build()
    first, second = joined(loader), joined(loader)
    assert not np.array_equal(first, second)
    assert len(np.unique((first.sum((1, 2, 3)) - FRAMES.sum((1, 2))).round())) > 6
    other.set_epoch(1)
    assert_same(joined(other), second)


def test_a_function_augments_after_normalising_and_may_branch(scan):
    def negate_bright(images):
        if tf.reduce_max(images) > 0.5:
            images = -images
        return images

    ranges = {"image_range": (0, 256), "normalization_range": (0, 1)}
    images, _ = joined(ordered(scan, 6, augmentation=negate_bright, return_filename=True, **ranges))
    assert_same(images[..., 0], np.concatenate([FRAMES[:6], -FRAMES[6:]]) / 256)


def test_info(scan):
    options = {"n_frames": 2, "frame_index_stride": 2, "additional_axes_iter": (2,)}
    _, info = joined(ordered(scan, return_filename=True, **options))
    assert json.loads(info[8]) == {
        "fullpath": str(scan),
        "filename": "scan",
        "indices": [[4, 6], {"__type__": "slice", "start": None, "stop": 4, "step": None}, 3],
    }


def test_file_order_and_directory_splits(tmp_path):
    names = ["p2/s1", "p2/s10", "p2/s9", "p10/s1", "p10/s2"]
    for number, name in enumerate(names):
        write_h5(tmp_path / f"{name}.h5", {"data/image": np.full((1, 1, 1), number, "u1")})
    folders = [tmp_path / "p10", tmp_path / "p2"]
    assert joined(ordered(folders)).ravel().tolist() == [0, 2, 1, 3, 4]
    assert joined(ordered(folders, sort_files=False)).ravel().tolist() == [3, 4, 0, 2, 1]
    split = {"directory_splits": [0.5, 0.9], "search_file_tree_kwargs": {"parallel": False}}
    assert joined(ordered(folders, file_handle_cache_capacity=1, **split)).ravel().tolist() == [
        0,
        2,
        3,
    ]


def test_a_directory_split_loses_no_file_to_rounding(tmp_path):
    for number in range(100):
        write_h5(tmp_path / f"{number:03}.h5", {"data/image": np.full((1, 1, 1), number, "u1")})
    for share in 0.29, np.float32(0.29):
        found = joined(ordered([tmp_path], directory_splits=[share]))
        assert found.ravel().tolist() == [*range(29)]


def test_short_files_are_counted_in_one_warning(scan):
    for name in "ab":
        write_h5(scan.parent / f"{name}.h5", {"data/image": FRAMES[:3]})
    with warnings.catch_warnings(record=True, action="always") as caught:
        loader = ordered(scan.parent, None, n_frames=2, frame_index_stride=2)
    assert [str(w.message)[:19] for w in caught if w.category is cf.DataWarning] == [
        "Skipped 2 too-short"
    ]
    assert len(loader) == 3
    with pytest.raises(cf.DataError, match=r"no samples.*13 frames.*scan\.hdf5"):
        ordered(scan, n_frames=13)


def test_cached_samples_are_read_once_and_still_reshuffled(scan, monkeypatch):
    loader = cf.make_dataloader(scan, 4, cache=True, seed=0)
    first = joined(loader)
    monkeypatch.delattr("os.preadv")
    monkeypatch.delattr("crossfeed.loaders.arrays.compiled.slabs.SlabReader.read")
    second = joined(loader)
    assert not np.array_equal(first, second)
    assert_same(np.sort(second, axis=0), FRAMES[..., None])


def test_zea_files_are_checked_against_their_scan_group(tmp_path):
    for name in "ab":
        write_h5(tmp_path / f"{name}.hdf5", {"data/image/values": FRAMES, "scan/n_frames": 11})
    before = sorted(tmp_path.iterdir())
    with pytest.raises(cf.DataError, match=r"(?s)2 files.*a\.hdf5.*n_frames is 11.*b\.hdf5"):
        ordered(tmp_path)
    assert len(joined(ordered(tmp_path, validate=False))) == 24
    assert sorted(tmp_path.iterdir()) == before


def test_unlike_frames_need_a_resize(scan):
    write_h5(scan.parent / "wide.h5", {"data/image": counting(2, 4, 9)})
    with pytest.raises(cf.DataError, match=r"wide\.h5.*image_size"):
        ordered(scan.parent)
    with pytest.raises(cf.DataError, match=r"wide\.h5.*resize_axes"):
        ordered(scan.parent, image_size=(1, 1), resize_axes=(0, 2))


@pytest.mark.parametrize(
    ("options", "error", "match"),
    [
        ({"colour": 1}, TypeError, "colour"),
        ({"batch_size": -1}, ValueError, "batch_size"),
        ({"n_frames": 0}, ValueError, "n_frames"),
        ({"num_shards": 2}, ValueError, "shard_index"),
        ({"normalization_range": (0, 1)}, ValueError, "image_range"),
        ({"image_range": (1, 1)}, ValueError, "image_range"),
        ({"image_range": 5}, ValueError, "image_range"),
        ({"resize_type": "resize"}, ValueError, "image_size"),
        ({"resize_type": "zoom", "image_size": (2, 2)}, ValueError, "zoom"),
        ({"image_size": (2, 2, 2)}, ValueError, "image_size"),
        ({"image_size": (2, 2), "frame_axis": 0}, ValueError, "resize_axes"),
        ({"image_size": (2, 2), "resize_axes": (0, 3)}, ValueError, "resize_axes"),
        ({"image_size": (2, 2), "resize_kwargs": {"tilt": 1}}, ValueError, "tilt"),
        ({"augmentation": "flip"}, TypeError, "augmentation"),
        ({"directory_splits": [0.5, 0.5]}, ValueError, "directory_splits"),
        ({"additional_axes_iter": (0,)}, ValueError, "axes"),
    ],
)
def test_bad_arguments(scan, options, error, match):
    with pytest.raises(error, match=match):
        ordered(scan, **options)


def test_float16_is_clipped_to_the_exact_bound(tmp_path):
    write_h5(tmp_path / "a.h5", {"data/image": np.float16([[[0.5]]])})
    loader = cf.make_dataloader(tmp_path, 1, image_range=(0, 0.1), clip_image_range=True)
    assert joined(loader).item() == np.float32(0.1)


def test_iterated_axes_may_be_an_array(tmp_path):
    write_h5(tmp_path / "a.h5", {"data/image": counting(2, 3, 4, 5)})
    options = {"initial_frame_axis": 1, "additional_axes_iter": np.array([0])}
    assert len(cf.make_dataloader(tmp_path, None, **options)) == 6
