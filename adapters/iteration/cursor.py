"""Reads one pass from a TensorFlow iterator that is bound to its deal, epoch and start."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf

from crossfeed.adapters.iteration.epoch_bindings import EpochBindings
from crossfeed.adapters.iteration.pass_record import PassRecord
from crossfeed.loaders.tfdata import exceptions
from crossfeed.loaders.tfdata.analysis.fingerprint import checksum
from crossfeed.loaders.tfdata.epoch_variable import EpochVariable
from crossfeed.loaders.tfdata.raw_ops import is_dense

T = TypeVar("T")


class Cursor:
    """Fetches elements, raising a reader's own exception in place of TensorFlow's."""

    def __init__(
        self, dataset: tf.data.Dataset, variables: dict[EpochVariable, int], record: PassRecord
    ) -> None:
        self._dataset = dataset
        self._bindings = EpochBindings(dataset, variables, record)
        self._record, self._to_replay = record, record.replay
        self._to_check = record.checks_first_batch
        self._iterator: Any = None
        self._handle: Any = None
        leaves = tf.nest.flatten(dataset.element_spec)
        self._dtypes = [getattr(leaf, "dtype", None) for leaf in leaves]
        self._is_dense = is_dense(leaves)

    def iterator(self) -> Any:
        """Returns the raw iterator, at the first element that the caller has not had."""
        if self._to_replay:
            self._replay()
        self._to_check = False
        return self._started()

    def _started(self) -> Any:
        if self._iterator is None:
            self._bindings.bind()
            self._iterator = iter(self._dataset)
            (self._handle,) = tf.nest.flatten(self._iterator, expand_composites=True)
        return self._iterator

    def next_tensors(self) -> list[tf.Tensor]:
        """Returns a dense dataset's next element, flat. Skipping `tf.nest` saves most time."""
        return self.fetch(self._get_next)

    def fetch(self, get: Callable[[Any], T]) -> T:
        """Call `get` on the raw iterator."""
        if self._to_replay:
            self._replay()
        element = self._fetch(get)
        if self._to_check:
            self._check_first(element)
        return element

    def _replay(self) -> None:
        with contextlib.suppress(StopIteration):  # A larger rank may have saved the state.
            while self._to_replay and not self._record.abandoned:
                element = self._fetch(self._get_next if self._is_dense else next)
                self._to_replay -= 1
                if self._to_check:
                    self._check_first(element)
        self._to_replay = 0

    def _check_first(self, element: Any) -> None:
        self._to_check = False
        found = checksum(tf.nest.flatten(element, expand_composites=True))
        if self._record.first_batch not in (None, found):
            raise ValueError(
                "The epoch's first batch is not the one that the saved run had. Either the data "
                "differs, or a generator or Python function is random. To go on at the same batch "
                "number regardless, pass strict=False to load_state_dict."
            )
        self._record.first_batch = found

    def _fetch(self, get: Callable[[Any], T]) -> T:
        try:
            if not self._bindings.needs_holding:
                return get(self._iterator)
            with self._bindings.held():
                return get(self._started())
        except (tf.errors.OutOfRangeError, StopIteration):
            self._bindings.check_end()
            raise StopIteration from None
        except tf.errors.OpError as error:
            found = exceptions.original(error)
            try:
                raise found from found.__cause__
            finally:
                del found  # A cycle would keep the iterator, and with it the lock of a file cache.

    def close(self) -> None:
        """Destroy the iterator, which waits for its threads."""
        self._iterator = self._handle = None
        self._bindings.release()

    def _get_next(self, _: Any) -> list[tf.Tensor]:
        tensors: list[tf.Tensor] = tf.raw_ops.IteratorGetNext(
            iterator=self._handle,
            output_types=self._dtypes,
            output_shapes=[None] * len(self._dtypes),
        )
        return tensors
