"""Which samples `inspect` suggests and `convert` takes, in files of other fields."""

import h5py
import numpy as np
import pytest
from PIL import Image

import crossfeed as cf
from tests.cli.common import write_byte_rows
from tests.loaders.arrays.conventions.test_others import KEY, write_recording
from tests.loaders.arrays.conventions.test_tables import write_cells, write_kinds
from tests.support import SAMPLES, assert_same, counting, needs_samples, write_h5

pytestmark = pytest.mark.one_backend


@pytest.fixture
def suggested(run):
    """Gives all samples of the suggested call, by key, and the doubts that come with it."""

    class Opening:
        Field = cf.Field

        @staticmethod
        def load_hdf5(paths, key, *, batch_size, shuffle, seed, **options):
            keys = key.values() if isinstance(key, dict) else key if type(key) is tuple else [key]
            by_path = {getattr(each, "path", each): each for each in keys}
            return cf.open_hdf5(paths, by_path, **options).read(slice(None))

    def suggested(*arguments):
        lines = run("inspect", *arguments, "--json").json["call"].splitlines()
        namespace = {"cf": Opening}
        exec("\n".join(lines[1:-2]), namespace)
        return namespace["dataset"], " ".join(line for line in lines if line.startswith("# Unsure"))

    return suggested


def lengths(samples):
    return {key: len(values) for key, values in samples.items()}


def test_pandas_rows_and_not_its_index(run, suggested, tmp_path):
    import pandas

    frame = pandas.DataFrame(counting(4, 4)).assign(kind=pandas.Categorical([*"abcd"]))
    frame.to_hdf(tmp_path / "table.h5", key="df", format="table")
    samples, doubts = suggested("table.h5")
    assert (list(samples), doubts) == (["df/table"], "")
    assert not run("inspect", "table.h5", "--json").json["problems"]
    pandas.DataFrame(counting(4, 4)).to_hdf(tmp_path / "fixed.h5", key="df")
    assert lengths(suggested("fixed.h5")[0]) == {"df/block0_values": 4, "df/axis1": 4}


def test_netcdf_variables_pair_by_dimension(refusal, suggested, tmp_path):
    import xarray

    variables = {"x": (("time", "lat"), counting(3, 3)), "y": ("time", [1, 0, 1])}
    data = xarray.Dataset(variables, {"lat": [5, 6, 7]})
    data.to_netcdf(tmp_path / "a.nc")
    samples, doubts = suggested("a.nc")
    assert (lengths(samples), doubts) == ({"x": 3, "y": 3}, "")
    assert "netCDF dimension" in refusal("inspect", "a.nc", "-k", "time")
    data.transpose().to_netcdf(tmp_path / "b.nc")
    assert "--axis=1" in suggested("b.nc")[1]


def test_cells_and_not_genes(suggested, tmp_path):
    import scipy.sparse

    data = write_cells(tmp_path / "dense.h5ad", "abc", age=[1, 2, 3])
    data.var["mean"], data.varm["loadings"] = 0.5, counting(3, 50)
    data.X, data.raw = scipy.sparse.csr_matrix(data.X), None
    data.write_h5ad(tmp_path / "sparse.h5ad")
    samples, doubts = suggested("sparse.h5ad")
    assert {key.split("/")[0] for key in samples} == {"X", "layers", "obs"}
    assert_same(samples["X"], data.X.toarray())
    assert not doubts
    samples, doubts = suggested("dense.h5ad")
    assert ("X" in samples, doubts) == (True, "")


def test_the_call_numbers_categories_over_all_files(suggested, tmp_path):
    write_kinds(tmp_path, ["B", "T"], ["T"])
    assert suggested(".")[0]["obs/kind/codes"].tolist() == [0, 1, 1]


def test_cells_of_loom_and_10x(suggested, tmp_path):
    loom = {"matrix": counting(5, 2), "row_attrs/Gene": [*"abcde"], "col_attrs/age": [1, 2]}
    write_h5(tmp_path / "a.loom", loom)
    expected = {"matrix": counting(5, 2).T, "col_attrs/age": np.array([1, 2])}
    assert_same(suggested("a.loom")[0], expected)
    assert lengths(suggested("a.loom", "-k", "matrix", "--axis=0")[0]) == {"matrix": 5}
    sizes = {"data": 40, "indices": 40, "indptr": 3, "genes": 9, "shape": 2, "barcodes": 2}
    write_h5(tmp_path / "b.h5", {f"mm10/{name}": counting(size) for name, size in sizes.items()})
    assert lengths(suggested("b.h5")[0]) == {"mm10/barcodes": 2}


def test_a_recording_and_not_its_schema(suggested, tmp_path):
    volts = write_recording(tmp_path / "a.nwb", conversion=0.5)
    assert_same(suggested("a.nwb")[0], {KEY: volts})


def write_matlab(path, **arrays):
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file.create_dataset(name, data=values.T).attrs["MATLAB_class"] = np.bytes_("single")


@pytest.mark.parametrize("labels", [(20, 1), (1, 20)])
@pytest.mark.parametrize(("shape", "axis"), [((20, 3), 0), ((20, 50), 0), ((4, 5, 20), 2)])
def test_matlab_samples_lie_where_their_labels_do(suggested, tmp_path, shape, axis, labels):
    write_matlab(tmp_path / "a.mat", X=counting(*shape), y=counting(*labels))
    samples, doubts = suggested("a.mat")
    assert_same(samples, {"X": np.moveaxis(counting(*shape), axis, 0), "y": counting(20, 1)})
    assert not doubts


@pytest.mark.parametrize("widths", [(3, 3, 3), (3, 5, 4)])
def test_buckets_are_one_key(suggested, tmp_path, widths):
    sizes = list(enumerate(zip((6, 1, 3), widths, strict=True)))
    write_h5(tmp_path / "a.h5", {f"data/bucket{n}": counting(*size) for n, size in sizes})
    samples, doubts = suggested("a.h5")
    assert (lengths(samples), doubts) == ({"data/*": 10}, "")
    pairs = {f"x{n}": counting(*size) for n, size in sizes}
    write_h5(tmp_path / "b.h5", pairs | {f"y{n}": [n] * size[0] for n, size in sizes})
    samples, _ = suggested("b.h5")
    assert (len(samples["x*"]), samples["y*"].tolist()) == (10, [0] * 6 + [1] + [2] * 3)


@pytest.mark.parametrize(
    ("shapes", "doubt"),
    [
        ({"cats": (6, 3), "dogs": (4, 3)}, "more samples like those of 'cats' in 'dogs'"),
        ({"part1": (6, 3), "part2": (6, 3)}, "more samples like those of 'part1' in 'part2'"),
        ({"x": (3, 20), "y": (20,)}, "may instead hold 20 samples"),
        ({"x": (6, 3), "next_x": (6, 3), "y": (6,), "mean": (3,)}, ""),
        ({"x_train": (6, 3), "x_test": (4, 3)}, ""),
    ],
)
def test_it_says_when_it_is_unsure(suggested, tmp_path, shapes, doubt):
    write_h5(tmp_path / "a.h5", {name: counting(*shape) for name, shape in shapes.items()})
    doubts = suggested("a.h5")[1]
    assert doubt in doubts
    assert bool(doubts) == bool(doubt)


def test_a_lone_matlab_matrix_is_a_guess(suggested, tmp_path):
    write_matlab(tmp_path / "a.mat", X=counting(20, 3))
    samples, doubts = suggested("a.mat")
    assert (lengths(samples), "--axis=0" in doubts) == ({"X": 20}, True)
    samples, doubts = suggested("a.mat", "--axis=0")
    assert (lengths(samples), doubts) == ({"X": 3}, "")


def test_masks_come_as_classes(suggested, tmp_path):
    image = Image.fromarray(np.uint8([[0, 2]]))
    image.putpalette([9, 8, 7] * 3)
    image.save(tmp_path / "mask.png")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        write_byte_rows(file, "mask", [(tmp_path / "mask.png").read_bytes()])
    samples, doubts = suggested("a.h5")
    assert (samples["mask"].ravel().tolist(), "channels=3" in doubts) == ([0, 2], True)


@needs_samples
@pytest.mark.parametrize(("name", "cells"), [("10x_v3.h5", 1107), ("pancreas.h5ad", 50)])
def test_public_single_cell_files(suggested, name, cells):
    assert set(lengths(suggested(SAMPLES / "sparse" / name)[0]).values()) == {cells}
