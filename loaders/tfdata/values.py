"""Translates single leaves, and their specs, between TensorFlow and NumPy."""

from typing import Any

import numpy as np
import tensorflow as tf

from crossfeed.loaders.core.collate import ArraySpec
from crossfeed.loaders.core.containers import Ragged, Sparse


def array_spec(spec: Any) -> ArraySpec:
    """Describes a dense, ragged or sparse tensor's spec. An unknown rank counts as 0."""
    shape = tuple(spec.shape.as_list()) if spec.shape.rank else ()
    dtype, sparse = np.dtype(spec.dtype.as_numpy_dtype), isinstance(spec, tf.SparseTensorSpec)
    return ArraySpec(shape, dtype, getattr(spec, "ragged_rank", 0), sparse)


def to_host(tensor: Any) -> Any:
    """Copies a tensor into an array, a `Ragged` or a `Sparse`. A single string is `bytes`."""
    if isinstance(tensor, tf.RaggedTensor):
        return Ragged(to_host(tensor.values), tensor.row_splits.numpy())
    if isinstance(tensor, tf.SparseTensor):
        return Sparse(tensor.indices.numpy(), tensor.values.numpy(), tensor.dense_shape.numpy())
    value = tensor.numpy()
    return value if isinstance(value, bytes) else np.asarray(value)


def to_tensor(leaf: Any, spec: ArraySpec, axis: int = 1) -> Any:
    """Builds a leaf whose numbers are tensors already, and whose strings are still `bytes`."""
    if isinstance(leaf, Ragged):
        values, rows = to_tensor(leaf.values, spec, axis + 1), len(leaf.row_splits) - 1
        if (size := spec.shape[axis]) is not None:
            return tf.RaggedTensor.from_uniform_row_length(values, size, rows, validate=False)
        return tf.RaggedTensor.from_row_splits(values, leaf.row_splits, validate=False)
    if isinstance(leaf, Sparse):
        return tf.SparseTensor(*(to_tensor(part, spec) for part in leaf))
    return leaf if tf.is_tensor(leaf) else tf.constant(leaf, tf.string)
