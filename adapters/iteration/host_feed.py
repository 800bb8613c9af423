"""Passes that leave TensorFlow: flatten, make safe to write, convert, and run ahead."""

from collections.abc import Generator, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from crossfeed.adapters.backends.placement import Converter, Placement
from crossfeed.adapters.backends.structure import Structure
from crossfeed.adapters.iteration.cursor import Cursor
from crossfeed.adapters.iteration.epochs import PassRecord
from crossfeed.loaders.core.buffers import BufferPool
from crossfeed.loaders.core.parallel import prefetched
from crossfeed.loaders.tfdata.analysis import ownership
from crossfeed.loaders.tfdata.analysis.ownership import Owner
from crossfeed.loaders.tfdata.epoch_variable import find_epoch_variables, plain_function


class HostFeed:
    """Opens passes that yield JAX, torch or NumPy batches."""

    def __init__(self, dataset: tf.data.Dataset, placement: Placement, prefetch: int) -> None:
        dataset = ownership.detached(dataset)
        self._placement = placement
        self._prefetch = prefetch
        self._roots = find_epoch_variables(dataset)
        self._single_batch = int(dataset.cardinality()) == 1
        self._structure = structure = Structure(dataset.element_spec)
        self._slots = structure.slots()
        of_leaf = ownership.owners(dataset) if placement.writable else None
        owners = [of_leaf[slot.leaf] if of_leaf else Owner.CONSUMER for slot in self._slots]
        self._pools = [BufferPool(prefetch + 2) if o is Owner.PIPELINE else None for o in owners]

        @plain_function
        def flatten(*element: Any) -> tuple[tf.Tensor, ...]:
            pairs = zip(structure.components(element), owners, strict=True)
            return tuple(ownership.unshared(t) if o is Owner.UNKNOWN else t for t, o in pairs)

        as_it_is = structure.is_dense and Owner.UNKNOWN not in owners
        self._dataset = dataset if as_it_is else dataset.map(flatten)

    def open(self, record: PassRecord) -> "_HostStream":
        numeric = [slot for slot in self._slots if slot.dtype != object]
        converter = self._placement.converter(numeric, self._single_batch)
        is_text = [slot.dtype == np.dtype(object) for slot in self._slots]
        cursor = Cursor(self._dataset, self._roots, record)
        staged = _stage(cursor, converter, is_text, self._pools)
        return _HostStream(staged, self._prefetch, converter, self._structure)


def _stage(
    cursor: Cursor, converter: Converter, is_text: list[bool], pools: list[BufferPool | None]
) -> Generator[tuple[Any, dict[int, Any]], None, None]:
    """For each element: its numeric arrays on their way to the device, and its strings by slot."""
    try:
        while True:
            try:
                tensors = cursor.next_tensors()
            except StopIteration:
                return
            arrays, texts = [], {}
            for slot, tensor in enumerate(tensors):
                if is_text[slot]:
                    texts[slot] = tensor.numpy()
                elif pool := pools[slot]:
                    arrays.append(ownership.copied(ownership.host_array(tensor), pool))
                else:
                    arrays.append(ownership.host_array(tensor))
            yield converter.stage(arrays), texts
    finally:
        cursor.close()


class _HostStream:
    def __init__(
        self,
        staged: Generator[Any, None, None],
        prefetch: int,
        converter: Converter,
        structure: Structure,
    ) -> None:
        self._prefetcher = prefetched(staged, prefetch) if prefetch else None
        self._staged: Iterator[Any] = self._prefetcher or staged
        self._converter = converter
        self._structure = structure

    def next_batch(self) -> Any:
        staged, texts = next(self._staged)
        arrays = list(self._converter.deliver(staged))
        for slot, text in texts.items():
            arrays.insert(slot, text)
        return self._structure.build(arrays)

    def stop(self) -> None:
        self._staged = iter(())
        if self._prefetcher:
            self._prefetcher.stop()

    def join(self) -> None:
        if self._prefetcher:
            self._prefetcher.join()
