"""The raw operations that stand in for slower public ones give the same results."""

import os
import threading

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from crossfeed.loaders.tfdata import lineage, stateless_random
from crossfeed.loaders.tfdata.python_call import call_python
from crossfeed.loaders.tfdata.raw_ops import flat_map_directly, map_directly, scan_directly

Dataset = tf.data.Dataset
pytestmark = pytest.mark.one_backend


def rows():
    return Dataset.from_tensor_slices({"x": np.arange(12).reshape(6, 2), "name": list("abcdef")})


def assert_alike(ours, theirs, operation):
    assert ours.element_spec == theirs.element_spec
    assert ours.cardinality() == theirs.cardinality()
    assert lineage.operation(ours) == operation
    assert len(lineage.functions(ours)) == len(lineage.inputs(ours)) == 1
    np.testing.assert_equal(*(list(ds.as_numpy_iterator()) for ds in (ours, theirs)))


@pytest.mark.parametrize(
    "options", [{}, {"parallel_calls": 3}, {"parallel_calls": 2, "blocking": True}]
)
def test_map(options):
    captured = tf.constant([10, 20], tf.int64)

    def function(row):
        return row["name"], {"sum": row["x"] + captured}

    assert_alike(map_directly(rows(), function, **options), rows().map(function), "Map")


@pytest.mark.parametrize("ragged", [False, True])
def test_flat_map(ragged):
    def function(row):
        return Dataset.from_tensors(tf.ragged.range(row["x"]) if ragged else row).repeat(2)

    ours, theirs = flat_map_directly(rows(), function), rows().flat_map(function)
    if ragged:
        ours, theirs = (ds.map(lambda rows: rows.to_tensor()) for ds in (ours, theirs))
    assert_alike(ours, theirs, "Map" if ragged else "FlatMap")


def test_scan_with_a_state_that_grows():
    def function(seen, row):
        return tf.concat([seen, row["x"]], 0), tf.reduce_sum(seen)

    empty = tf.zeros([0], tf.int64)
    ours = scan_directly(rows(), empty, tf.TensorSpec([None], tf.int64), function)
    assert list(ours.as_numpy_iterator()) == [sum(range(2 * count)) for count in range(6)]


def test_the_mark_still_turns_the_optimiser_off():
    """TensorFlow does not document this. The optimiser would make this `expm1`."""

    def function(values):
        return tf.exp(values) - 1

    ds = Dataset.from_tensors(np.float32([1e-10]))
    assert next(iter(ds.map(function))) > 0
    assert next(iter(map_directly(ds, function))) == 0


@pytest.mark.parametrize("dtype", [tf.int32, tf.int64, tf.uint32, tf.bool])
def test_inside_a_pipeline_that_is_rewritten(dtype):
    def pairs(_):
        return map_directly(Dataset.range(3), lambda n: (tf.cast(n, dtype), n))

    @tf.function
    def total():
        nested = Dataset.range(2).flat_map(pairs)
        return nested.reduce(np.int64(0), lambda total, pair: total + pair[1])

    assert total() == 6


@pytest.mark.timeout(60, method="thread")
@pytest.mark.parametrize("dtype", [tf.int32, tf.int64])
@pytest.mark.parametrize("choose", [tf.cond, lambda c, a, b: tf.where(c, a(), b())])
def test_more_calls_than_threads_do_not_wait_for_each_other(choose, dtype):
    def function(number):
        return choose(number % 2 == 0, lambda: number // 2, lambda: -number)

    found = map_directly(Dataset.range(500, output_type=dtype), function, 256)
    assert list(found.as_numpy_iterator()) == [-n if n % 2 else n // 2 for n in range(500)]


@pytest.mark.parametrize("dtype", [tf.int32, tf.int64])
def test_blocking_calls_are_not_bound_to_the_number_of_cpus(dtype):
    count = 2 * os.cpu_count() + 1
    barrier = threading.Barrier(count, timeout=30)

    def function(number):
        return call_python(lambda _: dtype.as_numpy_dtype(barrier.wait()), [number], [dtype])[0]

    places = map_directly(Dataset.range(count), function, count, blocking=True)
    assert sorted(places.as_numpy_iterator()) == list(range(count))


@settings(max_examples=20)
@given(
    st.lists(st.integers(-(2**63), 2**63 - 1), min_size=2, max_size=2), st.integers(1, 2**31 - 1)
)
def test_draws_are_those_of_philox(numbers, stop):
    key, philox = tf.constant(numbers, tf.int64), {"alg": "philox"}
    uniform = tf.random.stateless_uniform
    pairs = [
        (
            stateless_random.fold_in(key, stop),
            tf.random.fold_in(key, tf.constant(stop, tf.int64), **philox),
        ),
        (stateless_random.bits([2, 2], key), uniform([2, 2], key, None, None, tf.int64, **philox)),
        (stateless_random.fractions([5], key), uniform([5], key, **philox)),
        (stateless_random.integers([5], key, stop), uniform([5], key, 0, stop, tf.int32, **philox)),
    ]
    for ours, theirs in pairs:
        np.testing.assert_array_equal(ours, theirs, strict=True)
