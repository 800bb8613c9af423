"""Takes a dataset's elements out of TensorFlow, as host arrays that a consumer may write to."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from crossfeed.adapters.backends.structure import Structure
from crossfeed.adapters.iteration.cursor import Cursor
from crossfeed.adapters.iteration.host_feed import Arrays
from crossfeed.adapters.iteration.interruptible import InterruptibleCursor
from crossfeed.adapters.iteration.pass_record import PassRecord
from crossfeed.loaders.core.buffers import BufferPool
from crossfeed.loaders.tfdata.analysis import ownership
from crossfeed.loaders.tfdata.analysis.ownership import Owner
from crossfeed.loaders.tfdata.cancellation import Cancellable
from crossfeed.loaders.tfdata.epoch_variable import find_epoch_variables, plain_function


class DatasetArrays:
    """Opens passes through tf.data. With `writable`, it copies what the pipeline still holds."""

    def __init__(
        self, dataset: tf.data.Dataset, structure: Structure, writable: bool, prefetch: int
    ) -> None:
        dataset, slots = ownership.detached(dataset), structure.slots()
        self._variables = find_epoch_variables(dataset)
        of_leaf = ownership.owners(dataset) if writable else None
        owners = [of_leaf[slot.leaf] if of_leaf else Owner.CONSUMER for slot in slots]
        self._pools = [BufferPool(prefetch + 2) if o is Owner.PIPELINE else None for o in owners]

        @plain_function
        def flatten(*element: Any) -> tuple[tf.Tensor, ...]:
            pairs = zip(_components(element), owners, strict=True)
            return tuple(ownership.unshared(t) if o is Owner.UNKNOWN else t for t, o in pairs)

        as_it_is = structure.is_dense and Owner.UNKNOWN not in owners
        self._dataset = Cancellable(dataset if as_it_is else dataset.map(flatten))

    def open(self, record: PassRecord) -> Arrays:
        cursor = InterruptibleCursor(self._dataset, self._variables, record)
        return Arrays(_batches(cursor, self._pools), cursor=cursor)


def _components(element: Any) -> Iterator[tf.Tensor]:
    for leaf in tf.nest.flatten(element):
        if isinstance(leaf, tf.RaggedTensor):
            yield from (leaf.flat_values, *reversed(leaf.nested_row_splits))
        elif isinstance(leaf, tf.SparseTensor):
            yield from (leaf.indices, leaf.values, leaf.dense_shape)
        elif leaf is not None:
            yield leaf


def _batches(cursor: Cursor, pools: list[BufferPool | None]) -> Iterator[list[Any]]:
    try:
        while True:
            try:
                tensors = cursor.next_tensors()
            except StopIteration:
                return
            yield list(map(_on_host, tensors, pools))
    finally:
        cursor.close()


def _on_host(tensor: tf.Tensor, pool: BufferPool | None) -> Any:
    if tensor.dtype is tf.string:
        return tensor.numpy()
    array = ownership.host_array(tensor)
    return ownership.copied(array, pool) if pool else array
