"""Counts what a torch `DataLoader` has handed to its caller. It imports no torch.

torch tells a dataset nothing of this, so the count comes from private attributes of its iterator.
The tests run the real one, and fail if those change.
"""

import weakref
from types import FrameType
from typing import Any

from crossfeed.adapters.integrations.call_stack import Watch, methods_in

_MODULES = "torch.utils.data.dataloader", "torchdata.stateful_dataloader.stateful_dataloader"
_WORKERS_COUNTS = "_rcvd_idx", "_send_idx"


class TorchIterator:
    """The iterator of a `DataLoader`, which serves many passes if its workers are persistent."""

    def __init__(self, iterator: Any, frame: FrameType) -> None:
        self._reference = weakref.ref(iterator)
        self.workers: int = iterator._num_workers
        self.batch_size: int = getattr(iterator._index_sampler, "batch_size", 1)
        self.is_stateful = hasattr(iterator, "state_dict")
        self.counts_from_zero = frame.f_locals.get("next_iter_state") is None

    @classmethod
    def calling(cls, frame: FrameType) -> "TorchIterator | None":
        for caller, its_frame in methods_in(frame, *_MODULES):
            if "_num_yielded" in vars(caller):
                return cls(caller, its_frame)
        return None

    @property
    def iterator(self) -> Any:
        return self._reference()

    @property
    def dataset(self) -> Any:
        return getattr(self.iterator, "_dataset", None)

    def begin_pass(self) -> "TorchPass | None":
        iterator = self.iterator
        return None if iterator is None else TorchPass(iterator)


class TorchPass:
    """One pass of a `DataLoader`."""

    def __init__(self, iterator: Any) -> None:
        self._has_workers = bool(iterator._num_workers)
        counts = _WORKERS_COUNTS if self._has_workers else ()
        self._watch = Watch(iterator, "_num_yielded", "_sampler_iter", *counts)
        # Persistent workers start their counts afresh for each pass, with a new sampler.
        self._sampler = iterator._sampler_iter if self._has_workers else None

    @property
    def steps(self) -> int:
        return int(self._watch.values["_num_yielded"])

    @property
    def is_alive(self) -> bool:
        return self._watch.is_alive

    @property
    def is_replaced(self) -> bool:
        return self._has_workers and self._watch.values["_sampler_iter"] is not self._sampler

    @property
    def has_told_of_the_end(self) -> bool:
        """Whether a loop over workers has been stopped, and not only been given the last batch."""
        return bool(self._watch.values["_rcvd_idx"] >= self._watch.values["_send_idx"])
