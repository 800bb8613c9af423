"""A series over monthly files beside xarray's `open_mfdataset`."""

import numpy as np
import pytest
import xarray as xr

import crossfeed as cf
from benchmarks.fields import weather
from tests.fields.common import assert_same_samples

KEY = {name: name for name in weather.VARIABLES}


def series(folder):
    times = xr.coders.CFDatetimeCoder(use_cftime=True)
    with xr.open_mfdataset(sorted(folder.iterdir()), decode_times=times) as data:
        return data.load()


def windows(data, frames, stride=1, shift=1):
    """xarray's `rolling` labels a window by its last step, and pads those that begin too early."""
    span = (frames - 1) * stride + 1
    rolled = data.rolling(time=span).construct("frame").transpose("time", "frame", ...)
    whole = rolled.isel(time=slice(span - 1, None, shift), frame=slice(None, None, stride))
    return [{name: whole[name].values[n] for name in KEY} for n in range(whole.sizes["time"])]


@pytest.fixture(scope="module", params=["standard", "noleap", "360_day"])
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("weather")
    weather.write(folder, range(1, 5), (7, 12), request.param)
    return folder


@pytest.mark.parametrize(("frames", "stride", "shift"), [(2, 1, 1), (4, 3, 1), (5, 40, 7)])
def test_windows_cross_the_months(folder, frames, stride, shift):
    source = cf.open_hdf5(folder, KEY, join="time", frames=frames, stride=stride, shift=shift)
    assert_same_samples(source, windows(series(folder), frames, stride, shift))


def test_float32_is_xarrays_value_rounded(folder):
    source = cf.open_hdf5(folder, KEY, join="time", frames=3, shift=1, dtype="float32")
    assert_same_samples(source, windows(series(folder).astype("float32"), 3))


def test_a_part_of_the_series(folder):
    part = {"skip_frames": 130, "max_frames": 200}
    source = cf.open_hdf5(folder, KEY, join="time", frames=3, shift=1, **part)
    assert_same_samples(source, windows(series(folder).isel(time=slice(130, 330)), 3))


def test_repeated_edges_are_those_of_the_whole_series(folder):
    key = {name: cf.Field(name, frames=4, offset=-2) for name in KEY}
    padded = series(folder).pad(time=(2, 1), mode="edge").drop_vars("time")
    assert_same_samples(cf.open_hdf5(folder, key, join="time", edges="repeat"), windows(padded, 4))


def test_times_come_in_the_units_of_the_first_month(folder):
    source = cf.open_hdf5(folder, "time", join="time")
    with xr.open_dataset(folder / "2020_jan.nc", decode_times=False) as january:
        ours = xr.Dataset({"ours": ("step", source.read(range(len(source))), january.time.attrs)})
    decoded = xr.decode_cf(ours, decode_times=xr.coders.CFDatetimeCoder(use_cftime=True))
    np.testing.assert_array_equal(decoded["ours"].values, series(folder).time.values)


def test_windows_break_at_a_missing_month(tmp_path):
    weather.write(tmp_path, [1, 3, 4], (7, 12))
    with pytest.raises(cf.DataError, match="gaps="):
        cf.open_hdf5(tmp_path, KEY, join="time", frames=3, shift=1)
    source = cf.open_hdf5(tmp_path, KEY, join="time", frames=3, shift=1, gaps="break")
    data = series(tmp_path)
    runs = data.sel(time="2020-01"), data.sel(time=slice("2020-03", None))
    assert_same_samples(source, [window for run in runs for window in windows(run, 3)])
