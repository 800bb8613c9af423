import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import crossfeed as cf
from crossfeed.steps import augment
from tests.loaders.steps.helpers import Dataset, elements, epochs, with_threads
from tests.support import assert_same, batches, counting, joined, write_h5

ZEROS = np.zeros(40, "float32")


def noisy(x):
    return x + tf.random.uniform([])


def seeded(x, seed):
    return x + tf.random.stateless_normal([], seed)


def branching(x):
    if tf.random.uniform([]) < 0.5:
        x += tf.random.normal([])
    else:
        x -= tf.function(noisy)(x) + tf.cast(tf.random.uniform([], 0, 9, tf.int32), tf.float32)
    return x


@pytest.mark.parametrize("function", [noisy, seeded, branching])
def test_draws_follow_the_seed_and_epoch_and_nothing_else(function):
    def run(seed, threads):
        ds = augment(Dataset.from_tensor_slices(ZEROS), function, seed=seed)
        assert len(ds) == 40
        return epochs(with_threads(ds, threads))

    first, second = run(0, 1)
    assert len({*first, *second}) == 80
    tf.random.set_seed(5)
    try:
        assert run(0, 8) == [first, second]
    finally:
        tf.random.set_seed(None)
    assert not {*first} & {*run(1, 1)[0]}


def test_bare_passes_repeats_steps_and_shards_all_draw_apart(tmp_path):
    once = augment(Dataset.from_tensor_slices(ZEROS), noisy, seed=0)
    assert len({*elements(once), *elements(once.repeat(2))}) == 120
    first, second = epochs(augment(once, lambda x: x - tf.random.uniform([]), seed=0))
    assert 0 not in first + second
    path = write_h5(tmp_path / "a.h5", {"x": ZEROS})
    shards = [cf.load_hdf5(path, "x", num_shards=2, shard_index=index) for index in range(2)]
    assert len({x for shard in shards for x in elements(augment(shard, noisy, seed=0))}) == 40


def test_set_epoch_brings_back_that_epochs_draws():
    loader = augment(cf.Loader(Dataset.from_tensor_slices(ZEROS), "numpy"), noisy)
    passes = [elements(loader) for _ in range(3)]
    loader.set_epoch(2)
    assert elements(loader) == passes[2] != passes[1]


def test_each_function_has_its_own_chance():
    ds = Dataset.from_tensor_slices(np.zeros(4000, "int32"))
    functions = [lambda x: x + 1, lambda x: x + 2]
    counts = np.bincount(joined(augment(ds, functions, probability=0.25, seed=0).batch(1000)))
    np.testing.assert_allclose(counts / 4000, np.array([9, 3, 3, 1]) / 16, atol=0.03)
    assert set(elements(augment(ds.take(50), functions, probability=0))) == {0}


@pytest.mark.parametrize("function", [noisy, branching])
def test_a_random_function_can_be_left_to_chance(function):
    ds = augment(Dataset.from_tensor_slices(ZEROS), function, probability=0.5, seed=0)
    changed = [x for x in elements(ds) if x]
    assert 10 < len(changed) == len(set(changed)) < 30


def test_a_bare_tensor_replaces_the_image_and_keeps_the_label():
    ds = Dataset.from_tensors(([1, 2], 7))
    assert elements(augment(ds, lambda image: -image)) == [([-1, -2], 7)]
    assert elements(augment(ds, lambda image, label: (image, -label))) == [([1, 2], -7)]
    with pytest.raises(ValueError, match="must return as many"):
        augment(ds, lambda image, label: image)
    with pytest.raises(ValueError, match="must return the structure"):
        augment(Dataset.from_tensors({"a": 1, "b": 2}), lambda element: element["a"])


def test_a_random_function_can_use_tables_and_variables():
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([0], [10.0]), -1.0)
    scale = tf.Variable(2.0)
    ds = augment(Dataset.from_tensors(0).repeat(9), lambda x: noisy(table.lookup(x) * scale))
    assert {int(x) for x in elements(ds)} == {20}


@pytest.mark.parametrize(
    "function",
    [
        lambda image: tf.image.random_crop(image, [4, 4, 3]),
        lambda image: tf.image.random_flip_left_right(image),
        lambda image: tf.image.random_brightness(image, 0.5),
        lambda image: image + tf.random.truncated_normal([]),
        lambda image: tf.random.categorical(image[0] * 0, 3),
        lambda image: tf.image.sample_distorted_bounding_box(tf.shape(image), [[[0, 0, 1, 1]]])[0],
    ],
)
def test_tensorflows_random_operations_are_keyed(function):
    ds = Dataset.from_tensors(counting(8, 8, 3)).repeat(20)
    first, second = epochs(augment(ds, function, seed=0))
    assert first != second
    assert epochs(augment(ds, function, seed=0), 1) == [first]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (tf.random.shuffle, "RandomShuffle"),
        (lambda x: tf.map_fn(noisy, x), "inside a loop"),
    ],
)
def test_draws_that_cannot_be_keyed_are_refused(function, message):
    with pytest.raises(ValueError, match=f"{message}.*stateless"):
        augment(Dataset.from_tensors(ZEROS), function)


def test_a_change_of_shape_cannot_be_left_to_chance():
    with pytest.raises(ValueError, match="probability=1"):
        augment(Dataset.from_tensors(ZEROS), lambda x: x[1:], probability=0.5)


@pytest.mark.parametrize("wrap", [list, keras.Sequential], ids=["list", "Sequential"])
def test_keras_layers_run_in_training_mode_with_keyed_draws(wrap):
    image = counting(4, 4, 1, dtype="uint8")
    ds = Dataset.from_tensors((image, 3)).repeat(48).batch(8)

    def run(threads):
        stack = wrap([layers.RandomFlip("horizontal", seed=4), layers.RandomFlip("vertical")])
        return epochs(with_threads(augment(ds, stack), threads))

    first, second = run(1)
    assert first != second
    assert run(4) == [first, second]
    assert {row[0][0][0] for images, _ in first for row in images} == {0, 3, 12, 15}
    assert {label for _, labels in first for label in labels} == {3}


def test_a_layers_draws_are_the_same_under_every_keras_backend():
    ds = Dataset.from_tensors(counting(1, 2, 1)).repeat(24)
    flips = joined(augment(ds, layers.RandomFlip("horizontal"), seed=0).batch(24))
    assert "".join(str(int(x)) for x in flips[:, 0, 0, 0]) == "111000000000100001010010"


def test_a_layer_that_is_skipped_gives_the_same_dtype():
    ds = Dataset.from_tensors(np.uint8([[[4]]])).repeat(30)
    result = joined(augment(ds, layers.Rescaling(0.5), probability=0.5, seed=0))
    assert (result.dtype, set(result.flat)) == ("float32", {2, 4})


@pytest.mark.parametrize(
    "function",
    [
        lambda: [layers.RandomFlip(), layers.RandomTranslation(0.4, 0.4, interpolation="nearest")],
        lambda: layers.RandomRotation(0.4, interpolation="nearest"),
        lambda: lambda x: tf.image.random_flip_up_down(x),
    ],
)
def test_an_image_and_its_mask_share_one_draw(function):
    mask = counting(6, 6, 1, dtype="int32")
    ds = Dataset.from_tensors({"image": mask.astype("float32"), "mask": mask}).repeat(16).batch(8)
    result = joined(augment(ds, function(), fields="image", mask="mask", seed=0))
    assert_same(result["mask"], result["image"].astype("int32"))
    assert len(np.unique(result["mask"], axis=0)) > 1


def test_a_mask_keeps_its_classes_and_ignores_colour():
    mask = (counting(6, 6, dtype="int64") % 2) * 9
    ds = Dataset.from_tensors((counting(6, 6, 3), mask)).repeat(4)
    stack = [layers.RandomRotation(0.3), layers.Rescaling(0.5), layers.RandomBrightness(0.9)]
    for _, moved in batches(augment(ds, stack, mask=1, seed=0)):
        assert (moved.dtype, moved.shape, set(moved.flat)) == ("int64", (6, 6), {0, 9})


class Noise(layers.Layer):
    def __call__(self, x, training=False):
        return noisy(x)


def around(layer, wrap=lambda function: function):
    return wrap(lambda x: layer(x, training=True))


@pytest.mark.parametrize(
    "function",
    [
        lambda: around(layers.RandomBrightness(0.4)),
        lambda: around(layers.RandomBrightness(0.4), tf.function),
        lambda: keras.Sequential([layers.Rescaling(2), Noise()]),
    ],
)
def test_layers_inside_functions_and_functions_inside_layers_are_keyed(function):
    ds = Dataset.from_tensors(np.full((1, 1, 1), 128, "float32")).repeat(8)
    first, second = epochs(augment(ds, function(), seed=0))
    assert len(np.unique([first, second])) == 16
    assert epochs(augment(ds, function(), seed=0), 1) == [first]


def test_hidden_state_and_unmixed_labels_are_refused():
    ds, count = Dataset.from_tensors((counting(2, 2, 2, 1), [0.0, 1.0])), tf.Variable(0.0)
    with pytest.raises(ValueError, match="writes to a variable"):
        augment(ds, lambda x: x + count.assign_add(1.0))
    with pytest.raises(ValueError, match=r"not their labels.*steps\.mix"):
        augment(ds, layers.MixUp())
