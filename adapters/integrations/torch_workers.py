"""Stand in for a `Loader` inside a worker of a torch `DataLoader`. Needs no TensorFlow."""

import multiprocessing
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import optree
import torch.utils.data

from crossfeed.adapters.backends.torch import to_tensor
from crossfeed.loaders.core import worker_server

_begun: set[int] = set()
"""The loaders from which the latest iterator in this worker has fetched."""


class WorkerDataset(torch.utils.data.IterableDataset[Any]):
    def __init__(
        self, ticket: worker_server.Ticket, callers: int, length: int | None, as_tensors: bool
    ) -> None:
        """`callers` is the parent's number for the `DataLoader` that has started this worker."""
        self._ticket, self._callers = ticket, callers
        self._length, self._as_tensors = length, as_tensors

    def __reduce__(self) -> tuple[Any, ...]:
        return WorkerDataset, (self._ticket, self._callers, self._length, self._as_tensors)

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("The loader's length is infinite or unknown.")
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return self.batches(self)

    def batches(self, loader: object) -> Iterator[Any]:
        """Opens one pass. `loader` is the object that the user's code holds in this process."""
        _begun.discard(self._ticket.number)
        return _WorkerPass(self._fetch(loader))

    def state_dict(self) -> Any:
        """Returns the loader's state in worker 0, whose count it shares by fetching on demand."""
        if not _is_first_worker():
            return None
        return worker_server.ask(self._ticket, "state", self._ticket.number not in _begun)

    def load_state_dict(self, state: Any) -> None:
        if _is_first_worker():
            worker_server.ask(self._ticket, "load", state)

    def _fetch(self, loader: object) -> Iterator[Any]:
        worker, parent = torch.utils.data.get_worker_info(), multiprocessing.parent_process()
        if worker is None or parent is None or parent.pid != self._ticket.process:
            raise RuntimeError(worker_server.NOT_PORTABLE)
        if worker.num_workers > 1 and not _is_read_directly(loader, worker.dataset):
            raise RuntimeError(
                f"A Loader inside a {type(worker.dataset).__name__} cannot be read by several "
                "workers: worker 0 gets every batch, so splitting them by worker would lose "
                "samples. Give the DataLoader the Loader itself, or use num_workers=0 or 1."
            )
        if worker.id != 0:
            return
        _begun.add(self._ticket.number)
        for batch in worker_server.fetch_pass(self._ticket, self._callers):
            yield optree.tree_map(_as_tensor, batch) if self._as_tensors else batch


class _WorkerPass:
    """Iterates one pass. If restored after its end, it leaves the next epoch to a new iterator."""

    def __init__(self, batches: Iterator[Any]) -> None:
        self._batches, self._ended = batches, False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if not self._ended:
            for batch in self._batches:
                return batch
        self._ended = True
        raise StopIteration

    def state_dict(self) -> dict[str, bool]:
        return {"ended": self._ended}

    def load_state_dict(self, state: dict[str, bool]) -> None:
        self._ended = state["ended"]


def _is_first_worker() -> bool:
    worker = torch.utils.data.get_worker_info()
    if worker is None:
        raise RuntimeError(worker_server.NOT_PORTABLE)
    return worker.id == 0


def _is_read_directly(loader: object, dataset: Any) -> bool:
    if type(dataset) is torch.utils.data.ChainDataset:
        return any(_is_read_directly(loader, part) for part in dataset.datasets)
    return dataset is loader


def _as_tensor(leaf: Any) -> Any:
    return to_tensor(leaf) if isinstance(leaf, np.ndarray) and leaf.dtype != object else leaf
