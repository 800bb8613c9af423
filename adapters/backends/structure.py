"""Flatten a dataset's elements to dense tensors, and build batches from such arrays again."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import optree
import tensorflow as tf

from crossfeed.adapters.backends.placement import Slot
from crossfeed.loaders.core.containers import Ragged, Sparse
from crossfeed.loaders.tfdata.raw_ops import is_dense

_NONE_SPEC = type(tf.type_spec_from_value(None))


def leaf_names(spec: Any) -> list[str]:
    """A name for each leaf in `tf.nest` order, such as `batch[0]['image']`."""
    count = len(tf.nest.flatten(spec))
    names = [f"leaf {index}" for index in range(count)]
    accessors, indices, _ = optree.tree_flatten_with_accessor(_numbered(spec))
    for accessor, index in zip(accessors, indices, strict=True):
        if isinstance(index, int):
            names[index] = accessor.codify("batch")
    return names


def spread(spec: Any, name: str, value: Any) -> list[Any]:
    """One entry per leaf, from a single value or from a tree that matches the top of `spec`."""
    count = len(tf.nest.flatten(spec))
    if not tf.nest.is_nested(value):
        return [value] * count
    try:
        full = optree.tree_broadcast_prefix(value, _numbered(spec), none_is_leaf=True)
        tf.nest.assert_same_structure(full, spec, check_types=False)
    except ValueError:
        shape = tf.nest.map_structure(lambda _: "*", spec)
        raise ValueError(f"{name} must be shaped like a batch, {shape}; got {value!r}") from None
    return list(tf.nest.flatten(full))


def _numbered(spec: Any) -> Any:
    return tf.nest.pack_sequence_as(spec, list(range(len(tf.nest.flatten(spec)))))


class Structure:
    """How the elements of one dataset map to a flat list of dense tensors."""

    def __init__(self, spec: Any) -> None:
        self._leaves = tf.nest.flatten(spec)
        self.is_dense = is_dense(self._leaves)
        self._pack = _packer(spec)
        self._spec = spec

    def slots(self) -> list[Slot]:
        slots = []
        names = leaf_names(self._spec)
        for index, (leaf, name) in enumerate(zip(self._leaves, names, strict=True)):
            dense = isinstance(leaf, tf.TensorSpec)
            for dtype in _component_dtypes(leaf, name):
                slots.append(Slot(name, np.dtype(dtype.as_numpy_dtype), index, not dense))
        return slots

    def components(self, element: Any) -> tuple[tf.Tensor, ...]:
        """The dense tensors of an element, in the order of `slots`."""
        flat: list[tf.Tensor] = []
        for leaf in tf.nest.flatten(element):
            if isinstance(leaf, tf.RaggedTensor):
                flat += [leaf.flat_values, *reversed(leaf.nested_row_splits)]
            elif isinstance(leaf, tf.SparseTensor):
                flat += [leaf.indices, leaf.values, leaf.dense_shape]
            elif leaf is not None:
                flat.append(leaf)
        return tuple(flat)

    def build(self, arrays: Sequence[Any]) -> Any:
        """A batch from one array per slot."""
        if self.is_dense:
            return self._pack(arrays)
        remaining = iter(arrays)
        return self._pack([_build_leaf(leaf, remaining) for leaf in self._leaves])


def _component_dtypes(leaf: Any, name: str) -> list[tf.DType]:
    if isinstance(leaf, tf.TensorSpec) and leaf.dtype not in (tf.variant, tf.resource):
        return [leaf.dtype]
    if isinstance(leaf, tf.RaggedTensorSpec):
        return [leaf.dtype, *[leaf.row_splits_dtype] * leaf.ragged_rank]
    if isinstance(leaf, tf.SparseTensorSpec):
        return [tf.int64, leaf.dtype, tf.int64]
    if isinstance(leaf, _NONE_SPEC):
        return []
    raise TypeError(
        f"{name} is a {type(leaf).__name__}, which only TensorFlow can hold. Turn it into tensors "
        "first (after `window`, use `flat_map` and `batch`)."
    )


def _build_leaf(leaf: Any, arrays: Iterator[Any]) -> Any:
    if isinstance(leaf, _NONE_SPEC):
        return None
    if isinstance(leaf, tf.SparseTensorSpec):
        return Sparse(next(arrays), next(arrays), next(arrays))
    built = next(arrays)
    for _ in range(leaf.ragged_rank if isinstance(leaf, tf.RaggedTensorSpec) else 0):
        built = Ragged(built, next(arrays))
    return built


def _packer(spec: Any) -> Callable[[Sequence[Any]], Any]:
    """`tf.nest.pack_sequence_as`, several times faster wherever optree knows the containers."""
    indices, tree = optree.tree_flatten(_numbered(spec))
    if all(isinstance(index, int) for index in indices):
        return lambda leaves: tree.unflatten([leaves[index] for index in indices])
    return lambda leaves: tf.nest.pack_sequence_as(spec, list(leaves))
