"""Structures, dtypes and values on every backend, and who may write to a batch."""

import collections
import sys

import ml_dtypes
import numpy as np
import optree
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import crossfeed as cf
from crossfeed.loaders.core.buffers import BufferPool
from crossfeed.loaders.tfdata import annotations, lineage
from crossfeed.loaders.tfdata.python_call import call_python
from tests.adapters.common import Dataset
from tests.support import (
    KERAS_BACKEND,
    assert_same,
    batches,
    counting,
    every_backend,
    needs,
    write_h5,
)

Pair = collections.namedtuple("Pair", "right left")

DTYPES = ["bool", "float16", "float32", "float64", "complex64", "complex128"]
DTYPES += [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
DTYPES += [ml_dtypes.bfloat16]
WITHOUT_X64 = {"int64": "int32", "uint64": "uint32", "float64": "float32"}
WITHOUT_X64["complex128"] = "complex64"

writable_backends = pytest.mark.parametrize(
    "backend", ["numpy", pytest.param("torch", marks=needs("torch"))]
)


def array_type(backend):
    names = {"numpy": "ndarray", "jax": "Array"}
    return getattr(sys.modules[backend], names.get(backend, "Tensor"))


def as_delivered(array, backend):
    narrow = backend == "jax" and array.dtype.name in WITHOUT_X64
    return array.astype(WITHOUT_X64[array.dtype.name]) if narrow else array


@every_backend
@pytest.mark.parametrize("shape", [(), (2, 3), (0, 3)])
def test_every_dtype_is_kept(backend, shape):
    values = tuple(counting(int(np.prod(shape)), dtype=d, start=1).reshape(shape) for d in DTYPES)
    (batch,) = cf.Loader(Dataset.from_tensors(values), backend)
    assert all(isinstance(leaf, array_type(backend)) for leaf in batch)
    assert_same(cf.testing.to_numpy(batch), tuple(as_delivered(v, backend) for v in values))


LEAVES = arrays.arrays(
    st.sampled_from(["bool", "uint8", "int32", "uint32", "float16", "float32", "complex64"]),
    arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3),
)
TREES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.tuples(inner, st.none() | inner),
        st.builds(Pair, inner, inner),
        st.dictionaries(st.sampled_from("zyab"), inner, min_size=1),
        st.dictionaries(st.sampled_from("zyab"), inner, min_size=1).map(collections.OrderedDict),
    ),
    max_leaves=5,
)


@every_backend
@settings(max_examples=30)
@given(tree=TREES, prefetch=st.integers(0, 1))
def test_any_tree_of_arrays_comes_back_as_it_went_in(backend, tree, prefetch):
    (batch,) = cf.Loader(Dataset.from_tensors(tree), backend, prefetch=prefetch)
    assert optree.tree_structure(batch) == optree.tree_structure(tree)
    assert_same(cf.testing.to_numpy(batch), tree)


@every_backend
def test_strings_stay_on_the_host(backend):
    element = {"a": [b"x", b"\xff\x00", b""], "b": np.float32([1, 2]), "c": "é"}
    (batch,) = cf.Loader(Dataset.from_tensors(element), backend)
    assert isinstance(batch["b"], array_type(backend))
    if backend == "tensorflow":
        batch = cf.testing.to_numpy(batch)
    assert_same(batch["a"], np.array(element["a"], object))
    assert batch["c"] == "é".encode()


@every_backend
def test_ragged_and_sparse_lose_nothing(backend):
    rows = [[[1, 0], []], [], [[0]]]
    sparse = tf.SparseTensor([[0, 1], [2, 0]], [0.0, 5.0], [4, 2])
    element = tf.ragged.constant(rows), sparse, tf.ragged.constant([["a"], ["b", "c"]])
    (batch,) = cf.Loader(Dataset.from_tensors(element), backend)
    if backend == "tensorflow":
        assert [type(leaf) for leaf in batch] == [type(leaf) for leaf in element]
        batch = cf.testing.to_numpy(batch)
    else:
        assert all(isinstance(a, array_type(backend)) for a in optree.tree_leaves(batch[:2]))
    ragged, sparse, words = batch
    assert [[inner.tolist() for inner in row] for row in ragged.rows()] == rows
    assert isinstance(sparse, cf.Sparse)
    assert [part.tolist() for part in sparse] == [[[0, 1], [2, 0]], [0.0, 5.0], [4, 2]]
    assert [row.tolist() for row in words.rows()] == [[b"a"], [b"b", b"c"]]


def test_nested_datasets_are_refused_by_name():
    with pytest.raises(TypeError, match=r"batch\['w'\] is a DatasetSpec.*flat_map"):
        iter(cf.Loader(Dataset.range(4).map(lambda n: {"w": n}).window(2), "numpy"))


def test_backend_follows_keras():
    loader = cf.Loader(Dataset.range(2))
    assert loader.backend == KERAS_BACKEND
    assert isinstance(next(iter(loader)), array_type(KERAS_BACKEND))


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_an_uninstalled_backend_gets_the_install_command(backend, monkeypatch):
    monkeypatch.setitem(sys.modules, backend, None)
    with pytest.raises(ImportError, match=rf"pip install 'crossfeed\[{backend}\]'"):
        cf.Loader(Dataset.range(2), backend)
    assert [int(n) for n in cf.Loader(Dataset.range(2), "numpy")] == [0, 1]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"backend": "pytorch"}, ValueError, "Unknown backend 'pytorch'.*pip install"),
        ({"backend": "numpy", "device": "cpu"}, ValueError, "device applies to"),
        ({"prefetch": -1}, ValueError, "prefetch"),
        ({"prefetch": 1.5}, TypeError, "prefetch"),
        ({"last_batch": "zero"}, ValueError, "last_batch"),
        ({"dataset": [1, 2]}, TypeError, "tf.data.Dataset, got list"),
        ({"channels_first": True}, ValueError, "found no images"),
        ({"channels_first": "yes"}, TypeError, "booleans"),
        ({"channels_first": (True, False)}, ValueError, "shaped like a batch"),
    ],
)
def test_bad_arguments_are_refused_at_once(options, error, message):
    with pytest.raises(error, match=message):
        cf.Loader(**{"dataset": Dataset.range(2), **options})


@every_backend
def test_channels_first(backend):
    images, clips, masks = counting(2, 4, 5, 3), counting(2, 6, 4, 5, 3), counting(2, 4, 5)
    samples = Dataset.from_tensor_slices((images, clips, masks))
    moved = np.moveaxis(images, -1, 1), np.moveaxis(clips, -1, 2), masks
    assert_same(batches(cf.Loader(samples.batch(2), backend, channels_first=True)), [moved])
    single = batches(cf.Loader(samples, backend, channels_first=True))[1]
    assert_same(single, tuple(leaf[1] for leaf in moved))
    picked = cf.Loader(samples.batch(2), backend, channels_first=(True, False, False))
    assert_same(batches(picked), [(moved[0], clips, masks)])


VALUES = counting(4, 16, start=1)
SERVED_AGAIN = {
    "from_tensors": lambda: Dataset.from_tensors(VALUES).repeat(2),
    "slices": lambda: Dataset.from_tensor_slices(VALUES),
    "batch of one": lambda: Dataset.from_tensors(VALUES).repeat(2).batch(1),
    "padded batch of one": lambda: Dataset.from_tensors(VALUES).repeat(2).padded_batch(1),
    "cache": lambda: Dataset.from_tensor_slices(VALUES).batch(2).cache().prefetch(1),
    "rebatch": lambda: Dataset.from_tensors(VALUES).rebatch(2),
    "reshape": lambda: Dataset.from_tensors(VALUES).map(lambda x: tf.reshape(x, [-1])),
    "constant": lambda: Dataset.range(3).map(lambda _: tf.constant(VALUES)),
    "twice": lambda: Dataset.from_tensor_slices(VALUES).batch(2).map(lambda x: (x, x)),
    "view": lambda: Dataset.range(4).batch(2).map(lambda n: (n[:1], n, tf.reshape(n, [1, 2]))),
    "swapped": lambda: Dataset.zip(
        {"b": Dataset.range(2).batch(2), "a": Dataset.from_tensors(VALUES)}
    ).map(lambda both: (both["b"], both["a"])),
    "captured": lambda: Dataset.range(2).batch(1).map(lambda n, c=tf.constant(VALUES): (c, n)),  # noqa: B008
    "then cached": lambda: (
        Dataset.range(1, 3).batch(2).concatenate(Dataset.from_tensors(np.int64([3])))
    ),
    "large": lambda: Dataset.from_tensors(counting(2**16, start=1)).repeat(6),
    "half fresh": lambda: Dataset.zip(Dataset.range(2).batch(2), Dataset.from_tensors(VALUES)),
    "ragged": lambda: Dataset.from_tensors(tf.ragged.constant([[1, 2], [3]])).repeat(2),
    "generator": lambda: Dataset.from_generator(
        lambda: iter([aligned(VALUES)] * 2), output_signature=tf.TensorSpec([4, 16])
    ),
}


def aligned(values):
    array = BufferPool(0).empty(values.shape, values.dtype)
    array[...] = values
    return array


def assert_writes_stay_in_their_leaf(dataset, expected, backend):
    loader = cf.Loader(dataset, backend)
    for _ in range(2):
        for batch, wanted in zip(loader, expected, strict=True):
            for leaf, values in zip(*map(optree.tree_leaves, (batch, wanted)), strict=True):
                np.testing.assert_array_equal(np.asarray(leaf), values)
                leaf[...] = 0


@writable_backends
@pytest.mark.parametrize("name", SERVED_AGAIN)
def test_writing_to_a_batch_alters_nothing_else(backend, name):
    expected = [cf.testing.to_numpy(element) for element in SERVED_AGAIN[name]()]
    assert_writes_stay_in_their_leaf(SERVED_AGAIN[name](), expected, backend)


@writable_backends
def test_writing_to_batches_of_a_file_alters_nothing_else(backend, tmp_path):
    path = write_h5(tmp_path / "a.h5", {"x": VALUES}, chunks=(2, 16), compression="gzip")
    expected = [(VALUES[:2], VALUES[:2]), (VALUES[2:], VALUES[2:])]
    dataset = cf.load_hdf5(path, ("x", "x"), batch_size=2)
    assert_writes_stay_in_their_leaf(dataset, expected, backend)


@every_backend
@pytest.mark.parametrize("last_batch", ["keep", "drop", "pad"])
def test_a_readers_buffer_is_handed_on_without_a_copy(backend, last_batch):
    made = {}

    def read(n):
        return made.setdefault(int(n), aligned(VALUES))

    dataset = Dataset.range(2).map(lambda n: call_python(read, [n], [tf.float32])[0])
    dataset = dataset.map(lambda x: tf.ensure_shape(x, [None, 16]))
    lineage.annotate(
        lineage.annotate(dataset, annotations.FreshBuffers()), annotations.Batching(4, 8)
    )
    dataset = dataset.map(lambda x: (x + 1, tf.expand_dims(x, -1)))
    if last_batch == "pad":
        dataset = dataset.map(lambda _, x: x)
    loader = cf.Loader(dataset, backend, last_batch=last_batch)
    received = [batch[0 if last_batch == "pad" else 1] for batch in loader]
    assert [np.shares_memory(np.asarray(received[n]), made[n]) for n in (0, 1)] == [True] * 2


def test_what_a_map_has_just_made_is_not_copied():
    addresses = []

    def note_address(array):
        addresses.append(array.ctypes.data)
        return True

    dataset = Dataset.from_tensors(np.ones(2**16, np.float32)).map(tf.negative)
    dataset = dataset.filter(
        lambda x: tf.py_function(lambda t: note_address(np.asarray(t)), [x], tf.bool)
    )
    (batch,) = cf.Loader(dataset, "numpy")
    assert addresses == [batch.ctypes.data]


@every_backend
def test_a_generator_may_refill_its_buffer(backend):
    memory = np.empty(128, np.uint8)
    buffer = memory[-memory.ctypes.data % 64 :][:64]  # TensorFlow does not copy an aligned array.

    def generate():
        for n in range(8):
            buffer[:] = n
            yield buffer

    dataset = Dataset.from_generator(generate, output_signature=tf.TensorSpec([64], tf.uint8))
    assert [int(batch[0]) for batch in list(cf.Loader(dataset, backend))] == list(range(8))
