"""Weighted draws, balanced classes and mixtures."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import crossfeed as cf
from tests.support import write_h5


def numbers(count, start=0):
    return cf.as_source(range(start, start + count))


def epoch(source, number=0, **order):
    loader = cf.Batches(source, "numpy", **{"batch_size": 512, "seed": 0, **order})
    loader.set_epoch(number)
    return np.concatenate([np.empty(0, np.int64), *loader])


def assert_drawn_as(found, weights):
    expected = len(found) * np.divide(weights, np.sum(weights))
    counts = np.bincount(found, minlength=len(weights))
    assert (np.abs(counts - expected) <= 4 * np.sqrt(expected)).all()


@pytest.mark.parametrize("weights", [[0, 1, 0, 5, 2, 0], [1e308, 1e308, 0], [True, False, True]])
def test_weights_decide_how_often_a_sample_comes(weights):
    drawn = numbers(len(weights)).weighted(weights, size=4000)
    assert len(drawn) == 4000
    assert_drawn_as(epoch(drawn), np.divide(weights, max(weights)))


def test_draws_are_new_in_each_epoch_and_repeat_and_are_frozen():
    drawn = numbers(100).weighted(None)
    first = epoch(drawn)
    assert first[:6].tolist() == [54, 27, 93, 23, 22, 5]
    assert 50 < len(set(first)) < 75  # With replacement, about 63.
    others = epoch(drawn, 1), epoch(drawn, seed=1), epoch(drawn, repeat=2)[100:]
    assert all(set(other) != set(first) for other in others)
    assert all((epoch(drawn, shuffle=each) == first).all() for each in (True, "blocks", "lazy"))
    mixed = cf.Source.mixture([numbers(5), numbers(3, 100)], [1, 1])
    assert epoch(mixed).tolist() == [3, 100, 2, 102, 4, 101, 1, 100]


@pytest.mark.parametrize(
    ("labels", "weights"),
    [
        ([0, 0, 0, 0, 1, 7], [1, 1, 1, 1, 4, 4]),
        ([0, 0, -1, 1, -1], [1, 1, 0, 2, 0]),
        ([-1, -1, -1, 1], [1, 1, 1, 3]),
        ([-2, -1, -1, 0], [2, 1, 1, 2]),
        ([0.0, np.nan, 1.0, 1.0], [2, 0, 1, 1]),
        (["a", None, "b", "b"], [2, 0, 1, 1]),
        (np.ma.masked_equal([3, 9, 4, 4], 9), [2, 0, 1, 1]),
        (np.eye(2)[[0, 1, 1]], [2, 1, 1]),
        ([[4], [5], [5]], [2, 1, 1]),
    ],
)
def test_classes_are_equally_likely_and_a_missing_label_is_none(labels, weights):
    assert_drawn_as(epoch(numbers(len(weights)).balanced(labels, size=2000)), weights)


def test_labels_may_be_a_field(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"n": np.arange(4), "kind": ["cat", "dog", "dog", "dog"]})
    drawn = cf.open_hdf5(path, ("n", "kind")).balanced(1, size=2000).map(lambda pair: pair[0])
    assert_drawn_as(epoch(drawn), [3, 1, 1, 1])


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.integers(1, 40), st.integers(0, 9)), min_size=2, max_size=5),
    st.integers(1, 300),
    st.integers(1, 4),
    st.sampled_from([None, 3]),
)
def test_a_mixture_keeps_its_shares_and_goes_through_each_source(parts, size, shards, seed):
    (sizes, weights), order = np.array(parts).T, {"num_shards": shards, "seed": seed}
    weights[0] += 1
    sources = [numbers(count, 100 * part) for part, count in enumerate(sizes)]
    mixed = cf.Source.mixture(sources, weights, size=size)
    ranks = [epoch(mixed, shuffle=True, shard_index=i, **order) for i in range(shards)]
    whole = np.concatenate(ranks)
    assert len(whole) == size
    for part, share in enumerate(weights / weights.sum()):
        own = whole[whole // 100 == part]
        assert abs(len(own) - share * size) < 1
        for rounds in np.split(own, range(sizes[part], len(own), sizes[part])):
            assert len(set(rounds)) == len(rounds)
        for rank in ranks:
            ahead = np.cumsum([0, *(rank // 100 == part) - share])
            assert np.ptp(ahead) < 1 + np.ceil(np.log2(len(parts)))


def test_a_share_of_less_than_one_sample_is_right_on_average():
    mixed = cf.Source.mixture([numbers(9), numbers(1, 100)], [0.98, 0.02], size=10)
    assert 20 < (epoch(mixed, repeat=200) == 100).sum() < 60


def test_a_mixture_of_drawn_sources_keeps_the_shares_of_both():
    inner = cf.Source.mixture([numbers(5), numbers(5, 100)], [1, 1], size=4)
    outer = cf.Source.mixture([inner, numbers(2, 200).weighted([0, 1])], [2, 1], size=60)
    found = epoch(outer)
    assert np.bincount(found // 100).tolist() == [20, 20, 20]
    assert set(found) == {*range(5), *range(100, 105), 201}


@pytest.mark.parametrize(
    "labels",
    [
        ["a", np.nan, "b", np.nan],
        [0, -1, 1, None],
        pd.Series([0, -1, 1, pd.NA], dtype=object),
        np.ma.array([0, -1, 1, 7], mask=[0, 0, 0, 1]),
    ],
)
def test_missing_labels_among_python_values_are_never_drawn(labels):
    assert set(epoch(numbers(4).balanced(labels, size=60))) == {0, 2}


def test_weights_may_be_a_column_of_objects():
    assert set(epoch(numbers(3).weighted(pd.Series([1, 0, 0.5], dtype=object), size=60))) == {0, 2}


def test_each_draw_and_copy_of_a_sample_is_augmented_anew():
    one = numbers(1)
    noisy = one.map(lambda _, rng: rng.integers(2**62), random=True)
    for source in (
        noisy.weighted(None, size=6),
        one.weighted(None, size=6).map(lambda _, rng: rng.integers(2**62), random=True),
        cf.Source.mixture([noisy, noisy], [1, 1], size=6),
        noisy.subset([0] * 6),
        cf.Source.concatenate([noisy] * 6),
        cf.Source.concatenate([noisy.subset([0]) for _ in range(6)]),
        cf.Source.concatenate([cf.Source.concatenate([noisy] * count) for count in (2, 1, 3)]),
    ):
        assert len(set(epoch(source))) == 6


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda s: s.weighted([1, 2]), ValueError, "2 weights for 3 samples"),
        (lambda s: s.weighted([1, -2, 1]), ValueError, "weight 1 is -2"),
        (lambda s: s.weighted([1, np.nan, 1]), ValueError, "weight 1 is nan"),
        (lambda s: s.weighted([1, 1, np.inf]), ValueError, "weight 2 is inf"),
        (lambda s: s.weighted([0, 0, 0]), ValueError, "All 3 weights are 0"),
        (lambda s: s.weighted("abc"), TypeError, "list of numbers"),
        (lambda s: s.weighted(None, size=0), ValueError, "at least 1"),
        (lambda s: s.weighted(None, size=2**62), ValueError, "repeat=None"),
        (lambda s: s.balanced([0, 1]), ValueError, "2 entries for 3 samples"),
        (lambda s: s.balanced([-1, -1, -1]), ValueError, "all 3 samples are missing"),
        (lambda s: cf.Source.mixture([s, s], [1]), ValueError, "1 weights for 2 sources"),
        (lambda s: cf.Source.mixture([s, s.rescale((0, 9))], [1, 1]), ValueError, "int64.*float32"),
        (lambda s: cf.Source.mixture([], []), TypeError, "one or more"),
        (lambda s: s.weighted(None)[0], TypeError, "cannot be indexed"),
        (lambda s: s.weighted(None).split([0.5, 0.5]), AttributeError, "before weighted"),
        (lambda s: cf.Source.zip((s, s.weighted(None))), TypeError, "draw samples last"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call(numbers(3))
