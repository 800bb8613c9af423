"""Files of every version of anndata give what anndata reads from them."""

import warnings

import h5py
import numpy as np
import pytest
import scipy.sparse

import crossfeed as cf
from tests.loaders.arrays.sparse.common import (
    TEXT,
    by_row,
    counts,
    names,
    write_matrix,
    write_parts,
    write_table,
)
from tests.support import SAMPLES, assert_same, needs_samples

anndata = pytest.importorskip("anndata")
zarr = pytest.importorskip("zarr")
pandas = pytest.importorskip("pandas")
pytestmark = pytest.mark.one_backend

DENSE, RAW = counts(), counts(genes=20, seed=1)
KINDS, CODES = ["b", "nk", "t"], (np.arange(40) % 4 - 1).astype("int8")


def read_h5ad(path):
    with warnings.catch_warnings(action="ignore"):  # Of the old formats.
        return anndata.read_h5ad(path)


def assert_like(data, open_key):
    matrices = {"X": data.X, **({"raw/X": data.raw.X} if data.raw else {})}
    for group in ("layers", "obsm", "obsp"):
        matrices |= {f"{group}/{name}": each for name, each in getattr(data, group).items()}
    for key, matrix in matrices.items():
        dense = matrix.toarray() if scipy.sparse.issparse(matrix) else matrix
        assert_same(open_key(key).values(), dense)
    assert open_key("X").column_names() == data.var_names.tolist()
    if data.raw:
        assert open_key("raw/X").column_names() == data.raw.var_names.tolist()
    for name, column in data.obs.items():
        source = open_key(f"obs/{name}")
        if column.dtype == "category":
            assert source.categories() == dict(enumerate(column.cat.categories))
            column = column.cat.codes
        assert_same(source.values(), column.to_numpy())


def every_element():
    obs = {"kind": pandas.Categorical.from_codes(CODES, KINDS), "depth": DENSE.sum(axis=1)}
    obs["dose"] = pandas.Categorical(np.arange(40) % 3 * 10, ordered=True)
    data = anndata.AnnData(scipy.sparse.csr_matrix(DENSE), pandas.DataFrame(obs, names("c", 40)))
    data.var_names = names("g", 12)
    data.raw = anndata.AnnData(scipy.sparse.csr_matrix(RAW))
    data.layers["by_gene"] = scipy.sparse.csc_matrix(DENSE.astype("int64"))
    data.layers["dense"] = DENSE
    data.layers["nothing"] = scipy.sparse.csr_matrix(DENSE.shape)
    data.obsm["peaks"] = scipy.sparse.csr_matrix(RAW > 50)
    data.obsp["graph"] = scipy.sparse.csr_matrix(DENSE @ DENSE.T)
    return data


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_as_written_today(tmp_path, compression):
    every_element().write_h5ad(path := tmp_path / "a.h5ad", compression=compression)
    assert_like(read_h5ad(path), lambda key: cf.open_hdf5(path, key))


@pytest.mark.parametrize(("version", "shards"), [(2, False), (3, True)])
def test_in_zarr(tmp_path, version, shards):
    with (
        anndata.settings.override(zarr_write_format=version),
        anndata.settings.override(auto_shard_zarr_v3=shards),
        warnings.catch_warnings(action="ignore"),  # Of Zarr's unsettled specifications.
    ):
        every_element().write_zarr(path := tmp_path / "a.zarr")
        data = anndata.read_zarr(path)
    # The `indptr` of the empty layer holds only zeros, so Zarr leaves its chunk out.
    assert_like(data, lambda key: cf.open_zarr(path, key, missing_chunks="fill"))
    assert_same(cf.open_zarr(path, ("X", "obs/kind")).read([7, 2]), (DENSE[[7, 2]], CODES[[7, 2]]))
    with pytest.raises(cf.DataError, match=r"is a group.* 'obs/dose', 'obs/kind'\."):
        cf.open_zarr(path, "obs")
    with pytest.warns(cf.DataWarning, match="passes over 'layers/by_gene', 'layers/nothing'"):
        cf.open_zarr(path, "layers/*")


def test_a_chunk_lost_from_zarr_is_reported_and_a_changed_one_is_noticed(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        every_element().write_zarr(path := tmp_path / "a.zarr")
    by_gene = cf.open_zarr(path, "layers/by_gene")
    assert by_gene.values().sum() == DENSE.sum()
    zarr.open_array(path / "layers/by_gene/data", mode="r+")[0] += 5
    assert by_gene.values().sum() == DENSE.sum() + 5
    (path / "X/indices/0").unlink()
    with pytest.warns(cf.DataWarning, match="Chunks of 'X/indices' in .* are missing"):
        cf.open_zarr(path, "X")


def test_version_0_7(tmp_path):
    with h5py.File(path := tmp_path / "a.h5ad", "w") as file:
        write_matrix(file, "X", DENSE)
        write_matrix(file, "raw/X", RAW, "csc")
        write_table(file, "var", names("g", 12))
        write_table(file, "raw/var", names("r", 20))
        obs = write_table(file, "obs", names("c", 40), kind=None)
        kinds = obs.create_dataset("__categories/kind", data=KINDS, dtype=TEXT)
        kinds.attrs["ordered"] = False
        obs.create_dataset("kind", data=CODES).attrs["categories"] = kinds.ref
    assert_like(read_h5ad(path), lambda key: cf.open_hdf5(path, key))


@pytest.mark.parametrize("storage", [{}, {"chunks": (16,), "compression": "gzip"}])
def test_version_0_6(tmp_path, storage):
    def table(index, **columns):
        columns = ({"index": np.array(index, "S")} if index else {}) | columns
        types = [(name, each.dtype, each.shape[1:]) for name, each in columns.items()]
        return np.array(list(zip(*columns.values(), strict=True)), types)

    with h5py.File(path := tmp_path / "a.h5ad", "w") as file:
        for name, dense, encoding in (("X", DENSE, "csr"), ("raw.X", RAW, "csc")):
            parts = by_row(dense if encoding == "csr" else dense.T)
            group = write_parts(file.create_group(name), parts, **storage)
            group.attrs.update({"h5sparse_format": encoding, "h5sparse_shape": dense.shape})
        obs = table(names("c", 40), kind=CODES, depth=DENSE.sum(axis=1))
        file.create_dataset("obs", data=obs, **storage)
        file.create_dataset(
            "obsm", data=table([], X_pca=DENSE[:, :3], X_umap=RAW[:, :2]), **storage
        )
        file["var"], file["raw.var"] = table(names("g", 12)), table(names("r", 20))
        file["uns/kind_categories"] = np.array(KINDS, "S")
    data = read_h5ad(path)
    assert data.obs["kind"].dtype == "category"
    assert_like(data, lambda key: cf.open_hdf5(path, key))
    chosen = cf.open_hdf5(path, ("obs/index", cf.Field("obsm/X_pca", select={1: [2, 0]})))
    assert_same(chosen.read([9, 4])[1], DENSE[[9, 4]][:, [2, 0]])
    assert chosen[9][0] == b"c9"


@needs_samples
def test_the_public_file():
    path = SAMPLES / "sparse" / "pancreas.h5ad"
    assert_like(read_h5ad(path), lambda key: cf.open_hdf5(path, key))
