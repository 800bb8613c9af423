"""Genes and categories are compared across files, and a source tells their names."""

import h5py
import numpy as np
import pytest

import crossfeed as cf
from tests.loaders.arrays.sparse.common import (
    counts,
    names,
    write_10x,
    write_h5ad,
    write_matrix,
    write_table,
)
from tests.support import assert_same, write_h5

pytestmark = pytest.mark.one_backend

DENSE, GENES = counts(6), names("g", 12)
ORDER = np.random.default_rng(0).permutation(12)
KEY = {"counts": "X", "kind": "obs/kind"}


@pytest.fixture
def unlike(tmp_path):
    """Two files of the same counts, with other categories and their genes in another order."""
    first = write_h5ad(tmp_path / "0.h5ad", DENSE, kinds=("b", "t"))
    genes = [GENES[n] for n in ORDER]
    return [first, write_h5ad(tmp_path / "1.h5ad", DENSE[:, ORDER], genes, ("nk", "b"), "csc")]


@pytest.mark.parametrize("chosen", [slice(None), [7, 2, 9], [3, 3, 0]])
def test_conventions_bring_files_into_common_terms(unlike, chosen):
    key = {**KEY, "counts": cf.Field("X", select={1: chosen})}
    source = cf.open_hdf5(unlike, key, conventions=True)
    assert_same(source.values("counts"), np.concatenate([DENSE, DENSE])[:, chosen])
    assert source.column_names("counts") == np.array(GENES)[chosen].tolist()
    kinds = source.categories("kind")
    assert [kinds[code] for code in source.values("kind")] == ["b", "t"] * 3 + ["nk", "b"] * 3


def test_otherwise_they_warn_and_tell_no_names(unlike):
    with pytest.warns(cf.DataWarning, match=r"another order along 'var'.*conventions=True"):
        source = cf.open_hdf5(unlike, KEY)
    with pytest.raises(cf.DataError, match=r"The columns of 'X'.*conventions=True"):
        source.column_names("counts")
    with pytest.raises(cf.DataError, match=r"The categories of 'obs/kind.*conventions=True"):
        source.categories("kind")


def test_other_genes_are_refused_unless_the_selection_avoids_them(tmp_path):
    write_h5ad(tmp_path / "0.h5ad", DENSE)
    write_h5ad(tmp_path / "1.h5ad", DENSE, [*GENES[:-1], "other"])
    with pytest.raises(cf.DataError, match="lacks or repeats 'g11' along 'var'"):
        cf.open_hdf5(tmp_path, "X", conventions=True)
    assert cf.open_hdf5(tmp_path, "X", select={1: [4, 1]}).column_names() == ["g4", "g1"]


def test_categories_that_only_add_to_those_of_other_files(tmp_path):
    write_h5ad(tmp_path / "0.h5ad", DENSE, kinds=("b", "t"))
    write_h5ad(tmp_path / "1.h5ad", DENSE, kinds=("b", "t", "nk"))
    assert cf.open_hdf5(tmp_path, "obs/kind").categories() == {0: "b", 1: "t", 2: "nk"}


def test_names_survive_choosing_and_joining_sources(tmp_path):
    cells = cf.open_hdf5(write_h5ad(tmp_path / "a.h5ad", DENSE), ("X", "obs/kind"))
    train, _ = cells.rescale((0, 100)).split([0.5, 0.5], stratify=1)
    assert (train.column_names(), train.categories(1)) == (GENES, {0: "b", 1: "t"})

    def with_10x(name, genes):
        raw = cf.open_hdf5(write_10x(tmp_path / name, DENSE, genes=genes), "matrix")
        return cf.Source.concatenate([cf.open_hdf5(tmp_path / "a.h5ad", "X"), raw])

    assert with_10x("same.h5", GENES).column_names() == GENES
    with pytest.raises(cf.DataError, match="another order along 'var'"):
        with_10x("reversed.h5", GENES[::-1])


def test_a_field_without_names_says_so(tmp_path):
    path = write_h5ad(tmp_path / "a.h5ad", DENSE)
    for source in [
        cf.open_hdf5(write_h5(tmp_path / "plain.h5", {"X": DENSE}), "X"),
        cf.open_hdf5(path, "X", axis=1),
        cf.open_hdf5(path, "obs/kind", conventions=False),
        cf.open_hdf5(path, "obs/kind").rescale((0, 2)),
        cf.open_hdf5(path, "X").map(np.flip),
    ]:
        with pytest.raises(ValueError, match="has no known categories"):
            source.categories()
        with pytest.raises(ValueError, match="has no known names of columns"):
            source.column_names()
    with pytest.raises(ValueError, match="has 2 arrays"):
        cf.open_hdf5(path, KEY).categories()


def test_more_names_than_columns(tmp_path):
    path = write_h5ad(tmp_path / "a.h5ad", DENSE, [*GENES, "extra"])
    with pytest.raises(cf.DataError, match="has 12 columns, and names for 13"):
        cf.open_hdf5(path, "X", conventions=True)


@pytest.mark.parametrize("step", [1, -1])
def test_modalities_are_paired_only_if_their_cells_are_in_one_order(tmp_path, step):
    path, cells = tmp_path / "a.h5mu", names("c", 6)
    with h5py.File(path, "w") as file:
        file.attrs["encoding-type"] = "MuData"
        for name, order in (("", 1), ("mod/rna/", 1), ("mod/prot/", step)):
            write_table(file, f"{name}var", GENES)
            write_table(file, f"{name}obs", cells[::order])["number"] = np.arange(6)[::order]
            write_matrix(file, f"{name}X", DENSE[::order])
    own = cf.open_hdf5(path, ("mod/prot/X", "mod/prot/obs/number"), conventions=True)
    assert_same(own.values(0), DENSE[own.values(1)])
    assert own.column_names() == GENES
    for key in (("mod/rna/X", "mod/prot/X"), ("obs/number", "mod/prot/X")):
        if step == 1:
            assert_same(cf.open_hdf5(path, key, conventions=True).values(1), DENSE)
            continue
        with pytest.raises(cf.DataError, match="other cells than 'mod/prot/X'"):
            cf.open_hdf5(path, key, conventions=True)
        with pytest.warns(cf.DataWarning, match="another order"):
            cf.open_hdf5(path, key)
