"""Follows a `DataLoader` that accelerate has prepared. It imports no accelerate.

Such a loader divides the batches among the processes, reads one step ahead, and calls `set_epoch`
with a count of its own, which starts at 0 in a resumed run too.
"""

import sys
from types import FrameType
from typing import Any

from crossfeed.adapters.integrations.call_stack import Watch, methods_in
from crossfeed.adapters.iteration.pass_record import Progress
from crossfeed.adapters.iteration.resume_planner import ResumePlanner
from crossfeed.loaders.core.ordering.order import EngineShards

_MODULE = "accelerate.data_loader"
_TWICE = (
    "This loader reads one shard already, and accelerate's prepare divides it among {} processes "
    "again. Leave out num_shards and shard_index, or do not pass the DataLoader to prepare."
)


class Prepared:
    """What a prepared `DataLoader` does with its dataset."""

    def __init__(self, prepared: Any) -> None:
        self._watch = Watch(prepared, "iteration", "end_of_dataloader")
        self.epoch: int = prepared.iteration
        self._dispatches = hasattr(prepared, "slice_fn")
        self.skips = bool(prepared.skip_batches)
        if self._dispatches:  # Process 0 reads for all.
            self._processes: int = prepared.state.num_processes
            self.is_reader = bool(prepared.state.process_index == 0)
            reads_for_each = not (prepared.split_batches or getattr(prepared, "submesh_tp", None))
            self._fetches_per_step = self._processes if reads_for_each else 1
        else:
            self._processes = unwrapped(prepared.dataset)[1]
            self.is_reader, self._fetches_per_step = True, 1

    @classmethod
    def calling(cls, frame: FrameType) -> "Prepared | None":
        """Returns the prepared loader whose pass is running this frame, if there is one."""
        for caller, its_frame in methods_in(frame, _MODULE):
            if its_frame.f_code.co_name == "__iter__" and "iteration" in vars(caller):
                return cls(caller)
        return None

    def check_division(self, num_shards: int, planner: ResumePlanner) -> None:
        """Raises or warns if dividing these batches among the processes would lose samples."""
        if self._processes == 1:
            return
        if num_shards > 1:
            if isinstance(num_shards, EngineShards) or num_shards == self._processes:
                raise ValueError(_TWICE.format(self._processes))
            planner.warn_once(_TWICE.format(self._processes))
        is_unseeded = any(seed.given is None for seed in planner.pipeline.seeds())
        if is_unseeded and not self._dispatches:
            planner.warn_once(
                "With dispatch_batches=False, accelerate divides the samples by position, so an "
                "unseeded shuffle doubles some and loses others. Give every process the same seed."
            )

    def progress(self, fetched: Progress) -> Progress:
        """Takes the step that is held back from what the inner `DataLoader` has handed over."""
        values = self._watch.values
        if values["end_of_dataloader"] or values["iteration"] != self.epoch:
            # The last step ends the epoch, since accelerate fails on a pass that is empty.
            return Progress(fetched.batches, finished=True, live=False)
        steps = -(-fetched.batches // self._fetches_per_step)
        return Progress(max(steps - 1, 0) * self._fetches_per_step, False, fetched.live)


def unwrapped(dataset: Any) -> tuple[Any, int]:
    """Returns the dataset inside accelerate's wrapper, and how many processes share it."""
    if type(dataset) is getattr(sys.modules.get(_MODULE), "IterableDatasetShard", None):
        return dataset.dataset, dataset.num_processes
    return dataset, 1
