import bisect

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import example, given, settings
from hypothesis import strategies as st

from crossfeed.steps import batch_by_budget, batch_by_length
from tests.loaders.steps.helpers import Dataset, elements, padded, sequences

pytestmark = pytest.mark.one_backend


def rows_of(lengths):
    return [[number] * length for number, length in enumerate(lengths, 1)]


def records(lengths):
    return sequences(lengths).map(
        lambda x: {"ids": x, "text": tf.as_string(x), "label": tf.size(x), "box": tf.ones([2])}
    )


@settings(max_examples=12)
@given(
    lengths=st.lists(st.integers(0, 9), max_size=30),
    boundaries=st.sets(st.integers(1, 8), min_size=1, max_size=3).map(sorted),
    sizes=st.lists(st.integers(0, 3), min_size=4, max_size=4),
    to_boundary=st.booleans(),
    drop=st.booleans(),
)
@example([0, 1, 2, 3, 4, 5, 2], [2, 4], [2, 1, 0, 0], True, False)
def test_buckets_against_python(lengths, boundaries, sizes, to_boundary, drop):
    sizes = [sizes[0] or 1, *sizes[1 : len(boundaries) + 1]]
    expected = []
    for bucket, size in enumerate(sizes):
        rows = [r for r in rows_of(lengths) if bisect.bisect_left(boundaries, len(r)) == bucket]
        width = [*boundaries, None][bucket] if to_boundary else None
        for start in range(0, len(rows), size) if size else ():
            if not drop or start + size <= len(rows):
                expected.append(padded(rows[start : start + size], -1, width))
    options = {"pad_to_boundary": to_boundary, "drop_remainder": drop, "padding_values": -1}
    result = batch_by_length(sequences(lengths), sizes, boundaries=boundaries, **options)
    assert sorted(elements(result)) == sorted(expected)


@pytest.mark.parametrize(
    "batch",
    [
        lambda ds, **options: batch_by_length(ds, 2, **options),
        lambda ds, **options: batch_by_length(
            ds, 2, boundaries=[3], pad_to_boundary=True, **options
        ),
        lambda ds, **options: batch_by_budget(ds, {"ids": 4}, **options),
    ],
    ids=["plain", "buckets", "budget"],
)
def test_values_per_field_scalars_lengths_and_masks(batch):
    result = batch(records([1, 3]), padding_values={"ids": -1, "text": "?"}, report="mask")
    assert result.element_spec[0]["box"].shape.as_list() == [None, 2]
    assert result.element_spec[0]["label"].shape.as_list() == [None]
    ((values, masks),) = elements(result)
    assert values == {
        "ids": [[1, -1, -1], [2, 2, 2]],
        "text": [[b"1", b"?", b"?"], [b"2"] * 3],
        "label": [1, 3],
        "box": [[1, 1]] * 2,
    }
    assert (masks["ids"], masks["label"]) == ([[True, False, False], [True] * 3], [True, True])
    ((values, lengths),) = elements(batch(records([1, 3]), padding_values=7, report="lengths"))
    assert (values["ids"][0], values["text"][0]) == ([1, 7, 7], [b"1", b"", b""])
    assert lengths["ids"] == lengths["text"] == [1, 3]


def test_each_bucket_has_one_shape_so_that_jax_compiles_once():
    options = {"boundaries": [4, 8], "pad_to_boundary": True, "drop_remainder": True}
    result = batch_by_length(sequences([1, 5, 2, 6, 4, 8, 3, 7, 9]), [2, 2, 0], **options)
    assert result.element_spec.shape.as_list() == [2, None]
    assert {np.shape(batch) for batch in elements(result)} == {(2, 4), (2, 8)}


def test_the_length_can_be_a_field_or_a_function():
    ds = Dataset.zip(sequences([1, 5, 1]), sequences([1, 1, 5]))
    for length, together in [
        (0, [1, 3]),
        (1, [1, 2]),
        (lambda a, b: tf.size(a) * tf.size(b), [2, 3]),
    ]:
        batches = elements(batch_by_length(ds, 2, boundaries=[2], length=length))
        assert [row[0] for row in batches[0][0]] == together


def test_ragged_rows_and_a_known_length():
    ds = Dataset.from_tensor_slices(tf.ragged.constant([[1], [2, 3], []]))
    result = batch_by_length(ds, 2)
    assert (len(result), elements(result)) == (2, [[[1, 0], [2, 3]], [[]]])
    assert elements(batch_by_budget(ds, 9)) == [[[1, 0], [2, 3], [0, 0]]]


@settings(max_examples=12)
@given(
    lengths=st.lists(st.integers(0, 12), max_size=40),
    budget=st.integers(1, 30),
    count_padding=st.booleans(),
    oversized=st.sampled_from(["alone", "skip"]),
)
@example([], 5, False, "alone")
@example([9, 0, 9, 1], 5, False, "alone")
@example([9] * 70 + [1], 5, True, "skip")
@example([1, 2, 0] * 70, 150, False, "skip")
@example([1, 2, 7] * 64, 30, True, "alone")
def test_budget_against_python(lengths, budget, count_padding, oversized):
    groups = []
    for row in rows_of(lengths):
        if oversized == "skip" and len(row) > budget:
            continue
        costs = [len(each) for each in [*groups[-1], row]] if groups else [budget + 1]
        if (max(costs) * len(costs) if count_padding else sum(costs)) > budget:
            groups.append([])
        groups[-1].append(row)
    options = {"count_padding": count_padding, "oversized": oversized}
    result = batch_by_budget(sequences(lengths), budget, **options)
    assert elements(result) == [padded(group) for group in groups]


def test_a_batch_closes_at_the_first_of_several_limits():
    ds = Dataset.zip(
        {"nodes": sequences([2, 2, 2, 1, 1, 1, 1]), "edges": sequences([1, 1, 6, 1, 1, 1, 1])}
    )
    result = batch_by_budget(ds, {"nodes": 5, "edges": 6, (lambda graph: 1): 3}, report="lengths")
    assert [lengths["nodes"] for _, lengths in elements(result)] == [[2, 2], [2], [1, 1, 1], [1]]


def test_an_oversized_element_is_an_error_by_default():
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"costs.*9.*5.*oversized"):
        elements(batch_by_budget(sequences([1, 9]), 5))


def test_lengths_and_costs_are_not_cut():
    seconds = Dataset.from_tensor_slices([2.5, 2.0, 0.5])
    buckets = batch_by_length(seconds, [9, 0], boundaries=[2], length=lambda x: x)
    assert elements(buckets) == [[2.0, 0.5]]
    assert elements(batch_by_budget(seconds, {lambda x: x: 4})) == [[2.5], [2.0, 0.5]]
    large = Dataset.from_tensors(np.int64(2**32)).repeat(3)
    assert [*map(len, elements(batch_by_budget(large, {lambda x: x: 2**33})))] == [2, 1]
