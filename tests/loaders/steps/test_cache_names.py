"""Equal pipelines share a cache on disk, and no others do."""

import os

import keras
import numpy as np
import pytest
import tensorflow as tf

import crossfeed as cf
from crossfeed.loaders.steps.caching import identity
from crossfeed.loaders.steps.caching.identity import PipelineIdentity
from crossfeed.steps import cache, list_caches
from tests.loaders.steps.helpers import Dataset, elements
from tests.support import counting, run_python, write_h5


def name(ds):
    found = PipelineIdentity(ds)
    assert found.unknown == []
    return found.digest


def looked_up(last):
    words = [*"abcdefghijklmnop", last]
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(words, range(17)), -1)
    return Dataset.from_tensors("z").map(table.lookup)


def scaled(value):
    variable = tf.Variable(value)
    return Dataset.from_tensors(1).map(lambda x: x * variable)


def in_graph():
    """Pipelines that all differ, each only a little from a neighbour."""
    numbers, pairs = Dataset.range(9), Dataset.from_tensors((1, 2))
    return [
        *(numbers.take(count) for count in (3, 4)),
        numbers.skip(3),
        numbers.cache(),
        numbers.shuffle(3),
        *(numbers.shuffle(3, seed=n) for n in (1, 2)),
        *(numbers.map(lambda x, n=n: x + n) for n in (1, 2)),
        *(numbers.map(lambda x, n=tf.constant(n, tf.int64): x + n) for n in (3, 4)),  # noqa: B008
        *(numbers.map(lambda x, n=n: tf.cond(x > 1, lambda: x * n, lambda: x)) for n in (2, 3)),
        *(pairs.map(f) for f in (lambda a, b: a - b, lambda a, b: b - a)),
        *(pairs.map(lambda a, b, n=n: tf.unstack([a, b])[n]) for n in (0, 1)),
        *(pairs.map(lambda a, b, key=key: {key: a}) for key in "xy"),
        *(Dataset.from_tensor_slices(np.arange(5000) == n) for n in (2500, 2501)),
        *map(looked_up, "yz"),
        *map(scaled, (1, 2)),
        *(cf.steps.prepare(numbers, batch_size=2, training=True, seed=n) for n in (0, 1)),
        *(cf.steps.map_fields(pairs, {0: keras.layers.Rescaling(n)}) for n in (1, 2)),
    ]


@pytest.mark.one_backend
def test_any_change_gives_another_name_and_none_gives_the_same():
    names = [*map(name, in_graph())]
    assert len(set(names)) == len(names)
    assert [*map(name, in_graph())] == names


@pytest.mark.one_backend
def test_names_are_the_same_in_another_process(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"x": [1, 2]})
    code = """
        import os, sys
        import crossfeed as cf
        from tests.loaders.steps.test_cache_names import in_graph, name
        print(*map(name, [cf.load_hdf5(sys.argv[1], {"a": "x"}).batch(2), *in_graph()]))
    """
    here = [cf.load_hdf5(path, {"a": "x"}).batch(2), *in_graph()]
    assert run_python(code, path).stdout.split() == [*map(name, here)]


def test_loaders_need_no_key_and_their_arguments_count(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"x": counting(6, 4, 4), "y": counting(6, 4, 4) + 1})

    records = cf.write_tfrecord(tmp_path / "a.tfrecord", [{"x": 1, "y": 2}], compression="gzip")

    def pipelines():
        x, y = (cf.load_hdf5(path, key) for key in "xy")
        loaded = [
            *(x, y, Dataset.zip(x, y), Dataset.zip(y, x)),
            *(cf.load_hdf5(path, "x", num_shards=2, shard_index=index) for index in (0, 1)),
            *(cf.load_hdf5(path, "x", select={1: slice(at, at + 2)}) for at in (0, 1)),
            *(cf.load_tfrecord(records, features=[key]) for key in "xy"),
            cf.load_tfrecord(records, graph_only=True),
            cf.make_dataloader(path, 2, key="x", shuffle=False),
            *(cache(ds, tmp_path) for ds in (x, y)),
        ]
        return [ds.prefetch(1) for ds in loaded]

    names = [*map(name, pipelines())]
    assert len(set(names)) == len(names)
    assert [*map(name, pipelines())] == names


def write_record(path, text):
    with tf.io.TFRecordWriter(str(path)) as writer:
        writer.write(text)


def write_text(path, text):
    path.write_bytes(text)


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("write", "read"),
    [
        (write_text, tf.data.TextLineDataset),
        (write_text, lambda path: tf.data.FixedLengthRecordDataset(path, 3)),
        (write_text, lambda path: tf.data.experimental.CsvDataset(path, [""]).map(lambda x: x)),
        (
            write_text,
            lambda path: (
                Dataset.from_tensor_slices(([path], ["cat"], [0]))
                .map(lambda path, label, number: (path, number + 1))
                .map(lambda path, _: tf.io.read_file(path))
            ),
        ),
        (write_record, lambda path: tf.data.TFRecordDataset([path], num_parallel_reads=2)),
        (
            write_record,
            lambda path: Dataset.list_files(f"{path}*", shuffle=False).interleave(
                tf.data.TFRecordDataset
            ),
        ),
        (
            lambda path, text: write_h5(path, {"x": np.array([text])}),
            lambda path: cf.load_hdf5(path, "x").map(tf.identity),
        ),
    ],
)
def test_a_rewritten_file_is_never_served_stale(tmp_path, write, read):
    path = tmp_path / "data"
    for count, text in enumerate([b"old", b"new"], 1):
        write(path, text)
        os.utime(path, ns=(1, 1))  # As `cp -p` and `rsync -t` leave it, with the same size.
        for _ in range(2):
            assert elements(cache(read(str(path)), tmp_path)) == [text]
        assert [info.files for info in list_caches(tmp_path)] == [(str(path),)] * count


@pytest.mark.one_backend
def test_a_file_that_changes_during_the_fill_is_not_cached(tmp_path):
    path = tmp_path / "data"
    path.write_text("old")

    def rewrite(line):
        return tf.numpy_function(lambda _: np.int64(path.write_text("new")), [line], tf.int64)

    ds = tf.data.TextLineDataset(str(path)).map(rewrite)
    with pytest.raises(cf.DataError, match="changed while"):
        cache(ds, tmp_path, key="v1", fill=True)
    assert elements(cache(ds, tmp_path, key="v1")) == [3]
    assert list_caches(tmp_path) == []


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda ds: ds.map(lambda x: tf.py_function(lambda x: x, [x], tf.string)), "Python"),
        (lambda ds: ds.map(lambda x: tf.numpy_function(bytes, [x], tf.string, False)), "Python"),
        (lambda ds: Dataset.from_generator(lambda: ["a"], tf.string), "generator"),
        (lambda ds: ds.map(lambda x: tf.io.read_file(x + "")), "computes the names"),
        (lambda ds: ds.flat_map(tf.data.TextLineDataset).map(tf.io.read_file), "computes the"),
        (lambda ds: ds.map(tf.io.matching_files), "MatchingFiles"),
    ],
)
def test_what_cannot_be_derived_needs_a_key(tmp_path, build, reason):
    path = tmp_path / "list.txt"
    path.write_text(str(path))
    ds = build(Dataset.from_tensors(str(path)))
    with pytest.raises(ValueError, match=f"{reason}.*Pass a key"):
        cache(ds, tmp_path)
    for key, number in [("v1", 1), ("v1", 1), ("v1", 2), ("v2", 2)]:  # The rest still counts.
        assert elements(cache(ds.map(lambda _, n=number: n), tmp_path, key=key)) == [number]
    assert len(list_caches(tmp_path)) == 3


@pytest.mark.one_backend
def test_shards_of_arrays_too_large_for_a_graph_get_caches_of_their_own(tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "_MAX_CONSTANT_BYTES", 8)
    ds = Dataset.from_tensor_slices([0, 1, 2, 3])
    with pytest.raises(ValueError, match="GiB of arrays"):
        cache(ds, tmp_path)
    for index in (0, 1, 0):
        assert elements(cache(ds.shard(2, index), tmp_path, key="v1")) == [index, index + 2]
    assert len(list_caches(tmp_path)) == 2


@pytest.mark.one_backend
def test_a_variable_that_changes_before_the_fill_is_not_cached(tmp_path):
    scale = tf.Variable(1)
    ds = Dataset.from_tensors(3).map(lambda x: x * scale)
    cached = cache(ds, tmp_path)
    scale.assign(2)
    assert (elements(cached), list_caches(tmp_path)) == ([6], [])
    scale.assign(1)
    assert (elements(cache(ds, tmp_path)), len(list_caches(tmp_path))) == ([3], 1)
