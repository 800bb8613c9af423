"""Shuffled frames and windows of tokens from .npy files, against np.memmap."""

import argparse
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import crossfeed as cf
from benchmarks.harness import CPUS, data_folder, isolated, print_machine, print_table
from benchmarks.workloads import settle, warm

TURNS, SECONDS, TRIAL_SECONDS = 3, 0.8, 0.3
BATCH_SIZE, WINDOW = 64, 1025


class Workload(NamedTuple):
    file: str
    dtype: str
    """What is delivered. Frames that become floats are scaled to between 0 and 1."""

    def path(self) -> Path:
        path, rng = data_folder("npy") / f"{self.file}.npy", np.random.default_rng(0)
        if not path.exists():
            if self.file == "frames":
                np.save(path, rng.integers(0, 256, (4000, 224, 224, 3), np.uint8))
            else:
                np.save(path, rng.integers(0, 50_257, 250_000_000, np.uint16))
            settle(path)
        return path

    def source(self) -> cf.Source:
        if self.file == "tokens":
            return cf.open_npy(self.path(), frames=WINDOW, shift=1, dtype=self.dtype)
        source = cf.open_npy(self.path())
        return source.rescale((0, 255), (0, 1)) if self.dtype == "float32" else source


WORKLOADS = {
    "Frames, as stored": Workload("frames", "uint8"),
    "Frames, to float32": Workload("frames", "float32"),
    "Token windows, as stored": Workload("tokens", "uint16"),
    "Token windows, to int64": Workload("tokens", "int64"),
}


class Mapped:
    """Gives a batch for an array of sample numbers, from a map that is made once."""

    def __init__(self, workload: Workload, way: str) -> None:
        # A plain view is indexed faster than the subclass.
        self.samples = np.asarray(np.load(workload.path(), mmap_mode="r"))
        if workload.file == "tokens":
            self.samples = np.lib.stride_tricks.sliding_window_view(self.samples, WINDOW)
        self.dtype, self.way = np.dtype(workload.dtype), way

    def __getitem__(self, ids: np.ndarray) -> np.ndarray:
        if self.way == "gather":
            batch = self.samples[ids]
            if self.dtype.kind == "f":
                return np.divide(batch, np.float32(255), dtype=self.dtype)
            return batch.astype(self.dtype, copy=False)
        batch = np.empty((len(ids), *self.samples.shape[1:]), self.dtype)
        for row, number in enumerate(ids.tolist()):
            if self.dtype.kind == "f":
                np.divide(self.samples[number], np.float32(255), out=batch[row], dtype=self.dtype)
            else:
                batch[row] = self.samples[number]
        return batch

    def draws(self) -> Iterator[np.ndarray]:
        """Draws with replacement, as such loops do. It is cheaper than a permutation."""
        rng = np.random.default_rng(0)
        while True:
            yield from rng.integers(0, len(self.samples), (256, BATCH_SIZE))


def _ours(workload: Workload, _: None) -> Iterable[Any]:
    shuffle = "lazy" if workload.file == "tokens" else True
    order: dict[str, Any] = {"batch_size": BATCH_SIZE, "shuffle": shuffle, "seed": 0}
    return cf.Batches(workload.source(), "numpy", repeat=None, **order)


def _loop(workload: Workload, way: str) -> Iterable[Any]:
    mapped = Mapped(workload, way)
    return map(mapped.__getitem__, mapped.draws())


def _torch(workload: Workload, setting: tuple[str, int]) -> Iterable[Any]:
    from torch.utils.data import DataLoader

    mapped: Any = Mapped(workload, setting[0])
    return DataLoader(mapped, None, sampler=mapped.draws(), num_workers=setting[1])


WAYS = ("gather", "rows")
LOADERS: dict[str, tuple[Callable[..., Iterable[Any]], list[Any]]] = {
    "crossfeed": (_ours, [None]),
    "Loop": (_loop, ["rows"]),
    "Gather": (_loop, ["gather"]),
    "`DataLoader`": (_torch, list(itertools.product(WAYS, (0, CPUS)))),
}


def rate(loader: Iterable[Any], seconds: float) -> float:
    """Samples per second, once workers have started and much of the file is mapped."""
    batches = iter(loader)
    for lasting in (0, seconds / 2, seconds):
        start, samples = time.perf_counter(), len(next(batches))
        while (passed := time.perf_counter() - start) < lasting:
            samples += len(next(batches))
    if isinstance(loader, cf.Batches):
        loader.close()
    return samples / passed


def measure(name: str) -> dict[str, float]:
    workload = WORKLOADS[name]
    warm([workload.path()])
    source = workload.source()
    ids = np.random.default_rng(0).integers(0, len(source), BATCH_SIZE)
    for way in WAYS:
        np.testing.assert_allclose(Mapped(workload, way)[ids], source.read(ids), 1e-6, strict=True)
    best = {
        loader: max(settings, key=lambda each: rate(build(workload, each), TRIAL_SECONDS))
        for loader, (build, settings) in LOADERS.items()
    }
    rates = dict.fromkeys(LOADERS, 0.0)
    for _, (loader, (build, _)) in itertools.product(range(TURNS), LOADERS.items()):
        rates[loader] = max(rates[loader], rate(build(workload, best[loader]), SECONDS))
    return rates


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print_machine("numpy", "torch")
    rows = []
    for name in WORKLOADS:
        ours, *peers = isolated("npy", "measure", name).values()
        rows.append([name, *(f"{n:,.0f}" for n in (ours, *peers)), f"{ours / max(peers):.2f}"])
    print_table(["Samples/s", *LOADERS, "× the best peer"], rows)


if __name__ == "__main__":
    main()
