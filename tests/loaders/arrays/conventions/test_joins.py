"""Sources that were opened apart are joined only if their numbers mean the same."""

import pickle

import numpy as np
import pytest

import crossfeed as cf
from tests.loaders.arrays.conventions.test_cf import write
from tests.loaders.arrays.conventions.test_others import write_enums
from tests.loaders.arrays.conventions.test_tables import write_cells, write_kinds
from tests.support import counting, write_h5

pytestmark = pytest.mark.one_backend
KIND = "obs/kind/codes"
JOINS = cf.Source.concatenate, lambda sources: cf.Source.mixture(sources, [1] * len(sources))
ROUTES = (
    lambda source: source,
    lambda source: source.subset([1, 0]),
    lambda source: source.split([0.5, 0.5], seed=0)[0],
    lambda source: source.rescale((-9, 9), (0, 1), outside="keep"),
    lambda source: source.rescale((-9, 9), (0, 1), outside="keep").standardize((1, 2)),
    lambda source: source.standardize((1, 2)).standardize((3, 4)),
    lambda source: cf.Source.zip({"x": source, "n": cf.as_source(np.arange(len(source)))}),
    lambda source: cf.Source.concatenate([source, source]).subset([0]),
    lambda source: pickle.loads(pickle.dumps(source.subset([0]))),
)


def opened(folder, key, **options):
    return [cf.open_hdf5(path, key, **options) for path in sorted(folder.iterdir())]


def join_in_every_way(sources):
    for route in ROUTES:
        for join in JOINS:
            join(list(map(route, sources)))


def assert_refused(folder, key, match, **options):
    for conventions in (None, True):
        sources = opened(folder, key, conventions=conventions, **options)
        for route in ROUTES:
            for join in JOINS:
                with pytest.raises(cf.DataError, match=match):
                    join(list(map(route, sources)))
        join_in_every_way([sources[0], opened(folder, key, **options)[0]])
    join_in_every_way(opened(folder, key, conventions=False, **options))


def write_grid(path, names=("t", "y", "x"), **coordinates):
    import xarray

    coordinates = {"y": [0, 1], "x": [0, 1], **coordinates}
    grid = xarray.DataArray(counting(2, 2, 2), coordinates, ("t", "y", "x"), name="v")
    grid.transpose(*names).to_netcdf(path, engine="netcdf4")


@pytest.mark.parametrize("other", [["T", "B"], ["NK", "T"], ["T", "T"]])
def test_other_categories(tmp_path, other):
    write_kinds(tmp_path, ["B", "T"], other)
    assert_refused(tmp_path, KIND, r"0 is '(T|NK)' in .*1\.h5ad.* but 'B' in .*0\.h5ad")


def test_more_categories_are_fine_until_two_sources_contradict_each_other(tmp_path):
    write_kinds(tmp_path, ["B", "T"], ["B", "T", "NK"], ["B", "T", "DC"])
    few, more, other = opened(tmp_path, KIND)
    join_in_every_way([few, more])
    nested = pickle.loads(pickle.dumps(cf.Source.concatenate([few, more])))
    with pytest.raises(cf.DataError, match="2 is 'DC'"):
        cf.Source.concatenate([nested, other])


def test_codes_are_compared_as_they_are_delivered(tmp_path):
    write_kinds(tmp_path, ["T", "B"], ["B", "T"])
    both, (first, second) = cf.open_hdf5(tmp_path, KIND, conventions=True), opened(tmp_path, KIND)
    assert cf.Source.concatenate([both, second]).read(slice(None)).tolist() == [1, 0, 0, 1, 0, 1]
    with pytest.raises(cf.DataError, match="different things"):
        cf.Source.concatenate([both, first])


@pytest.mark.parametrize(("genes", "match"), [("ba", "another order"), ("ac", "lacks .*'b'")])
def test_other_genes(tmp_path, genes, match):
    write_cells(tmp_path / "0.h5ad", "ab"), write_cells(tmp_path / "1.h5ad", genes)
    assert_refused(tmp_path, "X", match)


@pytest.mark.parametrize(("own", "other"), [([0, 1], [2, 1]), (0, 2), ([0], [2])])
def test_genes_are_compared_as_they_are_selected(tmp_path, own, other):
    write_cells(tmp_path / "0.h5ad", "abc"), write_cells(tmp_path / "1.h5ad", "xba")
    first = cf.open_hdf5(tmp_path / "0.h5ad", "X", select={1: own})
    join_in_every_way([first, cf.open_hdf5(tmp_path / "1.h5ad", "X", select={1: other})])
    with pytest.raises(cf.DataError, match="lacks"):
        cf.Source.concatenate([first, cf.open_hdf5(tmp_path / "1.h5ad", "X", select={1: own})])


@pytest.mark.parametrize(
    "options",
    [{"names": ("t", "x", "y")}, {"names": ("x", "y", "t")}, {"y": [1, 0]}, {"y": [8, 7]}],
)
def test_other_axes(tmp_path, options):
    write_grid(tmp_path / "0.nc"), write_grid(tmp_path / "1.nc", **options)
    assert_refused(tmp_path, "v", "different things")


def test_other_tiles_and_axes_that_the_caller_has_aligned_are_fine(tmp_path):
    write_grid(tmp_path / "0.nc"), write_grid(tmp_path / "1.nc", y=[7, 8])
    join_in_every_way(opened(tmp_path, "v"))
    write_grid(tmp_path / "2.nc", ("y", "x", "t")), write_grid(tmp_path / "3.nc", y=[1, 0])
    options = {0: {}, 2: {"axis": 2}, 3: {"select": {1: slice(None, None, -1)}}}
    join_in_every_way([cf.open_hdf5(tmp_path / f"{n}.nc", "v", **o) for n, o in options.items()])


@pytest.mark.parametrize(
    "units", [("K", "degC"), ("days since 2000-01-01", "days since 2001-01-01"), ("s", "ms")]
)
def test_other_units(tmp_path, units):
    for number, each in enumerate(units):
        write(tmp_path / f"{number}.nc", [1, 2], "f4", units=each)
    assert_refused(tmp_path, "x", f"is in {units[1]!r}")


def test_units_that_are_the_same_or_that_the_caller_has_evened_are_fine(tmp_path):
    for number, units in enumerate(["K", "kelvin", "degC", "warmth"]):
        write(tmp_path / f"{number}.nc", [1, 2], "f4", units=units)
    kelvin, alike, celsius, unknown = opened(tmp_path, "x")
    join_in_every_way([kelvin, alike, cf.as_source(np.float32([1, 2]))])
    cf.Source.concatenate([kelvin, celsius.rescale((0, 100), (273.15, 373.15))])
    cf.Source.concatenate([kelvin.standardize((280, 9)), celsius.standardize((7, 9))])
    cf.Source.concatenate([kelvin, celsius.map(lambda x: x + np.float32(273.15))])
    with pytest.warns(cf.DataWarning, match="'warmth'"):
        cf.Source.concatenate([kelvin, unknown])


def test_gains_must_be_applied_or_equal(tmp_path):
    for number, gain in enumerate([0.5, 0.25]):
        write(tmp_path / f"{number}.nc", [4, 8], "i2", scale_factor=gain)
    joint = cf.Source.concatenate(opened(tmp_path, "x", conventions=True))
    assert joint.read(slice(None)).tolist() == [2, 4, 1, 2]
    with pytest.warns(cf.DataWarning):
        stored = opened(tmp_path, "x")
    with pytest.raises(cf.DataError, match="another gain"):
        cf.Source.concatenate(stored)


def drawn(source):
    (batch,) = source.balanced(0, size=200).dataset(batch_size=200, seed=0)
    return set(batch[0].numpy().tolist())


def test_a_code_without_a_category_is_no_class(tmp_path):
    import pandas

    write_cells(tmp_path / "a.h5ad", kind=pandas.Categorical(["T", None, "T"], ["B", "T"]))
    source = cf.open_hdf5(tmp_path, (KIND, "X"))
    assert drawn(source) == drawn(cf.Source.concatenate([source.subset([1, 2]), source])) == {1}
    flags = {"flag_values": np.uint8([1, 2]), "flag_meanings": "sea land"}
    path = write(tmp_path / "a.nc", np.ma.masked_equal([1, 0, 2], 0), "u1", **flags)
    source = cf.open_hdf5(path, ("x",))
    assert drawn(source) == {1, 2}
    assert drawn(source.rescale((0, 1), (0, 2), outside="keep")) == {2, 4, 510}
    plain = cf.open_hdf5(write_h5(tmp_path / "b.h5", {"x": np.uint8([3])}), ("x",))
    assert {1, 2, 3} <= drawn(cf.Source.concatenate([source, plain]))
    assert {1, 2, 3} <= drawn(cf.open_hdf5([path, tmp_path / "b.h5"], ("x",)))


def test_a_negative_code_with_a_category_is_a_class(tmp_path):
    write_enums(tmp_path, {"falls": -1, "stays": 0, "rises": 1})
    assert drawn(cf.open_hdf5(tmp_path, ("x",))) == {-1, 0, 1}
