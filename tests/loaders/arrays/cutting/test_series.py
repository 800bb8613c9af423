"""Files that are joined by their times, with netCDF's attributes."""

import pickle

import cftime
import h5py
import numpy as np
import pytest

import crossfeed as cf
from tests.loaders.arrays.cutting.common import everything
from tests.support import assert_same, counting, write_h5

pytestmark = pytest.mark.one_backend

MONTHS = {"jan": range(31), "feb": range(31, 60), "mar": range(60, 91), "apr": range(91, 121)}


def write(path, times, values, units="days since 2020-01-01", calendar=None, scale=1.0):
    packed = (np.asarray(values) / scale).astype("int16")
    with h5py.File(write_h5(path, {"time": np.asarray(times), "x": packed}), "a") as file:
        file["time"].attrs.update({"units": units} | ({"calendar": calendar} if calendar else {}))
        file["x"].attrs["scale_factor"] = file.attrs["scale"] = np.float32(scale)
    return path


@pytest.fixture
def months(tmp_path):
    """Each file has its own packing and units, and holds the day of the year."""
    for number, (name, days) in enumerate(MONTHS.items()):
        hours, units = np.arange(len(days)) * 24, f"hours since 2020-{number + 1}-1"
        write(tmp_path / f"2020_{name}.nc", hours, days, units, scale=2.0**-number)
    return tmp_path


def runs(*ranges):
    return np.float32([days[n : n + 3] for days in ranges for n in range(len(days) - 2)])


def test_files_are_ordered_by_time_and_unpacked_apart(months, either_path):
    key = "x", "time", cf.Attribute("/", "scale"), cf.Origin()
    source = cf.open_hdf5(months, key, frames=3, shift=1, join="time")
    x, time, scale, origin = everything(source)
    assert_same(x, runs(range(121)))
    assert_same(time, 24.0 * x.astype("float64"))
    assert (scale[30], scale[31]) == (1, 0.5)
    assert origin["frame"][29:33].tolist() == [29, 30, 0, 1]
    assert [name[-6:-3] for name in origin["file"][30:32]] == [b"jan", b"feb"]


def test_frames_are_skipped_in_the_whole_series_also_after_pickling(months):
    source = cf.open_hdf5(months, "x", frames=3, shift=1, join="time", skip_frames=58, max_frames=6)
    for each in (source, pickle.loads(pickle.dumps(source))):
        assert_same(everything(each), runs(range(58, 64)))


def test_a_gap_is_refused_or_breaks_windows(months):
    (months / "2020_feb.nc").unlink()
    days = [91, 92, 93, 95, 96, 97, 98, 100]
    write(months / "2020_apr.nc", days, days)
    options = {"frames": 3, "shift": 1, "join": "time"}
    with pytest.raises(cf.DataError, match=r"from 2020-01-31.*jan.*to 2020-03-01.*2 more.*'break'"):
        cf.open_hdf5(months, "x", **options)
    with pytest.raises(cf.DataError, match=r"apr.nc' \(1 frames in a row from 7 on\)"):
        cf.open_hdf5(months, "x", gaps="break", **options)
    with pytest.warns(cf.DataWarning, match="Skipped 1"):
        source = cf.open_hdf5(months, "x", gaps="break", short="skip", **options)
    assert_same(everything(source), runs(range(31), range(60, 94), range(95, 99)))
    padded = cf.open_hdf5(months, "x", gaps="break", edges="repeat", **options)
    assert everything(padded)[-3:].tolist() == [[97, 98, 98], [98] * 3, [100] * 3]
    assert padded.statistics().count == len(padded) == 31 + 31 + 8


@pytest.mark.parametrize(
    ("times", "options", "message"),
    [
        ([120, 121], {}, r"2020-04-30.*more.nc'\) repeats 2020-04-30.*frame 29 of"),
        ([3.0000001, 4], {}, "repeats 2020-01-04"),
        ([3.5, 4.5], {}, "comes after"),
        ([122, 121], {}, "comes after"),
        ([121, np.nan], {}, "lacks some times"),
        ([121, 122, 123], {}, "one number for each of the 2 frames"),
        ([121, 122], {"calendar": "360_day"}, "calendar"),
        ([121, 122], {"units": ""}, "has the units ''"),
    ],
)
def test_unfit_times_are_refused(months, times, options, message):
    write(months / "more.nc", times, [0, 0], **options)
    with pytest.raises(cf.DataError, match=message):
        cf.open_hdf5(months, "x", join="time", gaps="break")


@pytest.mark.parametrize("calendar", ["standard", "noleap", "360_day"])
def test_months_of_unequal_length_are_no_gaps(tmp_path, calendar):
    def write_year(year, months):
        dates = [cftime.datetime(year, month, 1, calendar=calendar) for month in months]
        units = f"days since {year}-01-01"
        write(tmp_path / f"{year}.nc", cftime.date2num(dates, units), months, units, calendar)

    write_year(1999, range(1, 13))
    write_year(2000, range(1, 13))
    assert cf.open_hdf5(tmp_path, "x", frames=5, join="time")[2].tolist() == [11, 12, 1, 2, 3]
    write_year(2000, range(2, 13))
    with pytest.raises(cf.DataError, match="gap from 1999-12-01"):
        cf.open_hdf5(tmp_path, "x", join="time")


def test_each_group_is_a_series_of_its_own(tmp_path):
    for n in range(3):
        write_h5(tmp_path / f"{n}.h5", {"a/x": [n], "b/x": [10 + n]})
    source = cf.open_hdf5(tmp_path, "*/x", frames=2, shift=1, join=True)
    assert everything(source).tolist() == [[0, 1], [1, 2], [10, 11], [11, 12]]
    assert sorted(part[0][0] for part in source.split([0.5, 0.5], by="group")) == [0, 10]
    write_h5(tmp_path / "1.h5", {"a/x": [1]})
    with pytest.raises(cf.DataError, match=r"1.h5' lacks the frames between 'b/x'"):
        cf.open_hdf5(tmp_path, "*/x", frames=2, join=True)


def test_no_frame_is_in_two_parts_of_a_split(months):
    source = cf.open_hdf5(months, cf.Field("x", frames=4, offset=-2), join="time", edges="repeat")
    for train, held_out in [source.split([0.5, 0.5], by="time"), *source.folds(4, by="time")]:
        assert len(train) > 55
        assert not set(everything(train).flat) & set(everything(held_out).flat)
    for by, message in ((None, "overlap"), ("file", "one series")):
        with pytest.raises(ValueError, match=message):
            source.split([0.5, 0.5], by=by)


def test_a_change_to_any_file_of_a_window_is_noticed(months):
    source = cf.open_hdf5(months, "x", frames=3, shift=1, join="time")
    assert source[30].tolist() == [30, 31, 32]
    (months / "2020_feb.nc").unlink()
    with pytest.raises(cf.DataError, match=r"feb.nc' has changed"):
        source[30]


def test_a_damaged_file_is_never_skipped_within_a_series(months):
    (months / "2020_feb.nc").write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(200))
    with pytest.raises(ValueError, match="would close the gap"):
        cf.open_hdf5(months, "x", join=True, skip_damaged="files")
    with pytest.warns(cf.DataWarning, match="Skipped 1"), pytest.raises(cf.DataError, match="gap"):
        cf.open_hdf5(months, "x", join="time", skip_damaged="files")


def test_files_whose_frames_differ_are_not_joined(tmp_path):
    for n in (1, 2):
        write_h5(tmp_path / f"{n}.h5", {"x": counting(3, n)})
    with pytest.raises(cf.DataError, match="no window can hold both"):
        cf.open_hdf5(tmp_path, "x", frames=2, join=True, shapes="pad")
    with pytest.raises(cf.DataError, match="indices to iterate"):
        cf.open_hdf5(tmp_path, "x", iterate=[1], join=True)


@pytest.fixture
def flipped(tmp_path):
    """The second file holds its half of `counting(4, 3)` with the latitudes reversed."""
    for n, step in enumerate((1, -1)):
        datasets = {"x": counting(4, 3)[2 * n :][:2, ::step], "lat": np.arange(3.0)[::step]}
        with h5py.File(write_h5(tmp_path / f"{n}.nc", datasets), "a") as file:
            file["lat"].make_scale("lat")
            file["x"].dims[1].attach_scale(file["lat"])
    return tmp_path


@pytest.mark.parametrize("patches", [None, cf.Patches(2, stride=1)])
def test_each_frame_is_aligned_as_its_own_file_needs(flipped, patches):
    source = cf.open_hdf5(flipped, "x", frames=2, shift=1, join=True, patches=patches)
    values, parts = counting(4, 3), [slice(0, 2), slice(1, 3)] if patches else [slice(3)]
    assert_same(
        everything(source), np.stack([values[t : t + 2, s] for t in range(3) for s in parts])
    )


def test_positions_count_in_the_delivered_order(flipped):
    key = "x", cf.Origin(position=True)
    x, origin = everything(cf.open_hdf5(flipped, key, join=True, patches=cf.Patches(2, stride=1)))
    assert origin["position"][:, 1].tolist() == (x[:, 0] % 3).tolist() == [0, 1] * 4


def test_no_window_mixes_the_entries_of_an_iterated_axis(flipped):
    with pytest.raises(cf.DataError, match=r"other entries along 'lat'.*would mix"):
        cf.open_hdf5(flipped, "x", frames=2, shift=1, iterate=[1], join=True)


def test_skipped_files_still_decide_the_units_and_the_order(months, request):
    assert cf.open_hdf5(months, "time", join="time", skip_frames=70)[0] == 70 * 24
    request.getfixturevalue("flipped")
    source = cf.open_hdf5([months / "0.nc", months / "1.nc"], "x", join=True, skip_frames=2)
    assert_same(everything(source), counting(4, 3)[2:])


def test_a_gap_among_unused_frames_is_no_error(months):
    (months / "2020_feb.nc").unlink()
    for options, days in ({"max_frames": 31}, range(31)), ({"skip_frames": 31}, range(60, 121)):
        source = cf.open_hdf5(months, "x", frames=3, shift=1, join="time", **options)
        assert_same(everything(source), runs(days))


@pytest.mark.parametrize(("start", "step"), [(66_000, 1 / 24), (1.7e9, 600)])
def test_the_rounding_of_float32_times_neither_makes_nor_hides_a_gap(tmp_path, start, step):
    for steps, count in (np.arange(99), 98), (np.delete(np.arange(99), 50), 96):
        path = write(tmp_path / f"{count}.nc", np.float32(start + step * steps), steps)
        assert len(cf.open_hdf5(path, "x", frames=2, shift=1, join="time", gaps="break")) == count


def test_months_are_a_unit_where_all_have_thirty_days(tmp_path):
    for year in (2000, 2001):
        write(tmp_path / f"{year}.nc", range(12), range(12), f"months since {year}-1-1", "360_day")
    assert everything(cf.open_hdf5(tmp_path, "time", join="time")).tolist() == list(range(24))


def test_pickling_keeps_the_order_of_files_in_which_a_group_is_empty(tmp_path):
    write_h5(tmp_path / "0.h5", {"a/x": np.zeros(0, int), "b/x": [0]})
    write_h5(tmp_path / "1.h5", {"a/x": [5], "b/x": [1]})
    source = pickle.loads(pickle.dumps(cf.open_hdf5(tmp_path, "*/x", join=True)))
    assert everything(source).tolist() == [5, 0, 1]
