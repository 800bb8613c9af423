"""Batches as TensorFlow's own tensors, from an iterator that TensorFlow and Keras accept."""

import functools
from typing import Any

import tensorflow as tf

from crossfeed.adapters.backends.tensorflow import structure_of
from crossfeed.adapters.iteration.host_feed import HostFeed
from crossfeed.adapters.iteration.interruptible import InterruptibleCursor
from crossfeed.adapters.iteration.iterators import Passes, PassIterator, Stream
from crossfeed.adapters.iteration.pass_record import PEEK_BATCHES, PassRecord
from crossfeed.adapters.iteration.resume_planner import ResumePlanner
from crossfeed.loaders.tfdata.analysis.ownership import detached
from crossfeed.loaders.tfdata.cancellation import Cancellable
from crossfeed.loaders.tfdata.epoch_variable import find_epoch_variables


class TensorFeed:
    """Opens passes that yield TensorFlow's tensors: from `on_threads` if given, or from tf.data."""

    def __init__(self, planner: ResumePlanner, prefetch: int, on_threads: HostFeed | None) -> None:
        self.planner, self.on_threads = planner, on_threads
        self.dataset = dataset = planner.pipeline.last_stage
        self.structure = structure_of(dataset.element_spec)
        self._prefetched = Cancellable(
            detached(dataset).prefetch(prefetch) if prefetch else dataset
        )
        self._variables = find_epoch_variables(dataset)

    def iterator(self, passes: Passes, counts: bool = True) -> "TensorIterator":
        open_stream = functools.partial(_TensorStream, self)
        iterator = TensorIterator(passes, open_stream, self.planner, counts)
        iterator.element_spec = self.dataset.element_spec
        return iterator

    def cursor(self, record: PassRecord) -> InterruptibleCursor:
        return InterruptibleCursor(self._prefetched, self._variables, record)


class _TensorStream:
    """Reads on threads until a graph asks for the pass, since only tf.data can serve one."""

    def __init__(self, feed: TensorFeed, record: PassRecord) -> None:
        self._feed, self._record = feed, record
        self._cursor = None if feed.on_threads else feed.cursor(record)
        self._on_threads: Stream | None = None

    def next_batch(self) -> Any:
        if self._cursor is None and self._feed.on_threads:
            self._on_threads = self._on_threads or self._feed.on_threads.open(self._record)
            return self._on_threads.next_batch()
        if self._feed.structure.is_dense:
            return self._feed.structure.build(self.cursor().next_tensors())
        return self.cursor().fetch(next)

    def cursor(self) -> InterruptibleCursor:
        if self._cursor is None:
            self.stop()
            self._record.replay += self._record.received
            self._cursor = self._feed.cursor(self._record)
        return self._cursor

    def stop(self) -> None:
        if self._on_threads:
            self._on_threads.stop()
        if self._cursor:
            self._cursor.close()

    def join(self) -> None:
        if self._on_threads:
            self._on_threads.join()
        if self._cursor:
            self._cursor.join()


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
            cursor = (self._stream or self._begin()).cursor()
            self._record.received = max(self._record.received, PEEK_BATCHES + 1)
            self._record.read_in_graph = True
            return cursor.iterator()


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
