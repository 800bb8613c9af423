"""What choosing samples, running Python code and ordering very many samples cost."""

import argparse
import itertools
import resource
import time
from collections.abc import Callable, Iterable
from typing import Any

import h5py
import numpy as np

import crossfeed as cf
from benchmarks.harness import CPUS, Process, data_folder, isolated, print_machine, print_table
from benchmarks.workloads import KEY, WORKLOADS, settle, warm

TURNS, SECONDS = 5, 1.5
ORDER: dict[str, Any] = {"shuffle": True, "seed": 0}


def rate(batches: Iterable[Any]) -> float:
    """Samples per second over as many epochs as fit into `SECONDS`, their starts included."""
    samples, start = 0, time.perf_counter()
    for batch in itertools.chain.from_iterable(itertools.repeat(batches)):
        samples += len(batch[0] if isinstance(batch, tuple | list) else batch)
        if (seconds := time.perf_counter() - start) > SECONDS:
            break
    return samples / seconds


def measure_chosen(name: str) -> dict[str, float]:
    workload = WORKLOADS[name]
    warm(paths := workload.files.paths())
    plain, *halves = (
        cf.open_hdf5(some, KEY).rescale(workload.files.value_range)
        for some in (paths, paths[::2], paths[1::2])
    )
    labels = np.random.default_rng(0).zipf(2, len(plain)).clip(max=10)
    sources = {
        "plain": plain,
        "split": plain.split([0.9, 0.1], stratify=labels)[0],
        "balanced": plain.balanced(labels),
        "mixture": cf.Source.mixture(halves, [0.7, 0.3]),
    }
    rates: dict[str, list[float]] = {kind: [] for kind in sources}
    for _, (kind, source) in itertools.product(range(2 * TURNS), sources.items()):
        with cf.Batches(source, "numpy", batch_size=workload.batch_size, **ORDER) as batches:
            rates[kind].append(rate(batches))
    found = {kind: float(np.median(np.divide(rates[kind], rates["plain"]))) for kind in sources}
    return found | {"plain": float(np.median(rates["plain"]))}


def chosen() -> None:
    rows = []
    for name in ("small", "raw", "gzip"):
        plain, *shares = isolated("sources", "measure_chosen", name).values()
        rows.append([name, f"{plain:,.0f}", *(f"{share:.0%}" for share in shares)])
    print_table(["Workload", "Plain, samples/s", "Split", "Balanced", "Mixture"], rows)


class Photos:
    """Images in memory, as a user's own dataset holds them."""

    def __init__(self, count: int, side: int) -> None:
        self.images = np.random.default_rng(0).integers(0, 256, (count, side, side, 3), np.uint8)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        return self.images[index], index % 10


def augmented(sample: Any, rng: np.random.Generator) -> Any:
    """A random crop to 7/8, a flip, a gain and noise."""
    image, label = sample
    side = len(image) * 7 // 8
    top, left = rng.integers(0, len(image) - side + 1, 2)
    image = image[top : top + side, left : left + side][:, :: rng.choice((1, -1))]
    image = image.astype(np.float32) * np.float32(rng.uniform(0.8, 1.2) / 255)
    return (image + 0.05 * rng.standard_normal(image.shape, np.float32)).clip(0, 1), label


class AugmentedPhotos(Photos):
    """Holds one generator for each worker, which is quicker than one for each sample."""

    rng = np.random.default_rng(0)

    def __getitem__(self, index: int) -> Any:
        return augmented(super().__getitem__(index), self.rng)


def _ours(size: list[int], workers: int) -> Any:
    source = cf.as_source(Photos(*size)).map(augmented, random=True, workers=workers)
    return cf.Batches(source, "numpy", batch_size=64, **ORDER)


def _torch(size: list[int], workers: int) -> Any:
    from torch.utils.data import DataLoader

    options = {"num_workers": workers, "persistent_workers": bool(workers)}
    return DataLoader(AugmentedPhotos(*size), 64, shuffle=True, **options)


def _grain(size: list[int], setting: list[int]) -> Any:
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    threads, workers = setting
    samples = grain.MapDataset.source(Photos(*size)).seed(0).shuffle().repeat()
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
    batches = samples.random_map(augmented).batch(64).to_iter_dataset(options)
    return iter(batches.mp_prefetch(grain.MultiprocessingOptions(num_workers=workers)))


_WORKERS = sorted({0, 1, CPUS, CPUS + 1})
LOADERS: dict[str, tuple[Callable[..., Any], list[Any]]] = {
    "crossfeed": (_ours, _WORKERS),
    "torch": (_torch, _WORKERS),
    "Grain": (_grain, [[0, 0], [CPUS, 0], [16, 0], [0, CPUS], [0, CPUS + 1]]),
}
_loader: Any = None


def start(name: str, size: list[int], setting: Any) -> None:
    global _loader
    _loader = LOADERS[name][0](size, setting)
    rate(_loader)  # Workers start, and are then kept.


def take_turn() -> float:
    return rate(_loader)


def python() -> None:
    rows = []
    for size in ([50_000, 32], [2000, 128]):
        best = {}
        for name, (_, settings) in LOADERS.items():
            trials = []
            for setting in settings:
                with Process() as process:
                    process.call("sources", "start", name, size, setting)
                    trials.append(process.call("sources", "take_turn"))
            best[name] = settings[np.argmax(trials)]
        rates: dict[str, float] = dict.fromkeys(best, 0)
        for _, (name, setting) in itertools.product(range(TURNS), best.items()):
            with Process() as process:
                process.call("sources", "start", name, size, setting)
                rates[name] = max(rates[name], process.call("sources", "take_turn"))
        cells = [f"{rates[name]:,.0f} ({str(best[name]).strip('[]')})" for name in best]
        lead = rates.pop("crossfeed") / max(rates.values())
        rows.append([f"{size[1]} × {size[1]} × 3", *cells, f"{lead:.2f}"])
    print_table(["Samples/s (setting)", *LOADERS, "× the best peer"], rows)


def measure_order(exponent: int, shuffle: Any, shards: int) -> list[float]:
    path = data_folder("orders") / f"{exponent}.h5"
    if not path.exists():
        with h5py.File(path, "w") as file:
            if exponent > 8:  # A sparse file.
                file.create_dataset("x", (10**exponent,), "u1", fill_time="never")[-1] = 1
            else:
                values = np.ones(10**exponent, "u1")
                file.create_dataset("x", data=values, chunks=(4096,), compression="lzf")
        settle(path)
        return []
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    order = {"shuffle": shuffle, "seed": 0, "num_shards": shards, "shard_index": 5 % shards}
    with cf.Batches(cf.open_hdf5(path, "x"), "numpy", batch_size=256, **order) as batches:
        next(iter(batches))
        seconds = time.perf_counter() - start
    return [seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 / 1e6]


def orders() -> None:
    rows = []
    for case in [
        *((8, shuffle, 1) for shuffle in (False, "lazy", True, "blocks")),
        *((8, shuffle, 8) for shuffle in (True, "blocks")),
        *((10, shuffle, 1024) for shuffle in (False, "lazy")),
    ]:
        measure = "sources", "measure_order", *case
        seconds, megabytes = isolated(*measure) or isolated(*measure)
        samples = f"{10 ** case[0]:,}"
        rows.append([samples, f"`{case[1]!r}`", case[2], f"{seconds:.2f}", f"{megabytes:,.0f}"])
    print_table(["Samples", "`shuffle`", "Shards", "First batch, s", "Peak MB added"], rows)


def main() -> None:
    parts = {part.__name__: part for part in (chosen, python, orders)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    print_machine("numpy", "torch", "grain")
    for name in parser.parse_args().parts:
        parts[name]()


if __name__ == "__main__":
    main()
