"""`Loader`: any `tf.data.Dataset`, iterated as any framework's batches."""

import copy
import functools
import inspect
import multiprocessing.context
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self, cast

import tensorflow as tf

from crossfeed.adapters.backends.numpy import NumpyPlacement
from crossfeed.adapters.backends.placement import Placement, make_placement, resolve_backend
from crossfeed.adapters.backends.structure import spread
from crossfeed.adapters.backends.tensorflow import TensorFeed
from crossfeed.adapters.batching.channels import to_channels_first
from crossfeed.adapters.batching.equal_batches import equal_batches
from crossfeed.adapters.batching.last_batch import POLICIES, apply_policy
from crossfeed.adapters.integrations import keras_trainer
from crossfeed.adapters.integrations.service import Service, through_service
from crossfeed.adapters.iteration.epoch_bindings import binding_for
from crossfeed.adapters.iteration.epochs import EpochClock
from crossfeed.adapters.iteration.host_feed import HostFeed
from crossfeed.adapters.iteration.iterators import Passes, PassIterator
from crossfeed.adapters.iteration.resume_planner import ResumePlanner
from crossfeed.adapters.iteration.state import States
from crossfeed.adapters.iteration.stats import Stats
from crossfeed.loaders import arguments
from crossfeed.loaders.core import worker_server
from crossfeed.loaders.core.order import EngineShards
from crossfeed.loaders.tfdata import exceptions, lineage
from crossfeed.loaders.tfdata.analysis.shard_sizes import shard_counts
from crossfeed.loaders.tfdata.epoch_variable import find_epoch_variables

# Lightning takes `len` batches, and saves a loader's state after them as that of a whole epoch.
_STOP_AT_LENGTH = ("lightning.", "pytorch_lightning.")


class Loader(lineage.Wrapper):
    """A `tf.data.Dataset` whose iterator yields the chosen framework's own arrays.

    Every iterator is a full pass with an epoch of its own, and the batches are the same on every
    backend. Every tf.data method works and returns a `Loader` again. Keras, TensorFlow and torch's
    `DataLoader` all take it as it is.

        loader = Loader(load_hdf5("scans/", "image", batch_size=32), "torch", device="cuda")
        for images in loader.map(normalise):
            ...

    Args:
        dataset: Any `tf.data.Dataset`.
        backend: "jax", "torch", "tensorflow" or "numpy". None means Keras's backend.
        device: For JAX, a device, a sharding, or a tree of them; by default the data layout of
            `keras.distribution`, if one is set. For torch, anything that `torch.device` takes.
        prefetch: How many batches to keep ready. 0 starts no thread.
        last_batch: What becomes of a short batch: "keep", "drop", "pad" (elements become
            `(batch, mask)`) or "pad_weighted" (`(x, y, sample_weight)`, for Keras).
        channels_first: Turn (..., H, W, C) into (..., C, H, W). True, or a tree of booleans.
        even: Give every shard the same number of batches: by dropping the excess samples, or
            with a padding `last_batch` by adding masked batches. None means yes if the shard
            came from `auto_shard`, or if batches are JAX arrays across processes.
        service: The address of a tf.data service dispatcher, such as "grpc://127.0.0.1:5050", or a
            `Service`. Its workers then run `dataset`. What is chained on the loader runs here.
    """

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
            raise TypeError(f"dataset must be a tf.data.Dataset, got {type(dataset).__name__}")
        clock = EpochClock()
        if isinstance(dataset, Loader):
            dataset, clock = dataset.dataset, dataset._passes.clock.copy()
        self._backend = resolve_backend(backend)
        self._device = device
        self._depth = arguments.integer("prefetch", prefetch, 0)
        arguments.choice("last_batch", last_batch, POLICIES)
        if service is not None:
            dataset = through_service(dataset, service, last_batch)

        placement, counts = self._placement(dataset), shard_counts(dataset)
        divisor, ranks = placement.batch_divisor(), max(counts, default=1)
        if even is None:
            even = placement.is_global or any(isinstance(n, EngineShards) for n in counts)
        if channels_first is not False:
            dataset = to_channels_first(dataset, channels_first)
        if arguments.flag("even", even) and ranks > 1:
            dataset = equal_batches(dataset, ranks, last_batch, divisor, _read_once)
        else:
            dataset = apply_policy(dataset, last_batch, divisor, _read_once)
        if last_batch != "keep" and tf.nest.is_nested(device):
            self._device = _extended(device, last_batch, dataset.element_spec)
        self._wrap(dataset, Passes(clock))

    def _wrap(self, dataset: tf.data.Dataset, passes: Passes) -> None:
        super().__init__(dataset)
        self._passes = passes
        self._host_feeds: dict[str, HostFeed] = {}
        self._process = os.getpid()
        self._length = int(dataset.cardinality()) if tf.executing_eagerly() else -2
        self._planner = ResumePlanner(dataset, self._known_length(), passes.clock)
        self._states = States(self._planner)
        on_host = self._device is None or str(self._device) == "cpu"
        served = self._backend in ("torch", "numpy") and on_host
        self._worker_number = worker_server.offer(self._answer_worker) if served else None

    def _chain(self, dataset: tf.data.Dataset, passes: Passes | None = None) -> Self:
        """A loader like this one over another dataset."""
        chained = object.__new__(type(self))
        chained._backend, chained._device, chained._depth = self._backend, self._device, self._depth
        chained._wrap(
            dataset.dataset if isinstance(dataset, Loader) else dataset, passes or self._passes
        )
        return chained

    @property
    def dataset(self) -> tf.data.Dataset:
        """The plain dataset, with `last_batch` and `channels_first` applied."""
        return self._wrapped

    @property
    def backend(self) -> str:
        return self._backend

    @property
    def stats(self) -> Stats:
        """Timings of the latest pass. `stats.waiting_share` says if input is the bottleneck."""
        return self._passes.stats

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. With a seed, this also deals the shards anew."""
        epoch = arguments.integer("epoch", epoch, 0)
        self._check_process()
        self._passes.settle()
        self._passes.clock.set_epoch(epoch)
        self._bind_for_graphs()

    def state_dict(self) -> dict[str, Any]:
        """The place after the batches that the latest iterator has delivered, fit for JSON.

        It warns if the pipeline could not be restored exactly.
        """
        if os.getpid() != self._process:
            return cast(dict[str, Any], self._for_worker(forked=True).state_dict())
        return self._states.save(self._planner.place())

    def load_state_dict(self, state: Mapping[str, Any], *, strict: bool = True) -> None:
        """Let the next pass finish the state's epoch, and later ones follow as they would have.

        The loader must be built like the one that gave the state, on any backend. A seeded
        pipeline that can seek may also have another `num_shards` and `batch_size`.

        Args:
            strict: False goes on at the same batch number, even if the batches will differ.

        Raises:
            ValueError: If the state is from other data or arguments, or if the pipeline does not
                give the same batches twice.
        """
        if os.getpid() != self._process:
            self._for_worker(forked=True).load_state_dict(state)
            return
        self._passes.peek = None
        self._passes.settle()
        self._states.load(state, arguments.flag("strict", strict))
        self._bind_for_graphs()

    def _bind_for_graphs(self) -> None:
        """For consumers that take the dataset's graph and never call `iter`, like tf.distribute."""
        record = self._planner.preview()
        for root, branches in find_epoch_variables(self.dataset).items():
            with root.lock:
                root.bind(binding_for(record, root, branches, live=False))

    def shard(self, num_shards: int, index: int, name: str | None = None) -> Self:
        self._check_process()
        if keras_trainer.is_keras(sys._getframe(1)):
            keras_trainer.check_division(self.dataset)
        return self._chain(self.dataset.shard(num_shards, index, name))

    def close(self) -> None:
        """End every live pass and wait for its threads. The loader can still start new ones."""
        self._passes.close()

    def as_numpy_iterator(self) -> Iterator[Any]:
        """One pass of NumPy batches, whatever the backend."""
        self._check_process()
        return self._open_on_host("numpy", 0)

    def __iter__(self) -> Iterator[Any]:
        if os.getpid() != self._process:
            return cast(Iterator[Any], self._for_worker(forked=True).batches(self))
        if not tf.executing_eagerly():
            return cast(Iterator[Any], iter(self.dataset))
        caller = sys._getframe(1)
        if keras_trainer.is_keras(caller):
            return keras_trainer.open_pass(caller, self._tensor_feed, self._passes)
        if self._backend == "tensorflow":
            return self._tensor_feed.iterator(self._passes)
        iterator = self._open_on_host(self._backend, 0)
        iterator.stops_at_length = str(caller.f_globals.get("__name__")).startswith(_STOP_AT_LENGTH)
        return iterator

    @functools.cached_property
    def _tensor_feed(self) -> TensorFeed:
        return TensorFeed(self._planner, self._depth)

    def _answer_worker(self, request: worker_server.Request, argument: Any) -> Any:
        if request == "pass":
            return self._open_on_host("numpy", argument)
        if request == "load":
            return self.load_state_dict(argument)
        if argument:
            self._planner.forget_latest()
        return self.state_dict()

    def _open_on_host(self, backend: str, read_ahead: int) -> PassIterator:
        if backend not in self._host_feeds:
            placement = NumpyPlacement() if backend == "numpy" else self._placement(self.dataset)
            self._host_feeds[backend] = HostFeed(self.dataset, placement, self._depth)
        feed = self._host_feeds[backend]
        return PassIterator(self._passes, feed.open, self._planner, read_ahead=read_ahead)

    def _check_process(self) -> None:
        """TensorFlow would hang in a forked process."""
        if os.getpid() != self._process:
            raise RuntimeError(worker_server.NOT_PORTABLE)

    @property  # type: ignore[misc]
    def __class__(self) -> type[Self]:
        # `isinstance` reads this just before it decides, so the loader passes for an
        # `IterableDataset` whenever torch was imported, and never has to import torch itself.
        iterable = getattr(sys.modules.get("torch.utils.data"), "IterableDataset", None)
        if iterable is not None:
            iterable.register(Loader)
        return type(self)

    def _placement(self, dataset: tf.data.Dataset) -> Placement:
        per_leaf = functools.partial(spread, dataset.element_spec, "device")
        ranks = max(shard_counts(dataset), default=1)
        return make_placement(self._backend, self._device, per_leaf, ranks)

    def _known_length(self) -> int | None:
        return self._length if self._length >= 0 else None

    def __len__(self) -> int:
        if self._length == -1:
            raise TypeError("This loader is infinite, so it has no len(). Use .take(n).")
        if self._length < 0:
            raise TypeError(
                "This loader's length is unknown, so it has no len(). If you know it, use "
                ".apply(tf.data.experimental.assert_cardinality(n))."
            )
        return self._length

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        length = {-1: "infinite", -2: "unknown"}.get(self._length, self._length)
        return f"<Loader backend={self._backend!r} length={length} spec={self.element_spec}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __copy__(self) -> Self:
        """A loader at the same epoch that counts on by itself."""
        return self._chain(self.dataset, Passes(self._passes.clock.copy()))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return copy.copy(self)  # Datasets are immutable.

    def __reduce_ex__(self, protocol: Any) -> Any:
        if multiprocessing.context.get_spawning_popen() is None or "torch" not in sys.modules:
            raise TypeError(
                "A Loader cannot be pickled. Build it in the process that uses it. "
                "(Handing it to a torch DataLoader with workers is fine.)"
            )
        return self._for_worker(forked=False).__reduce__()

    def _for_worker(self, forked: bool) -> Any:
        if "torch" not in sys.modules:
            raise RuntimeError(worker_server.NOT_PORTABLE)
        if self._worker_number is None:
            raise RuntimeError(
                "A Loader works in the process that built it. For DataLoader workers, build it "
                "with backend='torch' and no device; for any other process, build it there."
            )
        from crossfeed.adapters.integrations.torch_workers import WorkerDataset

        ticket = worker_server.ticket(self._worker_number, forked)
        return WorkerDataset(ticket, self._known_length(), self._backend == "torch")


def _read_once(dataset: tf.data.Dataset) -> Iterator[Any]:
    return iter(Loader(dataset, "tensorflow", prefetch=0))


def _extended(device: Any, policy: str, spec: Any) -> Any:
    """A tree of devices with an entry for the added mask or weights, like the first leaf's."""
    first = tf.nest.flatten(device)[0]
    if policy == "pad":
        return device, first
    return (*device, first) if len(device) < len(spec) else device


def _delegate(name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(tf.data.Dataset, name))
    def method(self: Loader, *args: Any, **kwargs: Any) -> Any:
        self._check_process()
        try:
            result = getattr(self.dataset, name)(*args, **kwargs)
        except tf.errors.OpError as error:
            found = exceptions.original(error)
            raise found from found.__cause__
        return self._chain(result) if isinstance(result, tf.data.Dataset) else result

    return method


# Inherited methods would return plain datasets. Listing them here also covers future ones.
for _name, _member in vars(tf.data.Dataset).items():
    if inspect.isfunction(_member) and not _name.startswith("_") and _name not in vars(Loader):
        setattr(Loader, _name, _delegate(_name))
