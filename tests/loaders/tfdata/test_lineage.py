"""Pins every private name of TensorFlow that loaders/tfdata/lineage.py relies on."""

import ast
import gc
import weakref

import numpy as np
import pytest
import tensorflow as tf

from crossfeed.loaders.tfdata import lineage
from tests.adapters.common import Dataset
from tests.support import ROOT

pytestmark = pytest.mark.one_backend

OPERATIONS = [
    ("AssertCardinality", lambda d: d.apply(tf.data.experimental.assert_cardinality(3))),
    ("Batch", lambda d: d.batch(2)),
    ("Batch", lambda d: d.batch(2, num_parallel_calls=2)),
    ("Batch", lambda d: d.ragged_batch(2)),
    ("Cache", lambda d: d.cache()),
    ("Concatenate", lambda d: d.concatenate(d)),
    ("Filter", lambda d: d.filter(lambda _: True)),
    ("FlatMap", lambda d: d.flat_map(Dataset.from_tensors)),
    ("Map", lambda d: d.map(tf.negative)),
    ("Map", lambda d: d.map(tf.negative, num_parallel_calls=2)),
    ("Options", lambda d: d.with_options(tf.data.Options())),
    ("PaddedBatch", lambda d: d.padded_batch(2)),
    ("Prefetch", lambda d: d.prefetch(1)),
    ("Rebatch", lambda d: d.rebatch(4)),
    ("Repeat", lambda d: d.repeat()),
    ("Shard", lambda d: d.shard(2, 0)),
    ("Shuffle", lambda d: d.shuffle(2)),
    ("Skip", lambda d: d.skip(1)),
    ("Take", lambda d: d.take(1)),
    ("Unbatch", lambda d: d.unbatch()),
    ("Wrapper", lineage.Wrapper),
    ("Zip", lambda d: Dataset.zip(d, d)),
]


def source():
    return Dataset.from_tensor_slices([[1, 2], [3, 4], [5, 6]])


@pytest.mark.parametrize(("name", "operation"), OPERATIONS)
def test_operations_have_their_names_and_lead_back_to_their_source(name, operation):
    start = source()
    dataset = operation(start)
    assert lineage.operation(start) == "TensorSlice"
    assert lineage.operation(dataset) == name
    assert any(node is start for node in lineage.ancestors(dataset))


def test_every_input_is_found_once_for_each_path():
    first, second = source(), source()
    assert lineage.inputs(first) == []
    assert lineage.inputs(Dataset.zip({"a": first, "b": second})) == [first, second]
    assert lineage.inputs(first.concatenate(second)) == [first, second]
    assert {first, second} <= set(lineage.ancestors(Dataset.sample_from_datasets([first, second])))
    assert list(lineage.ancestors(Dataset.zip(first.take(1), first))).count(first) == 2


def test_a_zip_has_its_name():
    assert lineage.name(Dataset.zip(source(), source(), name="both")) == "both"
    assert lineage.name(Dataset.zip(source(), source())) is None


def test_a_dataset_captured_by_a_function_is_not_found():
    captured = source()
    assert captured not in list(lineage.ancestors(Dataset.range(1).flat_map(lambda _: captured)))


@pytest.mark.parametrize("seed", [None, 0, 5])
@pytest.mark.parametrize("each_pass", [False, True])
def test_reshuffles_says_what_tensorflow_does(seed, each_pass):
    def build():
        return Dataset.range(50).shuffle(50, seed=seed, reshuffle_each_iteration=each_pass)

    tf.random.set_seed(None)
    dataset = build()
    orders = {tuple(d.as_numpy_iterator()) for d in (dataset, dataset, build())}
    assert lineage.reshuffles(dataset) == (len(orders) > 1)
    assert not lineage.reshuffles(dataset.take(1))


@pytest.mark.parametrize(
    "operation",
    [
        lambda d: d.map(tf.square),
        lambda d: d.map(tf.square, num_parallel_calls=2),
        lambda d: d.filter(lambda x: tf.square(x[0]) > 1),
        lambda d: d.flat_map(lambda x: Dataset.from_tensors(tf.square(x))),
        lambda d: d.interleave(lambda x: Dataset.from_tensors(tf.square(x))),
        lambda d: d.scan(0, lambda state, x: (state, tf.square(x))),
    ],
)
def test_functions_are_the_traced_graphs(operation):
    (function,) = lineage.functions(operation(source()))
    assert "Square" in [op.type for op in function.graph.get_operations()]
    assert lineage.functions(source().batch(2)) == []


def test_tensors_are_the_arguments_and_captured_values():
    captured = tf.constant(np.arange(2000))
    (found,) = lineage.tensors(source().map(lambda _: captured + 1))
    assert found is captured
    assert sorted(map(int, lineage.tensors(source().shard(5, 3)))) == [3, 5]


def test_races():
    for deterministic in (None, True, False):
        options = {"num_parallel_calls": 2, "deterministic": deterministic}
        for dataset in (source().map(tf.square, **options), source().batch(2, **options)):
            assert lineage.races(dataset) == (deterministic is False)
    assert not lineage.races(source())


def test_batch_size():
    batched = [source().batch(5), source().batch(5, num_parallel_calls=2), source().rebatch(5)]
    batched += [source().padded_batch(5), source().ragged_batch(5)]
    assert [lineage.batch_size(dataset) for dataset in batched] == [5] * 5
    assert lineage.batch_size(source().rebatch([1, 2])) is None


def test_arguments():
    assert lineage.argument(source().take(2), "count") == 2
    assert lineage.argument(source().repeat(), "count") == -1
    assert lineage.argument(source().shard(5, 3), "num_shards") == 5
    assert lineage.argument(source().shard(5, 3), "index") == 3
    for calls in (None, 2):
        mixed = source().interleave(lambda _: source(), 4, 5, calls)
        assert [lineage.argument(mixed, n) for n in ("cycle_length", "block_length")] == [4, 5]
    for drop in (False, True):
        batched = [source().batch(2, drop), source().batch(2, drop, num_parallel_calls=2)]
        for dataset in (*batched, source().padded_batch(2, drop_remainder=drop)):
            assert lineage.argument(dataset, "drop_remainder") == drop


@pytest.mark.parametrize("seed", [None, 5])
@pytest.mark.parametrize("each_pass", [None, True])
def test_redraws_says_what_tensorflow_does(seed, each_pass):
    def build():
        return Dataset.random(seed, rerandomize_each_iteration=each_pass)

    tf.random.set_seed(None)
    dataset = build()
    draws = {tuple(d.take(3).as_numpy_iterator()) for d in (dataset, dataset, build())}
    assert lineage.redraws(dataset) == (len(draws) > 1)


def test_operations_that_tensorflow_adds_by_itself():
    varying = Dataset.range(3).map(tf.range)
    assert lineage.operation(lineage.inputs(varying.ragged_batch(2))[0]) == "DenseToRagged"
    assert "Restructured" in map(lineage.operation, lineage.ancestors(source().unbatch()))


def test_a_wrapper_has_the_elements_and_options_of_its_dataset():
    options = tf.data.Options()
    options.deterministic = False
    wrapper = lineage.Wrapper(Dataset.range(3).with_options(options))
    assert list(wrapper.map(tf.negative).as_numpy_iterator()) == [0, -1, -2]
    assert wrapper.options().deterministic is False


def test_a_note_lives_as_long_as_its_dataset():
    class Note:
        pass

    dataset = lineage.annotate(source(), Note())
    note = weakref.ref(lineage.annotation(dataset, Note))
    assert lineage.annotation(dataset.take(1), Note) is None
    del dataset
    gc.collect()
    assert note() is None


def test_no_private_attribute_is_used_without_a_test_above():
    tree = ast.parse((ROOT / "loaders" / "tfdata" / "lineage.py").read_text())
    used = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    private = {name for name in used if name.startswith("_") and not name.startswith("__")}
    assert private - {"_spec", "_wrapped"} == {
        "_batch_size",
        "_batch_sizes",
        "_deterministic",
        "_functions",
        "_inputs",
        "_name",
        "_rerandomize",
        "_reshuffle_each_iteration",
        "_seed",
        "_seed2",
    }
