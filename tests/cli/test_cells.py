"""The commands on the sparse matrices of single-cell files."""

import h5py
import numpy as np
import pytest

import crossfeed as cf
from crossfeed.cli.arrays import selection
from tests.cli.common import opened_by
from tests.loaders.arrays.sparse.common import counts, write_10x, write_h5ad, write_matrix
from tests.support import assert_same

pytestmark = pytest.mark.one_backend


@pytest.mark.parametrize("encoding", ["csr", "csc"])
def test_cells_come_with_their_annotations_and_no_other_matrix(run, tmp_path, encoding):
    with h5py.File(write_h5ad(tmp_path / "a.h5ad", counts(), encoding=encoding), "a") as file:
        write_matrix(file, "obsp/distances", np.ones((40, 40)))
    for options in ([], ["-k", "X", "-k", "obs/kind"]):
        out = run("inspect", "a.h5ad", *options).out
        assert_same(opened_by(out), (counts(), np.int8([0, 1] * 20)))
    assert "16 samples of X: float32 (4, 4)" in run("preview", "a.h5ad", "-o", "a.png").out


@pytest.mark.parametrize("version", [2, 3])
def test_10x_gives_cells(run, tmp_path, version):
    write_10x(tmp_path / "a.h5", counts(), version)
    assert_same(opened_by(run("inspect", "a.h5").out), counts())


def test_a_matrix_by_gene_gets_the_cache_that_it_needs(run, tmp_path, monkeypatch):
    write_h5ad(tmp_path / "a.h5ad", counts(), encoding="csc")
    monkeypatch.setattr(selection, "Limits", lambda: cf.Limits(cache_bytes=100))
    out = run("inspect", "a.h5ad", "-k", "X").out
    assert "limits=cf.Limits(cache_bytes=" in out
    assert_same(opened_by(out), counts())


@pytest.mark.parametrize("encoding", ["csr", "csc"])
@pytest.mark.parametrize("options", [(), ("-k", "X")])
@pytest.mark.parametrize(
    ("part", "place", "value"), [("indices", -1, 40), ("indptr", 6, 0), ("indptr", -1, 999)]
)
def test_verify_finds_damaged_indices(run, tmp_path, encoding, options, part, place, value):
    path = write_h5ad(tmp_path / "a.h5ad", counts(), encoding=encoding)
    run("verify", path, *options)
    with h5py.File(path, "a") as file:
        file["X"][part][place] = value
    result = run("verify", path, *options, status=1)
    assert f"is damaged: its '{part}'" in result.out + result.err
