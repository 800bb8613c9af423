"""Move a reader's leaves into tensors, including those whose shape varies between samples."""

import math
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from crossfeed.loaders.core.reader import Leaf, LeafValues


def tensor_dtype(leaf: Leaf) -> tf.DType:
    return tf.string if leaf.dtype == object else tf.as_dtype(leaf.dtype)


def wire_dtypes(leaf: Leaf) -> list[tf.DType]:
    """Lists the dtypes of the arrays that `pack` makes."""
    return [tensor_dtype(leaf), tf.int64] if leaf.varies else [tensor_dtype(leaf)]


def pack(leaf: Leaf, values: LeafValues) -> list[NDArray[Any]]:
    """Packs a leaf. One that varies becomes flat values, and each sample's shape or row lengths."""
    if isinstance(values, np.ndarray):
        return [values]
    if leaf.ragged_rows:
        pieces = [row for sample in values for row in sample.flat]
        layout, width = [len(row) for row in pieces], _rows_per_sample(leaf)
    else:
        pieces = [sample.ravel() for sample in values]
        layout, width = [size for sample in values for size in sample.shape], len(leaf.shape)
    flat = np.concatenate([np.empty(0, leaf.dtype), *pieces], dtype=leaf.dtype, casting="safe")
    return [flat, np.array(layout, np.int64).reshape(len(values), width)]


def unpack_group(leaf: Leaf, tensors: list[tf.Tensor], rows: int | None) -> Any:
    """Turns packed tensors into values with one row per sample, which `unbatch` can split."""
    if not leaf.varies:
        tensors[0].set_shape((rows, *leaf.shape))
        return tensors[0]
    flat, layout = tensors
    flat.set_shape([None])
    layout.set_shape([None, _rows_per_sample(leaf) if leaf.ragged_rows else len(leaf.shape)])
    sizes = tf.reduce_sum(layout, 1) if leaf.ragged_rows else tf.reduce_prod(layout, 1)
    return tf.RaggedTensor.from_row_lengths(flat, sizes, validate=False), layout


def unpack_sample(leaf: Leaf, row: Any, pad: bool) -> Any:
    """Gives one row of `unpack_group`'s result the sample's own shape."""
    if not leaf.varies:
        return row
    flat, layout = row
    if not leaf.ragged_rows:
        return tf.ensure_shape(tf.reshape(flat, layout), leaf.shape)
    rows = tf.RaggedTensor.from_row_lengths(flat, layout, validate=False)
    for size in reversed(leaf.shape[1:-1]):
        rows = tf.RaggedTensor.from_uniform_row_length(rows, size, validate=False)
    return tf.ensure_shape(rows.to_tensor(padding(leaf)), leaf.shape) if pad else rows


def padding(leaf: Leaf) -> tf.Tensor:
    if leaf.dtype == object:
        return tf.constant(b"")
    return tf.constant(np.array(leaf.pad_value if leaf.varies else 0, leaf.dtype))


def _rows_per_sample(leaf: Leaf) -> int:
    return math.prod(size for size in leaf.shape if size is not None)
