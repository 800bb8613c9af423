"""Shuffled batches from Zarr stores, against zarr-python, tensorstore and insitubatch."""

import argparse
import collections
import concurrent.futures
import contextlib
import importlib.util
import itertools
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import zarr

from benchmarks.harness import CPUS, Process, data_folder, print_machine, print_table

TURNS, SECONDS, TRIAL_SECONDS = 3, 0.7, 0.3
CACHE_BYTES = 2**30  # crossfeed's default.

Batch = tuple[Any, np.ndarray]
"""The numbers of some samples, and their values."""


class Workload(NamedTuple):
    shape: tuple[int, ...]
    chunks: tuple[int, ...]
    shards: tuple[int, ...] | None
    batch_size: int
    codec: str = "zstd"

    @property
    def is_small(self) -> bool:
        """Only then are decoded chunks cached. Frames stand for data that exceed the memory."""
        return self.chunks[0] > 1

    def path(self) -> Path:
        sizes = (*self.shape, *self.chunks, *(self.shards or ()), self.codec)
        path = data_folder("zarr") / f"{'-'.join(map(str, sizes))}.zarr"
        if not path.exists():
            self._write(draft := path.with_suffix(".partial"))
            draft.rename(path)
        return path

    def _write(self, path: Path) -> None:
        """Writes with zarr-python's default codec, or with that of its earlier releases."""
        rng, dtype = np.random.default_rng(0), "float32" if self.is_small else "uint8"
        options: Any = {"chunks": self.chunks, "shards": self.shards, "overwrite": True}
        if self.codec == "blosc":
            options["compressors"] = zarr.codecs.BloscCodec(cname="lz4", shuffle="shuffle")
        array = zarr.create_array(path, name="x", shape=self.shape, dtype=dtype, **options)
        step = self.shape[0] // 8
        for first in range(0, self.shape[0], step):
            speckle = rng.rayleigh(4, (step, *self.shape[1:]))  # Zstandard halves it.
            array[first : first + step] = speckle.round(1).astype(dtype)

    def draws(self) -> Iterator[np.ndarray]:
        rng = np.random.default_rng(0)
        while True:
            yield from np.sort(rng.permutation(self.shape[0]).reshape(-1, self.batch_size))


WORKLOADS = {
    "Frames, Zstandard": Workload((4096, 256, 256), (1, 256, 256), None, 32),
    "Frames, Zstandard in shards": Workload((4096, 256, 256), (1, 256, 256), (64, 256, 256), 32),
    "Frames, Blosc": Workload((4096, 256, 256), (1, 256, 256), None, 32, "blosc"),
    "Small samples": Workload((2**18, 64), (256, 64), None, 256),
}


def _ahead(start: Callable[[np.ndarray], Any], workload: Workload, depth: int) -> Iterator[Batch]:
    """Keeps several batches under way. `start` returns a future."""
    pending: collections.deque[Any] = collections.deque()
    for ids in workload.draws():
        pending.append((ids, start(ids)))
        if len(pending) >= depth:
            ids, future = pending.popleft()
            yield ids, future.result()


def _ours(workload: Workload, _: None) -> Iterator[Batch]:
    import crossfeed as cf

    order: Any = {"batch_size": workload.batch_size, "shuffle": True, "seed": 0, "repeat": None}
    with cf.Batches(cf.open_zarr(workload.path(), "x"), "numpy", **order) as batches:
        yield from zip(itertools.repeat(None), batches)


_array: Any = None


def _open(path: Path) -> None:
    global _array
    _array = zarr.open_array(path / "x", mode="r")


def _read(ids: np.ndarray) -> np.ndarray:
    return _array.oindex[ids]


def _zarr(workload: Workload, workers: int) -> Iterator[Batch]:
    """Asks for a whole batch at once, which zarr-python reads concurrently."""
    if not workers:
        _open(workload.path())
        yield from ((ids, _read(ids)) for ids in workload.draws())  # It never ends.
    start = multiprocessing.get_context("spawn"), _open, (workload.path(),)
    with concurrent.futures.ProcessPoolExecutor(workers, *start) as pool:
        yield from _ahead(lambda ids: pool.submit(_read, ids), workload, 2 * workers)


def _tensorstore(workload: Workload, setting: tuple[str, int]) -> Iterator[Batch]:
    import tensorstore

    way, depth = setting
    spec = {
        "driver": "zarr3",
        "kvstore": {"driver": "file", "path": str(workload.path() / "x")},
        "context": {
            "cache_pool": {"total_bytes_limit": CACHE_BYTES if workload.is_small else 2**20},
            "file_io_concurrency": {"limit": CPUS},
            "file_io_mode": {"mode": "memmap" if way == "mapped" else "default"},
        },
        "recheck_cached_data": False,
    }
    array = tensorstore.open(spec, read=True).result()

    def start(ids: np.ndarray) -> Any:
        if way == "each":
            return tensorstore.stack([array[number] for number in ids.tolist()]).read()
        return array[ids].read()

    yield from _ahead(start, workload, depth)


def _insitubatch(workload: Workload, chunks_per_block: int) -> Iterator[Batch]:
    """It shuffles only within a block of chunks."""
    import insitubatch

    store = insitubatch.obstore_store(workload.path().as_uri())
    geometries = insitubatch.open_geometries(store, variables=["x"])
    manifest = insitubatch.split_by_chunk(geometries["x"], fractions=(1, 0, 0))
    options = {"batch_size": workload.batch_size, "block_chunks": chunks_per_block}
    options |= {"cache_budget_bytes": CACHE_BYTES} if workload.is_small else {}
    dataset = insitubatch.InSituDataset(store, manifest, geometries, **options)
    for epoch in itertools.count():
        dataset.set_epoch(epoch)
        yield from ((batch.sample_indices, batch.arrays["x"]) for batch in dataset.train)


CONTESTANTS: dict[str, tuple[Callable[..., Iterator[Batch]], Iterable[Any]]] = {
    "crossfeed": (_ours, [None]),
    "zarr-python": (_zarr, [0, CPUS]),
    "tensorstore": (_tensorstore, [*itertools.product(("batch", "mapped", "each"), (2, 8))]),
    "insitubatch": (_insitubatch, [4, 16]),
}


def rate(name: str, title: str, setting: Any, seconds: float) -> float:
    """Checks a first batch against zarr-python, and returns samples per second after a warm-up."""
    workload = WORKLOADS[title]
    with contextlib.closing(CONTESTANTS[name][0](workload, setting)) as batches:
        ids, values = next(batches)
        if ids is None:
            ids = _first_of_ours(workload)
        expected = zarr.open_array(workload.path() / "x", mode="r").oindex[np.asarray(ids)]
        np.testing.assert_array_equal(values, expected, strict=True)
        for lasting in (seconds / 2, seconds):
            start, samples = time.perf_counter(), 0
            while (passed := time.perf_counter() - start) < lasting:
                samples += len(next(batches)[1])
    return samples / passed


def _first_of_ours(workload: Workload) -> np.ndarray:
    """Returns the sample numbers of crossfeed's first batch, which any source of that size has."""
    import crossfeed as cf

    order: Any = {"batch_size": workload.batch_size, "shuffle": True, "seed": 0}
    with cf.Batches(cf.open_arrays(np.arange(workload.shape[0])), "numpy", **order) as batches:
        return next(iter(batches))


def main() -> None:
    own = sys.executable if importlib.util.find_spec("insitubatch") else None
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--insitubatch",
        metavar="PYTHON",
        help="an interpreter that has insitubatch, which needs Python 3.12. By default "
        "$CROSSFEED_INSITUBATCH, or this one",
        default=os.environ.get("CROSSFEED_INSITUBATCH", own),
    )
    pythons = dict.fromkeys(CONTESTANTS, sys.executable)
    pythons["insitubatch"] = parser.parse_args().insitubatch
    print_machine("numpy", "zarr", "tensorstore")
    rows = []
    with contextlib.ExitStack() as stack:
        processes = {n: stack.enter_context(Process(python=p)) for n, p in pythons.items() if p}
        for title, workload in WORKLOADS.items():
            for file in filter(Path.is_file, workload.path().rglob("*")):
                file.read_bytes()

            def run(name: str, *more: Any, title: str = title) -> float:
                return processes[name].call("zarr_stores", "rate", name, title, *more)

            best = {
                name: max(CONTESTANTS[name][1], key=lambda each: run(name, each, TRIAL_SECONDS))
                for name in processes
            }
            rates = dict.fromkeys(best, 0.0)
            for _, name in itertools.product(range(TURNS), best):
                rates[name] = max(rates[name], run(name, best[name], SECONDS))
            shown = [f"{rates[n]:,.0f}" if n in rates else "not installed" for n in CONTESTANTS]
            ours = rates.pop("crossfeed")
            leads = f"{ours / rates['zarr-python']:,.0f}", f"{ours / max(rates.values()):.2f}"
            rows.append([title, *shown, *leads])
    print_table(["Samples/s", *CONTESTANTS, "× zarr-python", "× the best peer"], rows)


if __name__ == "__main__":
    main()
