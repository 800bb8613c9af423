import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers

import crossfeed as cf
from crossfeed.steps import prepare
from tests.loaders.steps.helpers import Dataset, elements, epochs, sequences, with_threads
from tests.support import counting, write_h5


def flat(batches):
    return [sample for batch in batches for sample in batch]


def jitter(x):
    return tf.cast(x, tf.float64) + tf.random.uniform(tf.shape(x), dtype=tf.float64)


@pytest.mark.one_backend
@settings(max_examples=12)
@given(
    count=st.integers(0, 30),
    size=st.integers(1, 7),
    shards=st.integers(1, 2),
    take=st.none() | st.integers(0, 12),
    repeat=st.integers(1, 3),
    drop=st.booleans(),
    training=st.booleans(),
    cache=st.booleans(),
)
@pytest.mark.filterwarnings("ignore:Every epoch will be empty")
def test_counts_and_lengths(count, size, shards, take, repeat, drop, training, cache):
    options = {"take": take, "repeat": repeat, "drop_remainder": drop, "cache": cache}
    sharding = {"num_shards": shards, "shard_index": shards - 1}
    ds = prepare(Dataset.range(count), batch_size=size, training=training, **options, **sharding)
    batches, shard = elements(ds), list(range(shards - 1, count, shards))
    assert len(ds) == len(batches)
    assert all(len(batch) == size for batch in batches[:-1])
    if not training:
        assert flat(batches) == shard[:take]
        return
    each = len(shard[:take])
    assert len(flat(batches)) == each * repeat - (each * repeat % size if drop else 0)
    for turn in range(repeat):
        part = flat(batches)[turn * each : (turn + 1) * each]
        assert len(set(part) & set(shard)) == len(part)


def test_each_repeat_and_epoch_has_a_new_order_that_follows_the_seed():
    def run(seed=0, threads=1):
        ds = prepare(Dataset.range(50), batch_size=50, training=True, repeat=2, seed=seed)
        return flat(epochs(with_threads(ds, threads)))

    orders = run()
    assert [sorted(order) for order in orders] == [list(range(50))] * 4
    assert len({*map(tuple, orders + run(seed=1)), tuple(range(50))}) == 9
    tf.random.set_seed(3)
    try:
        assert run(threads=4) == orders
    finally:
        tf.random.set_seed(None)


@pytest.mark.parametrize("on_disk", [False, True])
def test_the_cache_saves_work_but_freezes_neither_order_nor_augmentation(tmp_path, on_disk):
    calls = []

    def costly(x):
        return tf.ensure_shape(tf.numpy_function(lambda x: calls.append(x) or x, [x], tf.int64), [])

    options = {"cache": tmp_path if on_disk else True, "cache_key": "v1", "preprocess": costly}
    ds = prepare(Dataset.range(20), batch_size=5, training=True, augment=jitter, **options)
    first, second = map(flat, epochs(ds))
    assert (len(ds), len(calls), len({*first, *second})) == (4, 20, 40)
    assert [*map(int, first)] != [*map(int, second)]
    assert sorted(map(int, second)) == list(range(20))


@pytest.mark.one_backend
def test_random_layers_are_on_in_training_and_absent_from_evaluation():
    ds = Dataset.from_tensors((counting(1, 2, 1), 5)).repeat(30)
    options = {"preprocess": layers.Rescaling(2), "augment": layers.RandomFlip(), "seed": 0}
    for training, corners in [(True, {0, 2}), (False, {0})]:
        ((images, labels),) = elements(prepare(ds, batch_size=30, training=training, **options))
        assert ({image[0][0][0] for image in images}, set(labels)) == (corners, {5})


@pytest.mark.parametrize("random", [layers.RandomFlip, lambda: jitter])
def test_preprocessing_cannot_be_random(random):
    with pytest.raises(ValueError, match="Pass it as augment"):
        prepare(
            Dataset.from_tensors(counting(2, 2, 1)),
            batch_size=1,
            training=True,
            preprocess=random(),
        )


@pytest.mark.one_backend
def test_evaluation_is_padded_like_training_but_ordered_and_complete():
    options = {"batch_size": [2, 2, 0], "boundaries": [2, 4], "pad_to_boundary": True}
    options |= {"padding_values": -1, "report": "mask", "drop_remainder": True}
    ds = sequences([1, 3, 2, 1, 5])
    training = elements(prepare(ds, training=True, shuffle_buffer=0, **options))
    assert training == [([[1, -1], [3, 3]], [[True, False], [True, True]])]
    evaluation = prepare(ds, training=False, repeat=None, **options)
    values, masks = zip(*elements(evaluation), strict=True)
    assert len(evaluation) == 3
    assert values == ([[1, -1, -1, -1], [2, 2, 2, -1]], [[3, 3], [4, -1]], [[5] * 5])
    assert flat(masks) == [[value > 0 for value in row] for row in flat(values)]


@pytest.mark.one_backend
def test_augmenting_leaves_labels_and_the_report_alone():
    ds = Dataset.zip(sequences([2]), Dataset.range(7, 8))
    result = prepare(ds, batch_size=1, training=True, report="lengths", augment=lambda x: -x)
    assert elements(result) == [(([[-1, -1]], [7]), ([2], [1]))]


def test_ragged_fields_are_shuffled_and_stay_ragged():
    ds = Dataset.from_tensor_slices(tf.ragged.constant([[[1]], [[2], [3, 4]]]))
    (batch,) = prepare(ds, batch_size=2, training=True)
    assert sorted(batch.to_list()) == [[[1]], [[2], [3, 4]]]


def test_endless_training_and_endless_input():
    ds = prepare(Dataset.range(3), batch_size=2, training=True, repeat=None, cache=True)
    assert ds.cardinality() == tf.data.INFINITE_CARDINALITY
    assert sorted(flat(elements(ds.take(6)))) == [0] * 4 + [1] * 4 + [2] * 4
    with pytest.raises(ValueError, match="endless"):
        prepare(ds.unbatch(), batch_size=2, training=False)


@pytest.mark.one_backend
def test_input_of_unknown_length_is_shuffled_whole_after_a_cache():
    ds = Dataset.range(200).filter(lambda x: x < 99)
    (batch,) = elements(prepare(ds, batch_size=99, training=True, cache=True, seed=0))
    assert batch != sorted(batch) == list(range(99))


def test_a_loader_pins_random_steps_that_come_before_the_shuffle():
    def build():
        ds = cf.steps.augment(Dataset.range(10), jitter, seed=0)
        return cf.Loader(prepare(ds, batch_size=10, training=True, repeat=2, seed=0), "numpy")

    loader, resumed = build(), build()
    passes = [flat(elements(loader)) for _ in range(3)]
    resumed.set_epoch(2)
    assert flat(elements(resumed)) == passes[2]
    assert len(set(flat(passes))) == 60


def test_input_that_reshuffles(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"x": np.arange(20)})
    ds = cf.load_hdf5(path, "x", shuffle=True, seed=0)
    assert epochs(prepare(ds, batch_size=None, training=True)) == epochs(ds)
    first, second = epochs(prepare(ds, batch_size=None, training=True, cache=True))
    assert first != second
    with pytest.raises(ValueError, match="shards would overlap"):
        prepare(ds, batch_size=2, training=True, num_shards=2)
    with pytest.raises(ValueError, match="would freeze"):
        prepare(ds, batch_size=2, training=True, cache=True, shuffle_buffer=0)
    with pytest.warns(cf.DataWarning, match="differ between passes in its order"):
        prepare(ds, batch_size=2, training=False)
    with pytest.raises(ValueError, match="already batches of 4"):
        prepare(cf.load_hdf5(path, "x", batch_size=4), batch_size=2, training=True)


@pytest.mark.one_backend
def test_errors_can_be_ignored_afterwards():
    ds = prepare(Dataset.range(5), batch_size=1, training=True, preprocess=lambda x: 12 // x)
    assert sorted(flat(elements(ds.ignore_errors()))) == [3, 4, 6, 12]


@pytest.mark.one_backend
def test_shards_draw_apart():
    def draws(index):
        options = {"num_shards": 2, "shard_index": index, "augment": jitter, "seed": 0}
        (batch,) = elements(prepare(Dataset.range(40), batch_size=20, training=True, **options))
        return [x // 2 for x in batch], {round(x % 1, 9) for x in batch}

    (order, noise), (other_order, other_noise) = draws(0), draws(1)
    assert order != other_order
    assert not noise & other_noise


@pytest.mark.one_backend
@pytest.mark.parametrize(
    "vary",
    [
        lambda ds: ds.map(tf.negative, num_parallel_calls=2, deterministic=False),
        lambda ds: ds.interleave(Dataset.range, 2, num_parallel_calls=2, deterministic=False),
        lambda ds: ds.filter(lambda _: tf.random.uniform([]) < 0.5),
        lambda ds: Dataset.range(1).flat_map(lambda _, inner=ds.shuffle(9): inner),  # noqa: B008
    ],
)
def test_input_whose_positions_vary_is_not_sharded(vary):
    with pytest.raises(ValueError, match="shards would overlap"):
        prepare(vary(Dataset.range(9)).prefetch(1), batch_size=2, training=True, num_shards=2)
