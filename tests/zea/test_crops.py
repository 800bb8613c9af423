"""Crops that are read on their own are windows of the whole frames."""

import os

import h5py
import hdf5plugin
import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import crossfeed as cf
from crossfeed.loaders.arrays.compiled import loop
from crossfeed.loaders.arrays.storage import contiguous
from crossfeed.zea import image_stages
from tests.support import assert_same, batches, counting, joined, write_h5

STORAGE = [
    lambda rank: {},
    lambda rank: {"chunks": (1, 4, 3, 2)[:rank], "compression": "gzip"},
    lambda rank: {"chunks": (3, 4, 3, 2)[:rank]},
    lambda rank: {"chunks": (1, 4, 3, 2)[:rank], **hdf5plugin.BZip2()},
]
CUTS = [
    ((7, 9, 8), {}),
    ((7, 9, 8), {"insert_frame_axis": False}),
    ((7, 9, 8), {"n_frames": 3, "overlapping_blocks": True}),
    ((7, 9, 8), {"n_frames": 2, "insert_frame_axis": False}),
    ((7, 9, 8), {"n_frames": 2, "frame_axis": 0, "resize_axes": (1, 2)}),
    ((7, 9, 8), {"initial_frame_axis": 1}),
    ((7, 9, 8), {"resize_axes": (1, 0)}),
    ((7, 9, 8, 2), {"insert_frame_axis": False, "return_filename": True}),
    ((7, 9, 8, 2), {"n_frames": 2, "insert_frame_axis": False, "cache": True}),
    ((7, 5, 9, 8), {"additional_axes_iter": (1,), "dataset_repetitions": 2}),
]


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize(("case", "cut"), list(enumerate(CUTS)))
def test_they_equal_the_centres_of_whole_frames(tmp_path, monkeypatch, case, cut):
    (shape, options), storage = cut, STORAGE[case % len(STORAGE)]
    for number, dtype in enumerate(["i2", ">i2" if case % 3 == 2 else "i2"]):
        values = counting(*shape, dtype=dtype, start=10_000 * number)
        write_h5(tmp_path / f"{number}.h5", {"data/image": values}, **storage(len(shape)))
    options = {**options, "seed": 5, "batch_size": [4, 1, None][case % 3]}
    options |= {"image_range": (-(2**15), 2**15), "normalization_range": (-1, 1)}

    def loaded(least_frame_bytes, **more):
        monkeypatch.setattr(image_stages, "_MIN_FRAME_BYTES_TO_CROP", least_frame_bytes)
        loader = cf.make_dataloader(tmp_path, **options | more)
        return (len(loader), loader.element_spec), batches(loader)

    facts, centred = loaded(0, image_size=(5, 3))
    expected_facts, expected = loaded(2**40, image_size=(5, 3))
    assert facts == expected_facts
    assert_same(centred, expected)


@settings(max_examples=20)
@given(
    st.sampled_from(STORAGE),
    st.sampled_from([(5, 9, 8), (5, 9, 8, 2)]),
    st.tuples(st.integers(1, 9), st.integers(1, 8)),
    st.sampled_from([0, contiguous.CALL_BYTES]),
    st.booleans(),
)
def test_random_ones_cut_one_place_from_all_frames_of_a_sample(
    tmp_path_factory, storage, shape, size, call_bytes, is_compiled
):
    values = counting(*shape, dtype="i2")
    path = tmp_path_factory.mktemp("frames") / "a.h5"
    write_h5(path, {"data/image": values}, **storage(len(shape)))
    clips = {"n_frames": 2, "overlapping_blocks": True, "resize_axes": (0, 1)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(image_stages, "_MIN_FRAME_BYTES_TO_CROP", 0)
        patch.setattr(contiguous, "CALL_BYTES", call_bytes)
        patch.setattr(loop, "is_on", is_compiled)
        samples = joined(anywhere(path, image_size=size, **clips))
    assert len(samples) == 4
    for frame, sample in enumerate(samples):
        _, top, left, *_ = np.unravel_index(int(sample.flat[0]), shape)
        window = values[frame : frame + 2, top : top + size[0], left : left + size[1]]
        assert_same(sample, np.moveaxis(window, 0, -1).astype(np.float32))


def anywhere(path, **options):
    return cf.make_dataloader(path, 3, shuffle=False, resize_type="random_crop", **options)


@pytest.fixture
def places(tmp_path):
    """A frame whose crop of 255 x 254 starts with one of six values."""
    return write_h5(tmp_path / "a.h5", {"data/image": counting(1, 256, 256).repeat(30, axis=0)})


def corners(batches):
    return np.concatenate([cf.testing.to_numpy(batch)[:, 0, 0, 0] for batch in batches]).tolist()


def test_places_are_even_and_follow_the_seed_the_epoch_and_the_repeat(places):
    def loader(**options):
        return anywhere(places, image_size=(255, 254), **options)

    seeded = loader(seed=1, dataset_repetitions=10)
    first, second = corners(seeded), corners(seeded)
    values, counts = np.unique(first + second, return_counts=True)
    assert values.tolist() == [0, 1, 2, 256, 257, 258]
    assert 70 < counts.min() <= counts.max() < 130
    assert first[:30] not in (first[30:60], second[:30], corners(loader(seed=2)))
    assert first[:30] == corners(loader(seed=1)) == corners(loader(resize_kwargs={"seed": 1}))


def test_an_unseeded_pass_resumes_with_the_same_places(places):
    loader, later = (anywhere(places, image_size=(255, 254)) for _ in range(2))
    iterator = iter(loader)
    for _ in range(4):
        next(iterator)
    later.load_state_dict(loader.state_dict())
    rest = corners(iterator)
    assert len(rest) == 18
    assert corners(later) == rest


@pytest.fixture
def large():
    return np.random.default_rng(0).random((3, 512, 512), np.float32)


def centres(path, **options):
    return cf.make_dataloader(path, 2, shuffle=False, image_size=(20, 10), **options)


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="only Linux counts what is read")
@pytest.mark.usefixtures("either_path")
def test_only_the_rows_of_a_crop_are_read(tmp_path, large):
    loader = centres(write_h5(tmp_path / "a.h5", {"data/image": large}))
    read = []
    for _ in range(4):  # Imports read too, and so does xdist when it hands this worker more tests.
        before = psutil.Process().io_counters().read_chars
        assert_same(joined(loader), large[:, 246:266, 251:261, None])
        read.append(psutil.Process().io_counters().read_chars - before)
    # Besides the 20 rows, a pass reads a few hundred bytes of /proc and /sys.
    assert 0 < min(read) < large[:, :21].nbytes


@pytest.mark.usefixtures("either_path")
def test_only_the_chunks_of_a_crop_are_decoded(tmp_path, large, decoded):
    path = write_h5(tmp_path / "a.h5", {"data/image": large}, chunks=(1, 64, 64), compression="lzf")
    assert_same(joined(centres(path)), large[:, 246:266, 251:261, None])
    assert len(decoded) == 3 * 4


def test_the_range_is_still_checked_outside_the_crop(tmp_path, large):
    large[1, 0, 0] = 7
    path = write_h5(tmp_path / "a.h5", {"data/image": large})
    with pytest.raises(cf.DataError, match=r"Frame 1 .* holds 7\.0"):
        joined(centres(path, image_range=(0, 1)))


def test_an_edit_is_followed_and_a_truncation_refused(tmp_path, large):
    path = write_h5(tmp_path / "a.h5", {"data/image": large})
    loader = centres(path)
    joined(loader)
    with h5py.File(path, "r+") as file:
        del file["data/image"]
        file.create_dataset("data/image", data=-large, chunks=(1, 100, 100))
    assert_same(joined(loader), -large[:, 246:266, 251:261, None])
    os.truncate(path, 10_000)
    with pytest.raises(cf.DataError, match="has changed"):
        joined(loader)
