"""What the steps that pad share: values per field, lengths and masks."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import tensorflow as tf

from crossfeed.loaders import arguments
from crossfeed.loaders.core import fields
from crossfeed.loaders.steps import base, keras_layers
from crossfeed.loaders.tfdata.raw_ops import is_dense

Report = Literal["lengths", "mask"] | None
Measure = fields.Field | Callable[..., Any]


def fillers(spec: Any, padding_values: Any) -> Any:
    """Returns each leaf's padding value, from one for all, a tuple, or a mapping of some fields."""
    given = _by_path(spec, padding_values)
    values = spec
    for path in fields.leaf_paths(spec):
        leaf = fields.get(spec, path)
        if not isinstance(leaf, tf.TensorSpec | tf.RaggedTensorSpec) or leaf.shape.rank is None:
            raise ValueError(
                f"{fields.label(path)} cannot be padded: it is {leaf}. Make it a dense or ragged "
                "tensor of known rank, for example with tf.ensure_shape."
            )
        start = max(
            (start for start in given if path[: len(start)] == start), key=len, default=None
        )
        value = None if start is None else given[start]
        # One value for a group of fields is meant for those that it can pad.
        is_text = isinstance(value, str | bytes)
        if start != path and (base.has_static_shape(leaf) or is_text != (leaf.dtype == tf.string)):
            value = None
        values = fields.replaced(values, path, _scalar(value, leaf.dtype, path))
    return values


def dense(ds: tf.data.Dataset, values: Any) -> tf.data.Dataset:
    """Pads ragged fields to dense ones. Rows sliced from a ragged tensor count as ragged too."""
    if is_dense(ds.element_spec):
        return ds

    def filled(leaf: Any, value: tf.Tensor) -> tf.Tensor:
        return leaf.to_tensor(value) if isinstance(leaf, tf.RaggedTensor) else leaf

    return base.map_elements(ds, lambda element: tf.nest.map_structure(filled, element, values))


def measurer(spec: Any, measure: Measure | None) -> Callable[[Any], tf.Tensor]:
    """Returns what measures an element: a function, or the longest first axis of a field or all."""
    if callable(measure):
        spread = type(spec) is tuple
        return lambda element: _rounded_up(
            keras_layers.call_converted(measure, *(element if spread else [element]))
        )
    path = () if measure is None else fields.path_of(spec, measure)
    leaves = tf.nest.flatten(fields.get(spec, path))
    places = [place for place, leaf in enumerate(leaves) if varies_in_length(leaf)]
    places = places or [place for place, leaf in enumerate(leaves) if leaf.shape.rank]
    if not places:
        raise ValueError(f"{fields.label(path)} holds only scalars, which have no length.")

    def longest(element: Any) -> tf.Tensor:
        tensors = tf.nest.flatten(fields.get(element, path))
        lengths = [length_of(tensors[place]) for place in places]
        return lengths[0] if len(lengths) == 1 else tf.reduce_max(lengths)

    return longest


def varies_in_length(leaf: tf.TensorSpec) -> bool:
    return bool(leaf.shape.rank) and leaf.shape[0] is None


def length_of(leaf: tf.Tensor) -> tf.Tensor:
    return tf.shape(leaf)[0] if leaf.shape.rank else tf.constant(1)


def check_report(report: Report) -> None:
    arguments.choice("report", report, (None, "lengths", "mask"))


def masks(batch: Any, lengths: Any) -> Any:
    """Returns True where a field's first axis holds data. A scalar field gets one True per row."""

    def mask(leaf: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
        if leaf.shape.rank == 1:
            return length > 0
        return tf.ensure_shape(tf.range(base.sizes(leaf)[1]) < length[:, None], leaf.shape[:2])

    return tf.nest.map_structure(mask, batch, lengths)


def grown(leaf: tf.Tensor, shape: Sequence[Any], value: tf.Tensor) -> tf.Tensor:
    """Pads a batch to `shape`, at the end of each axis after the first."""
    if leaf.shape[1:].is_fully_defined():
        return leaf
    widths = [[0, want - have] for want, have in zip(shape, base.sizes(leaf)[1:], strict=True)]
    return tf.ensure_shape(tf.pad(leaf, [[0, 0], *widths], constant_values=value), leaf.shape)


def _rounded_up(length: Any) -> tf.Tensor:
    """Rounds a length up to an int64, since cutting 2.5 to 2 would let it pass a limit of 2."""
    length = tf.convert_to_tensor(length)
    return tf.cast(tf.math.ceil(length) if length.dtype.is_floating else length, tf.int64)


def _by_path(spec: Any, values: Any, start: fields.Path = ()) -> dict[fields.Path, Any]:
    if isinstance(values, tuple | list):
        if not isinstance(spec, tuple) or len(spec) != len(values):
            raise ValueError(f"padding_values {values!r} does not match the elements, {spec}")
        values = dict(enumerate(values))
    if not isinstance(values, Mapping):
        return {start: values}
    found = {}
    for field, value in values.items():
        path = fields.path_of(spec, field)
        found.update(_by_path(fields.get(spec, path), value, start + path))
    return found


def _scalar(value: Any, dtype: tf.DType, path: fields.Path) -> tf.Tensor:
    if value is None:
        return tf.zeros([], dtype)
    given = np.asarray(value)
    if dtype == tf.string:
        if given.ndim == 0 and given.dtype.kind in "SUO":
            return tf.constant(given.item())
    elif given.ndim == 0 and given.dtype.kind not in "SUO":
        with np.errstate(invalid="ignore", over="ignore"):
            cast = given.astype(dtype.as_numpy_dtype)
        may_round = dtype.is_floating or dtype.is_complex
        if (may_round and np.isfinite(cast) == np.isfinite(given)) or cast == given:
            return tf.constant(cast)
    raise ValueError(f"{fields.label(path)} is {dtype.name}, and cannot be padded with {value!r}.")
