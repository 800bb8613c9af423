"""AnnData and pandas files give what those libraries give when they join the files."""

import h5py
import numpy as np
import pytest

import crossfeed as cf
from tests.loaders.arrays.conventions.common import categories, meant, plain, read, refused
from tests.support import aged, assert_same, counting

pytestmark = pytest.mark.one_backend


def write_cells(path, genes="ab", compression=None, **columns):
    import anndata
    import pandas

    size = len(next(iter(columns.values()), "abc"))
    obs = pandas.DataFrame(columns, index=[f"{path.stem}{n}" for n in range(size)])
    values = counting(size, len(genes))
    data = anndata.AnnData(values, obs, pandas.DataFrame(index=list(genes)), layers={"l": -values})
    data.raw = data
    data.write_h5ad(path, compression=compression)
    aged(path)
    return data


def write_kinds(folder, *kinds, ordered=False):
    import pandas

    for n, own in enumerate(kinds):
        names = [name for name in dict.fromkeys(own) if name is not None]
        write_cells(folder / f"{n}.h5ad", kind=pandas.Categorical(own, names, ordered))


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize(
    "kinds",
    [
        (["B", "NK", "T"], ["NK", None, "T"]),
        (["T", "B"], ["B", "T"]),
        ([30, 10], [20]),
        ([f"a{n}" for n in range(100)], [f"b{n}" for n in range(100)]),  # More than int8 holds.
    ],
)
def test_categories_are_numbered_over_all_files(tmp_path, kinds):
    import pandas

    write_kinds(tmp_path, *kinds)
    expected = pandas.Categorical([*kinds[0], *kinds[1]])
    assert_same(meant(tmp_path, "obs/kind/codes"), expected.codes)
    assert categories(tmp_path, "obs/kind/codes") == dict(enumerate(expected.categories))


def test_codes_that_agree_are_kept(tmp_path):
    write_kinds(tmp_path, ["T", "B", None], ["T", "B", "A"])
    assert plain(tmp_path, "obs/kind/codes").tolist() == [0, 1, -1, 0, 1, 2]
    assert categories(tmp_path, "obs/kind/codes", None) == {0: "T", 1: "B", 2: "A"}
    assert categories(tmp_path, "X") == {}


def test_ordered_categories_keep_their_order(tmp_path):
    write_kinds(tmp_path, ["low", "high"], ["low", "mid", "high"], ordered=True)
    assert meant(tmp_path, "obs/kind/codes").tolist() == [0, 2, 0, 1, 2]
    write_kinds(tmp_path, ["low", "high"], ["low", "mid"], ordered=True)
    refused(tmp_path, "obs/kind/codes", "ordered categories")


def test_categories_of_an_older_anndata(tmp_path):
    for n, names in enumerate((["B", "T"], ["T"])):
        write_cells(path := tmp_path / f"{n}.h5ad")
        with h5py.File(path, "a") as file:
            file["obs/kind"], file["obs/__categories/kind"] = np.int8([0, -1, 0]), names
    assert meant(tmp_path, "obs/kind").tolist() == [0, -1, 0, 1, -1, 1]


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_genes_are_aligned_by_name(tmp_path, compression):
    import anndata

    parts = [write_cells(tmp_path / f"{g}.h5ad", g, compression) for g in ("abcd", "cadb", "dcba")]
    expected = anndata.concat(parts)
    found = meant(tmp_path, ("X", "layers/l", "raw/X"))
    assert_same(found, (expected.X, expected.layers["l"], expected.raw.X))
    source = cf.open_hdf5(tmp_path, "X", conventions=True).rescale((0, 1), (0, 2), outside="keep")
    assert_same(source.read([7, 0, 4]), 2 * expected.X[[7, 0, 4]])


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
@pytest.mark.parametrize("genes", ["bca", "bda", "abb"])
def test_other_genes_are_refused(tmp_path, genes):
    write_cells(tmp_path / "0.h5ad", "ab" if genes == "bca" else "abc")
    write_cells(tmp_path / "1.h5ad", genes)
    refused(tmp_path, "X", r"1\.h5ad' (also has|lacks or repeats) '.'", shapes="pad")


def test_aligned_genes_stay_so_when_joined_or_standardized(tmp_path):
    for name, genes in ("0", "abc"), ("1", "cab"):
        write_cells(tmp_path / f"{name}.h5ad", genes)
    source = cf.open_hdf5(tmp_path, "X", conventions=True)
    expected, mean = source.values(), np.float32([0, 10, 20])
    halves = cf.Source.concatenate([source.subset(slice(1)), source.subset(slice(1, None))])
    np.testing.assert_array_equal(halves.values(), expected)
    np.testing.assert_array_equal(source.standardize((mean, 1)).values(), expected - mean)


def test_selected_genes_are_found_by_name(tmp_path):
    parts = [write_cells(tmp_path / f"{genes}.h5ad", genes) for genes in ("abc", "dceb")]
    expected = np.concatenate([part[:, ["c", "b"]].X for part in parts])
    assert_same(meant(tmp_path, "X", select={1: [2, 1]}), expected)


def test_a_nullable_column_needs_its_mask(tmp_path):
    import pandas

    columns = {"age": [5, None], "size": [1, 2]}
    write_cells(tmp_path / "a.h5ad", **{k: pandas.array(v, "Int64") for k, v in columns.items()})
    refused(tmp_path, "obs/age/values", "'obs/age/mask' marks")
    plain(tmp_path, ("obs/age/values", "obs/age/mask", "obs/size/values"))


def test_a_broken_description_leaves_the_stored_values(tmp_path):
    write_kinds(tmp_path, ["B", "T"])
    with h5py.File(tmp_path / "0.h5ad", "a") as file:
        del file["obs/kind/categories"]
    refused(tmp_path, "obs/kind/codes", "description that cannot be read")


def write_frames(folder, *frames, **options):
    for n, frame in enumerate(frames):
        frame.to_hdf(folder / f"{n}.h5", key="df", mode="w", **options)


@pytest.mark.parametrize("names", [["a", "b", "c"], [3, 1, 2], [("a", 1), ("a", 2), ("b", 1)]])
def test_columns_are_aligned_by_name(tmp_path, names):
    import pandas

    first = pandas.DataFrame(counting(2, 3), columns=pandas.Index(names))
    frames = first, first.iloc[:, [2, 0, 1]] + 10
    write_frames(tmp_path, *frames)
    assert_same(meant(tmp_path, "df/block0_values"), pandas.concat(frames).to_numpy())
    write_frames(tmp_path, first, first + 10)
    plain(tmp_path, ("df/block0_values", "df/axis1"))


def test_tables_must_agree_on_columns_and_categories(tmp_path):
    import pandas

    frame = pandas.DataFrame({"a": [1.0, 2], "b": [3.0, 4], "c": pandas.Categorical(["x", "y"])})
    write_frames(tmp_path, frame, frame[::-1], format="table")
    plain(tmp_path, "df/table")
    refused(tmp_path, "df/_i_table/index/indicesLR", "index that PyTables keeps", max_frames=1)
    for other in (frame[["b", "a", "c"]], frame.assign(c=pandas.Categorical(["y", "z"]))):
        write_frames(tmp_path, frame, other, format="table")
        refused(tmp_path, "df/table", r"1\.h5' has the columns or categories")


def test_times_of_other_resolutions(tmp_path):
    import pandas

    times = np.array([5, "NaT"], "M8[s]")
    write_frames(tmp_path, *(pandas.DataFrame({"t": times.astype(t)}) for t in ("M8[s]", "M8[ms]")))
    assert_same(meant(tmp_path, "df/block0_values")[:, 0], np.float64([5, np.nan] * 2))


@pytest.mark.filterwarnings("ignore:(?s).*pickle")
def test_pickled_columns_are_refused(tmp_path):
    import pandas

    write_frames(tmp_path, pandas.DataFrame({"a": [{1}, "b"]}))
    with pytest.raises(cf.DataError, match="pickled Python objects"):
        read(tmp_path, "df/block0_values", conventions=True)
