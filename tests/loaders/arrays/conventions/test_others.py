"""NWB, MATLAB's objects, Loom, and HDF5's own enums."""

import datetime

import h5py
import numpy as np
import pytest

import crossfeed as cf
from tests.loaders.arrays.conventions.common import categories, meant, plain, refused
from tests.support import aged, assert_same, counting

pytestmark = pytest.mark.one_backend
KEY = "acquisition/v/data"


def write_recording(path, **gains):
    """Returns the values in volts, as pynwb computes them."""
    import pynwb

    file = pynwb.NWBFile("test", path.stem, datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC))
    group = file.create_electrode_group("g", "g", "cortex", file.create_device(name="probe"))
    for _ in range(3):
        file.add_electrode(group=group, location="cortex")
    electrodes = file.create_electrode_table_region([0, 1, 2], "all")
    counts = counting(4, 3, 2, dtype="int16")
    series = pynwb.ecephys.ElectricalSeries(
        name="v", data=counts, electrodes=electrodes, rate=1.0, **gains
    )
    file.add_acquisition(series)
    with pynwb.NWBHDF5IO(path, "w") as io:
        io.write(file)
    aged(path)
    channels = np.reshape(gains.get("channel_conversion", 1), (-1, 1))
    return counts * series.conversion * channels + series.offset


def test_each_recording_gets_its_own_gains(tmp_path):
    gains = {}, {"conversion": 0.5, "offset": -1.0}, {"channel_conversion": [1.0, 2.0, 4.0]}
    volts = np.concatenate(
        [write_recording(tmp_path / f"{n}.nwb", **g) for n, g in enumerate(gains)]
    )
    assert_same(meant(tmp_path, KEY), volts)
    assert_same(meant(tmp_path, KEY, select={1: [2, 0], 2: 1}), volts[:, [2, 0], 1])
    assert_same(meant(tmp_path, KEY, select={1: 1}, frames=2), volts[:, 1].reshape(6, 2, 2))
    refused(tmp_path / "2.nwb", KEY, "gain for each channel", axis=1)
    assert plain(tmp_path / "0.nwb", KEY).dtype == np.int16


def test_a_recording_is_what_pynwb_gives_in_its_units(tmp_path):
    import pynwb

    write_recording(tmp_path / "a.nwb", conversion=0.195e-6, offset=0.01)
    with pynwb.NWBHDF5IO(tmp_path / "a.nwb") as io:
        expected = io.read().acquisition["v"].get_data_in_units()
    assert_same(meant(tmp_path, KEY), expected)


@pytest.mark.parametrize("attributes", [{"MATLAB_object_decode": 3}, {}])
@pytest.mark.parametrize("kind", ["string", "datetime", "categorical"])
def test_matlab_objects_are_refused(tmp_path, kind, attributes):
    with h5py.File(tmp_path / "a.mat", "w") as file:
        file["x"] = np.uint32([[0xDD000000, 2, 1, 1, 1, 1]])
        file["x"].attrs.update(attributes, MATLAB_class=np.bytes_(kind))
    refused(tmp_path, "x", f"handles to MATLAB '{kind}' objects")


def test_the_genes_of_loom_files(tmp_path):
    for name, genes in ("a", [0, 1, 2]), ("b", [2, 0, 1]):
        with h5py.File(tmp_path / f"{name}.loom", "w") as file:
            file["matrix"], file["col_attrs/CellID"] = counting(3, 2)[genes], [name, 2 * name]
            file["row_attrs/Gene"] = [f"g{gene}" for gene in genes]
    assert_same(meant(tmp_path, "matrix", axis=1), np.tile(counting(3, 2).T, (2, 1)))


def write_enums(folder, *tables):
    for n, table in enumerate(tables):
        dtype = h5py.enum_dtype(table, "u1" if min(table.values()) >= 0 else "i1")
        with h5py.File(folder / f"{n}.h5", "w") as file:
            file.create_dataset("x", data=list(table.values()), dtype=dtype)
            file["rows"] = np.zeros(2, [("x", dtype)])


def test_enums_are_categories(tmp_path):
    write_enums(tmp_path, {"dog": 5, "cat": 9}, {"cat": 9, "dog": 5})
    assert plain(tmp_path, ("x", "rows"))[0].tolist() == [5, 9, 9, 5]
    write_enums(tmp_path, {"dog": 5, "cat": 9}, {"cat": 5, "eel": 9})
    names = categories(tmp_path, "x")
    assert [names[code] for code in meant(tmp_path, "x")] == ["dog", "cat", "cat", "eel"]
    refused(tmp_path, "rows", "columns or categories")
    with h5py.File(tmp_path / "1.h5", "a") as file:
        file["x"][0] = 7
    with pytest.raises(cf.DataError, match=r"1\.h5' holds the code 7"):
        cf.open_hdf5(tmp_path, "x", conventions=True).read([0, 2])


def test_names_that_conventions_use_mean_nothing_in_other_files(tmp_path):
    names = "X", "obs/kind/codes", "var/mean", "matrix", "general/data", "df/block0_values"
    for n in range(2):
        with h5py.File(tmp_path / f"{n}.h5", "w") as file:
            for name in names:
                file.create_dataset(name, data=counting(2, 2)).attrs["conversion"] = 2.0 + n
    plain(tmp_path, names)
