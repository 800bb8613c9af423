"""What loading takes besides time: peak memory against torch's `DataLoader`, and the GIL.

docs/performance.md gives the method.
"""

import argparse
import functools
import math
import pkgutil
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks.contestants import CONTESTANTS, Setting, crossfeed_loader
from benchmarks.harness import CPUS, PeakMemory, Process, isolated, print_machine, table
from benchmarks.turns import run_epoch
from benchmarks.workloads import WORKLOADS, warm

ROWS = ["small", "raw", "gzip", "auto"]
_OURS = "crossfeed-torch"
_MEMORY_SECONDS = 2.5
_SPY_SECONDS, _SPY_RATE = 8, 250


def peak_memory(name: str, workload: str, setting: Setting) -> list[float]:
    """Megabytes after imports, and the peak growth. Allocators keep memory, so run it once."""
    contestant = CONTESTANTS[name]
    pkgutil.resolve_name(contestant.module)
    with PeakMemory() as peak:
        build = functools.partial(contestant.build, WORKLOADS[workload], **setting)
        run_epoch(build, _MEMORY_SECONDS)
    return [peak.at_start, peak.megabytes]


def load_for(workload: str, seconds: float) -> None:
    loader, deadline = crossfeed_loader(WORKLOADS[workload]), time.monotonic() + seconds
    while True:
        for _ in loader:
            if time.monotonic() > deadline:
                return
        if WORKLOADS[workload].decodes_twice:  # Otherwise later epochs would only copy.
            loader = crossfeed_loader(WORKLOADS[workload])


def gil_share(process: Process, workload: str) -> float:
    """The seconds in which a thread holds the GIL, for each second of CPU time."""
    process.call("footprint", "load_for", workload, 0)
    used = psutil.Process(process.pid).cpu_times
    with ThreadPoolExecutor(1) as pool, tempfile.NamedTemporaryFile() as profile:
        loading = pool.submit(process.call, "footprint", "load_for", workload, _SPY_SECONDS + 1)
        start, before = time.monotonic(), sum(used()[:2])
        spy = Path(sys.executable).with_name("py-spy")
        options = f"--gil --idle --nonblocking -f raw -r {_SPY_RATE} -d {_SPY_SECONDS}".split()
        report = subprocess.check_output(
            [spy, "record", *options, "-p", str(process.pid), "-o", profile.name], text=True
        )
        cpus = (sum(used()[:2]) - before) / (time.monotonic() - start)
        loading.result()
    # A look fails when a stack changes under it, which only the GIL's holder can cause.
    held = sum(map(int, re.findall(r"(?:Samples|Errors): (\d+)", report)))
    return held / (_SPY_RATE * _SPY_SECONDS) / cpus


def _memory(name: str, workload: str, setting: Setting) -> list[float]:
    env = CONTESTANTS[name].environment()
    return isolated("footprint", "peak_memory", name, workload, setting, env=env)


def measure(workloads: Sequence[str] = ROWS) -> str:
    rows = []
    with Process(CONTESTANTS["crossfeed-numpy"].environment()) as process:
        shares = []
        for name in workloads:
            warm(WORKLOADS[name].files.paths())
            shares.append(gil_share(process, name))
    for name, share in zip(workloads, shares, strict=True):
        workload = WORKLOADS[name]
        ways = {"Batches": {"backend": "torch"}, _OURS: {}, "torch": {"workers": CPUS}}
        peaks = [f"{sum(_memory(way, name, setting)):,.0f}" for way, setting in ways.items()]
        cache = workload.decodes_twice * workload.files.count * math.prod(workload.files.shape)
        rows.append([name, f"{share:.1%}", *peaks, f"{cache / 1e6:.0f}"])
    memory = "`Batches`", "`make_dataloader`", f"torch with {CPUS} workers", "Our chunk cache"
    return table(["Workload", "GIL share", *(f"{name}, MB" for name in memory)], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=ROWS, default=ROWS)
    print_machine("tensorflow", "torch")
    print(measure(parser.parse_args().workloads))
