"""netCDF files give what netCDF4 and xarray read."""

import pickle

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import crossfeed as cf
from tests.loaders.arrays.conventions.common import categories, meant, plain, read, refused
from tests.support import SAMPLES, aged, assert_same, counting, needs_samples

pytestmark = pytest.mark.one_backend
LARGE = 2**16 + 1  # Too many values to look at while indexing.


def write(path, values, dtype, fill=None, **attributes):
    """Stores the values as they are, and leaves masked ones to netCDF."""
    import netCDF4

    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("t", len(values))
        variable = file.createVariable("x", dtype, "t", fill_value=fill)
        variable[:] = values
        variable.setncatts(attributes)
    return aged(path)


def by_netcdf4(path, key="x"):
    import netCDF4

    with netCDF4.Dataset(path) as file:
        return file[key][:].astype("f8").filled(np.nan)


def with_gap(size=4):
    return np.ma.masked_equal(np.arange(size) % 100, 1)


@pytest.mark.parametrize("dtype", ["i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8"])
@pytest.mark.parametrize("attributes", [{}, {"scale_factor": 0.5}, {"missing_value": 2}])
def test_default_fill_values(tmp_path, dtype, attributes):
    path = write(tmp_path / "a.nc", with_gap(), dtype, **attributes)
    expected = by_netcdf4(path)
    assert np.isnan(expected[1])
    np.testing.assert_array_equal(meant(path, "x"), expected)


@pytest.mark.parametrize(
    ("dtype", "attributes"),
    [
        ("i2", {"valid_range": np.int16([0, 5])}),
        ("i2", {"valid_min": np.int16(0), "scale_factor": 0.25, "add_offset": 1.0}),
        ("f4", {"valid_max": np.float32(5)}),
        ("i2", {"valid_range": np.int16([0, 5]), "valid_max": np.int16(2)}),
        ("i1", {"valid_range": np.int8([0, -6]), "_Unsigned": "true"}),
    ],
)
def test_valid_ranges(tmp_path, dtype, attributes):
    path = write(tmp_path / "a.nc", [-9, -1, 0, 3, 5, 6], dtype, **attributes)
    expected = [247, np.nan, 0, 3, 5, 6] if "_Unsigned" in attributes else by_netcdf4(path)
    assert np.isnan(expected).any()
    np.testing.assert_array_equal(meant(path, "x"), expected)


def test_a_range_of_unpacked_values_masks_no_packed_ones(tmp_path):
    attributes = {"scale_factor": 0.5, "add_offset": 200.0, "valid_range": np.float32([150, 350])}
    path = write(tmp_path / "a.nc", [0, 2], "i2", **attributes)
    assert meant(path, "x").tolist() == [200, 201]


@pytest.mark.parametrize("size", [4, LARGE])
@pytest.mark.parametrize("dtype", ["u1", "i4", "f4"])
def test_variables_without_gaps_stay_as_they_are(tmp_path, size, dtype):
    values = (255 - np.arange(size) % 256).astype(dtype)
    path = write(tmp_path / "a.nc", values, dtype, valid_min=np.zeros((), dtype), units="K")
    assert_same(plain(path, "x"), values)


@pytest.mark.usefixtures("either_path")
def test_gaps_in_a_large_variable_are_noticed_as_they_are_read(tmp_path):
    floats, labels = (write(tmp_path / f"{t}.nc", with_gap(LARGE), t) for t in ("f4", "i4"))
    np.testing.assert_array_equal(meant(floats, "x"), by_netcdf4(floats))
    np.testing.assert_array_equal(meant(labels, "x", dtype="float32"), by_netcdf4(labels))
    with pytest.warns(cf.DataWarning, match="dtype='float32'"):
        assert read(labels, "x", conventions=True).dtype == np.int32


SCALINGS = {
    "none": (lambda source: source, lambda x: x),
    "keep": (lambda source: source.rescale((0, 128), (0, 1), outside="keep"), lambda x: x / 128),
    "clip": (lambda source: source.rescale((0, 128), (0, 1), outside="clip"), lambda x: x / 128),
    "standardize": (lambda source: source.standardize((2, 4)), lambda x: (x - 2) / 4),
}


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("dtype", ["i2", "u2", "i4", "u8", "f4", "f8"])
@pytest.mark.parametrize("valid", [{}, {"valid_range": [3, 98]}])
def test_no_conversion_hides_a_gap_in_a_large_variable(tmp_path, dtype, valid):
    valid = {name: np.array(bounds, dtype) for name, bounds in valid.items()}
    path = write(tmp_path / "a.nc", with_gap(LARGE), dtype, **valid)
    expected = by_netcdf4(path)
    options = {"conventions": True, "dtype": "float32" if dtype != "f4" else None}
    for scaled, by_hand in SCALINGS.values():
        for gap in np.flatnonzero(np.isnan(expected[:100])):
            source = scaled(cf.open_hdf5(path, "x", **options))
            source = cf.Source.concatenate([source, source])
            for rows in ([3, 98, LARGE + 50], [50, LARGE + gap], [gap, 4]):
                wanted = by_hand(expected[np.mod(rows, LARGE)])
                np.testing.assert_array_equal(source.read(rows), wanted)
            source = scaled(cf.open_hdf5(path, "x"))
            source.read([3, 98])
            with pytest.warns(cf.DataWarning, match="stand for missing"):
                source.read([50, gap])


def test_a_gap_in_one_file_makes_floats_of_all(tmp_path):
    write(tmp_path / "a.nc", [7], "i8")
    write(tmp_path / "b.nc", with_gap(3), "i8")
    assert_same(meant(tmp_path, "x"), np.float64([7, 0, np.nan, 2]))


def test_a_scalar_and_bytes_that_were_never_written(tmp_path):
    import netCDF4

    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("t", 2)
        file.createVariable("scalar", "f4")
        file.createVariable("bytes", "u1", "t", chunksizes=[1])[0] = 5
    assert np.isnan(meant(tmp_path, "scalar")).tolist() == [True]
    with pytest.warns(cf.DataWarning, match="never written"):
        read(tmp_path, "bytes", conventions=True)


def test_a_variable_named_like_a_dimension(tmp_path):
    import netCDF4

    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("t", 2), file.createDimension("level", 2)
        file.createVariable("level", "f4", "t")[:] = [10, 20]
        file["level"].units = "m"
    assert meant(tmp_path, "level").tolist() == [10, 20]
    assert read(tmp_path, "*l", conventions=True).tolist() == [10, 20]
    assert read(tmp_path, ("level", cf.Attribute("level", "units")), conventions=True)[1][0] == b"m"
    refused(tmp_path, "t", "a netCDF dimension")


def grid(start=0, **coordinates):
    import xarray

    coordinates = coordinates or {"level": [500, 850], "lat": [1.1, 2, 3], "lon": [0, 5, 7, 9]}
    shape = 3, *map(len, coordinates.values())
    values = counting(*shape, start=start)
    return xarray.DataArray(values, coordinates, ("time", *coordinates), name="x")


selectors = st.integers(-2, 1) | st.slices(2) | st.lists(st.integers(0, 1), min_size=1, max_size=3)


@hypothesis.settings(max_examples=40)
@hypothesis.given(
    st.permutations(["level", "lat", "lon"]),
    st.tuples(*[st.permutations(range(size)) for size in (2, 3, 4)]),
    st.dictionaries(st.integers(1, 3), selectors, max_size=2),
    st.sampled_from([{}, {"zlib": True, "chunksizes": (2, 2, 2, 2)}]),
    st.none() | st.integers(0, 1),
)
def test_axes_in_any_order(tmp_path_factory, names, orders, select, storage, stack_axis):
    folder, first, second = tmp_path_factory.mktemp("axes"), grid(), grid(100)
    first.to_netcdf(folder / "a.nc")
    shuffled = second.isel(dict(zip(second.dims[1:], orders, strict=True))).transpose(
        "time", *names
    )
    shuffled.to_netcdf(folder / "b.nc", encoding={"x": storage})
    chosen = {first.dims[axis]: selector for axis, selector in select.items()}
    expected = np.concatenate([each.isel(chosen) for each in (first, second)])
    field = cf.Field("x", select=select)
    if stack_axis is not None:
        field = cf.Field("x", select=select, frames=3, stack_axis=stack_axis)
        expected = np.moveaxis(expected.reshape(2, 3, *expected.shape[1:]), 1, 1 + stack_axis)
    assert_same(read(folder, field, conventions=True), expected)


def test_other_tiles_get_the_same_direction_and_so_do_their_coordinates(tmp_path):
    grid(lat=[1, 2]).to_netcdf(tmp_path / "a.nc")
    grid(lat=[5, 6, 7])[:, ::-1].to_netcdf(tmp_path / "b.nc")
    values, lat = meant(tmp_path, ("x", cf.Field("lat", axis=None)), shapes="pad")
    assert (values[3].tolist(), lat[3].tolist()) == ([0, 1, 2], [5, 6, 7])


def test_longitudes_from_either_meridian(tmp_path):
    for name, lon in ("a", [0, 90, 180, 270]), ("b", [-180, -90, 0, 90]):
        array = grid(lon=lon)
        array[:], array.lon.attrs["units"] = np.mod(lon, 360), "degrees_east"
        array.to_netcdf(tmp_path / f"{name}.nc")
    assert meant(tmp_path, "x").tolist() == [[0, 90, 180, 270]] * 6


def test_other_tiles_and_times_are_ordinary(tmp_path):
    for n in range(2):
        array = grid(lat=[n, n + 1]).assign_coords(time=np.arange(3).astype("M8[D]") + 400 * n)
        array.to_netcdf(tmp_path / f"{n}.nc")
    plain(tmp_path, "x")
    plain(tmp_path, "x", axis=None)


@pytest.mark.parametrize("labels", [([500, 850], [500, 700]), (["red", "nir"], ["red", "blue"])])
def test_other_levels_or_bands_are_refused_unless_selected_away(tmp_path, labels):
    for n, own in enumerate(labels):
        array = grid(z=own)
        array.z.attrs["units"] = "hPa"
        array.to_netcdf(tmp_path / f"{n}.nc")
    refused(tmp_path, "x", r"1\.nc' lacks .* along 'z'")
    plain(tmp_path, "x", select={1: 0})


def test_samples_along_another_axis_are_refused(tmp_path):
    grid(lat=[1, 2, 3]).to_netcdf(tmp_path / "a.nc")
    grid(lat=[1, 2, 3]).T.to_netcdf(tmp_path / "b.nc")
    refused(tmp_path, "x", "samples lie along another axis")


@pytest.mark.parametrize("calendar", ["standard", "noleap", "360_day"])
def test_times_come_in_the_first_files_units(tmp_path, calendar):
    import cftime

    units = ["days since 2020-01-01", "hours since 2021-3-1 06:00", "min since 1500-01-01T00:00Z"]
    for n, each in enumerate(units):
        write(tmp_path / f"{n}.nc", [0, 6], "i8", units=each, calendar=calendar)
    dates = [date for each in units for date in cftime.num2date([0, 6], each, calendar)]
    found = meant(tmp_path, "x")
    np.testing.assert_allclose(found, cftime.date2num(dates, units[0], calendar), rtol=1e-14)
    source = pickle.loads(pickle.dumps(cf.open_hdf5(tmp_path, "x", conventions=True)))
    assert_same(source.read(slice(None)), found)


def test_a_time_that_xarray_lacks_is_a_gap(tmp_path):
    import xarray

    for n, days in enumerate([["2000-01-01", "NaT"], ["2000-01-03"]]):
        times = xarray.DataArray(np.array(days, "datetime64[ns]"), name="x")
        times.to_netcdf(tmp_path / f"{n}.nc", engine="netcdf4")
    np.testing.assert_array_equal(meant(tmp_path / "0.nc", "x"), [0, np.nan])
    np.testing.assert_array_equal(meant(tmp_path, "x"), [0, np.nan, 2])


def test_the_bounds_of_times_follow_them(tmp_path):
    import xarray

    for year in (2020, 2021):
        times = np.array([f"{year}-01-01", f"{year}-01-02"], "M8[ns]")
        data = xarray.Dataset({"edges": (("time", "side"), [times])}, {"time": times[:1]})
        data.time.attrs["bounds"], data.time.encoding["units"] = "edges", f"days since {year}-1-1"
        data.to_netcdf(tmp_path / f"{year}.nc")
    assert meant(tmp_path, "edges").tolist() == [[0, 1], [366, 367]]


def write_pair(folder, *attributes):
    for n, own in enumerate(attributes):
        write(folder / f"{n}.nc", [0, 1], "i4", **own)


@pytest.mark.parametrize(
    "units",
    [
        ("K", "kelvin"),
        ("m s**-1", "m/s"),
        ("degC", "degrees_Celsius"),
        ("degrees_north", "degree_N"),
        ("days since 2000-01-01", "day since 2000-1-1 00:00:00"),
    ],
)
def test_other_spellings_of_a_unit(tmp_path, units):
    write_pair(tmp_path, *({"units": each} for each in units))
    plain(tmp_path, "x")


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"units": "K"}, {"units": "degC"}),
        ({"units": "months since 2000-1-1"}, {"units": "months since 2001-1-1"}),
        ({"units": "days since 2000-1-1"}, {"units": "days since the start"}),
        ({"units": "days since 2000-1-1"}, {"units": "days since 2000-1-1", "calendar": "noleap"}),
    ],
)
def test_units_that_cannot_be_converted(tmp_path, one, other):
    write_pair(tmp_path, one, other)
    refused(tmp_path, "x", r"1\.nc' (is in|has the calendar)")


def test_units_that_may_be_the_same_only_warn(tmp_path):
    write_pair(tmp_path, {"units": "psu"}, {"units": "1e-3"})
    with pytest.warns(cf.DataWarning, match="'1e-3', not 'psu'"):
        assert read(tmp_path, "x", conventions=True).tolist() == [0, 1, 0, 1]


def test_flags_are_categories(tmp_path):
    meanings = "sea land", "ice sea"
    write_pair(tmp_path, *({"flag_values": [0, 1], "flag_meanings": each} for each in meanings))
    names = categories(tmp_path, "x")
    assert [names[code] for code in meant(tmp_path, "x")] == ["sea", "land", "ice", "sea"]


@needs_samples
def test_a_public_file_with_a_valid_range():
    path, key = SAMPLES / "meanings/valid_range.nc", "azi_angle_trip"
    np.testing.assert_array_equal(meant(path, key), by_netcdf4(path, key))
