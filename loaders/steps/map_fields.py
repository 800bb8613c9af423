"""Transform chosen fields and pass the rest through."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from crossfeed.loaders.core import fields
from crossfeed.loaders.steps.augmenting.functions import call_on_field
from crossfeed.loaders.steps.base import map_elements, step
from crossfeed.loaders.steps.image_axes import has_batch_axis


@step
def map_fields(
    ds: tf.data.Dataset,
    functions: Mapping[Any, Callable[[Any], Any]],
    *,
    shapes: Mapping[Any, Sequence[int | None]] | None = None,
) -> tf.data.Dataset:
    """Replaces each named field by its function's result. No field loses its static shape.

        ds = map_fields(ds, {"image": tf.image.rgb_to_grayscale, ("meta", "age"): tf.sqrt})

    Args:
        functions: For each field a function, or a Keras layer, which runs in inference mode. Image
            layers and `tf.image` get a channel axis for batches of grey images.
        shapes: The shapes of results that TensorFlow cannot infer, as from `numpy_function`.
            Such a result is otherwise held to the shape of its input, if it has the same dtype.
    """
    spec = ds.element_spec
    if not isinstance(functions, Mapping) or not all(map(callable, functions.values())):
        raise TypeError(f"functions must map fields to functions, got {functions!r}")
    by_path = {fields.path_of(spec, field): function for field, function in functions.items()}
    declared = {fields.path_of(spec, field): shape for field, shape in (shapes or {}).items()}
    if len(by_path) < len(functions):
        raise ValueError(f"functions names a field twice: {list(functions)!r}")
    for path in declared.keys() - by_path.keys():
        raise ValueError(f"{fields.label(path)} is in shapes, but has no function.")

    batched = has_batch_axis(ds)

    def transform(element: Any) -> Any:
        for path, function in by_path.items():
            value = fields.get(element, path)
            result = call_on_field(function, value, batched)
            if path in declared:
                result = tf.ensure_shape(result, declared[path])
            elif _has_no_rank(result) and not _has_no_rank(value):
                result = _shaped_like(result, value, path)
            element = fields.replaced(element, path, result)
        return element

    return map_elements(ds, transform)


def _has_no_rank(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and value.shape.rank is None


def _shaped_like(result: tf.Tensor, value: Any, path: fields.Path) -> tf.Tensor:
    if not isinstance(value, tf.Tensor) or value.dtype != result.dtype:
        raise ValueError(
            f"{fields.label(path)} loses its shape in its function. Give the result's shape in "
            "shapes=, with None for axes that vary."
        )
    return tf.ensure_shape(result, value.shape)
