"""Overlapping clips, whose frames are resized once, equal TensorFlow's resize of each clip."""

import h5py
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import crossfeed as cf
from crossfeed.zea.bilinear import Bilinear
from tests.support import joined, write_h5

SIZE = (5, 4)
SIDES = st.tuples(st.integers(1, 40), st.integers(1, 40))


def frames(*shape, dtype="uint8"):
    return np.random.default_rng(0).integers(0, 200, shape).astype(dtype)


def clips(path, batch_size=4, **options):
    resizing = {"image_size": SIZE, "resize_type": "resize", "shuffle": False}
    return cf.make_dataloader(
        path, batch_size, n_frames=3, overlapping_blocks=True, **resizing | options
    )


def expected(values):
    """Frames last."""
    windows = np.lib.stride_tricks.sliding_window_view(values, 3, axis=0).astype(np.float32)
    resized = tf.image.resize(windows.reshape(*windows.shape[:3], -1), SIZE).numpy()
    return resized.reshape(*resized.shape[:3], *windows.shape[3:])


@given(SIDES, SIDES, st.integers(1, 3), st.sampled_from(["u1", "i4", "f2", "f8", "bool"]))
def test_the_resize_is_tensorflows(shape, size, channels, dtype):
    image = frames(*shape, channels, dtype=dtype)
    answer = tf.image.resize(image.astype(np.float32), size).numpy()
    (resized,) = Bilinear(image.shape, size).each(image[None])
    np.testing.assert_allclose(resized, answer, atol=1e-4, strict=True)


@pytest.mark.parametrize(
    ("shape", "dtype", "storage", "options", "change"),
    [
        ((7, 12, 9), "u1", {}, {}, lambda x: x),
        ((7, 12, 9), ">i2", {"chunks": (2, 5, 5)}, {"cache": True}, lambda x: x),
        (
            (7, 12, 9),
            "f8",
            {"chunks": (1, 12, 9), "compression": "gzip"},
            {"image_range": (0, 200), "normalization_range": (-1, 1)},
            lambda x: x / 100 - 1,
        ),
        ((7, 12, 9, 2), "u1", {}, {"resize_axes": (0, 1)}, lambda x: x),
        (
            (7, 12, 9, 2),
            "f4",
            {},
            {"insert_frame_axis": False},
            lambda x: x.swapaxes(-1, -2).reshape(*x.shape[:3], 6),
        ),
    ],
)
def test_they_equal_resized_clips(tmp_path, shape, dtype, storage, options, change):
    values = frames(*shape, dtype=dtype)
    loader = clips(write_h5(tmp_path / "a.h5", {"data/image": values}, **storage), **options)
    answer = change(expected(values))
    assert loader.element_spec.shape[1:] == answer.shape[1:]
    np.testing.assert_allclose(joined(loader), answer, atol=1e-4, strict=True)


def test_clipping_comes_before_the_resize_and_a_value_out_of_range_is_refused(tmp_path):
    values = frames(7, 12, 9)
    values[5, 0, 0] = 255
    path = write_h5(tmp_path / "a.h5", {"data/image": values})
    clipped = joined(clips(path, image_range=(0, 100), clip_image_range=True))
    np.testing.assert_allclose(clipped, expected(values.clip(0, 100)), atol=1e-4)
    with pytest.raises(cf.DataError, match=r"sample at frame 3 .* holds 255"):
        joined(clips(path, image_range=(0, 200)))


@pytest.mark.usefixtures("either_path")
def test_each_frame_is_decoded_and_resized_once_until_it_changes(tmp_path, monkeypatch, decoded):
    values, calls = frames(7, 12, 9), []
    path = write_h5(tmp_path / "a.h5", {"data/image": values}, chunks=(1, 12, 9), compression="lzf")
    resize = Bilinear.each
    monkeypatch.setattr(Bilinear, "each", lambda *a: calls.extend(a[1]) or resize(*a))
    loader = clips(path, 2)
    for _ in range(2):
        joined(loader)
    assert len(decoded) == len(calls) == 7
    with h5py.File(path, "r+") as file:
        file["data/image"][3] = values[3] = 9
    np.testing.assert_allclose(joined(loader), expected(values), atol=1e-4)
