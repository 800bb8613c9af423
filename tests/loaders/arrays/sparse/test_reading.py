"""Sparse matrices give what SciPy makes of their three arrays, however they are stored or cut."""

import pickle
import re
import tracemalloc

import h5py
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import crossfeed as cf
from crossfeed.loaders.arrays.compiled import loop
from crossfeed.loaders.arrays.sparse import matrix
from tests.loaders.arrays.sparse.common import by_row, counts, write_10x, write_h5ad, write_matrix
from tests.loaders.files.servers import Web, serving
from tests.support import SAMPLES, aged, assert_same, needs_samples, write_h5

pytestmark = pytest.mark.one_backend

DENSE = counts()
VALUE_TYPES = "f4", "f8", ">f4", "f2", "i1", "u2", "i4", ">i4", "i8", "?", "c8"
STORAGES = {
    "contiguous": {},
    "chunked": {"chunks": (7,)},
    "gzip": {"chunks": (16,), "compression": "gzip", "shuffle": True},
    "only h5py": {"chunks": (16,), "compression": "szip", "compression_opts": ("nn", 8)},
}


def everything(path, key="X", **options):
    return cf.open_hdf5(path, key, **options).read(slice(None))


@st.composite
def untidy_matrices(draw):
    """Draws a matrix whose indices are unsorted and repeat, with any types."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    rows, width = draw(st.integers(1, 20)), draw(st.integers(1, 9))
    lengths = rng.integers(0, draw(st.sampled_from([1, 3, 12])), rows)
    pointers = np.concatenate([[0], lengths.cumsum()])
    kind = draw(st.sampled_from(VALUE_TYPES))
    values = rng.integers(0, 8, pointers[-1]) * (1 if kind in ("u2", "?") else -1.25)
    index_types = st.sampled_from(["i4", "i8", "u1", "i2", "u4", "u8", ">i4"])
    indices = rng.integers(0, width, pointers[-1]).astype(draw(index_types))
    values, native = values.astype(kind), np.dtype(kind).newbyteorder("=")
    for_scipy = values.astype("f4" if kind == "f2" else native), indices.astype("i4"), pointers
    dense = scipy.sparse.csr_array(for_scipy, (rows, width)).toarray().astype(native)
    return dense, (values, indices, pointers.astype(draw(st.sampled_from(["i4", "i8", "u8"]))))


@given(found=untidy_matrices(), data=st.data())
def test_any_matrix_equals_scipys_bit_for_bit(tmp_path_factory, found, data):
    dense, parts = found
    encoding = data.draw(st.sampled_from(["csr", "csc"]))
    dense = dense if encoding == "csr" else dense.T
    storage = STORAGES[data.draw(st.sampled_from(["contiguous", "chunked", "gzip"]))]
    path = tmp_path_factory.mktemp("any") / "a.h5ad"
    write_h5ad(path, dense, encoding=encoding, parts=parts, **storage)
    rows, genes = (st.integers(0, size - 1) for size in dense.shape)
    ids = data.draw(st.lists(rows, max_size=12))
    chosen = data.draw(st.one_of(genes, st.lists(genes, min_size=1), st.slices(dense.shape[1])))
    caches = [5000 * (encoding == "csc"), 2**20]
    limits = cf.Limits(cache_bytes=data.draw(st.sampled_from(caches)))
    for is_on in (loop.is_on, False):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(loop, "is_on", is_on)
            patch.setattr(matrix, "_ENTRIES_AT_ONCE", 16)
            patch.setattr(matrix, "_ROWS_AT_ONCE", 8)
            key = "X", cf.Field("X", select={1: chosen})
            read = cf.open_hdf5(path, key, limits=limits).read(ids)
        assert_same(read, (dense[ids], dense[ids][:, chosen]))
        assert read[0].tobytes() == dense[ids].tobytes()


@pytest.mark.parametrize("encoding", ["csr", "csc"])
@pytest.mark.parametrize("storage", STORAGES)
def test_it_is_cut_like_the_same_dense_matrix(tmp_path, storage, encoding):
    sparse = write_h5ad(tmp_path / "a.h5ad", DENSE, encoding=encoding, **STORAGES[storage])
    dense = write_h5(tmp_path / "dense.h5", {"X": DENSE})
    for options in [
        {},
        {"axis": 1},
        {"axis": None},
        {"axis": None, "select": {0: [7, 2, 7], 1: slice(1, None, 3)}},
        {"axis": 1, "select": {0: slice(None, None, -2)}},
        {"iterate": [1]},
        {"axis": 1, "iterate": [0], "frames": 2},
        {"frames": 3, "stride": 2, "shift": 1, "skip_frames": 2, "dtype": "int16"},
        {"frames": 3, "edges": "fill"},
        {"patches": cf.Patches((5,), halo=1)},
        {"axis": None, "patches": cf.Patches((16, 5))},
    ]:
        assert_same(everything(sparse, **options), everything(dense, **options))


def test_files_of_several_kinds_and_types_are_one_source(tmp_path):
    second, third = counts(9, seed=1, dtype="int16"), counts(5, seed=2, dtype="uint8")
    write_h5ad(tmp_path / "0.h5ad", DENSE)
    write_h5ad(tmp_path / "1.h5ad", second, encoding="csc")
    write_h5(tmp_path / "2.h5ad", {"X": third})
    order = np.random.default_rng(0).permutation(54)
    source = pickle.loads(pickle.dumps(cf.open_hdf5(tmp_path, "X")))
    assert_same(source.read(order), np.concatenate([DENSE, second, third])[order])


def test_a_value_that_does_not_fit_the_dtype_is_refused(tmp_path):
    path = write_h5ad(tmp_path / "a.h5ad", DENSE * 100)
    with pytest.raises(cf.DataError, match=r"Frame 1 of 'X' in .* does not fit uint8"):
        everything(path, dtype="uint8")


@pytest.mark.parametrize(("version", "key"), [(2, "GRCh38"), (3, "matrix")])
def test_10x_gives_cells(tmp_path, version, key):
    dense = DENSE.astype("int32")
    source = cf.open_hdf5(write_10x(tmp_path / "a.h5", dense, version), (key, f"{key}/barcodes"))
    assert_same(source.values(0), dense)
    assert source[7][1] == b"c7"
    assert source.column_names()[:2] == ["g0", "g1"]


def test_the_parts_still_load_as_they_are_stored(tmp_path):
    path = write_h5ad(tmp_path / "a.h5ad", DENSE)
    data, indices, pointers = by_row(DENSE)
    assert_same(everything(path, ("X/data", "X/indices")), (data, indices))
    assert_same(everything(path, "X/indptr"), pointers)
    assert_same(everything(path, "obs/kind/codes"), everything(path, "obs/kind"))


def test_a_pattern_takes_matrices_unless_it_matches_a_dataset(tmp_path):
    with h5py.File(path := tmp_path / "a.h5ad", "w") as file:
        write_matrix(file, "layers/a", DENSE)
        write_matrix(file, "layers/b", 2 * DENSE, "csc")
    assert_same(everything(path, "layers/*"), np.concatenate([DENSE, 2 * DENSE]))
    with h5py.File(path, "a") as file:
        file["layers/c"] = 3 * DENSE
    aged(path)
    for _ in ("indexed", "cached"):
        with pytest.warns(cf.DataWarning, match="passes over 'layers/a', 'layers/b'"):
            assert_same(everything(path, "layers/*"), 3 * DENSE)


def test_messages_list_matrices_and_categoricals_as_keys(tmp_path):
    path = write_h5ad(tmp_path / "a.h5ad", DENSE)
    with pytest.raises(cf.DataError, match="are: 'X', 'obs/_index', 'obs/kind', 'var/_index'"):
        cf.open_hdf5(path, "counts")
    with pytest.raises(cf.DataError, match=r"is a group.* are: 'obs/_index', 'obs/kind'\."):
        cf.open_hdf5(path, "obs")


@pytest.mark.parametrize("storage", ["chunked", "gzip"])
def test_a_cached_index_serves_without_h5py(tmp_path, monkeypatch, storage):
    path = write_h5ad(tmp_path / "a.h5ad", DENSE, **STORAGES[storage])
    first = everything(path, ("X", "obs/kind"))
    monkeypatch.setattr(h5py, "File", None)
    source = cf.open_hdf5(path, ("X", "obs/kind"))
    assert_same(source.read(slice(None)), first)
    assert source.categories(1) == {0: "b", 1: "t"}


@pytest.mark.parametrize("storage", ["contiguous", "chunked", "gzip"])
def test_by_url(tmp_path, storage):
    with serving(Web, tmp_path / "site") as server:
        write_h5ad(server.folder / "a.h5ad", DENSE, **STORAGES[storage])
        assert_same(cf.open_hdf5(f"{server.url}/a.h5ad", "X").read([9, 2, 3]), DENSE[[9, 2, 3]])


def test_behind_links(tmp_path):
    target = write_h5ad(tmp_path / "target.h5ad", DENSE, chunks=(7,))
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["counts"] = h5py.ExternalLink(target.name, "X")
    assert_same(everything(path, "counts"), DENSE)


@pytest.mark.parametrize("encoding", ["csr", "csc"])
def test_an_edit_in_place_shows(tmp_path, encoding):
    path = write_h5ad(tmp_path / "a.h5ad", DENSE, encoding=encoding, chunks=(9,), fletcher32=True)
    source = cf.open_hdf5(path, "X")
    assert_same(source.values(), DENSE)
    with h5py.File(path, "a") as file:
        file["X/data"][...] *= 2
    assert_same(source.values(), 2 * DENSE)


def test_a_hundred_million_cells_need_no_indptr_in_memory(tmp_path):
    cells = 10**8
    with h5py.File(path := tmp_path / "a.h5ad", "w") as file:
        group = write_matrix(file, "X", np.array([[0, 7, 0]], "float32"))
        group.attrs["shape"] = cells, 3
        del group["indptr"]  # The file is sparse too.
        group.create_dataset("indptr", (cells + 1,), "int64", fill_time="never")[-1] = 1
    tracemalloc.start()
    try:
        assert cf.open_hdf5(path, "X").read([5, cells - 1]).tolist() == [[0, 0, 0], [0, 7, 0]]
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


def test_matrices_stored_by_gene_must_fit_the_cache_together(tmp_path):
    paths = [write_h5ad(tmp_path / f"{n}.h5ad", DENSE, encoding="csc") for n in range(2)]
    limits = cf.Limits(cache_bytes=1500)
    assert_same(everything(paths[0], limits=limits), DENSE)
    assert_same(everything(paths, axis=1, limits=limits), np.concatenate([DENSE.T] * 2))
    with pytest.raises(cf.DataError, match=r"are stored by gene.*tocsr") as refusal:
        cf.open_hdf5(paths, "X", limits=limits)
    asked = int(re.findall(r"cache_bytes=(\d+)", str(refusal.value))[0])
    assert_same(everything(paths, limits=cf.Limits(cache_bytes=asked))[40:], DENSE)


@needs_samples
def test_the_public_10x_file():
    with h5py.File(path := SAMPLES / "sparse" / "10x_v3.h5") as file:
        *parts, shape = (file["matrix"][n][:] for n in ("data", "indices", "indptr", "shape"))
    assert_same(everything(path, "matrix"), scipy.sparse.csc_array(tuple(parts), shape).T.toarray())
