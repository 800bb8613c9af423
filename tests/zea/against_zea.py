"""`make_dataloader` beside the real zea 0.0.11. Opt-in: `scripts/test --session zea`."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import crossfeed as cf
from tests.support import write_h5

os.environ.update(HF_HUB_OFFLINE="1", WANDB_MODE="disabled", ZEA_DISABLE_CACHE="1")

from zea.backend.tensorflow.dataloader import make_dataloader as zeas_dataloader

pytestmark = pytest.mark.filterwarnings("ignore::crossfeed.DataWarning")

DECIBELS = {"image_range": (-60, 0)}
UNIT = {**DECIBELS, "normalization_range": (0, 1)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    ours = tmp_path_factory.mktemp("ours")
    generator = np.random.default_rng(0)
    for name, frames in [("a/scan_2", 9), ("a/scan_10", 7), ("a/scan_1", 12), ("b/scan_11", 3)]:
        image = generator.uniform(-60, 0, (frames, 10, 13))
        datasets = {
            "data/image": image.astype("f4"),
            "data/double": image,
            "data/half": image.astype("f2"),
            "data/bytes": generator.integers(0, 256, image.shape, "u1"),
            "data/complex": image + 1j * image[::-1],
            "data/volume": generator.uniform(-60, 0, (frames, 4, 6, 7)).astype("f4"),
            "data/channels": generator.uniform(-60, 0, (frames, 2, 5, 6, 3)).astype("f4"),
            "data/uneven": generator.uniform(-60, 0, (frames, 4 + frames, 11)).astype("f4"),
        }
        write_h5(ours / f"{name}.hdf5", datasets, compression="gzip" if frames % 2 else None)
    return ours


def both(folder, paths=("",), batch_size=4, **options):
    """One pass of each, ours first."""
    options = {"shuffle": False, "validate": False, **options}
    # zea cannot open a file that an earlier call of its own still holds.
    copy = shutil.copytree(folder, Path(tempfile.mkdtemp(dir=folder.parent), folder.name))
    return [
        list(make([str(root / path) for path in paths], batch_size, **options))
        for make, root in ((cf.make_dataloader, folder), (zeas_dataloader, copy))
    ]


def assert_equal_batches(ours, theirs):
    assert len(ours) == len(theirs) > 0
    for our, their in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(np.asarray(our), np.asarray(their), strict=True)


def resizing(method, size, **more):
    return {"resize_type": method, "image_size": size, **more}


@pytest.mark.parametrize(
    "options",
    [
        {},
        *({"key": key} for key in ("image", "double", "half", "bytes", "complex", "channels")),
        {"batch_size": None},
        {"batch_size": 0},
        {"drop_remainder": True},
        {"limit_n_samples": 14},
        {"limit_n_frames": 5},
        {"limit_n_samples": 0, "limit_n_frames": 0, "dataset_repetitions": 0},
        {"dataset_repetitions": 3, "cache": True},
        {"num_shards": 3, "shard_index": 2, "dataset_repetitions": 2, "limit_n_samples": 20},
        {"prefetch": False, "wrap_in_keras": False},
        {"paths": ("b", "a")},
        {"paths": ("b/scan_11.hdf5", "a/scan_10.hdf5", "a/scan_2.hdf5"), "sort_files": False},
        {"file_handle_cache_capacity": 1},
        UNIT,
        {**UNIT, "key": "double"},
        {**UNIT, "key": "half"},
        {"key": "bytes", "image_range": (0, 255), "normalization_range": (-1, 1)},
        {"key": "bytes", "image_range": (10, 200), "clip_image_range": True},
        {"image_range": (-50.5, -7), "normalization_range": (0.1, 2.7), "clip_image_range": True},
        {"image_range": (-30, 0), "normalization_range": (1, 0), "assert_image_range": False},
        {**UNIT, "augmentation": lambda images: tf.reverse(images, [1]) - tf.reduce_max(images)},
        {**UNIT, "augmentation": keras.Sequential([keras.layers.Rescaling(3, 1)])},
        *(
            resizing(method, size, **more)
            for method in ("resize", "center_crop", "crop_or_pad")
            for size in ((5, 8), (15, 16), (7, 20))
            for more in ({}, {**UNIT, "n_frames": 2})
        ),
        resizing("random_crop", (10, 13)),
        resizing("random_crop", (12, 20)),
        resizing("resize", (6, 9), key="bytes"),
        resizing("center_crop", (6, 9), key="bytes"),
        resizing("resize", (6, 9), key="uneven"),
        resizing("resize", (6, 9), batch_size=None),
        resizing("resize", (6, 9), resize_kwargs={"interpolation": "bicubic"}),
        resizing("resize", (6, 4), resize_kwargs={"crop_to_aspect_ratio": True}),
        resizing("resize", (5, 5), key="volume"),
        resizing("resize", (5, 8), key="channels", resize_axes=(1, 2)),
        resizing("center_crop", (4, 3), key="volume", n_frames=3, resize_axes=(1, 2)),
        resizing("center_crop", (4, 3), key="volume", frame_axis=0, resize_axes=(3, 1)),
    ],
    ids=lambda options: ",".join(f"{k}={v}" for k, v in options.items() if not callable(v)),
)
def test_options(folder, options):
    assert_equal_batches(*both(folder, **options))


@st.composite
def cuts(draw):
    key, rank = draw(st.sampled_from([("image", 3), ("volume", 4), ("channels", 5)]))
    # Only the first axis differs between the files, so it must not stay in a sample.
    frames_from = draw(st.sampled_from([0, 0, 2]))
    others = [axis for axis in range(1, rank) if axis != frames_from]
    iterated = draw(st.lists(st.sampled_from(others), unique=True, max_size=rank - 3))
    iterated += [0] * bool(frames_from)
    # zea joins frames wrongly, or fails, unless they lie on the first axis that it reads.
    insert = draw(st.booleans()) or (frames_from == 2 and 1 not in iterated)
    sample_rank = rank - 1 - len(iterated) + insert
    return {
        "key": key,
        "initial_frame_axis": frames_from,
        "additional_axes_iter": tuple(sorted(iterated)) or None,
        "insert_frame_axis": insert,
        "frame_axis": draw(st.integers(-1, sample_rank - 1)),
        "n_frames": draw(st.integers(1, 2 if frames_from else 3)),
        "frame_index_stride": draw(st.integers(1, 2)),
        "overlapping_blocks": draw(st.booleans()),
        "limit_n_frames": draw(st.sampled_from([None, 8])),
        "limit_n_samples": draw(st.sampled_from([None, 40])) if not iterated else 60,
        "batch_size": draw(st.integers(1, 9)),
    }


@settings(max_examples=settings().max_examples * 3 // 5)
@given(cuts())
def test_any_way_to_cut_samples(folder, options):
    assert_equal_batches(*both(folder, **options))


def test_directory_splits(folder):
    # zea takes a folder's files in the file system's order, so only the count can be compared.
    ours, theirs = both(folder, ("a", "b"), None, limit_n_frames=1, directory_splits=[0.9, 1.0])
    assert len(ours) == len(theirs) == 3


def test_a_shuffled_pass_holds_the_same_samples(folder):
    passes = [np.concatenate(each) for each in both(folder, shuffle=True, seed=1, **UNIT)]
    assert_equal_batches(*(np.unique(each, axis=0) for each in passes))


@pytest.mark.parametrize(
    "options",
    [{}, {"key": "volume", "n_frames": 2, "frame_index_stride": 2, "additional_axes_iter": (2,)}],
)
def test_info(folder, options):
    ours, theirs = both(folder, return_filename=True, **options)
    assert_equal_batches(*([images for images, _ in each] for each in (ours, theirs)))
    our_info, their_info = (
        [json.loads(text) for _, info in each for text in info.numpy()] for each in (ours, theirs)
    )
    for info in our_info + their_info:
        info["fullpath"] = info["fullpath"].partition(f"/{folder.name}/")[2]
    assert our_info[0]["fullpath"] == "a/scan_1.hdf5"
    assert our_info == their_info
