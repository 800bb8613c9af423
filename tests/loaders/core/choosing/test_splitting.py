"""Splits and folds, beside the guarantees of scikit-learn's splitters."""

import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from sklearn import model_selection

import crossfeed as cf
from tests.support import aged, counting, write_h5

pytestmark = pytest.mark.one_backend
seeds = st.integers(0, 99)
shares = st.lists(st.integers(1, 9), min_size=2, max_size=5).map(lambda s: np.divide(s, sum(s)))


def numbers(count):
    return cf.as_source(range(count))


def ids(parts):
    return [part.values().tolist() for part in parts]


def assert_partition(parts, count):
    assert sorted(itertools.chain(*parts)) == list(range(count))
    assert all(part == sorted(part) for part in parts)


@pytest.mark.parametrize(
    ("count", "fractions", "sizes"),
    [
        (100, [0.29, 0.71], [29, 71]),
        (10, [1 / 3] * 3, [4, 3, 3]),
        (7, [0.5, 0.3, 0.2], [4, 2, 1]),
        (19, [0.8, 0.1, 0.1], [15, 2, 2]),
        (10, [0.15, 0.25, 0.6], [2, 2, 6]),
        (10, [7, 3], [7, 3]),
    ],
)
def test_sizes_are_rounded_by_largest_remainder(count, fractions, sizes):
    parts = ids(numbers(count).split(fractions))
    assert list(map(len, parts)) == sizes
    assert_partition(parts, count)


def test_a_split_follows_its_seed_alone_and_is_frozen():
    assert ids(numbers(10).split([0.7, 0.3]))[1] == [1, 2, 8]
    assert len({str(ids(numbers(30).split([0.5, 0.5], seed=seed))) for seed in range(9)}) == 9
    held_out = [ids(numbers(5).split([0.8, 0.2], seed=seed))[1][0] for seed in range(200)]
    assert np.bincount(held_out).min() > 25


@given(st.lists(st.integers(0, 6), min_size=45, max_size=150), shares, seeds)
def test_a_stratified_split_has_exact_sizes_and_each_class_to_within_one(labels, fractions, seed):
    labels, source = np.array(labels), numbers(len(labels))
    parts = ids(source.split(fractions, stratify=labels, seed=seed))
    assert_partition(parts, len(labels))
    assert list(map(len, parts)) == list(map(len, source.split(fractions)))
    for part in parts:
        exact = np.bincount(labels, minlength=7) * len(part) / len(labels)
        assert np.abs(np.bincount(labels[part], minlength=7) - exact).max() <= 1


@pytest.mark.filterwarnings("ignore:The least populated class")
@given(st.lists(st.integers(0, 3), min_size=30, max_size=90), st.integers(2, 6), seeds)
def test_folds_are_as_even_as_scikit_learns(labels, k, seed):
    labels = np.array(labels)
    pairs = list(map(ids, numbers(len(labels)).folds(k, stratify=labels, seed=seed)))
    for pair in pairs:
        assert_partition(pair, len(labels))
    ours = [held_out for _, held_out in pairs]
    assert_partition(ours, len(labels))
    theirs = [test for _, test in model_selection.StratifiedKFold(k).split(labels, labels)]

    def counts(folds):
        return np.sort([[len(f), *np.bincount(labels[f], minlength=4)] for f in folds], axis=0)

    np.testing.assert_array_equal(counts(ours), counts(theirs))


@given(st.lists(st.integers(1, 20), min_size=6, max_size=30), st.integers(2, 6), seeds)
def test_grouped_folds_keep_each_patient_on_one_side(sizes, k, seed):
    patients = np.random.default_rng(seed).permutation(np.arange(len(sizes)).repeat(sizes))
    names = [f"patient {number}" for number in patients]
    pairs = list(map(ids, numbers(len(names)).folds(k, by=names, seed=seed)))
    assert_partition([held_out for _, held_out in pairs], len(names))
    assert all(not set(patients[train]) & set(patients[held_out]) for train, held_out in pairs)
    assert np.ptp([len(held_out) for _, held_out in pairs]) <= max(sizes)


def test_grouped_and_stratified_folds_are_about_as_even_as_scikit_learns():
    rng, ours, theirs = np.random.default_rng(0), [], []
    for seed in range(12):
        sizes = rng.integers(1, 30, 40)
        patients, labels = np.arange(40).repeat(sizes), (rng.random(40) < 0.3).repeat(sizes)
        labels = labels ^ (rng.random(len(labels)) < 0.1)
        pairs = numbers(len(labels)).folds(5, by=patients, stratify=labels, seed=seed)
        splitter = model_selection.StratifiedGroupKFold(5, shuffle=True, random_state=seed)
        for found, folds in (
            (ours, ids(held_out for _, held_out in pairs)),
            (theirs, [test for _, test in splitter.split(labels, labels, patients)]),
        ):
            shares = [np.bincount(labels[fold]) / np.bincount(labels) for fold in folds]
            found.append(np.abs(np.subtract(shares, 0.2)).max())
    assert np.mean(ours) < 1.5 * np.mean(theirs)


@given(st.integers(5, 40), shares, seeds)
def test_equal_units_are_rounded_by_largest_remainder_and_fill_every_part(count, fractions, seed):
    parts = numbers(3 * count).split(fractions, by=np.arange(3 * count) // 3, seed=seed)
    assert_partition(ids(parts), 3 * count)
    assume(fractions.min() * count >= 1)
    assert [len(part) // 3 for part in parts] == list(map(len, numbers(count).split(fractions)))


@pytest.fixture(scope="module")
def episodes(tmp_path_factory):
    """Frames that hold their own number, in 4 files of 3 groups of 10 frames."""
    folder = tmp_path_factory.mktemp("episodes")
    for file in range(4):
        groups = {f"{g}/x": counting(10, dtype="int64", start=30 * file + 10 * g) for g in range(3)}
        write_h5(folder / f"{file}.h5", groups)
    return folder


def frames_of(source):
    return set(source.values().ravel().tolist())


@pytest.mark.parametrize(("by", "unit"), [("file", 30), ("group", 10)])
def test_files_and_groups_stay_whole_through_any_combinator(episodes, by, unit):
    windows = cf.open_hdf5(episodes, "*/x", frames=3, shift=1)
    halves = [windows.subset(slice(start, None, 2)) for start in (1, 0)]
    for source in (windows, cf.Source.concatenate(halves).map(np.copy)):
        parts = source.split([0.75, 0.25], by=by)
        assert list(map(len, parts)) == [72, 24]
        train, held_out = ({frame // unit for frame in frames_of(part)} for part in parts)
        assert not train & held_out


def test_records_split_by_file(tmp_path):
    paths = cf.write_tfrecord(tmp_path / "a", ({"n": n} for n in range(12)), num_shards=4)
    files = [set(cf.open_tfrecord(aged(path)).values("n")) for path in paths]
    _, held_out = cf.open_tfrecord(paths).split([0.75, 0.25], by="file")
    assert set(held_out.values("n")) in files


@given(st.integers(1, 5), st.integers(1, 4), st.integers(1, 2), st.booleans())
def test_a_cut_in_time_drops_only_the_windows_that_straddle_it(
    tmp_path_factory, frames, shift, stride, reverses
):
    path = write_h5(tmp_path_factory.mktemp("time") / "a.h5", {"x": np.arange(100)})
    source = cf.open_hdf5(path, "x", frames=frames, shift=shift, stride=stride)
    windows = source.values()
    source = source.subset(slice(None, None, -1)) if reverses else source
    train, held_out = (np.sort(part.values(), 0) for part in source.split([0.75, 0.25], by="time"))
    assert abs(len(held_out) - len(windows) / 4) <= 0.5
    np.testing.assert_array_equal(held_out, windows[-len(held_out) :])
    np.testing.assert_array_equal(train, windows[windows[:, -1] < held_out.min()])
    for train, held_out in source.folds(3, by="time"):
        low, high = held_out.values().min(), held_out.values().max()
        clear = windows[(windows[:, -1] < low) | (windows[:, 0] > high)]
        np.testing.assert_array_equal(np.sort(train.values(), 0), clear)


def test_sensors_at_one_time_stay_together_and_do_not_overlap(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"x": np.arange(10).repeat(3).reshape(10, 3)})
    source = cf.open_hdf5(path, "x", iterate=[1], frames=2)
    train, held_out = map(frames_of, source.split([0.7, 0.3], by="time"))
    assert max(train) < min(held_out)
    assert list(map(len, source.split([0.8, 0.2]))) == [12, 3]


def test_overlap_is_refused_without_by(episodes):
    windows, frames = (cf.open_hdf5(episodes, "*/x", frames=n, shift=1) for n in (3, 1))
    pairs = cf.open_hdf5(episodes, (cf.Field("*/x"), cf.Field("*/x", offset=1)), shift=1)
    for source in (
        windows,
        pairs,
        windows.rescale((0, 200)).map(np.negative),
        cf.Source.zip((numbers(len(windows)), windows)),
        cf.Source.concatenate([frames, frames]),
        numbers(9).subset([0, 1, 2, 2]),
    ):
        with pytest.raises(ValueError, match=r"overlap.*by='file'"):
            source.split([0.5, 0.5])
        with pytest.raises(ValueError, match="overlap"):
            source.folds(2, stratify=np.arange(len(source)) % 2)
    for source in (frames, windows.subset(slice(None, None, 4))):
        assert sum(map(len, source.split([0.5, 0.5]))) == len(source)


def test_a_field_may_name_the_units_and_the_classes(tmp_path):
    kinds = np.arange(24) // 12
    datasets = {"group": np.arange(24) // 3, "kind": np.eye(2)[kinds], "n": np.arange(24)}
    path = write_h5(tmp_path / "a.h5", datasets)
    source = cf.open_hdf5(path, {"patient": "group", "kind": "kind", "n": "n"})
    _, held_out = source.split([0.75, 0.25], by="patient", stratify="kind")
    assert np.bincount(kinds[held_out.values("n")]).tolist() == [3, 3]
    assert len(set(held_out.values("patient"))) == 2
    with pytest.raises(ValueError, match=r"could mean each stored group or the field"):
        cf.open_hdf5(path, {"group": "group"}).split([0.5, 0.5], by="group")


@pytest.mark.parametrize("row", [list, np.array])
def test_a_column_of_one_hot_rows_stratifies(row):
    labels = np.arange(40) // 10
    expected = ids(numbers(40).split([0.5, 0.5], stratify=labels))
    column = pd.Series(map(row, np.eye(4)[labels]))
    assert ids(numbers(40).split([0.5, 0.5], stratify=column)) == expected
    assert np.bincount(labels[expected[0]]).tolist() == [5] * 4


def test_the_files_of_a_zip_decide_what_time_is(episodes):
    backwards = cf.open_hdf5(episodes, "*/x").subset(slice(None, None, -1))
    train, held_out = cf.Source.zip((numbers(120), backwards)).split([0.75, 0.25], by="time")
    assert (sorted(train.values(1)), held_out.values(1).min()) == ([*range(90)], 90)


def test_a_field_named_time_must_agree_with_stored_order(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"a/t": np.arange(6), "b/t": np.arange(6)})
    restarting = cf.open_hdf5(path, {"time": "*/t"}, frames=2).subset(slice(None, None, -1))
    assert list(map(len, restarting.split([0.5, 0.5], by="time"))) == [3, 3]
    with pytest.raises(ValueError, match="'time' falls from 9 to 2"):
        cf.as_source([{"time": time} for time in (1, 9, 2, 3)]).split([0.5, 0.5], by="time")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda s: s.split([0.8, 0.1]), ValueError, "add up to 0.9"),
        (lambda s: s.split([1, 0]), ValueError, "empty"),
        (lambda s: s.split([1.2, -0.2]), ValueError, "above 0"),
        (lambda s: s.split([np.nan, 1]), ValueError, "above 0"),
        (lambda s: s.split(0.9), TypeError, r"\[0.9, 0.1\]"),
        (lambda s: s.split([0.99, 0.01]), ValueError, "0 of the 10 samples"),
        (lambda s: s.split([0.5, 0.5], seed=None), TypeError, "seed"),
        (lambda s: s.split([0.5, 0.5], by=[1] * 10), ValueError, "1 units cannot fill 2 parts"),
        (lambda s: s.split([0.5, 0.5], by=[1] * 9), ValueError, "9 entries for 10 samples"),
        (lambda s: s.split([0.5, 0.5], by="file"), ValueError, "come from files"),
        (lambda s: s.split([0.5, 0.5], by="patient"), ValueError, "no field 'patient'"),
        (lambda s: s.split([0.5, 0.5], by="time", stratify=()), ValueError, "cannot stratify"),
        (lambda s: s.split([0.5, 0.5], stratify=np.arange(10) / 4), ValueError, "0.25.*bins"),
        (lambda s: s.split([0.5, 0.5], stratify=np.eye(10) * 2), ValueError, "not one-hot"),
        (lambda s: s.split([0.5, 0.5], stratify=[None] * 10), ValueError, "all 10 .* missing"),
        (lambda s: s.split([0.5, 0.5], stratify=[None] + [0.5] * 9), ValueError, "bins"),
        (lambda s: s.split([0.5, 0.5], by=[[1]] * 9 + [[1, 2]]), ValueError, "rows differ"),
        (lambda s: s.split([0.5, 0.5], by=[7, "7"] * 5), ValueError, "both '7' and 7"),
        (lambda s: s.folds(11), ValueError, "10 samples cannot fill 11"),
        (lambda s: s.folds(1), ValueError, "at least 2"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call(numbers(10))


def test_two_datasets_of_one_file_do_not_overlap_but_one_that_is_opened_twice_does(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"x_train": np.arange(6), "x_test": np.arange(6, 10)})
    train, test, again = (cf.open_hdf5(path, key) for key in ("x_train", "x_test", "/x_test"))
    assert_partition(ids(cf.Source.concatenate([train, test]).split([0.5, 0.5])), 10)
    with pytest.raises(ValueError, match="overlap"):
        cf.Source.concatenate([test, again]).split([0.5, 0.5])
