"""`crossfeed bench`: time the suggested call on the user's own data, and some changes to it."""

import dataclasses
import resource
import time
import warnings
from typing import Any

import numpy as np
import optree

import crossfeed as cf
from crossfeed.cli import calls, terminal
from crossfeed.cli.calls import Call
from crossfeed.cli.commands.bottleneck import Timing, diagnose
from crossfeed.cli.data import Data
from crossfeed.cli.frameworks import import_tensorflow
from crossfeed.cli.terminal import counted, say, section, size_text
from crossfeed.loaders.cpus import usable_cpus
from crossfeed.loaders.limits import Limits
from crossfeed.loaders.progress import progress_bar

_BLOCK_BYTES = 512  # The unit of `ru_inblock`.
_LARGEST_BATCH_TO_GROW = 2**20


def bench(data: Data, batch_size: int, seconds: float) -> None:
    call, storage = data.workload()
    storage = dataclasses.replace(storage, is_remote=any(not f.local_path for f in data.files))
    call = call.with_options(batch_size=batch_size, shuffle=True)
    import_tensorflow()
    changes: dict[str, dict[str, Any]] = {"shuffle=False": {"shuffle": False}}
    if storage.has_blocks:
        changes['shuffle="blocks"'] = {"shuffle": "blocks"}
    threads = Call("Limits", options={"threads": 4 * Limits().thread_count})
    changes[f"limits={calls.source(threads)}"] = {"limits": threads}

    with progress_bar("Timing", len(changes) + 3, "runs", at_once=True) as bar:
        first = _time(call, seconds)
        bar.update()
        if first.batch_bytes < _LARGEST_BATCH_TO_GROW and storage.samples >= 2 * batch_size:
            changes[f"batch_size={8 * batch_size}"] = {"batch_size": 8 * batch_size}
        others = {}
        for name, options in changes.items():
            others[name] = _time(call.with_options(**options), seconds)
            bar.update()
        # The changes ran with whatever the first run left in the page cache, and so must this.
        again = _time(call, seconds)

    say(f"{data}, {counted(storage.samples, 'sample')}, {counted(usable_cpus(), 'CPU')}", bold=True)
    runs = {f"batch_size={batch_size}, shuffle=True": first, **others, "the first again": again}
    terminal.table([_row(name, timing) for name, timing in runs.items()])
    bottleneck, advice = diagnose(storage, first, again, others, usable_cpus())
    section("Bottleneck", [bottleneck])
    section("What to change", advice)
    section("The first run", calls.source(call).split("\n"), indent="")


def _row(name: str, timing: Timing) -> dict[str, str]:
    return {
        "run": name,
        "samples/s": f"{timing.rate:,.0f}" if timing.rate >= 10 else f"{timing.rate:.2f}",
        "MB/s": f"{timing.delivered_bytes / timing.seconds / 1e6:,.1f}",
        "CPUs busy": f"{timing.busy_cpus:.1f}",
        "from disk": f"{size_text(timing.disk_bytes / timing.seconds)}/s",
        "first batch": f"{timing.first_batch_seconds:.2f} s",
    }


def _time(call: Call, seconds: float) -> Timing:
    """From asking for the first batch, so that nothing is read before the clock starts."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*reading will decode about")  # The report tells it.
        dataset = call.run()
    samples = size = 0
    with cf.Loader(dataset.repeat(), "numpy") as loader:
        before, start = resource.getrusage(resource.RUSAGE_SELF), time.perf_counter()
        for batch in loader:
            leaves = optree.tree_leaves(batch, is_leaf=lambda each: isinstance(each, cf.Ragged))
            first = leaves[0]
            samples += len(first.row_splits) - 1 if isinstance(first, cf.Ragged) else len(first)
            size += sum(map(_size, leaves))
            if (elapsed := time.perf_counter() - start) >= seconds:
                break
        after = resource.getrusage(resource.RUSAGE_SELF)
    return Timing(
        samples=samples,
        batches=loader.stats.batches,
        delivered_bytes=size,
        seconds=elapsed,
        cpu_seconds=after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime,
        disk_bytes=(after.ru_inblock - before.ru_inblock) * _BLOCK_BYTES,
        first_batch_seconds=loader.stats.first_batch_seconds,
    )


def _size(leaf: Any) -> int:
    while isinstance(leaf, cf.Ragged):
        leaf = leaf.values
    return sum(map(len, leaf.flat)) if leaf.dtype == np.dtype(object) else int(leaf.nbytes)
