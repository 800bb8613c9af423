"""Keeping, dropping and padding a short batch."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import crossfeed as cf
from crossfeed.loaders.tfdata.epoch_variable import plain_function
from tests.adapters.common import Dataset, epochs_of, flat, numbers, read_by
from tests.support import assert_same, batches, every_backend

BATCHINGS = {
    "plain": lambda samples, size: samples.batch(size),
    "mapped": lambda samples, size: samples.batch(size).map(tf.identity).prefetch(1),
    "short one anywhere": lambda samples, size: samples.batch(size).shuffle(99, seed=1),
    "unknown length": lambda samples, size: samples.filter(plain_function(lambda _: True)).batch(
        size
    ),
    "rebatched": lambda samples, size: samples.batch(3).rebatch(size),
}


@settings(max_examples=15)
@given(st.integers(0, 12), st.integers(1, 5), st.sampled_from(list(BATCHINGS)))
@pytest.mark.filterwarnings("ignore:Every epoch will be empty")
def test_policies_against_arithmetic(count, size, how):
    dataset = BATCHINGS[how](Dataset.range(count), size)
    known = dataset.cardinality() >= 0

    dropped = cf.Loader(dataset, "numpy", last_batch="drop")
    assert sorted(flat(dropped)) == list(range(count - count % size))
    assert not known or len(dropped) == count // size

    padded = cf.Loader(dataset, "numpy", last_batch="pad")
    assert [len(batch) for batch, _ in padded] == [size] * -(-count // size)
    assert sorted(flat(batch[mask] for batch, mask in padded)) == list(range(count))
    assert not known or len(padded) == -(-count // size)

    pairs = dataset.map(plain_function(lambda n: (n, n)))
    weighted = list(cf.Loader(pairs, "numpy", last_batch="pad_weighted"))
    assert sorted(flat(x[weights > 0] for x, _, weights in weighted)) == list(range(count))
    if count:
        mean = np.mean([x * weights for x, _, weights in weighted])
        assert mean == pytest.approx((count - 1) / 2)


@every_backend
def test_padding_repeats_the_last_row_of_each_leaf_that_has_rows(backend):
    samples = {"n": np.int32([1, 2]), "s": [b"a", b"b"], "r": tf.ragged.constant([[1], [2, 3]])}
    dataset = Dataset.from_tensor_slices(samples).batch(3)
    dataset = dataset.map(lambda batch: {"fixed": [8, 9], "scalar": 5, "none": None, **batch})
    ((batch, mask),) = batches(cf.Loader(dataset, backend, last_batch="pad"))
    assert_same(mask, np.array([True, True, False]))
    assert [row.tolist() for row in batch.pop("r").rows()] == [[1], [2, 3], [2, 3]]
    assert batch.pop("none") is None
    assert {name: leaf.tolist() for name, leaf in batch.items()} == {
        "n": [1, 2, 2],
        "s": [b"a", b"b", b"b"],
        "fixed": [8, 9],
        "scalar": 5,
    }


def test_a_map_that_multiplies_rows_is_noticed():
    doubled = Dataset.range(11).batch(4).map(lambda n: tf.tile(n, [2]))
    assert [len(n) for n in cf.Loader(doubled, "numpy", last_batch="drop")] == [8, 8]
    assert [mask.sum() for _, mask in cf.Loader(doubled, "numpy", last_batch="pad")] == [8, 8, 6]
    assert {len(n) for n, _ in cf.Loader(doubled, "numpy", last_batch="pad")} == {8}


def test_a_map_that_removes_rows_later_never_gives_wrong_weights():
    thinned = (
        Dataset.range(11).batch(4).map(lambda n: (n[n > 6 - 99 * tf.cast(n < 4, n.dtype)],) * 2)
    )
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"unbatch\(\).batch"):
        list(cf.Loader(thinned, "numpy", last_batch="pad_weighted"))


def test_batches_of_unknown_origin_take_the_first_ones_size_and_none_is_consumed():
    once = iter([np.ones(3, "f"), np.ones(3, "f"), np.ones(1, "f")])
    dataset = Dataset.from_generator(lambda: once, output_signature=tf.TensorSpec([None]))
    masks = [mask.tolist() for _, mask in cf.Loader(dataset, "numpy", last_batch="pad")]
    assert masks == [[True] * 3, [True] * 3, [True, False, False]]


@pytest.mark.parametrize("policy", ["drop", "pad", "pad_weighted"])
def test_building_does_not_read_through_batches_that_can_be_counted(policy):
    calls = []
    dataset = read_by(lambda n: calls.append(n) or n, 100_001).batch(4).map(lambda n: (n, n))
    cf.Loader(dataset, "numpy", last_batch=policy)
    assert len(calls) < 5000  # tf.data reads a little ahead of the first batch.


def test_padding_costs_no_epoch(tmp_path):
    dataset = numbers(tmp_path, 10).map(lambda n: (n, n))
    loader = cf.Loader(dataset, "numpy", last_batch="pad_weighted")
    seen = [flat(x[weights > 0] for x, _, weights in loader) for _ in range(2)]
    assert seen == epochs_of(numbers(tmp_path, 10), 2)


def test_an_endless_dataset_is_padded_without_being_counted():
    dataset = Dataset.range(3).batch(2).map(lambda n: (n, n)).repeat()
    loader = cf.Loader(dataset, "numpy", last_batch="pad_weighted")
    assert loader.cardinality() == tf.data.INFINITE_CARDINALITY
    assert [weights.tolist() for _, _, weights in loader.take(3)] == [[1, 1], [1, 0], [1, 1]]


@pytest.mark.parametrize(
    ("build", "policy", "message"),
    [
        (lambda: Dataset.from_tensor_slices(np.ones((4, 2))), "drop", "needs a batched"),
        (lambda: Dataset.range(4), "pad", "needs a batched"),
        (lambda: Dataset.range(4).batch(3), "pad_weighted", r"needs \(x, y\)"),
        (lambda: Dataset.range(4).batch(3).map(tf.sparse.from_dense), "pad", "sparse"),
    ],
)
def test_unfit_datasets_are_refused(build, policy, message):
    with pytest.raises(ValueError, match=message):
        cf.Loader(build(), "numpy", last_batch=policy)


@pytest.mark.parametrize(("policy", "whole"), [("pad", False), ("pad", True), ("drop", False)])
def test_leaves_that_disagree_on_the_rows_are_refused(policy, whole):
    batches = Dataset.range(10).batch(4, drop_remainder=whole)
    dataset = batches.map(lambda n: {"groups": tf.unique(n // 3)[0], "n": n})
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"groups.* and .* differ in length"):
        list(cf.Loader(dataset, "numpy", last_batch=policy))


def test_an_empty_batch_cannot_be_padded():
    dataset = Dataset.range(8).batch(4).map(lambda n: n[n < 4])
    with pytest.raises(tf.errors.InvalidArgumentError, match="batch with no rows"):
        list(cf.Loader(dataset, "numpy", last_batch="pad"))
