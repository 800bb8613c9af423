"""What `open_arrays` takes, and what it keeps apart from the user's arrays."""

import concurrent.futures
import pickle
import time

import h5py
import ml_dtypes
import numpy as np
import pandas as pd
import pytest

import crossfeed as cf
from tests.sources import Pair
from tests.support import assert_same, counting, write_h5

pytestmark = pytest.mark.one_backend
X, Y = counting(6, 4, dtype="int16"), counting(6, dtype="int64")


def everything(*arguments, **options):
    return pickle.loads(pickle.dumps(cf.open_arrays(*arguments, **options))).read(slice(None))


def test_samples_are_structured_like_the_arrays_or_the_key():
    arrays = {"obs": Pair(X, {3: Y}), "a/b": (X[:, 0], list(Y)), "rate": np.float32(2)}
    expected = {**arrays, "a/b": (X[:, 0], Y), "rate": np.full(6, 2, "f4")}
    assert_same(everything(arrays), expected)
    assert_same(everything(arrays, ["obs/y/3", cf.Field("a/b/0", dtype="i8")]), (Y, 4 * Y))
    assert_same(everything(X, cf.Field("/", frames=3)), X.reshape(2, 3, 4))
    assert_same(everything((X[:5], X[:2]), "*", frames=2), X[[[0, 1], [2, 3], [0, 1]]])
    assert_same(everything(np.broadcast_to(X[0], X.shape)), X[[0] * 6])


@pytest.mark.parametrize(
    ("arrays", "error", "message"),
    [
        ((X, Y[1:]), cf.DataError, "unequal lengths"),
        (X[:0], cf.DataError, "no samples"),
        ({}, TypeError, "holds no arrays"),
        ([X, X], TypeError, "list of arrays"),
        ("a.npy", TypeError, "open_npy"),
        ({"a": {"b": 3}}, TypeError, r"arrays\['a/b'\]"),
        ({"a/b": X, "a": {"b": X}}, ValueError, "Two arrays"),
        (np.array([Y, Y[1:]], object), cf.DataError, "holds a ndarray"),
        (np.ma.masked_equal(X, 23), cf.DataError, "masked"),
        (pd.Series([2**60 + 1, None], dtype="Int64"), cf.DataError, "missing values"),
    ],
)
def test_refusals(arrays, error, message):
    with pytest.raises(error, match=message):
        cf.open_arrays(arrays)


def test_pandas_by_position():
    table = pd.DataFrame({"n": [5, 6], "name": ["é", "b"], "at": np.array([0, 1], "M8[s]")}, [1, 0])
    names = np.array(["é".encode(), b"b"], object)
    assert_same(everything(table), {"n": np.int64([5, 6]), "name": names, "at": np.int64([0, 1])})
    assert_same(everything(np.array(["é", "b"], "T")), names)


def test_a_memmap_pickles_as_its_place_while_that_holds_its_values(tmp_path):
    values = counting(4000, 6)
    np.save(path := tmp_path / "a.npy", values)
    view = np.asarray(np.load(path, "r"))[3000:5:-2, 1:]
    assert len(pickle.dumps(cf.open_arrays(view))) < 2000
    assert_same(everything(view), values[3000:5:-2, 1:])
    private = np.load(path, "c")
    private[1234] = -1
    assert_same(everything(private), np.asarray(private))
    path.unlink()
    np.save(path, values + 1)
    assert_same(everything(view), values[3000:5:-2, 1:])


def test_h5py_datasets(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"x": X, "text": list("abcdef")}, compression="gzip")
    with h5py.File(path) as file:
        assert_same(everything(file), {"x": X, "text": file["text"][:]})


@pytest.mark.one_backend("torch")
def test_torch_tensors():
    torch = pytest.importorskip("torch")
    tensor = torch.tensor(X.astype("f4"), requires_grad=True)
    found = everything((tensor, tensor.detach().bfloat16().T[0:1].T))
    assert_same(found, (X.astype("f4"), X[:, :1].astype(ml_dtypes.bfloat16)))


def test_zarr_and_scipy():
    zarr, sparse = pytest.importorskip("zarr"), pytest.importorskip("scipy.sparse")
    found = everything((zarr.array(X, chunks=(4, 3)), sparse.csr_array(X)), select={1: [3, 0]})
    assert_same(found, (X[:, [3, 0]],) * 2)


class Cursor:
    """Has no shape, takes one slice, and is not thread-safe."""

    def __init__(self, values):
        self.values = values

    def __len__(self):
        return len(self.values)

    def __getitem__(self, rows):
        self.start = rows.start
        time.sleep(0)
        return self.values[self.start : rows.stop]


def test_one_thread_at_a_time_slices_an_unknown_object():
    cursor = Cursor(X)
    sources = [cf.open_arrays(cursor, select={1: 2}) for _ in range(2)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda n: sources[n % 2][n % 6], range(120)))
    assert found == list(X[:, 2]) * 20


def test_each_slice_is_checked():
    cursor = Cursor(X)
    source = cf.open_arrays(cursor)
    faults = {"is float64": X / 2, "should be": X[:1], "masked": np.ma.array(X, mask=X)}
    for message, values in faults.items():
        cursor.values = values
        with pytest.raises(cf.DataError, match=message):
            source[3]


def test_lists_that_numpy_would_change_or_refuse():
    assert everything(["a", b"b\0"]).tolist() == [b"a", b"b\0"]
    with pytest.raises(cf.DataError, match="holds a float"):
        cf.open_arrays(["cat", float("nan")])
    with pytest.raises(cf.DataError, match="rows of different shapes"):
        cf.open_arrays([[1], [1, 2]])


def test_a_sparse_matrix_that_does_not_slice():
    assert_same(everything(pytest.importorskip("scipy.sparse").coo_matrix(X)), X)
