"""`statistics` and `standardize`, against NumPy."""

import pickle
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import crossfeed as cf
from crossfeed.loaders.arrays.compiled import loop
from crossfeed.loaders.core import conversion, plan
from tests.sources import COUNT, SOURCES, image, row, write_files
from tests.support import assert_same, counting, write_h5

pytestmark = pytest.mark.one_backend


def assert_describes(found, values, axis=None):
    values = np.asarray(values, np.float64)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        for name in ("mean", "std", "min", "max"):
            expected = getattr(np, f"nan{name}")(values, axis)
            np.testing.assert_allclose(getattr(found, name), expected, 1e-11, 1e-12, strict=True)
    np.testing.assert_array_equal(found.count, (~np.isnan(values)).sum(axis), strict=True)
    np.testing.assert_array_equal(found.nan_count, np.isnan(values).sum(axis), strict=True)


@given(
    st.sampled_from([None, 0, -1, (0, 2), (), (1, 2)]),
    st.sampled_from(["f4", "f8", "u2", ">i8"]),
    st.sampled_from([0, 0.3, 0.97]),
    st.sampled_from([4096, 3]),
)
def test_any_axes_stay_exact_far_from_zero(tmp_path_factory, axis, dtype, gaps, group):
    rng = np.random.default_rng(0)
    values = rng.normal(10**4, 1, (40, 2, 3, 4)).astype(dtype)
    if values.dtype.kind == "f":
        values[rng.random(values.shape) < gaps] = np.nan
    source = cf.open_hdf5(write_h5(tmp_path_factory.mktemp("s") / "a.h5", {"x": values}), "x")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "_GROUP_SAMPLES", group)
        found = source.statistics(axis=axis)
    reduced = None if axis is None else (0, *(np.array(axis, int).ravel() % 3 + 1))
    assert_describes(found, values, reduced)


@given(
    st.integers(1, 5),
    st.integers(1, 3),
    st.integers(1, 3),
    st.sampled_from([{}, {"stack_axis": -1}, {"concatenate": True}, {"iterate": [1]}]),
    st.lists(st.integers(0, 99), min_size=1, max_size=30),
    st.sampled_from([4096, 3]),
)
def test_each_stored_frame_counts_once(tmp_path_factory, frames, stride, shift, more, picks, group):
    """Each value is stored once, so the values that count are the distinct ones."""
    groups = {f"{n}/x": counting(13 + n, 2, start=100 * n) ** 2 for n in range(3)}
    path = write_h5(tmp_path_factory.mktemp("s") / "a.h5", groups)
    source = cf.open_hdf5(path, cf.Field("*/x", frames=frames, stride=stride, **more), shift=shift)
    some = source.subset(np.array(picks) % len(source))
    for each in (source, some, cf.Source.concatenate([some, source]).rescale((0, 2**16))):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(plan, "_GROUP_SAMPLES", group)
            assert_describes(each.statistics(), np.unique(each.values()))


def test_windows_by_channel_and_by_place_and_values_of_a_whole_group(tmp_path):
    first, second = counting(9, 2) ** 2, -counting(4, 2)
    path = write_h5(tmp_path / "a.h5", {"a/x": first, "b/x": second, "a/g": 1.0, "b/g": 3.0})
    source = cf.open_hdf5(path, {"x": cf.Field("*/x", frames=3), "g": "*/g"}, shift=1)
    assert_describes(source.statistics("x", axis=0), np.concatenate([first, second]), 0)
    assert_describes(source.statistics("x", axis=1), source.values("x"), (0, 2))
    assert_describes(source.statistics("g"), [1, 3])
    assert_describes(cf.Source.zip((source, source)).statistics((1, "g")), [1, 3])


def test_padding_and_skipped_samples_do_not_count(tmp_path):
    folder, numbers = write_files(tmp_path), range(COUNT)
    pixels = np.concatenate([image(n).reshape(-1, 3) for n in numbers])
    for name, field in (("padded images", None), ("ragged records", "image")):
        assert_describes(SOURCES[name](folder).statistics(field, axis=(0, 1)), pixels, 0)
    grid = np.concatenate([row(n + k) for n in numbers for k in range(4)])
    assert_describes(SOURCES["padded"](folder).statistics((1, 1)), grid)
    with pytest.warns(cf.DataWarning, match="Skipped"):
        found = SOURCES["damaged"](folder).statistics()
    assert_describes(found, [n for n in numbers if n // 2 not in (1, 7)])
    with pytest.raises(ValueError, match="axis must include 0"):
        SOURCES["padded images"](folder).statistics(axis=1)
    with pytest.raises(ValueError, match="real numbers with field="):
        SOURCES["strings"](folder).statistics("text")


def test_images_of_any_size_from_python_have_statistics_for_each_channel():
    images = [counting(2, 5, 3), [], counting(4, 1, 3) ** 2]
    source = cf.as_source(images, shapes="pad")
    found = source.statistics(axis=(0, 1))
    assert_describes(found, np.concatenate([np.reshape(each, (-1, 3)) for each in images]), 0)
    scaled = source.standardize(found).values()
    np.testing.assert_allclose(scaled[2, :, :1], (images[2] - found.mean) / found.std, 1e-5)

    with_gray = cf.as_source([*images, counting(2, 2, 1)], shapes="pad")
    with pytest.raises(ValueError, match="sizes 3 and 1 along axis 2"):
        with_gray.statistics(axis=(0, 1))
    with pytest.raises(cf.DataError, match=r"Sample 3 has the shape \[2, 2, 1\]"):
        with_gray.standardize(found).values()


def test_frames_that_are_converted_in_two_ways_count_twice():
    source = cf.as_source(np.float32([1, 2]))
    parts = [source, *(source.standardize((mean, 1)) for mean in (5, 9, 9))]
    assert_describes(cf.Source.concatenate(parts).statistics(), [1, 2, -4, -3, -8, -7])


def test_progress_is_shown(monkeypatch, capsys):
    monkeypatch.setattr("crossfeed.loaders.progress.DELAY_SECONDS", 0)
    cf.as_source(range(5)).statistics()
    assert "Statistics" in capsys.readouterr().err


@given(
    st.sampled_from(["u1", ">i2", "f2", "f4", "i4", "f8"]),
    st.sampled_from([{}, {"frames": 2}, {"frames": 3, "stack_axis": -1}, {"axis": 1}]),
    st.sampled_from([{}, {"chunks": (1, 4, 150)}, {"chunks": (3, 9, 400), "compression": "gzip"}]),
    st.sampled_from([None, 0, -1, (0, 1), ()]),
    st.booleans(),
)
def test_standardizing_gives_the_same_bits_on_both_paths(
    tmp_path_factory, dtype, cut, storage, axis, rescales
):
    values = np.random.default_rng(0).uniform(0, 200, (9, 9, 400)).astype(dtype)
    path = write_h5(tmp_path_factory.mktemp("s") / "a.h5", {"x": values}, **storage)

    def opened():
        source = cf.open_hdf5(path, cf.Field("x", **cut))
        return source.rescale((0, 255), (-1, 1)) if rescales else source

    found, given, picks = opened().statistics(axis=axis), opened().values(), [2, 0, 1]
    mean, std = (np.expand_dims(each, found.axis) for each in (found.mean, found.std))
    exact = np.can_cast(given.dtype, "f4")
    mean, std = (each.astype("f4" if exact else "f8") for each in (mean, np.where(std, std, 1)))
    expected = ((given - mean) / std).astype("f4")[picks]

    with pytest.MonkeyPatch.context() as patch:
        if exact:
            patch.setattr(conversion.Standardize, "__call__", lambda *_: pytest.fail("In NumPy."))
        assert_same(opened().standardize(found).read(picks), expected)
        halves = [opened().subset([0, 1]), opened().subset([2])]
        assert_same(cf.Source.concatenate(halves).standardize(found).read(picks), expected)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop, "is_on", False)
        assert_same(opened().standardize(found).read(picks), expected)
    assert_same(cf.as_source(given).standardize(found).read(picks), expected)


def test_constant_empty_and_precise_channels(tmp_path):
    noise = np.random.default_rng(0).normal(size=1000)
    values = np.stack([np.full(1000, 0.1), np.full(1000, np.nan), 1.7e9 + noise], 1)
    source = cf.open_hdf5(write_h5(tmp_path / "a.h5", {"n": noise, "x": values}), ("n", "x"))
    found = pickle.loads(pickle.dumps(source.statistics(1, axis=())))
    assert (found.mean[0], found.std[0], found.count[1]) == (0.1, 0, 0)
    untouched, scaled = source.standardize(found).read(slice(None))
    assert_same(untouched, noise)
    assert_same(scaled[:, :2], np.float32([[0, np.nan]] * 1000))
    np.testing.assert_allclose(scaled[:, 2], (noise - noise.mean()) / noise.std(), atol=1e-5)


def test_records_and_padded_images_are_standardized_before_padding(tmp_path):
    folder, pair = write_files(tmp_path), ([1, 2, 3], 4)
    expected = (image(0) - np.float32([1, 2, 3])) / 4
    assert_same(
        SOURCES["ragged records"](folder).standardize(pair, fields="image")[0]["image"], expected
    )
    batch, _ = SOURCES["padded images"](folder).standardize(pair).read([0, 1])
    assert_same(batch[0], np.pad(expected, [(0, 1), (0, 0), (0, 0)]))


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        (([1, 2], [1, 1]), ValueError, r"shape \[2\] does not fit samples of shape \[2, 3\]"),
        ((0, -1), ValueError, "not negative"),
        ((np.nan, 1), ValueError, "finite"),
        (0.5, TypeError, "pair"),
    ],
)
def test_refusals(given, error, message):
    with pytest.raises(error, match=message):
        cf.as_source(np.zeros((4, 2, 3))).standardize(given)


def test_infinite_values_give_no_usable_statistics():
    source = cf.as_source([1.0, np.inf, 2.0])
    assert source.statistics().mean == np.inf
    with pytest.raises(ValueError, match="finite"):
        source.standardize(source.statistics())
