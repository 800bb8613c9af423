import numpy as np
import pytest
import tensorflow as tf
from hypothesis import example, given, settings
from hypothesis import strategies as st

import crossfeed as cf
from tests.loaders.steps.helpers import Dataset, elements, epochs, sequences


def by_hand(count, size, shift, stride, targets):
    span = (size - (targets is None)) * stride + 1
    rows = [list(range(at, at + span, stride)) for at in range(0, count - span + 1, shift)]
    if targets is None:
        return rows
    return [(row[:-1], row[-1] if targets == "next" else row[1:]) for row in rows]


@pytest.mark.one_backend
@settings(max_examples=20)
@given(
    count=st.integers(0, 40) | st.integers(1020, 1030),
    size=st.integers(1, 6),
    shift=st.integers(1, 9),
    stride=st.integers(1, 3),
    targets=st.sampled_from([None, "next", "shifted"]),
    width=st.sampled_from([1, 300]),
)
@example(count=5000, size=2, shift=1500, stride=1, targets=None, width=1)
@example(count=2100, size=3, shift=2, stride=600, targets="next", width=1)
def test_against_slices(count, size, shift, stride, targets, width):
    ds = Dataset.from_tensor_slices(np.arange(count)[:, None].repeat(width, 1))
    result = cf.steps.windows(ds, size, shift, stride=stride, targets=targets)
    expected = by_hand(count, size, shift, stride, targets)
    assert len(result) == len(expected)
    assert tf.nest.flatten(result.element_spec)[0].shape == (size, width)
    found = [
        tf.nest.map_structure(lambda leaf: leaf[..., -1].tolist(), element)
        for element in result.as_numpy_iterator()
    ]
    assert found == expected


@pytest.mark.parametrize("label", [tf.negative, tf.as_string])
def test_fields_and_targets_stay_paired_when_the_source_reshuffles(label):
    ds = Dataset.range(30).shuffle(30).map(lambda x: {"x": x, "more": (label(x),)})
    with pytest.warns(cf.DataWarning, match="not neighbours"):
        first, second = epochs(cf.steps.windows(ds, 4, targets="shifted"))
    assert first != second
    for window, target in first + second:
        assert [abs(int(y)) for y in window["more"][0]] == window["x"]
        assert target["x"][:-1] == window["x"][1:]


def test_a_short_tail_is_not_merged_into_the_next_repeat():
    assert elements(cf.steps.windows(Dataset.range(5), 2, 2).repeat(2)) == [[0, 1], [2, 3]] * 2


def test_endless_and_unknown_lengths_carry_over():
    endless = cf.steps.windows(Dataset.range(3).repeat(), 2)
    assert endless.cardinality() == tf.data.INFINITE_CARDINALITY
    assert elements(endless.take(3)) == [[0, 1], [1, 2], [2, 0]]
    assert elements(cf.steps.windows(Dataset.range(6).filter(lambda x: x > 2), 3)) == [[3, 4, 5]]


def test_elements_whose_shape_is_not_static():
    assert elements(cf.steps.windows(sequences([2, 2]), 2)) == [[[1, 1], [2, 2]]]


@pytest.mark.one_backend
@pytest.mark.parametrize("element", [1, "text", np.zeros(600)])
def test_a_window_that_no_memory_holds_is_refused(element):
    endless = Dataset.from_tensors(element).repeat()
    for options in {"size": 10**9}, {"size": 2, "stride": 10**10}, {"size": 2, "shift": 10**10}:
        with pytest.raises(ValueError, match=r"smaller size|shift must be at most"):
            cf.steps.windows(endless, **options)
