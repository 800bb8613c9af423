"""Small single-cell files, written with h5py as each version of anndata and Cell Ranger does."""

import h5py
import numpy as np

from tests.support import aged

TEXT = h5py.string_dtype()


def counts(cells=40, genes=12, seed=0, dtype="float32"):
    """Returns a matrix that is mostly zeros, and whose first, fourth and last rows are empty."""
    rng = np.random.default_rng(seed)
    dense = rng.integers(1, 100, (cells, genes)) * (rng.random((cells, genes)) < 0.3)
    dense[[0, 3, -1]] = 0
    return dense.astype(dtype)


def by_row(dense):
    """Returns the data, indices and indptr of a matrix."""
    rows, columns = dense.nonzero()
    pointers = np.concatenate([[0], np.bincount(rows, minlength=len(dense)).cumsum()])
    return dense[rows, columns], columns.astype("int32"), pointers.astype("int32")


def write_parts(group, parts, **storage):
    for name, values in zip(("data", "indices", "indptr"), parts, strict=True):
        group.create_dataset(name, data=values, maxshape=(storage and (None,)) or None, **storage)
    return group


def write_matrix(file, name, dense, encoding="csr", parts=None, **storage):
    parts = parts or by_row(dense if encoding == "csr" else dense.T)
    group = write_parts(file.create_group(name), parts, **storage)
    group.attrs.update({"encoding-type": f"{encoding}_matrix", "shape": dense.shape})
    group.attrs["encoding-version"] = "0.1.0"
    return group


def write_table(file, name, index, **columns):
    table = file.create_group(name)
    table.attrs.update({"_index": "_index", "encoding-type": "dataframe"})
    table.attrs.update({"encoding-version": "0.1.0", "column-order": list(columns)})
    table.create_dataset("_index", data=list(index), dtype=TEXT)
    return table


def write_h5ad(path, dense, genes=None, kinds=("b", "t"), encoding="csr", parts=None, **storage):
    """Writes "X" and the categorical "obs/kind", whose codes count up over and over."""
    with h5py.File(path, "w") as file:
        write_matrix(file, "X", dense, encoding, parts, **storage)
        write_table(file, "var", genes or names("g", dense.shape[1]))
        kind = write_table(file, "obs", names("c", len(dense)), kind=None).create_group("kind")
        kind.attrs.update({"encoding-type": "categorical", "ordered": False})
        kind["codes"] = (np.arange(len(dense)) % len(kinds)).astype("int8")
        kind.create_dataset("categories", data=list(kinds), dtype=TEXT)
    return aged(path)


def write_10x(path, dense, version=3, genes=None):
    genes = np.array(genes or names("g", dense.shape[1]), "S")
    with h5py.File(path, "w") as file:
        group = file.create_group("matrix" if version == 3 else "GRCh38")
        data, indices, pointers = by_row(dense)
        parts = data, indices.astype("int64"), pointers.astype("int64")
        write_parts(group, parts, chunks=(64,), compression="gzip", shuffle=True)
        group["shape"] = np.array(dense.shape[::-1], "int32")
        group["barcodes"] = np.array(names("c", len(dense)), "S")
        group["features/id" if version == 3 else "genes"] = genes
        group["features/name" if version == 3 else "gene_names"] = np.full(len(genes), b"same")
    return aged(path)


def names(prefix, count):
    return [f"{prefix}{number}" for number in range(count)]
