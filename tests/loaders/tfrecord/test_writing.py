"""What is written is standard, comes back exactly, and appears whole or not at all."""

import errno
import json
import os
import signal
from collections import deque
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

import crossfeed as cf
from tests.loaders.tfrecord.records import (
    COMPRESSIONS,
    example,
    feature,
    ids,
    read_records,
    samples,
    write_records,
)
from tests.support import assert_same, batches, counting, joined, run_python

DTYPES = [
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("bool", "float16", "float32", "float64", "complex64", "complex128"),
    ml_dtypes.bfloat16,
]
VERSION_1 = Path(__file__).parent / "version_1.tfrecord"


def random_bits(generator, shape, dtype):
    """Any bit pattern, NaNs and subnormal numbers among them."""
    if dtype == "bool":
        return generator.random(shape) < 0.5
    data = generator.bytes(int(np.prod(shape)) * np.dtype(dtype).itemsize)
    return np.frombuffer(data, dtype).reshape(shape)


def assert_identical(actual, expected):
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        found, values = np.asarray(actual[name]), np.asarray(values)
        assert (name, found.dtype, found.shape) == (name, values.dtype, values.shape)
        assert found.tobytes() == values.tobytes(), name


def numbered(count):
    return ({"id": number} for number in range(count))


@pytest.mark.parametrize(
    "shapes",
    [
        [()] * 3,
        [(1,)] * 3,
        [(2, 1, 3)] * 3,
        [(0,)] * 3,
        [(2, 0)] * 3,
        [(2,), (0,), (500,)],
        [(1, 2, 3), (0, 4, 3), (2, 0, 3)],
        [(2, 1), (2, 3), (2, 0)],
    ],
    ids=str,
)
def test_every_dtype_comes_back_bit_for_bit(tmp_path, shapes):
    generator = np.random.default_rng(0)
    examples = [
        {np.dtype(dtype).name: random_bits(generator, shape, dtype) for dtype in DTYPES}
        for shape in shapes
    ]
    paths = cf.write_tfrecord(tmp_path / "a", examples)
    for found, expected in zip(batches(cf.load_tfrecord(paths)), examples, strict=True):
        assert_identical(found, expected)
    batched = cf.load_tfrecord(paths, features=["int64", "uint16"], batch_size=2)
    assert samples(batched) == [
        {name: each[name].tolist() for name in ("int64", "uint16")} for each in examples
    ]


def test_python_values_and_strings(tmp_path):
    values = {"i": -(2**63), "f": 0.1, "b": True, "c": 1j, "u": 2**64 - 1, "big": [2**63 + 1, 1]}
    texts = {"s": "é", "z": b"a\0", "none": "", "row": ["a", b"b\0"], "grid": np.array([["x"]])}
    (found,) = samples(cf.load_tfrecord(cf.write_tfrecord(tmp_path / "a", [values | texts])), False)
    encoded = {"s": "é".encode(), "z": b"a\0", "none": b"", "row": [b"a", b"b\0"], "grid": [[b"x"]]}
    assert found == values | encoded


def test_large_integers_are_not_rounded(tmp_path):
    big = 2**63 + 1
    values = {"range": range(big - 2, big + 1, 2), "deque": deque([big - 2, big])}
    values["tensors"] = [tf.constant(big - 2, tf.int64), tf.constant(big, tf.uint64)]
    (found,) = samples(cf.load_tfrecord(cf.write_tfrecord(tmp_path / "a", [values])), False)
    assert found == {name: [big - 2, big] for name in values}


def test_a_refused_example_does_not_fix_the_types(tmp_path):
    with cf.TFRecordWriter(tmp_path / "a") as writer:
        with pytest.raises(cf.DataError, match="'id' in example 0 is no valid text"):
            writer.write({"id": "\udcff"})
        writer.write({"id": 1})
    assert ids(cf.load_tfrecord(writer.paths)) == [1]


def test_any_memory_layout(tmp_path):
    values = counting(3, 4, dtype="int32")
    layouts = {"fortran": np.asfortranarray(values), "big": values.astype(">i4")}
    layouts |= {"strided": np.repeat(values, 2, 1)[:, ::2], "float": values.astype(">f4", "F")}
    layouts["complex"] = (values + 1j).astype(">c8")
    (found,) = batches(cf.load_tfrecord(cf.write_tfrecord(tmp_path / "a", [layouts])))
    assert_same(found, {name: each.astype(each.dtype.name) for name, each in layouts.items()})


def test_an_empty_list_takes_the_dtype_of_the_others(tmp_path):
    rows = [{"tokens": [1, 2], "words": ["a"]}, {"tokens": [], "words": []}]
    found = samples(cf.load_tfrecord(cf.write_tfrecord(tmp_path / "a", rows), batch_size=2))
    assert found == [{"tokens": [1, 2], "words": [b"a"]}, rows[1]]


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, cf.Loader], ids=["dataset", "loader"])
def test_a_dataset_is_written(tmp_path, wrap):
    columns = {"x": counting(3, 2, dtype="float16"), "s": np.array([b"a\0", b"", b"c"], object)}
    paths = cf.write_tfrecord(tmp_path / "a", wrap(tf.data.Dataset.from_tensor_slices(columns)))
    assert_same(joined(cf.load_tfrecord(paths, batch_size=2)), columns)


@pytest.mark.one_backend
@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_plain_tensorflow_parses_the_result(tmp_path, compression):
    image = counting(2, 3, dtype="uint16")
    rows = [{"image": image, "x": counting(2, 2), "label": np.int8(n), "name": "a"} for n in (4, 5)]
    (path,) = cf.write_tfrecord(tmp_path / "a", rows, compression=compression or None)
    specs = {
        "image": tf.io.FixedLenFeature([], tf.string),
        "__crossfeed__/shape/image": tf.io.FixedLenFeature([2], tf.int64),
        "x": tf.io.FixedLenFeature([2, 2], tf.float32),
        "label": tf.io.FixedLenFeature([], tf.int64),
        "name": tf.io.FixedLenFeature([], tf.string),
    }
    parsed = tf.io.parse_example(read_records(path, compression), specs)
    assert {name: each.numpy().tolist()[1] for name, each in parsed.items()} == {
        "image": image.astype("<u2").tobytes(),
        "__crossfeed__/shape/image": [2, 3],
        "x": [[0, 1], [2, 3]],
        "label": 5,
        "name": b"a",
    }


def version_1_examples():
    return [
        {
            "label": np.int64(number),
            "flag": np.bool_(number),
            "weight": np.float64(0.1 * number),
            "name": b"row %d" % number,
            "vector": counting(2, dtype="complex64", start=number),
            "image": counting(2, 1 + number, dtype="uint8"),
            "points": counting(number, 2),
        }
        for number in range(2)
    ]


def test_version_1_is_still_read_and_written(tmp_path):
    expected = version_1_examples()
    for found, row in zip(batches(cf.load_tfrecord(VERSION_1)), expected, strict=True):
        assert_identical(found, row)
    (path,) = cf.write_tfrecord(tmp_path / "a", expected)
    assert Path(path).read_bytes() == VERSION_1.read_bytes()


@pytest.mark.one_backend
@pytest.mark.parametrize("shape", [(), (2,), (1, 2)], ids=str)
def test_version_1_lays_out_every_dtype_as_documented(tmp_path, shape):
    arrays = {np.dtype(dtype).name: np.ones(shape, dtype) for dtype in DTYPES}
    arrays["string"] = np.full(shape, b"1", object)
    listed = {"float32": 1.0, "int64": 1, "string": b"1"}
    described = {name: [name, len(shape)] for name in arrays if shape or name not in listed}
    if not shape:
        listed |= dict.fromkeys(["bool", "int8", "int16", "int32", "uint8", "uint16", "uint32"], 1)
    expected = {
        name: feature([listed[name]] * array.size if name in listed else [array.tobytes()])
        for name, array in arrays.items()
    }
    if len(shape) > 1:
        expected |= {f"__crossfeed__/shape/{name}": feature(shape) for name in arrays}
    (record,) = read_records(*cf.write_tfrecord(tmp_path / "a", [arrays]))
    found = dict(tf.train.Example.FromString(record).features.feature)
    (description,) = found.pop("__crossfeed__").bytes_list.value
    assert json.loads(description) == {"version": 1, "arrays": described}
    assert found == expected


@pytest.mark.one_backend
def test_values_that_do_not_fill_their_shape_are_refused(tmp_path):
    description = {"__crossfeed__": [b'{"version":1,"arrays":{"x":["int64",2]}}']}
    records = [
        example(x=values, **description, **{"__crossfeed__/shape/x": shape})
        for values, shape in [([1, 2], [2, 2]), ([3, 4, 5, 6], [1, 2])]
    ]
    dataset = cf.load_tfrecord(write_records(tmp_path / "a", records), batch_size=2)
    with pytest.raises(tf.errors.InvalidArgumentError, match="does not fit its stored shape"):
        list(dataset)


@pytest.mark.one_backend
@pytest.mark.parametrize("name", ["x", "steps"])
@pytest.mark.parametrize(
    ("description", "message"),
    [
        ({"version": 2}, "version 2 .* Upgrade crossfeed"),
        ({"version": 1, "arrays": {"x": ["object", 1]}}, "not as write_tfrecord writes it"),
        ([], "not as write_tfrecord writes it"),
        (2, "not as write_tfrecord writes it"),
    ],
)
def test_an_unknown_description_is_refused(tmp_path, description, message, name):
    stored = description if isinstance(description, int) else json.dumps(description).encode()
    record = example({"steps": [[1]]}, x=[1], __crossfeed__=[stored])
    with pytest.raises(cf.DataError, match=message):
        cf.load_tfrecord(write_records(tmp_path / "a", [record]), features=[name])


def test_files_that_disagree_on_a_dtype_are_refused(tmp_path):
    for dtype in ("int32", "uint32"):
        cf.write_tfrecord(tmp_path / f"{dtype}.tfrecord", [{"x": np.ones(2, dtype), "id": 1}])
    with pytest.raises(cf.DataError, match="'x' is uint32 of rank 1, but int32 of rank 1 in"):
        cf.load_tfrecord(tmp_path)
    assert ids(cf.load_tfrecord(tmp_path, features=["id"])) == [1, 1]


def test_shards_take_examples_in_turn(tmp_path):
    paths = cf.write_tfrecord(tmp_path / "new" / "a", numbered(7), num_shards=3, compression="gzip")
    assert paths == [str(tmp_path / "new" / f"a-0000{n}-of-00003") for n in range(3)]
    assert sorted(os.listdir(tmp_path / "new")) == [*map(os.path.basename, paths)]
    assert ids(cf.load_tfrecord(tmp_path / "new" / "a@3")) == [0, 3, 6, 1, 4, 2, 5]


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_large_files_and_empty_ones(tmp_path, compression):
    noise = random_bits(np.random.default_rng(0), (5, 700_000), "uint8")
    rows = ({"x": row} for row in noise)
    options = {"compression": compression or None}
    (path,) = cf.write_tfrecord(tmp_path / "large", rows, **options)
    (empty,) = cf.write_tfrecord(tmp_path / "empty", [], **options)
    assert [len(read_records(each, compression)) for each in (path, empty)] == [5, 0]
    assert_same(joined(cf.load_tfrecord([empty, path], batch_size=2)), {"x": noise})


def test_overwriting_needs_a_request(tmp_path):
    path = tmp_path / "a"
    cf.write_tfrecord(path, numbered(1))
    with pytest.raises(FileExistsError, match="overwrite=True"):
        cf.write_tfrecord(path, numbered(2))
    with pytest.raises(TypeError):
        cf.write_tfrecord(path, [{"id": 5}, None], overwrite=True)
    assert ids(cf.load_tfrecord(path)) == [0]
    cf.write_tfrecord(path, numbered(2), overwrite=True)
    assert ids(cf.load_tfrecord(path)) == [0, 1]
    assert os.listdir(tmp_path) == ["a"]


def test_a_file_that_appears_meanwhile_is_kept(tmp_path):
    rival = tmp_path / "a-00001-of-00002"
    with pytest.raises(FileExistsError), cf.TFRecordWriter(tmp_path / "a", num_shards=2):
        rival.write_text("theirs")
    assert list(tmp_path.iterdir()) == [rival]
    assert rival.read_text() == "theirs"


def test_a_full_disk_leaves_nothing(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        cf.write_tfrecord(tmp_path / "a", numbered(3), num_shards=2)
    assert os.listdir(tmp_path) == []


@pytest.mark.one_backend
def test_a_killed_write_leaves_nothing_to_load(tmp_path):
    code = """
        import os, signal, sys, crossfeed as cf
        with cf.TFRecordWriter(sys.argv[1]) as writer:
            for _ in range(3):
                writer.write({"x": bytes(2**20)})
            print("tensorflow" in sys.modules, flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
    """
    result = run_python(code, tmp_path / "a.tfrecord", check=False)
    assert (result.returncode, result.stdout) == (-signal.SIGKILL, "False\n")
    (draft,) = tmp_path.iterdir()
    assert draft.stat().st_size > 2**21
    with pytest.raises(FileNotFoundError):
        cf.load_tfrecord(tmp_path)


@pytest.mark.parametrize(
    ("examples", "error", "message"),
    [
        ({"x": [1]}, TypeError, "is itself a dict"),
        ([(1, 2)], TypeError, "must be a dict"),
        ([{}], TypeError, "must be a dict"),
        ([{1: 1}], ValueError, "A name must be"),
        ([{"__crossfeed__": 1}], ValueError, "A name must be"),
        *(
            ([{"x": value}], TypeError, "'x' in example 0 must be a regular array")
            for value in (
                None,
                {"nested": 1},
                [[1], [1, 2]],
                [1, "a"],
                2**64,
                [-1, 2**63],
                [0.5, 2**53 + 1],
                np.datetime64("2020"),
                np.ma.masked_equal([1, 2], 1),
                [np.ma.masked_equal([1, 2], 1)],
                [1j, 2**53 + 1],
            )
        ),
        ([{"x": 1}, {"x": 1.0}], cf.DataError, "float64 of rank 0 in example 1, but int64"),
        ([{"x": []}, {"x": [1]}], cf.DataError, "an empty list shows no dtype"),
        ([{"x": 1}, {"x": [1]}], cf.DataError, "int64 of rank 1 in example 1"),
        ([{"x": 1}, {"x": 1, "y": 2}], cf.DataError, "'y' is .* but absent in the first"),
    ],
)
def test_unfit_examples_leave_nothing(tmp_path, examples, error, message):
    with pytest.raises(error, match=message):
        cf.write_tfrecord(tmp_path / "a", examples)
    assert os.listdir(tmp_path) == []


def test_bad_arguments(tmp_path):
    with pytest.raises(ValueError, match="endless"):
        cf.write_tfrecord(tmp_path / "a", tf.data.Dataset.from_tensors({"x": 1}).repeat())
    with pytest.raises(ValueError, match="compression"):
        cf.write_tfrecord(tmp_path / "a", [], compression="zstd")
    with pytest.raises(ValueError, match="num_shards"):
        cf.write_tfrecord(tmp_path / "a", [], num_shards=0)
    with pytest.raises(ValueError, match="local file"):
        cf.write_tfrecord("memory://a", [])
    with pytest.raises(IsADirectoryError):
        cf.write_tfrecord(tmp_path, [], overwrite=True)
    with pytest.raises(ValueError, match="`with` block"):
        cf.TFRecordWriter(tmp_path / "a").write({"x": 1})
