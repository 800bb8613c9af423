"""Run a Keras model of any backend inside a tf.data pipeline."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from crossfeed.loaders.core import fields
from crossfeed.loaders.core.fingerprint import Unknown
from crossfeed.loaders.steps import base
from crossfeed.loaders.tfdata import annotations, lineage
from crossfeed.loaders.tfdata.python_call import call_python


@base.step
def apply_model(
    ds: tf.data.Dataset, model: keras.Model, *, field: fields.Field | None = None
) -> tf.data.Dataset:
    """Replaces a field of each batch by the model's output in inference mode.

    The weights are copied now, so training the model later changes nothing. The model runs on its
    own backend, and on the device that holds its weights now: from Python, or if it can, in the
    graph under TensorFlow on a CPU. So move it to the rank's GPU before you build the step. A cache
    of the result is named after the architecture and the weights, and a model with code of your own
    needs a `key`.

        features = cache(apply_model(batches, backbone), "~/caches")

    Args:
        field: The model's input. By default the element, or the first part of a tuple.
    """
    if not isinstance(model, keras.layers.Layer):
        raise TypeError(f"model must be a Keras model or layer, got {model!r}")
    if not model.built:
        raise ValueError(f"The model {model.name!r} has no weights yet. Build or load it first.")
    (path,) = fields.chosen_paths(ds.element_spec, None if field is None else [field])
    inputs = fields.get(ds.element_spec, path)
    outputs = _output_spec(model, inputs, path)
    leaves = tf.nest.flatten(outputs)
    groups = model.trainable_variables, model.non_trainable_variables
    device = _device_of(model)
    with _on_device(device):
        copies = {
            id(each): keras.ops.convert_to_tensor(np.array(each.numpy()), each.dtype)
            for each in itertools.chain(*groups)
        }
    weights = [[copies[id(each)] for each in group] for group in groups]
    learnt = [copies[id(each)] for each in model.weights]  # Without the state of random layers.
    infer = _compiled(lambda weights, x: model.stateless_call(*weights, x, training=False)[0])
    in_graph = _runs_in_graph(infer, weights, inputs)

    def run(*arrays: Any) -> list[Any]:
        with _on_device(device):  # tf.data's threads know nothing of the device that a rank chose.
            # Copies, since torch would share the memory of a batch that may be cached.
            tensors = [keras.ops.convert_to_tensor(np.array(array)) for array in arrays]
            results = tf.nest.flatten(infer(weights, tf.nest.pack_sequence_as(inputs, tensors)))
        return [
            np.asarray(keras.ops.convert_to_numpy(result), leaf.dtype.as_numpy_dtype)
            for result, leaf in zip(results, leaves, strict=True)
        ]

    def transform(element: Any) -> Any:
        given = fields.get(element, path)
        if in_graph:
            pairs = zip(tf.nest.flatten(infer(weights, given)), leaves, strict=True)
            results = [tf.cast(result, leaf.dtype) for result, leaf in pairs]
        else:
            results = call_python(run, tf.nest.flatten(given), [leaf.dtype for leaf in leaves])
        shaped = [tf.ensure_shape(r, leaf.shape) for r, leaf in zip(results, leaves, strict=True)]
        return fields.replaced(element, path, tf.nest.pack_sequence_as(outputs, shaped))

    if in_graph:
        result = base.map_elements(ds, transform)
    else:  # A TensorFlow model needs the threads that this call would otherwise block.
        whole = base.on_element(ds.element_spec, transform)
        result = ds.map(whole, num_parallel_calls=1, use_unbounded_threadpool=True)
    architecture = _architecture(model)

    def describe() -> object:
        arrays = [keras.ops.convert_to_numpy(each) for each in learnt]
        return "apply_model", keras.__version__, path, architecture, arrays

    return lineage.annotate(result, annotations.StepIdentity(ds, describe))


def _device_of(model: keras.Model) -> Any:
    """Returns the device of the first weight, or else this thread's. None leaves it to Keras."""
    backend = keras.config.backend()
    if backend == "tensorflow":  # A step is built in a scope of the CPU, which says nothing.
        return model.weights[0].value.device if model.weights else None
    if backend == "numpy":
        return None
    value = model.weights[0].value if model.weights else keras.ops.zeros(())
    if backend == "torch":
        return value.device
    return min(value.sharding.addressable_devices, key=lambda device: device.id)


@contextlib.contextmanager
def _on_device(device: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if device is not None and keras.config.backend() == "torch":
            import torch

            if device.type == "cuda":  # For layers that say just "cuda".
                stack.enter_context(torch.cuda.device(device))
            device = str(device)
        if device is not None:
            stack.enter_context(keras.device(device))
        yield


def _runs_in_graph(infer: Any, weights: Any, inputs: Any) -> bool:
    """Says whether the model can run in tf.data: on the CPU, knowing only static sizes."""
    if keras.config.backend() != "tensorflow" or tf.config.get_visible_devices("GPU"):
        return False
    try:
        infer.get_concrete_function(weights, inputs)
    except Exception:  # It may need every size. Any other fault shows again at the first batch.
        return False
    return True


def _output_spec(model: keras.Model, inputs: Any, path: fields.Path) -> Any:
    leaves = tf.nest.flatten(inputs)
    if not all(isinstance(leaf, tf.TensorSpec) and leaf.shape.rank for leaf in leaves):
        raise ValueError(f"{fields.label(path)} must be batches of known rank, but is {inputs}.")
    symbols = [keras.KerasTensor(tuple(leaf.shape), leaf.dtype.name) for leaf in leaves]
    try:
        expected = getattr(model, "inputs", [])  # Keras checks the rank only when it computes.
        if expected and sorted(x.ndim for x in expected) != sorted(x.ndim for x in symbols):
            raise ValueError(f"It takes {[x.shape for x in expected]}.")
        results = model.compute_output_spec(tf.nest.pack_sequence_as(inputs, symbols))
    except ValueError as error:
        raise ValueError(
            f"{fields.label(path)} is {inputs}, which the model {model.name!r} does not take. "
            f"Batch first, or choose its input with field=. {error}"
        ) from error
    return tf.nest.map_structure(lambda leaf: tf.TensorSpec(leaf.shape, leaf.dtype), results)


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    wrap: Callable[..., Callable[..., Any]]
    backend = keras.config.backend()
    if backend == "jax":
        import jax

        wrap = jax.jit
    elif backend == "torch":
        import torch

        wrap = torch.no_grad()
    elif backend == "tensorflow":
        wrap = functools.partial(tf.function, reduce_retracing=True)
    else:
        return function
    return wrap(function)


def _architecture(model: keras.Model) -> object:
    """Returns the model's configuration, without the names that Keras numbers as it goes."""
    own_code = Unknown(f"runs the model {model.name!r}, which holds code of its own")
    try:
        config = keras.saving.serialize_keras_object(model)
    except (NotImplementedError, TypeError, ValueError):
        return own_code
    names: dict[str, int] = {}

    def plain(value: Any, key: object = None) -> Any:
        if isinstance(value, dict):
            module = value.get("module", "keras")
            package = str(module).partition(".")[0]
            foreign = package != "keras" or value.get("class_name") == "__lambda__"
            if "class_name" in value and foreign:
                return own_code
            if str(key).endswith("activation") and "class_name" not in value:
                return own_code  # A lambda, as Keras before 3.16 stores it.
            if "DTypePolicy" in str(value.get("class_name")):  # Its name is its meaning.
                return value["config"]
            left_out = ("shared_object_id", "compile_config", "build_config")
            return {k: plain(item, k) for k, item in value.items() if k not in left_out}
        if isinstance(value, list | tuple):
            # A reference to a layer's output is its name and two numbers.
            refers = [type(item) for item in value] == [str, int, int]
            return [plain(item, "name" if refers else None) for item in value]
        if key == "name" and isinstance(value, str):
            return names.setdefault(value, len(names))
        return value

    return plain(config)
