"""Orders over compressed sparse matrices: their batches, and how much they decode."""

import h5py
import numpy as np
import pytest

import crossfeed as cf
from tests.loaders.arrays.sparse.common import counts, write_h5ad
from tests.support import assert_same, write_h5

DENSE = counts(2000, 300)
GZIP = {"chunks": (2048,), "compression": "gzip", "compression_opts": 1}
SMALL_CACHE = cf.Limits(cache_bytes=2**19, threads=1)


def test_the_batches_are_those_of_the_dense_matrix_and_resume(tmp_path):
    paths = write_h5ad(tmp_path / "a.h5ad", DENSE, **GZIP), tmp_path / "dense.h5"
    write_h5(paths[1], {"X": DENSE})
    order = {"batch_size": 300, "shuffle": True, "seed": 3, "num_shards": 2}
    sparse, dense = (cf.Batches(cf.open_hdf5(path, "X"), "numpy", **order) for path in paths)
    expected = list(dense)
    assert_same(next(iter(sparse)), expected[0])
    resumed = cf.Batches(cf.open_hdf5(paths[0], "X"), "numpy", **order)
    resumed.load_state_dict(sparse.state_dict())
    assert_same(list(resumed), expected[1:])


def test_a_full_shuffle_past_the_cache_names_blocks_which_decode_little(tmp_path, decoded):
    with h5py.File(path := write_h5ad(tmp_path / "a.h5ad", DENSE, **GZIP), "a") as file:
        file["obs/number"] = np.arange(len(DENSE))
        chunks = 2 * file["X/data"].id.get_num_chunks()
    source = cf.open_hdf5(path, ("X", "obs/number"), limits=SMALL_CACHE)
    with pytest.warns(cf.DataWarning, match="'X' in .* many rows in each chunk.*shuffle='blocks'"):
        cf.Batches(source, "numpy", batch_size=16, shuffle=True, seed=0)
    batches = list(cf.Batches(source, "numpy", batch_size=16, shuffle="blocks", seed=0))
    rows, numbers = map(np.concatenate, zip(*batches, strict=True))
    assert_same(np.sort(numbers), np.arange(len(DENSE)))
    assert_same(rows, DENSE[numbers])
    assert np.ptp(numbers[:200]) > 500
    assert chunks <= len(decoded) <= 2 * chunks


def test_an_uncompressed_matrix_shuffles_in_full_without_a_warning(tmp_path, decoded):
    path = write_h5ad(tmp_path / "a.h5ad", DENSE, chunks=(2048,))
    source = cf.open_hdf5(path, "X", limits=SMALL_CACHE)
    batches = cf.Batches(source, "numpy", batch_size=500, shuffle=True, seed=0)
    assert sum(batch.sum(dtype="float64") for batch in batches) == DENSE.sum(dtype="float64")
    assert not decoded
