import keras
import numpy as np
import pytest
from keras import layers

from crossfeed.steps import apply_model, cache, list_caches
from tests.loaders.steps.helpers import Dataset
from tests.support import KERAS_BACKEND, counting, joined, trains

INPUTS, KERNEL = counting(10, 3) - 20, counting(3, 2)


def backbone(activation="relu", kernel=KERNEL, dtype=None):
    dense = layers.Dense(2, activation, use_bias=False, dtype=dtype)
    model = keras.Sequential([keras.Input([3]), dense, layers.Dropout(0.5)])
    model.set_weights([kernel])
    return model


def labelled():
    return Dataset.from_tensor_slices((INPUTS, np.arange(10))).batch(4)


def test_the_model_runs_in_inference_mode_with_the_weights_that_it_had():
    model = backbone()
    ds = apply_model(labelled(), model)
    model.set_weights([KERNEL * 0])
    assert (len(ds), ds.element_spec[0].shape.as_list()) == (3, [None, 2])
    features, labels = joined(ds)
    np.testing.assert_allclose(features, np.maximum(INPUTS @ KERNEL, 0))
    assert labels.tolist() == list(range(10))


def test_a_model_that_needs_sizes_which_the_dataset_leaves_open():
    model = keras.Sequential([keras.Input([5, 3]), layers.LSTM(2, unroll=True)])
    series = INPUTS.reshape(2, 5, 3) / 20
    ds = Dataset.from_tensor_slices(INPUTS / 20).batch(5).batch(2)
    assert ds.element_spec.shape[1] is None
    expected = keras.ops.convert_to_numpy(model(series))
    np.testing.assert_allclose(joined(apply_model(ds, model)), expected, atol=1e-5)


def test_several_inputs_and_outputs():
    inputs = {name: keras.Input([3], name=name) for name in "ab"}
    model = keras.Model(inputs, [inputs["a"] + inputs["b"], inputs["a"] * 2])
    ds = Dataset.from_tensors({"x": {"a": INPUTS, "b": -INPUTS}, "id": [7]})
    result = joined(apply_model(ds, model, field="x"))
    np.testing.assert_array_equal(result["x"], [INPUTS * 0, INPUTS * 2])


def test_cached_features_are_named_after_the_architecture_and_weights(tmp_path):
    def count_after(model):
        cache(apply_model(labelled(), model), tmp_path, fill=True)
        return len(list_caches(tmp_path))

    others = backbone("tanh"), backbone(kernel=KERNEL + 1), backbone(dtype="mixed_float16")
    assert [count_after(model) for model in (backbone(), backbone(), *others)] == [1, 1, 2, 3, 4]
    with pytest.raises(ValueError, match=r"code of its own.*Pass a key"):
        count_after(backbone(lambda x: x))
    own = type("Own", (layers.Identity,), {"__module__": "keras_blocks"})
    with pytest.raises(ValueError, match="code of its own"):
        count_after(keras.Sequential([keras.Input(INPUTS.shape[1:]), own()]))


@trains
def test_features_can_be_computed_while_their_model_trains():
    model = backbone(None)
    ds = apply_model(Dataset.from_tensors((INPUTS, INPUTS)).repeat(4), model)
    model.compile("adam", "mse")
    model.fit(ds.map(lambda features, inputs: (inputs, -features)), shuffle=False, verbose=0)
    assert not np.allclose(model.get_weights()[0], KERNEL)
    np.testing.assert_allclose(joined(ds.take(1))[0], INPUTS @ KERNEL)


@pytest.mark.skipif(KERAS_BACKEND != "jax", reason="only JAX has several devices here")
@pytest.mark.parametrize("weights", [0, 1])
def test_the_model_runs_on_its_own_device_in_tf_datas_threads(weights):
    import jax

    class DeviceNumber(layers.Layer):
        def call(self, x):
            return x * 0 + getattr(jax.default_device.value, "id", 0)

    with jax.default_device(jax.devices()[2]):
        model = keras.Sequential([keras.Input([3]), *[layers.Dense(3)] * weights, DeviceNumber()])
    with jax.default_device(jax.devices()[1]):
        ds = apply_model(labelled(), model)
    assert np.unique(joined(ds)[0]).tolist() == [2 if weights else 1]


def test_unfit_input_and_unbuilt_models_are_refused():
    with pytest.raises(ValueError, match="Batch first"):
        apply_model(labelled().unbatch(), backbone())
    with pytest.raises(ValueError, match="no weights yet"):
        apply_model(labelled(), keras.Sequential([layers.Dense(2)]))
