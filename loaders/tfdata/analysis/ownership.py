"""Make sure that a consumer may write to a batch, copying only when it must.

Tensors from `cache`, `from_tensors` or a captured constant are served again, so writing to them
would alter later batches.
"""

import enum
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from crossfeed.loaders.core.buffers import BufferPool
from crossfeed.loaders.tfdata import annotations, lineage
from crossfeed.loaders.tfdata.analysis.operations import Property, has
from crossfeed.loaders.tfdata.epoch_variable import plain_function
from crossfeed.loaders.tfdata.raw_ops import is_dense


class Owner(enum.Enum):
    """Says who holds the memory of a leaf."""

    CONSUMER = enum.auto()
    PIPELINE = enum.auto()
    UNKNOWN = enum.auto()


_POOLED_BYTES = 2**17  # From about here on, malloc maps new pages for each array.


def owners(dataset: tf.data.Dataset) -> list[Owner]:
    """Returns the owner of each leaf's memory, as far as the pipeline tells."""
    leaves = tf.nest.flatten(dataset.element_spec)
    operation = lineage.operation(dataset)
    if is_dense(leaves):
        if (
            lineage.plan_of(dataset)
            or has(dataset, Property.BATCHES)
            or lineage.annotation(dataset, annotations.FreshBuffers) is not None
        ):
            return [Owner.CONSUMER] * len(leaves)
        if has(dataset, Property.SERVES_AGAIN):
            return [Owner.PIPELINE] * len(leaves)
        if has(dataset, Property.HANDS_ON):
            return [owner for source in lineage.inputs(dataset) for owner in owners(source)]
        if operation == "Concatenate":
            pairs = zip(*map(owners, lineage.inputs(dataset)), strict=True)
            return [first if first is second else Owner.UNKNOWN for first, second in pairs]
        if operation == "Map":
            return _owners_after_map(dataset)
    return [Owner.UNKNOWN] * len(leaves)


def _owners_after_map(dataset: tf.data.Dataset) -> list[Owner]:
    """Returns the owners after a `map`. A leaf that the function only hands on keeps its owner."""
    (source,), (function,) = lineage.inputs(dataset), lineage.functions(dataset)
    graph = function.graph
    given = {}
    # A stateful operation could keep the leaf.
    if not any(op.op_def.is_stateful and op.type != "Assert" for op in graph.get_operations()):
        # The element's tensors come first, and then whatever the function has captured.
        given = {
            tensor.name: owner for tensor, owner in zip(graph.inputs, owners(source), strict=False)
        }
    found = []
    for tensor in graph.outputs:
        while has(tensor.op.type, Property.VIEW):
            tensor = tensor.op.inputs[0]
        found.append(given.pop(tensor.name, Owner.UNKNOWN))  # A second use needs a copy.
    return found


def detached(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Makes a dataset safe to read ahead, even if a generator fills one buffer again and again.

    TensorFlow copies an array that Python gives it only if the array is not aligned.
    """
    maps = (n for n in lineage.ancestors(dataset) if has(n, Property.RETURNS_RESULTS))
    graphs = (function.graph for node in maps for function in lineage.functions(node))
    if not any(
        has(op.type, Property.USERS_PYTHON) for graph in graphs for op in graph.get_operations()
    ):
        return dataset
    spec = dataset.element_spec
    lent = [
        owner is Owner.UNKNOWN and isinstance(leaf, tf.TensorSpec) and leaf.dtype != tf.variant
        for leaf, owner in zip(tf.nest.flatten(spec), owners(dataset), strict=True)
    ]

    @plain_function
    def detach(*element: Any) -> Any:
        pairs = zip(tf.nest.flatten(element), lent, strict=True)
        return tf.nest.pack_sequence_as(spec, [unshared(t) if copy else t for t, copy in pairs])

    return dataset.map(detach, synchronous=True) if any(lent) else dataset


def unshared(tensor: tf.Tensor) -> tf.Tensor:
    """Copies a tensor in the graph, unless nothing else holds its buffer."""
    return tensor if tensor.dtype == tf.string else tf.raw_ops.Snapshot(input=tensor)


def copied(array: NDArray[Any], pool: BufferPool) -> NDArray[Any]:
    if array.nbytes < _POOLED_BYTES:
        return array.copy()
    copy = pool.empty(array.shape, array.dtype)
    np.copyto(copy, array)
    return copy


def host_array(tensor: tf.Tensor) -> NDArray[Any]:
    """Returns a writable array over an eager tensor's memory. `np.asarray`'s is read-only."""
    try:
        view = np.asarray(tensor)
    except ValueError:  # TensorFlow cannot view a bfloat16 or float8 scalar.
        return np.array(tensor.numpy())
    return np.asarray(_Writable(view)).view(view.dtype)


class _Writable:
    def __init__(self, view: NDArray[Any]) -> None:
        interface = view.__array_interface__
        self.__array_interface__ = {
            "version": 3,
            "shape": view.shape,
            "typestr": f"|V{view.itemsize}",
            "data": (interface["data"][0], False),
        }
        self._view = view
