"""Keras's own `fit`, `evaluate` and `predict`, under whichever backend is set."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import crossfeed as cf
from benchmarks.adapters import through_keras
from crossfeed.adapters.integrations import keras_trainer
from crossfeed.adapters.iteration.host_feed import HostFeed
from tests.adapters.common import Dataset, epochs_of, flat, numbers, read_by
from tests.support import KERAS_BACKEND, trains

pytestmark = pytest.mark.filterwarnings("ignore:`shuffle=True` was passed")

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(22, 3)).astype("float32")
Y = RANDOM.integers(0, 2, 22)


def test_the_private_names_by_which_keras_is_recognised():
    assert keras.Model.compile.__module__.startswith(keras_trainer._TRAINERS)
    everywhere, under_tensorflow = keras_trainer._BUILDERS
    assert hasattr(keras.Model, everywhere)
    assert hasattr(keras.Model, under_tensorflow) or keras.config.backend() != "tensorflow"


def pairs(batch_size=8):
    return Dataset.from_tensor_slices((X, Y)).batch(batch_size)


def test_the_private_adapter_that_the_benchmarks_compare_with():
    inputs, labels = zip(*through_keras(pairs(), KERAS_BACKEND), strict=True)
    np.testing.assert_array_equal(np.concatenate(inputs), X)
    np.testing.assert_array_equal(np.concatenate(labels), Y)


def classifier(**options):
    start = keras.initializers.Constant([[1, -1], [0.5, 2], [-1, 0]])
    model = keras.Sequential(
        [keras.Input([3]), keras.layers.Dense(2, "softmax", kernel_initializer=start)]
    )
    model.compile(loss="sparse_categorical_crossentropy", optimizer="sgd", **options)
    return model


class Recorder(keras.layers.Layer):
    """Keeps the latest 96 numbers that were trained on, in a variable, so it works compiled."""

    def build(self, shape):
        self.seen = self.add_weight((96,), keras.initializers.Constant(-1), trainable=False)
        self.factor = self.add_weight((), "ones")

    def call(self, x, training=False):
        if training:
            self.seen.assign(keras.ops.concatenate([self.seen[4:], keras.ops.reshape(x, [4])]))
        return x * self.factor


def trained_on(dataset, steps_per_execution=1, **options):
    recorder = Recorder()
    model = keras.Sequential([keras.Input([]), recorder])
    model.compile("adam", "mse", steps_per_execution=steps_per_execution)
    model.fit(dataset, verbose=0, **options)
    return [int(n) for n in keras.ops.convert_to_numpy(recorder.seen) if n >= 0]


def as_pairs(dataset):
    return dataset.map(lambda n: (tf.cast(n, tf.float32),) * 2)


@pytest.fixture
def no_round_trip(monkeypatch):
    monkeypatch.setattr(HostFeed, "open", lambda *_: pytest.fail("Keras was not recognised"))


@trains
@pytest.mark.usefixtures("no_round_trip")
@pytest.mark.parametrize(
    "options",
    [{}, {"class_weight": {0: 0.2, 1: 3.0}}, {"steps_per_epoch": 1, "validation_steps": 3}],
)
def test_losses_equal_those_of_the_raw_dataset(options):
    def history(wrap):
        fit = classifier().fit
        return fit(wrap(pairs()), validation_data=wrap(pairs()), epochs=3, verbose=0, **options)

    ours, raw = history(cf.Loader), history(lambda dataset: dataset)
    assert ours.history == raw.history
    assert len(set(ours.history["val_loss"])) == 3
    assert ours.params["steps"] == options.get("steps_per_epoch", 3)


@pytest.mark.usefixtures("no_round_trip")
@pytest.mark.parametrize("backend", [None, "numpy"])
def test_evaluate_and_predict(backend):
    model, loader = classifier(), cf.Loader(pairs(), backend)
    assert model.evaluate(loader, verbose=0) == model.evaluate(pairs(), verbose=0)
    predicted = model.predict(loader.map(lambda x, y: x), verbose=0)
    np.testing.assert_array_equal(predicted, model.predict(pairs(), verbose=0))


@trains
@pytest.mark.parametrize(
    ("change", "options"),
    [
        (lambda loader: loader, {"epochs": 3}),
        (lambda loader: loader, {"epochs": 6, "steps_per_epoch": 3}),
        (lambda loader: loader, {"epochs": 3, "steps_per_execution": 2}),
        (lambda loader: loader.filter(lambda x, y: True), {"epochs": 3}),
    ],
)
def test_fit_sees_the_loaders_own_epochs_on_every_backend(tmp_path, change, options):
    loader = change(cf.Loader(as_pairs(numbers(tmp_path))))
    next(iter(loader))  # The user's free look, besides Keras's.
    *expected, following = epochs_of(numbers(tmp_path), 4)
    assert trained_on(loader, **options) == flat(expected)
    assert flat(x for x, _ in loader) == following


@trains
def test_a_callback_may_choose_the_epochs(tmp_path):
    loader = cf.Loader(as_pairs(numbers(tmp_path)))
    choose = keras.callbacks.LambdaCallback(on_epoch_begin=lambda n, _: loader.set_epoch(2 - n))
    expected = epochs_of(numbers(tmp_path), 3)[::-1]
    assert trained_on(loader, epochs=3, callbacks=[choose]) == flat(expected)


@trains
def test_looking_costs_no_turn_of_tf_datas_own_shuffle():
    def build():
        return Dataset.range(24).shuffle(24, seed=3).batch(4)

    assert trained_on(cf.Loader(as_pairs(build())), epochs=2) == flat(epochs_of(build(), 2))


def test_a_readers_error_comes_through_keras():
    def read(n):
        if n == 9:
            raise cf.DataError("a.h5 is damaged")
        return n

    dataset = read_by(read, 16).map(lambda n: (X[0], n % 2)).batch(4)
    with pytest.raises(cf.DataError, match=r"^a\.h5 is damaged$"):
        classifier().evaluate(cf.Loader(dataset), verbose=0)


def test_keras_gets_no_integer_that_it_would_cut():
    large = np.int64([[2**40 + 5]])
    model = keras.Sequential([keras.Input([1], dtype="int64"), keras.layers.Identity()])
    if model.predict(Dataset.from_tensors(large), verbose=0) == large:
        assert model.predict(cf.Loader(Dataset.from_tensors(large)), verbose=0) == large
    else:
        with pytest.raises(cf.DataError, match="batch is int64 and holds 1099511627781"):
            model.predict(cf.Loader(Dataset.from_tensors(large)), verbose=0)


def test_layers_adapt_to_a_loader():
    layer = keras.layers.Normalization()
    layer.adapt(cf.Loader(pairs()).map(lambda x, y: x))
    np.testing.assert_allclose(keras.ops.convert_to_numpy(layer.mean)[0], X.mean(0), rtol=1e-5)


@pytest.mark.parametrize("weights", [(), (RANDOM.uniform(size=22).astype("float32"),)])
def test_padded_evaluation_equals_unpadded(weights):
    dataset = Dataset.from_tensor_slices((X, Y, *weights)).batch(8)
    model = classifier(weighted_metrics=["accuracy"])
    padded = model.evaluate(cf.Loader(dataset, last_batch="pad_weighted"), verbose=0)
    assert padded == pytest.approx(model.evaluate(dataset, verbose=0), rel=1e-6)


@pytest.mark.parametrize(
    ("labels", "loss", "metric"),
    [
        (RANDOM.integers(0, 2, (6, 4)), "sparse_categorical_crossentropy", "accuracy"),
        (RANDOM.integers(0, 2, (6, 4, 4, 1)), "sparse_categorical_crossentropy", "accuracy"),
        (RANDOM.uniform(size=(6, 4, 2)).astype("float32"), "mse", "mae"),
        (RANDOM.integers(0, 2, (6, 2)).astype("float32"), "binary_crossentropy", "precision"),
    ],
)
def test_padded_evaluation_with_several_labels_for_each_sample(labels, loss, metric):
    positions = [size for size in labels.shape[1:] if size == 4]
    inputs = np.random.default_rng(1).normal(size=(6, *positions, 2)).astype("float32")
    model = keras.Sequential([keras.Input(inputs.shape[1:]), keras.layers.Softmax()])
    model.compile(loss=loss, weighted_metrics=[metric])
    dataset = Dataset.from_tensor_slices((inputs, labels)).batch(4)
    padded = model.evaluate(cf.Loader(dataset, last_batch="pad_weighted"), verbose=0)
    assert padded == pytest.approx(model.evaluate(dataset, verbose=0), rel=1e-5)


def test_unweighted_metrics_count_the_padding_and_say_so():
    model = classifier(metrics=["sparse_categorical_crossentropy"])
    with pytest.warns(cf.DataWarning, match="weighted_metrics"):
        loss, metric = model.evaluate(cf.Loader(pairs(), last_batch="pad_weighted"), verbose=0)
    assert loss == pytest.approx(model.evaluate(pairs(), verbose=0)[0])
    assert metric != pytest.approx(loss)


def test_a_mask_is_not_taken_for_labels():
    with pytest.raises(ValueError, match="pad_weighted"):
        classifier().evaluate(cf.Loader(pairs(), last_batch="pad").prefetch(1), verbose=0)


@pytest.mark.skipif(KERAS_BACKEND != "jax", reason="keras.distribution needs the JAX backend")
def test_keras_distribution_on_four_devices():
    expected = classifier(weighted_metrics=["accuracy"]).evaluate(pairs(), verbose=0)
    parallel = keras.distribution.DataParallel(devices=keras.distribution.list_devices("cpu"))
    keras.distribution.set_distribution(parallel)
    try:
        x, y = next(iter(cf.Loader(pairs())))
        assert [shard.data.shape for shard in x.addressable_shards] == [(2, 3)] * 4
        assert [shard.data.shape for shard in y.addressable_shards] == [(2,)] * 4

        model, traced = classifier(weighted_metrics=["accuracy"]), []
        step = model.test_step
        model.test_step = lambda state, data: traced.append(data[0].shape) or step(state, data)
        padded = model.evaluate(cf.Loader(pairs(6), last_batch="pad_weighted"), verbose=0)
    finally:
        keras.distribution.set_distribution(None)
    assert padded == pytest.approx(expected, rel=1e-6)
    assert traced == [(8, 3)]
