"""What `Loader` and `Batches` share: epochs, state, statistics, devices and torch's workers."""

import abc
import multiprocessing.context
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from types import FrameType
from typing import Any, Self, cast

import optree

from crossfeed.adapters.backends.placement import Placement, make_placement, resolve_backend
from crossfeed.adapters.backends.structure import Structure
from crossfeed.adapters.batching.options import PADDING, POLICIES, BatchOptions
from crossfeed.adapters.integrations import consumers
from crossfeed.adapters.integrations.accelerate_loader import Prepared
from crossfeed.adapters.integrations.call_stack import module_of
from crossfeed.adapters.integrations.ranks import check_still_alone
from crossfeed.adapters.iteration.host_feed import HostFeed, OpenArrays
from crossfeed.adapters.iteration.iterators import Passes
from crossfeed.adapters.iteration.resume_planner import Pipeline, ResumePlanner
from crossfeed.adapters.iteration.state import States
from crossfeed.adapters.iteration.stats import Stats
from crossfeed.loaders import arguments
from crossfeed.loaders.core import worker_server
from crossfeed.loaders.core.ordering.order import ENDLESS, EngineShards
from crossfeed.loaders.descriptors import close_descriptors

# Lightning takes `len` batches, and saves a loader's state after them as that of a whole epoch.
_STOP_AT_LENGTH = ("lightning.", "pytorch_lightning.")


class LoaderBase(abc.ABC):
    """Hands out passes over a `Pipeline` as one framework's batches, each with its own epoch."""

    _backend: str
    _device: Any
    _depth: int
    _LENGTH_HINTS: tuple[str, str]
    """What to do about `len` of an endless pass, and of one whose length is unknown."""

    def _configure(self, backend: str | None, device: Any, prefetch: int, last_batch: str) -> None:
        self._backend, self._device = resolve_backend(backend), device
        self._depth = arguments.integer("prefetch", prefetch, 0)
        arguments.choice("last_batch", last_batch, POLICIES)

    def _settle_options(
        self,
        structure: Structure,
        shard_counts: Sequence[int],
        last_batch: str,
        channels_first: Any,
        even: bool | None,
    ) -> BatchOptions:
        """Decides `even` and the padded size from the devices, and gives a mask its device."""
        ranks = max(shard_counts, default=1)
        placement = self._placement(self._backend, structure, ranks)
        if even is None:
            even = placement.is_global or any(isinstance(n, EngineShards) for n in shard_counts)
        if last_batch in PADDING and not optree.tree_is_leaf(self._device, none_is_leaf=True):
            first = optree.tree_leaves(self._device, none_is_leaf=True)[0]
            if last_batch == "pad":
                self._device = self._device, first
            elif len(self._device) == 2:
                self._device = *self._device, first
        even_ranks = ranks if arguments.flag("even", even) else 1
        return BatchOptions(last_batch, channels_first, even_ranks, placement.batch_divisor())

    def _attach(self, pipeline: Pipeline, passes: Passes) -> None:
        self._passes, self._process = passes, os.getpid()
        self._host_feeds: dict[str, HostFeed] = {}
        self._planner = ResumePlanner(pipeline, passes.clock)
        self._states = States(self._planner)
        on_host = self._device is None or str(self._device) == "cpu"
        served = self._backend in ("torch", "numpy") and on_host
        self._worker_number = worker_server.offer(self._answer_worker) if served else None

    def _twin(self) -> Self:
        """Returns an object with the same settings, which has yet to be attached."""
        twin = object.__new__(type(self))
        twin._backend, twin._device, twin._depth = self._backend, self._device, self._depth
        return twin

    @abc.abstractmethod
    def _layout(self) -> tuple[Structure, int]:
        """Returns the structure of a finished batch, and the number of shards."""

    @abc.abstractmethod
    def _arrays(self, structure: Structure, writable: bool) -> OpenArrays:
        """Returns the function that starts a pass of host arrays."""

    def _epoch_changed(self) -> None:  # noqa: B027
        """Is called after `set_epoch` and `load_state_dict`."""

    @property
    def backend(self) -> str:
        """The name of the framework whose arrays it yields."""
        return self._backend

    @property
    def stats(self) -> Stats:
        """The timings of the latest pass.

        They are `batches`, `first_batch_seconds`, `waiting_seconds`, `elapsed_seconds` and
        `waiting_share`, which is near 1 if the input is the bottleneck, and near 0 if the step is.
        """
        return self._passes.stats

    def set_epoch(self, epoch: int) -> None:
        """Chooses the next pass's epoch. With a seed, this also deals the shards anew.

        All ranks must have passed the same seed, and must set the same epoch.
        """
        epoch = arguments.integer("epoch", epoch, 0)
        self._check_process()
        self._passes.settle()
        caller = sys._getframe(1)
        if prepared := Prepared.calling(caller):
            prepared.check_division(self._num_shards, self._planner)
            self._passes.trainer_epochs.follow_accelerate(prepared, self._planner)
        else:
            self._planner.set_epoch(epoch)
        self._epoch_changed()

    def state_dict(self) -> dict[str, Any]:
        """Returns the place after the batches that your loop has had, as JSON values.

        Batches that workers, Lightning or accelerate have read ahead are not among them.
        It warns if the pipeline could not be restored exactly.
        """
        if os.getpid() != self._process:
            return cast(dict[str, Any], self._for_worker(forked=True).state_dict())
        as_delivered = consumers.allows_for_read_ahead(sys._getframe(1))
        return self._states.save(self._planner.place(as_delivered=as_delivered))

    def load_state_dict(self, state: Mapping[str, Any], *, strict: bool = True) -> None:
        """Lets the next pass finish the state's epoch, and later ones follow as they would have.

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
        self._epoch_changed()

    def close(self) -> None:
        """Ends all live passes, waits for their threads and closes the files. It can run again."""
        self._passes.close()
        close_descriptors()

    def _iterate(self, caller: FrameType) -> Iterator[Any]:
        if os.getpid() != self._process:
            return cast(Iterator[Any], self._for_worker(forked=True).batches(self))
        stops_at_length = module_of(caller).startswith(_STOP_AT_LENGTH)
        return self._open_for(consumers.Callers.of(caller), self._backend, stops_at_length)

    def _answer_worker(self, request: worker_server.Request, argument: Any) -> Any:
        if request == "pass":
            return self._open_for(consumers.workers_callers(argument), "numpy")
        if request == "load":
            return self.load_state_dict(argument)
        if argument:
            self._planner.forget_latest()
        return self._states.save(self._planner.place(as_delivered=not argument))

    def _open_for(
        self, callers: consumers.Callers, backend: str, stops_at_length: bool = False
    ) -> Iterator[Any]:
        check_still_alone(self._num_shards)
        if callers.accelerate:
            callers.accelerate.check_division(self._num_shards, self._planner)
        feed = self._host_feed(backend)
        return self._passes.open_for(callers, self, self._planner, feed.open, stops_at_length)

    def _open_on_host(self, backend: str) -> Iterator[Any]:
        return self._open_for(consumers.Callers(), backend)

    @cached_property
    def _num_shards(self) -> int:
        return self._layout()[1]

    def _host_feed(self, backend: str) -> HostFeed:
        if backend not in self._host_feeds:
            structure, ranks = self._layout()
            placement = self._placement(backend, structure, ranks)
            arrays, single = self._arrays(structure, placement.writable), self._planner.length == 1
            self._host_feeds[backend] = HostFeed(arrays, structure, placement, self._depth, single)
        return self._host_feeds[backend]

    def _placement(self, backend: str, structure: Structure, ranks: int) -> Placement:
        device = self._device if backend == self._backend else None
        return make_placement(backend, device, partial(structure.spread, "device"), ranks)

    def _check_process(self) -> None:
        """Refuses a forked process, which has none of the threads that a pass waits for."""
        if os.getpid() != self._process:
            raise RuntimeError(worker_server.NOT_PORTABLE)

    @property  # type: ignore[misc]
    def __class__(self) -> type[Self]:
        # `isinstance` reads this just before it decides, so the loader passes for an
        # `IterableDataset` whenever torch was imported, and never has to import torch itself.
        iterable = getattr(sys.modules.get("torch.utils.data"), "IterableDataset", None)
        if iterable is not None:
            iterable.register(type(self))
        return type(self)

    def __len__(self) -> int:
        if self._planner.pipeline.cardinality == ENDLESS:
            raise TypeError(f"This loader is infinite, so it has no len(). {self._LENGTH_HINTS[0]}")
        if self._planner.length is None:
            raise TypeError(
                f"This loader's length is unknown, so it has no len(). {self._LENGTH_HINTS[1]}"
            )
        return self._planner.length

    def __bool__(self) -> bool:
        return True

    def _described(self, spec: Any) -> str:
        count = self._planner.pipeline.cardinality
        length = count if count >= 0 else "infinite" if count == ENDLESS else "unknown"
        return f"<{type(self).__name__} backend={self._backend!r} length={length} spec={spec}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @abc.abstractmethod
    def __copy__(self) -> Self:
        """Returns a loader at the same epoch that counts on by itself."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.__copy__()  # Plans and datasets are immutable.

    def __reduce_ex__(self, protocol: Any) -> Any:
        if multiprocessing.context.get_spawning_popen() is None or "torch" not in sys.modules:
            raise TypeError(
                "A loader cannot be pickled. Build it in the process that uses it. "
                "(Handing it to a torch DataLoader with workers is fine.)"
            )
        return self._for_worker(forked=False).__reduce__()

    def _for_worker(self, forked: bool) -> Any:
        if "torch" not in sys.modules:
            raise RuntimeError(worker_server.NOT_PORTABLE)
        if self._worker_number is None:
            raise RuntimeError(
                "A loader works in the process that built it. For DataLoader workers, build it "
                "with backend='torch' and no device; for any other process, build it there."
            )
        from crossfeed.adapters.integrations.torch_workers import WorkerDataset

        ticket = worker_server.ticket(self._worker_number, forked)
        callers = consumers.number_at_fork() if forked else consumers.note_workers_callers()
        return WorkerDataset(ticket, callers, self._planner.length, self._backend == "torch")
