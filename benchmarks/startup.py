"""What a torch program pays for its first batch, against importing torch alone.

docs/performance.md gives the method.
"""

import re
import statistics
import time
from pathlib import Path

from benchmarks.harness import isolated, print_machine, print_table

TURNS = 5
ROWS = [
    ("torch", ""),
    *((way, workload) for way in ("Batches", "Loader") for workload in ("small", "raw")),
]
_PROGRAMS = {
    "torch": "`import torch` alone",
    "Batches": '`Batches(open_hdf5(...), "torch")`',
    "Loader": '`Loader(load_hdf5(...), "torch")`',
}


def start(way: str, folder: str, key: str, batch_size: int) -> tuple[float, float]:
    """Returns the seconds and the peak megabytes. The process must have imported no NumPy yet."""
    began = time.perf_counter()
    import torch

    if way != "torch":
        import crossfeed as cf

        order = {"batch_size": batch_size, "shuffle": True, "seed": 0}
        if way == "Batches":
            loader = cf.Batches(cf.open_hdf5(folder, key), "torch", **order)
        else:
            loader = cf.Loader(cf.load_hdf5(folder, key, **order), "torch")
        batches = iter(loader)
        if not isinstance(next(batches), torch.Tensor):
            raise RuntimeError("The batch is no tensor.")
    seconds = time.perf_counter() - began
    time.sleep(0.3)  # The memory of the batches that are read ahead counts too.
    # `getrusage` would give the parent's peak where that is higher.
    (peak,) = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return seconds, int(peak) * 1024 / 1e6


def main() -> None:
    from benchmarks.workloads import KEY, WORKLOADS, warm

    turns: dict[tuple[str, str], list[list[float]]] = {row: [] for row in ROWS}
    for _ in range(TURNS + 1):  # The first turn fills the index and the page cache.
        for way, name in ROWS:
            workload = WORKLOADS[name or "small"]
            warm(paths := workload.files.paths())
            arguments = way, str(paths[0].parent), KEY, workload.batch_size
            turns[way, name].append(isolated("startup", "start", *arguments))
    medians = {
        row: list(map(statistics.median, zip(*found[1:], strict=True)))
        for row, found in turns.items()
    }
    alone = medians[ROWS[0]]
    print_machine("torch", "tensorflow")
    print_table(
        ["Program", "Workload", "Seconds", "× torch", "Peak MB", "× torch"],
        (
            [
                _PROGRAMS[way],
                name,
                f"{s:.2f}",
                f"{s / alone[0]:.2f}",
                f"{mb:,.0f}",
                f"{mb / alone[1]:.2f}",
            ]
            for (way, name), (s, mb) in medians.items()
        ),
    )


if __name__ == "__main__":
    main()
