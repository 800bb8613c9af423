"""Stores of xarray and AnnData mean what their files in HDF5 mean."""

import warnings

import numpy as np
import pytest

import crossfeed as cf
from tests.loaders.zarr.stores import everything
from tests.support import assert_same

pytestmark = [pytest.mark.one_backend, pytest.mark.parametrize("version", [2, 3])]


def save(dataset, path, version, **encoding):
    with warnings.catch_warnings(action="ignore"):
        options = {"consolidated": False, "write_empty_chunks": True}
        dataset.to_zarr(path, zarr_format=version, encoding=encoding, **options)
    return path


def test_packed_values_and_gaps(tmp_path, version):
    xarray = pytest.importorskip("xarray")
    values = np.array([[1.5, np.nan], [0, 3.25]])
    encoding = {
        "packed": {"dtype": "int16", "scale_factor": 0.25, "add_offset": 1, "_FillValue": -9},
        "marked": {"dtype": "float32", "_FillValue": 1e20},
        "plain": {},
    }
    variables = dict.fromkeys(encoding, (("t", "x"), values))
    dataset = xarray.Dataset({**variables, "counts": (("t", "x"), [[0, 1], [2, 0]])})
    path = save(dataset, tmp_path / "a.zarr", version, **encoding)
    keys = {key: key for key in dataset}
    expected = xarray.open_zarr(path, consolidated=False, chunks=None)
    found = everything(cf.open_zarr(path, keys, conventions=True))
    assert_same(found, {key: expected[key].values for key in keys})
    with pytest.warns(cf.DataWarning, match="conventions=True"):
        assert everything(cf.open_zarr(path, "packed")).tolist() == [[2, -9], [-4, 9]]
    cf.open_zarr(path, ("plain", "counts"))  # They need no warning.


def test_axes_and_times_are_brought_to_common_terms(tmp_path, version):
    xarray = pytest.importorskip("xarray")
    days = np.arange("2020-01-01", "2020-01-05", dtype="M8[D]").astype("M8[ns]")
    coordinates = {"time": days, "lat": [10.0, 20.0], "lon": [0.0, 5.0]}
    values = np.arange(16.0).reshape(4, 2, 2)
    whole = xarray.Dataset({"t": (tuple(coordinates), values)}, coordinates)
    later = whole.isel(time=slice(2, 4), lat=slice(None, None, -1)).transpose("time", "lon", "lat")
    save(whole.isel(time=slice(2)), tmp_path / "jan1.zarr", version)
    save(later, tmp_path / "jan3.zarr", version, time={"units": "hours since 2020-01-03"})
    found, times = everything(cf.open_zarr(tmp_path, ("t", "time"), conventions=True))
    assert_same(found, values)
    assert times.tolist() == [0, 1, 2, 3]
    with pytest.warns(cf.DataWarning, match="conventions=True"):
        cf.open_zarr(tmp_path, "t")
    paths = [tmp_path / "jan3.zarr", tmp_path / "jan1.zarr"]
    windows = everything(cf.open_zarr(paths, "t", join="time", frames=4))
    assert_same(windows, values[None])


def test_genes_and_categories_are_compared(tmp_path, version):
    anndata, pandas = pytest.importorskip("anndata"), pytest.importorskip("pandas")
    for name, kinds, genes in ("a", ["B", "T"], ["g1", "g2"]), ("b", ["T", "NK"], ["g2", "g1"]):
        values = np.float32(
            [[int(gene[1]) for gene in genes], [10 * int(gene[1]) for gene in genes]]
        )
        with (
            warnings.catch_warnings(action="ignore"),
            anndata.settings.override(zarr_write_format=version, allow_write_nullable_strings=True),
        ):
            obs = pandas.DataFrame({"kind": pandas.Categorical(kinds)}, index=["c1", "c2"])
            cells = anndata.AnnData(values, obs, pandas.DataFrame(index=genes))
            cells.write_zarr(tmp_path / f"{name}.zarr")
    source = cf.open_zarr(tmp_path, ("X", "obs/kind/codes"), conventions=True)
    values, codes = everything(source)
    assert values.tolist() == [[1, 2], [10, 20]] * 2
    assert [source.categories(1)[code] for code in codes] == ["B", "T", "T", "NK"]
    with pytest.warns(cf.DataWarning, match="conventions=True"):
        cf.open_zarr(tmp_path, "X")


@pytest.mark.parametrize("labels", [[10.0, 20.0], ["u", "v"]])
def test_lost_labels_are_missing_chunks_too(tmp_path, version, labels):
    xarray = pytest.importorskip("xarray")
    dataset = xarray.Dataset({"a": (("t", "x"), [[1, 2]])}, {"t": [0], "x": labels})
    path = save(dataset, tmp_path / "a.zarr", version)
    next((path / "t").rglob("0")).unlink()  # A writer may leave out a lone 0.
    assert cf.open_zarr(path, "a", missing_chunks="error").column_names() == labels
    next((path / "x").rglob("0")).unlink()
    with pytest.warns(cf.DataWarning, match="Chunks of 'x'"):
        cf.open_zarr(path, "a")
    with pytest.raises(cf.DataError, match="Chunks of 'x'"):
        cf.open_zarr(path, "a", missing_chunks="error")


@pytest.mark.parametrize(
    ("part", "key"), [("X", None), ("layers", "counts"), ("obs", "kind"), ("obs/kind", None)]
)
def test_paths_into_several_anndata_stores(tmp_path, version, part, key):
    anndata, scipy = pytest.importorskip("anndata"), pytest.importorskip("scipy.sparse")
    values = np.ones((4, 3), "f4")
    for number, (genes, kinds) in enumerate([("abc", "xyxy"), ("cba", "yzyz")]):
        with warnings.catch_warnings(action="ignore"):
            cells = anndata.AnnData(scipy.csr_matrix(values), {"kind": list(kinds)})
            cells.var_names, cells.layers["counts"] = list(genes), values
            with anndata.settings.override(zarr_write_format=version):
                cells.write_zarr(tmp_path / f"{number}.zarr")
    paths, options = tmp_path / f"*.zarr/{part}", {"missing_chunks": "fill"}
    with pytest.warns(cf.DataWarning, match="parts of larger stores"):
        cf.open_zarr(paths, key, **options)
    with pytest.raises(cf.DataError, match="parts of larger stores"):
        cf.open_zarr(paths, key, conventions=True, **options)
    assert len(cf.open_zarr(paths, key, conventions=False, **options)) == 8
    assert len(cf.open_zarr(tmp_path / f"0.zarr/{part}", key, **options)) == 4


def test_paths_into_several_xarray_stores(tmp_path, version):
    xarray = pytest.importorskip("xarray")
    for number, latitudes in enumerate([[1.0, 2.0], [2.0, 1.0]]):
        variables = {"t": (("time", "lat"), np.ones((3, 2))), "u": (("time", "x"), np.ones((3, 2)))}
        save(xarray.Dataset(variables, {"lat": latitudes}), tmp_path / f"{number}.zarr", version)
    with pytest.warns(cf.DataWarning, match="parts of larger stores"):
        cf.open_zarr(tmp_path / "*.zarr/t")
    assert len(cf.open_zarr(tmp_path / "*.zarr/u")) == 6
