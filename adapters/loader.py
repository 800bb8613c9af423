"""`Loader`: any `tf.data.Dataset`, iterated as any framework's batches."""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, Self, cast

import tensorflow as tf

from crossfeed.adapters.backends.structure import Structure
from crossfeed.adapters.backends.tensorflow import structure_of
from crossfeed.adapters.batching.in_graph import with_options
from crossfeed.adapters.integrations import keras_trainer
from crossfeed.adapters.integrations.service import Service, through_service
from crossfeed.adapters.iteration.dataset_arrays import DatasetArrays
from crossfeed.adapters.iteration.epoch_bindings import bind_for_graphs
from crossfeed.adapters.iteration.epochs import EpochClock
from crossfeed.adapters.iteration.host_feed import Arrays, OpenArrays
from crossfeed.adapters.iteration.iterators import Passes
from crossfeed.adapters.iteration.loader_base import LoaderBase
from crossfeed.adapters.iteration.pass_record import PassRecord
from crossfeed.adapters.iteration.plan_pipeline import PlanPipeline
from crossfeed.adapters.iteration.tensor_feed import TensorFeed
from crossfeed.loaders.core.source import Source
from crossfeed.loaders.tfdata import annotations, checked, exceptions, lineage
from crossfeed.loaders.tfdata.analysis import mistakes
from crossfeed.loaders.tfdata.analysis.pipeline import DatasetPipeline
from crossfeed.loaders.tfdata.analysis.shard_sizes import shard_counts
from crossfeed.loaders.tfdata.epoch_variable import EpochVariable, find_epoch_variables
from crossfeed.loaders.torch_keywords import translating_torch_keywords


class Loader(LoaderBase, lineage.Wrapper):
    """A `tf.data.Dataset` whose iterator yields the chosen framework's own arrays.

    Every iterator is a full pass with an epoch of its own, and the batches are the same on every
    backend. Every tf.data method works and returns a `Loader` again. Keras, TensorFlow and torch's
    `DataLoader` all take it as it is. It has `len`, `set_epoch`, `state_dict`, `load_state_dict`,
    `stats` and `close` as `Batches` does. It cannot be pickled.

        loader = Loader(load_hdf5("scans/", "image", batch_size=32), "torch", device="cuda")
        for images in loader.map(normalise):
            ...

    Args:
        dataset: Any `tf.data.Dataset`. From another loader, only the dataset and the epoch carry
            over.
        backend: "jax", "torch", "tensorflow" or "numpy". None means Keras's backend.
        device: For JAX, a device, a sharding, or a tree of them; by default the data layout of
            `keras.distribution`, if one is set. For torch, anything that `torch.device` takes.
        prefetch: How many batches to keep ready. With 0, none is converted ahead.
            `Limits(threads=)` governs reading ahead.
        last_batch: What becomes of a short batch: "keep", "drop", "pad" (elements become
            `(batch, mask)`) or "pad_weighted" (`(x, y, sample_weight)`, for Keras).
        channels_first: Turn (..., H, W, C) into (..., C, H, W). True takes each leaf with three
            axes besides the batch axis, and a tree of booleans such as `(True, False)` picks
            leaves. It warns of a window (T, H, W), unless its last axis has at most 3 entries or a
            `map` has hidden its frames. Like `last_batch`, it applies before anything chained on
            the loader.
        even: Give every shard the same number of batches: by dropping the excess samples, or
            with a padding `last_batch` by adding masked batches. None means yes if the shard
            came from `auto_shard`, or if batches are JAX arrays across processes.
        service: The address of a tf.data service dispatcher, such as "grpc://127.0.0.1:5050", or a
            `Service`. Its workers then run `dataset`. What is chained on the loader runs here.
    """

    _on_threads: PlanPipeline | None = None
    _LENGTH_HINTS = (
        "Use .take(n).",
        "If you know it, use .apply(tf.data.experimental.assert_cardinality(n)).",
    )

    @translating_torch_keywords
    def __init__(
        self,
        dataset: tf.data.Dataset,
        backend: str | None = None,
        *,
        device: Any = None,
        prefetch: int = 2,
        last_batch: str = "keep",
        channels_first: Any = False,
        even: bool | None = None,
        service: str | Service | None = None,
    ) -> None:
        if not isinstance(dataset, tf.data.Dataset):
            hint = ". Use Batches, or its dataset()." if isinstance(dataset, Source) else ""
            kind = type(dataset).__name__
            raise TypeError(f"dataset must be a tf.data.Dataset, got {kind}{hint}")
        clock = EpochClock()
        if isinstance(dataset, Loader):
            dataset, clock = dataset.dataset, dataset._passes.clock.copy()
        self._configure(backend, device, prefetch, last_batch)
        mistakes.check_before_reading(dataset)
        if service is not None:
            dataset = through_service(dataset, service, last_batch)
        structure, counts = structure_of(dataset.element_spec), shard_counts(dataset)
        options = self._settle_options(structure, counts, last_batch, channels_first, even)
        self._wrap(mistakes.trust(with_options(dataset, options, _read_once)), Passes(clock))
        planned = lineage.annotation(dataset, annotations.Planned)
        # Weights for an unknown number of rows have just cost a pass, which is not read twice.
        counted = last_batch == "pad_weighted" and planned and planned.plan.total is None
        if planned and planned.only_reads and not counted:
            self._on_threads = PlanPipeline(planned.plan, options, *planned.variables)

    def _wrap(self, dataset: tf.data.Dataset, passes: Passes) -> None:
        lineage.Wrapper.__init__(self, dataset)
        self._attach(DatasetPipeline(dataset), passes)

    def _chain(self, dataset: tf.data.Dataset, passes: Passes | None = None) -> Self:
        """Returns a loader like this one over another dataset."""
        chained, plain = self._twin(), dataset.dataset if isinstance(dataset, Loader) else dataset
        mistakes.check(plain)
        chained._wrap(plain, passes or self._passes)
        chained._on_threads = self._on_threads if plain is self.dataset else None
        return chained

    @property
    def dataset(self) -> tf.data.Dataset:
        """The plain dataset, with `last_batch` and `channels_first` applied."""
        return self._wrapped

    @property
    def element_spec(self) -> Any:
        checked.notice_zip(sys._getframe(1))
        return self._wrapped.element_spec

    def shard(self, num_shards: int, index: int, name: str | None = None) -> Self:
        self._check_process()
        if keras_trainer.is_keras(sys._getframe(1)):
            keras_trainer.check_division(self.dataset)
        return self._chain(self.dataset.shard(num_shards, index, name))

    def as_numpy_iterator(self) -> Iterator[Any]:
        """Returns one pass of NumPy batches, whatever the backend."""
        self._check_process()
        return self._open_on_host("numpy")

    def __iter__(self) -> Iterator[Any]:
        caller = sys._getframe(1)
        if os.getpid() == self._process:
            if not tf.executing_eagerly():
                return cast(Iterator[Any], iter(self.dataset))
            if keras_trainer.is_keras(caller):
                return keras_trainer.open_pass(caller, self._tensor_feed, self._passes)
            if self._backend == "tensorflow":
                return self._tensor_feed.iterator(self._passes)
        return self._iterate(caller)

    @functools.cached_property
    def _tensor_feed(self) -> TensorFeed:
        mistakes.check_before_reading(self.dataset)
        # Only tf.data gives ragged tensors the static sizes that their spec promises.
        direct = self._on_threads is not None and self._on_threads.structure.is_dense
        on_threads = self._host_feed("tensorflow") if direct else None
        return TensorFeed(self._planner, self._depth, on_threads)

    def _layout(self) -> tuple[Structure, int]:
        mistakes.check_before_reading(self.dataset)
        return structure_of(self.element_spec), max(shard_counts(self.dataset), default=1)

    def _arrays(self, structure: Structure, writable: bool) -> OpenArrays:
        if self._on_threads is None:
            return DatasetArrays(self.dataset, structure, writable, self._depth).open
        variables = list(find_epoch_variables(self.dataset))
        return functools.partial(_open_on_threads, self._on_threads, variables, self._depth)

    def _epoch_changed(self) -> None:
        bind_for_graphs(find_epoch_variables(self.dataset), self._planner.preview())

    def __repr__(self) -> str:
        return self._described(self.element_spec)

    def __copy__(self) -> Self:
        return self._chain(self.dataset, Passes(self._passes.clock.copy()))


def _open_on_threads(
    pipeline: PlanPipeline, variables: list[EpochVariable], prefetch: int, record: PassRecord
) -> Arrays:
    # No reader of the graph takes this epoch, so that the next one to come takes the one after it.
    bind_for_graphs(dict.fromkeys(variables, 0), record)
    return pipeline.open(record, prefetch)


def _read_once(dataset: tf.data.Dataset) -> Iterator[Any]:
    return iter(Loader(dataset, "tensorflow", prefetch=0))


def _delegate(name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(tf.data.Dataset, name))
    def method(self: Loader, *args: Any, **kwargs: Any) -> Any:
        self._check_process()
        try:
            with checked.explaining_symbolic_tensors():
                result = getattr(checked.input_for(name, self.dataset), name)(*args, **kwargs)
        except tf.errors.OpError as error:
            found = exceptions.original(error)
            raise found from found.__cause__
        return self._chain(result) if isinstance(result, tf.data.Dataset) else result

    return method


# Inherited methods would return plain datasets.
for _name in checked.METHODS:
    if _name not in vars(Loader):
        setattr(Loader, _name, _delegate(_name))
