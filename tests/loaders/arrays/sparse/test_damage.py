"""A damaged matrix raises `DataError`, and nothing is written outside the output."""

import contextlib

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import crossfeed as cf
from crossfeed.loaders.arrays.compiled.loop import extension
from tests.loaders.arrays.sparse.common import by_row, counts, write_h5ad
from tests.support import assert_same

pytestmark = pytest.mark.one_backend

DENSE = counts()
DATA, INDICES, INDPTR = by_row(DENSE)
# With no cache, `indptr` is read piece by piece, as a huge one is.
any_cache = pytest.mark.parametrize("limits", [cf.Limits(), cf.Limits(cache_bytes=0)])


def changed(values, place, value, dtype="int64"):
    values = values.astype(dtype)
    values[place] = value
    return values


def written(folder, data=DATA, indices=INDICES, indptr=INDPTR, **options):
    return write_h5ad(folder / "a.h5ad", DENSE, parts=(data, indices, indptr), **options)


@pytest.mark.parametrize("select", [None, {1: [5]}])
@pytest.mark.parametrize(
    ("index", "dtype"), [(12, "i4"), (-1, "i4"), (2**32, "i8"), (2**64 - 1, "u8"), (-128, "i1")]
)
def test_an_index_outside(tmp_path, either_path, index, dtype, select):
    path = written(tmp_path, indices=changed(INDICES, INDPTR[21], index, dtype))
    source = cf.open_hdf5(path, "X", select=select)
    with pytest.raises(cf.DataError, match=rf"'X' in .*a.h5ad.* holds {index} for row 21, outside"):
        source.read([7, 21, 8])
    assert source.read([19, 22]).shape[0] == 2


@any_cache
@pytest.mark.parametrize("pointer", [-1, 0, INDPTR[17], INDPTR[23], 10**12, -(2**63), 2**63 - 1])
def test_a_wrong_pointer_spoils_both_of_its_rows(tmp_path, limits, pointer):
    path = written(tmp_path, indptr=changed(INDPTR, 20, pointer))
    source = cf.open_hdf5(path, "X", limits=limits)
    for row in (19, 20):
        with pytest.raises(cf.DataError, match=f"'indptr' does not rise .* near row {row}"):
            source[row]
    assert_same(source.read([5, 30]), DENSE[[5, 30]])


def test_a_lost_stretch_of_pointers_is_not_taken_for_empty_rows(tmp_path):
    source = cf.open_hdf5(written(tmp_path, indptr=changed(INDPTR, slice(10, 30), 0)), "X")
    with pytest.raises(cf.DataError, match="near row 20"):
        source[20]


@pytest.mark.parametrize(
    ("parts", "reason"),
    [
        ({"data": DATA[:-1]}, r"\d+ values in 'data', and \d+ in 'indices'"),
        ({"data": DATA[:-1], "indices": INDICES[:-1]}, "'indptr' runs from 0 to"),
        ({"data": DATA.astype("S3")}, r"'data' holds \|S3"),
        ({"data": DATA[:, None]}, r"'data' holds float32 of shape \(\d+, 1\)"),
        ({"indices": INDICES / 2}, "'indices' holds float64"),
        ({"indptr": INDPTR[1:]}, "'indptr' has 40 entries, and its shape needs 41"),
        ({"indptr": INDPTR + 1}, "'indptr' runs from 1"),
    ],
)
def test_parts_that_do_not_fit_are_refused_at_once(tmp_path, parts, reason):
    with pytest.raises(cf.DataError, match=f"'X' in .*a.h5ad' is damaged: .*{reason}"):
        cf.open_hdf5(written(tmp_path, **parts), "X")


@pytest.mark.parametrize("shape", [[40], [40, -1], [40, 1.5], [40, np.nan], "40", [40, 2**40]])
def test_a_shape_that_is_none(tmp_path, shape):
    with h5py.File(path := written(tmp_path), "a") as file:
        file["X"].attrs["shape"] = shape
    with pytest.raises(cf.DataError, match=r"'X' in .*a.h5ad.* shape"):
        cf.open_hdf5(path, "X")


@pytest.mark.parametrize("part", ["X/indices", "obs/kind/codes"])
def test_a_missing_part_counts_as_a_damaged_file(tmp_path, part):
    write_h5ad(tmp_path / "b.h5ad", DENSE)
    with h5py.File(written(tmp_path), "a") as file:
        del file[part]
    with pytest.warns(cf.DataWarning, match=f"lacks the array '{part.rpartition('/')[2]}'"):
        assert len(cf.open_hdf5(tmp_path, ("X", "obs/kind"), skip_damaged="files")) == 40


def test_damaged_cells_can_be_skipped(tmp_path):
    path = written(tmp_path, indices=changed(INDICES, INDPTR[21], 99))
    with pytest.warns(cf.DataWarning, match="Skipped sample 21"):
        found = cf.open_hdf5(path, "X", skip_damaged=True).read(slice(None))
    assert_same(found, np.delete(DENSE, 21, axis=0))


def test_damage_is_found_while_transposing(tmp_path):
    data, indices, indptr = by_row(DENSE.T)
    path = written(tmp_path, data, changed(indices, 0, 40), indptr, encoding="csc")
    with pytest.raises(cf.DataError, match="holds 40 for column 0, outside 0 to 39"):
        cf.open_hdf5(path, "X")[5]


def test_chunks_that_were_never_written(tmp_path):
    with h5py.File(path := written(tmp_path), "a") as file:
        del file["X/data"]
        file["X"].create_dataset("data", DATA.shape, "f4", chunks=(16,))[:32] = DATA[:32]
    with pytest.warns(cf.DataWarning, match=r"'X/data' in .* never written"):
        cf.open_hdf5(path, "X")
    with pytest.raises(cf.DataError, match="never written"):
        cf.open_hdf5(path, "X", missing_chunks="error")


def test_huge_chunks_and_rows_are_refused_before_they_are_allocated(tmp_path):
    limits = cf.Limits(item_bytes=100)
    with pytest.raises(cf.DataError, match="chunks of 400 bytes, past the limit"):
        cf.open_hdf5(written(tmp_path, chunks=(100,)), "X", limits=limits)
    path = written(tmp_path, indptr=changed(INDPTR, slice(1, None), len(DATA)))
    with pytest.raises(cf.DataError, match="entries in row 0, past the limit"):
        cf.open_hdf5(path, "X", limits=limits)[0]


numbers = st.one_of(st.integers(-1, 6), st.sampled_from([-(2**63), 2**31, 2**62, 2**63 - 1]))


@pytest.mark.skipif(extension is None, reason="the compiled loop is not built")
@given(
    indices=st.lists(numbers, max_size=6),
    rows=st.lists(st.tuples(numbers, numbers), max_size=3),
    places=st.none() | st.lists(st.integers(0, 2**32 - 1) | st.integers(0, 5), max_size=5),
    width=numbers,
)
def test_the_loop_writes_only_into_its_output(indices, rows, places, width):
    memory = np.full((9, 4), 7, "float32")
    values, indices = np.ones(len(indices), "float32"), np.array(indices, "int64")
    targets, lengths = np.array(rows, "int64").reshape(-1, 2).T.copy()
    if places is not None:
        places, width = np.array(places, "uint32"), len(places) if width % 2 else width
    with contextlib.suppress(ValueError):
        extension.scatter(values, True, indices, 8, lengths, targets, places, width, memory[3:6])
    assert (memory[:3] == 7).all()
    assert (memory[6:] == 7).all()
