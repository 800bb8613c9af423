"""Times a source and its peers in turns, each peer with its best number of workers."""

import importlib
import itertools
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import optree
import psutil
from torch.utils.data import DataLoader

import crossfeed as cf
from benchmarks.harness import CPUS, data_folder
from benchmarks.workloads import settle, warm

TURNS, SECONDS = 3, 1.0
_STILL_WARMING, _IDLE_PERCENT = 1.15, 15


class Contest(NamedTuple):
    source: Any
    peers: dict[str, Any]
    """Datasets for torch's `DataLoader`."""
    batch_size: int
    pairs: Callable[[Any], Iterable[tuple[Any, Any]]]
    """Takes a peer, and yields some of our samples, each with the peer's that must equal it."""
    finish: Callable[[Any], Any] | None = None
    """What our loop must do with each batch, so that it gets what the peers deliver."""


def written(name: str, write: Callable[[Path], Any]) -> Path:
    """Returns a folder that `write` has filled, in this run or an earlier one."""
    folder = data_folder("fields") / name
    if not folder.exists():
        draft = data_folder(f"fields/{name}.part")
        write(draft)
        for path in draft.iterdir():
            settle(path)
        draft.rename(folder)
    warm(folder.iterdir())
    return folder


def spread(source: Any) -> list[int]:
    """Returns the numbers of some samples, the first and the last among them."""
    return np.linspace(0, len(source) - 1, 40).astype(int).tolist()


def rate(batches: Iterable[Any], finish: Callable[[Any], Any] | None = None) -> float:
    """Samples per second over as many epochs as fit into `SECONDS`, their starts included."""
    while psutil.cpu_percent(0.1) > _IDLE_PERCENT:  # The last contestant may still read ahead.
        pass
    samples, start = 0, time.perf_counter()
    for batch in itertools.chain.from_iterable(itertools.repeat(batches)):
        samples += len(optree.tree_leaves(finish(batch) if finish else batch)[0])
        if (seconds := time.perf_counter() - start) > SECONDS:
            break
    return samples / seconds


def warmed(batches: Iterable[Any]) -> float:
    """Returns the rate once workers have started and caches no longer raise it."""
    before, now = 0.0, rate(batches)
    while now > _STILL_WARMING * before:
        before, now = now, rate(batches)
    return max(before, now)


def best_loader(peer: Any, batch_size: int) -> Any:
    # The loop without workers comes last, so that no worker inherits its open files.
    loaders = (
        DataLoader(peer, batch_size, True, num_workers=workers, persistent_workers=bool(workers))
        for workers in (CPUS + 1, CPUS, 0)
    )
    return max(loaders, key=warmed)


def check(contest: Contest) -> None:
    for peer in contest.peers.values():
        for ours, theirs in contest.pairs(peer):
            optree.tree_map(
                lambda our, their: np.testing.assert_array_equal(our, their, strict=True),
                ours,
                optree.tree_map(np.asarray, theirs),
            )


def measure(part: str, case: str) -> tuple[float, dict[str, tuple[float, int]]]:
    """Returns our median rate, and each peer's with its number of workers."""
    contest = importlib.import_module(f"benchmarks.fields.{part}").contest(case)
    loaders = {name: best_loader(peer, contest.batch_size) for name, peer in contest.peers.items()}
    check(contest)
    order = {"batch_size": contest.batch_size, "shuffle": True, "seed": 0}
    with cf.Batches(contest.source, "torch", **order) as batches:
        warmed(batches)
        turns = [
            [rate(batches, contest.finish), *map(rate, loaders.values())] for _ in range(TURNS)
        ]
    ours, *theirs = np.median(turns, axis=0).tolist()
    workers = [loader.num_workers for loader in loaders.values()]
    return ours, dict(zip(loaders, zip(theirs, workers, strict=True), strict=True))
