"""Batches as TensorFlow's own tensors, from an iterator that TensorFlow and Keras accept."""

import functools
from typing import Any

import tensorflow as tf

from crossfeed.adapters.backends.structure import Structure
from crossfeed.adapters.backends.tensorflow import structure_of
from crossfeed.adapters.iteration.cursor import Cursor
from crossfeed.adapters.iteration.epochs import PEEK_BATCHES, PassRecord
from crossfeed.adapters.iteration.iterators import Passes, PassIterator
from crossfeed.adapters.iteration.resume_planner import ResumePlanner
from crossfeed.loaders.tfdata.analysis.ownership import detached
from crossfeed.loaders.tfdata.epoch_variable import find_epoch_variables


class TensorFeed:
    """Opens passes that yield elements as they are. tf.data does the prefetching."""

    def __init__(self, planner: ResumePlanner, prefetch: int) -> None:
        self.planner = planner
        self.dataset = dataset = planner.pipeline.last_stage
        self._prefetched = detached(dataset).prefetch(prefetch) if prefetch else dataset
        self._variables = find_epoch_variables(dataset)
        self._structure = structure_of(dataset.element_spec)

    def iterator(self, passes: Passes, counts: bool = True) -> "TensorIterator":
        iterator = TensorIterator(passes, self._open, self.planner, counts)
        iterator.element_spec = self.dataset.element_spec
        return iterator

    def _open(self, record: PassRecord) -> "_TensorStream":
        return _TensorStream(Cursor(self._prefetched, self._variables, record), self._structure)


class _TensorStream:
    def __init__(self, cursor: Cursor, structure: Structure) -> None:
        self.cursor = cursor
        self._structure = structure

    def next_batch(self) -> Any:
        if self._structure.is_dense:
            return self._structure.build(self.cursor.next_tensors())
        return self.cursor.fetch(next)

    def stop(self) -> None:
        self.cursor.close()

    def join(self) -> None:
        """`stop` has waited already."""


@tf.data.Iterator.register
class TensorIterator(PassIterator):
    """A pass that is also a `tf.data.Iterator`, and may be an argument of a `tf.function`."""

    element_spec: Any

    def get_next(self) -> Any:
        if not tf.executing_eagerly():
            return self._raw().get_next()
        try:
            return next(self)
        except StopIteration:
            raise tf.errors.OutOfRangeError(None, None, "End of sequence") from None

    def get_next_as_optional(self) -> Any:
        if not tf.executing_eagerly():
            return self._raw().get_next_as_optional()
        try:
            return _ReadyOptional(next(self), self.element_spec)
        except StopIteration:
            return tf.experimental.Optional.empty(self.element_spec)

    def __next__(self) -> Any:
        return super().__next__() if tf.executing_eagerly() else self.get_next()

    def __tf_tracing_type__(self, context: Any) -> Any:
        return tf.data.IteratorSpec(self.element_spec)

    def __getattr__(self, name: str) -> Any:
        # TensorFlow takes an iterator apart through attributes of its own.
        if name.startswith("__") or "_passes" not in vars(self):
            raise AttributeError(name)
        return getattr(self._raw(), name)

    def _raw(self) -> Any:
        """The iterator for a graph to read from, which this object cannot count for."""
        if self._closed:
            raise tf.errors.OutOfRangeError(None, None, "End of sequence")
        with tf.init_scope():
            stream = self._stream or self._begin()
            self._record.received = max(self._record.received, PEEK_BATCHES + 1)
            self._record.read_in_graph = True
            return stream.cursor.iterator()


@tf.experimental.Optional.register
class _ReadyOptional:
    """An element that is here already. A real `Optional` costs three more operations a batch."""

    def __init__(self, value: Any, element_spec: Any) -> None:
        self._value = value
        self.element_spec = element_spec

    def has_value(self, name: str | None = None) -> tf.Tensor:
        return _true()

    def get_value(self, name: str | None = None) -> Any:
        return self._value


@functools.cache  # Not a constant: a tensor made at import would fix TensorFlow's devices.
def _true() -> tf.Tensor:
    with tf.init_scope(), tf.device("CPU:0"):
        return tf.constant(True)
