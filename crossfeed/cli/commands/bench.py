"""`crossfeed bench`: time the suggested call on the user's own data, and some changes to it."""

import itertools
import math
import resource
import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import optree

import crossfeed as cf
from crossfeed.cli import calls, terminal
from crossfeed.cli.calls import Call
from crossfeed.cli.data import Data
from crossfeed.cli.formats import FORMATS
from crossfeed.cli.terminal import counted, say, section, size_text
from crossfeed.cli.watchdog import working_on
from crossfeed.loaders.arrays.compiled import loop
from crossfeed.loaders.arrays.locality import WASTE_TO_WARN_OF
from crossfeed.loaders.cpus import usable_cpus
from crossfeed.loaders.limits import Limits
from crossfeed.loaders.progress import progress_bar

_BLOCK_BYTES = 512  # The unit of `ru_inblock`.
_LARGEST_BATCH_TO_GROW = 2**20
_GAIN_ABOVE_NOISE = 1.3
_IDLE_CPUS = 0.7  # With less than this busy, not even one thread was always at work.
_MAX_TIME_STARTING = 0.25
_SHORT_PASS_SECONDS = 0.05


@dataclass(frozen=True, kw_only=True)
class Storage:
    format: str
    samples: int
    is_remote: bool = False
    compression: str = ""
    decodes_images: bool = False
    has_blocks: bool = False  # Whether `shuffle="blocks"` differs from a uniform shuffle.
    over_read: float = 1.0
    slow_keys: Sequence[str] = ()
    sample_bytes: int = 0  # The most that is decoded to read one sample.


@dataclass(frozen=True, kw_only=True)
class Timing:
    samples: int
    batches: int
    delivered_bytes: int
    seconds: float
    cpu_seconds: float
    disk_bytes: int
    first_batch_seconds: float

    @property
    def rate(self) -> float:
        return self.samples / self.seconds

    @property
    def busy_cpus(self) -> float:
        return self.cpu_seconds / self.seconds

    @property
    def batch_bytes(self) -> float:
        return self.delivered_bytes / self.batches


def bench(data: Data, batch_size: int, seconds: float) -> None:
    call, storage, first, others, again = data.guarded(
        lambda sound: _measure(sound, batch_size, seconds)
    )
    say(f"{data}, {counted(storage.samples, 'sample')}, {counted(usable_cpus(), 'CPU')}", bold=True)
    say(loop.description())
    runs = {f"batch_size={batch_size}, shuffle=True": first, **others, "the first again": again}
    terminal.table([_row(name, timing) for name, timing in runs.items()])
    bottleneck, advice = diagnose(storage, first, again, others, usable_cpus())
    section("Bottleneck", [bottleneck])
    section("What to change", advice)
    section("The first run", calls.source(call.batched()).split("\n"), indent="")


def _measure(
    data: Data, batch_size: int, seconds: float
) -> tuple[Call, Storage, Timing, dict[str, Timing], Timing]:
    """Returns the call, its storage, and the timings of it, of each change, and of it again."""
    call, storage = data.workload()
    storage = replace(storage, is_remote=any(not f.local_path for f in data.files))
    call = call.with_options(batch_size=batch_size, shuffle=True)
    changes: dict[str, dict[str, Any]] = {"shuffle=False": {"shuffle": False}}
    if storage.has_blocks:
        changes['shuffle="blocks"'] = {"shuffle": "blocks"}
    threads = call.options.get("limits", Call("Limits"))
    threads = threads.with_options(threads=4 * Limits().thread_count)
    changes[f"limits={calls.source(threads)}"] = {"limits": threads}

    with (
        working_on(size=batch_size * storage.sample_bytes),
        progress_bar("Timing", len(changes) + 3, "runs", at_once=True) as bar,
    ):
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
    return call, storage, first, others, again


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
    """Times the call from the request for its first batch, before which nothing is read."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*reading will decode about")  # The report tells it.
        loader = _loader(call)
    samples = size = batches = 0
    with loader:
        before, start = resource.getrusage(resource.RUSAGE_SELF), time.perf_counter()
        for batch in itertools.chain.from_iterable(itertools.repeat(loader)):
            leaves = optree.tree_leaves(batch, is_leaf=lambda each: isinstance(each, cf.Ragged))
            first = leaves[0]
            samples += len(first.row_splits) - 1 if isinstance(first, cf.Ragged) else len(first)
            size += sum(map(_size, leaves))
            elapsed, batches = time.perf_counter() - start, batches + 1
            if batches == 1:
                first_batch = elapsed
            if elapsed >= seconds:
                break
        after = resource.getrusage(resource.RUSAGE_SELF)
    return Timing(
        samples=samples,
        batches=batches,
        delivered_bytes=size,
        seconds=elapsed,
        cpu_seconds=after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime,
        disk_bytes=(after.ru_inblock - before.ru_inblock) * _BLOCK_BYTES,
        first_batch_seconds=first_batch,
    )


def _loader(call: Call) -> Any:
    if call.opens_source:
        return call.batched().run()
    terminal.import_tensorflow()
    return cf.Loader(call.run(), "numpy")


def _size(leaf: Any) -> int:
    while isinstance(leaf, cf.Ragged):
        leaf = leaf.values
    return sum(map(len, leaf.flat)) if leaf.dtype == np.dtype(object) else int(leaf.nbytes)


def diagnose(
    storage: Storage, first: Timing, again: Timing, changes: Mapping[str, Timing], cpus: int
) -> tuple[str, list[str]]:
    """Returns the bottleneck and the advice, which starts with the changes that were faster."""
    if again.first_batch_seconds > _MAX_TIME_STARTING * again.seconds:
        return (
            f"Unknown: the first batch took {again.first_batch_seconds:.2f} s of a run of "
            f"{again.seconds:.2f} s, so the rates tell little.",
            [f"Measure again with --seconds {math.ceil(10 * again.first_batch_seconds)}."],
        )
    best = max(first.rate, again.rate)
    gains = {name: timing.rate / best for name, timing in changes.items()}
    helped = {name: gain for name, gain in gains.items() if gain >= _GAIN_ABOVE_NOISE}
    advice = [
        f"Pass {name}: {gain:.1f} times as fast here."
        for name, gain in sorted(helped.items(), key=lambda pair: -pair[1])
        if name != "shuffle=False"  # Training needs the shuffle. That run only tells its cost.
    ]
    batches_are_small = any(name.startswith("batch_size") for name in helped)
    bottleneck, remedy = _cause(storage, first, best, batches_are_small, cpus)
    return bottleneck, advice + [remedy] * bool(remedy) or ["Nothing that was tried is faster."]


def _cause(
    storage: Storage, first: Timing, rate: float, batches_are_small: bool, cpus: int
) -> tuple[str, str]:
    busy = f"{first.busy_cpus:.1f} of {cpus} CPUs were busy"
    if storage.over_read >= WASTE_TO_WARN_OF:
        can_convert = storage.format in FORMATS[storage.format].converters
        return (
            f"The chunks: a shuffle decodes {storage.over_read:.0f} times the bytes it delivers.",
            "Rechunk the files: crossfeed convert SRC DST."
            if can_convert
            else "Write the data again, with chunks shaped like a sample.",
        )
    if first.busy_cpus < _IDLE_CPUS:
        if storage.is_remote:
            return f"The network: only {busy}.", "Pass remote=cf.Remote(download=True)."
        if first.disk_bytes:
            return f"The disk: only {busy}.", "Copy the files to a faster, local disk."
        return (
            f"Waiting, for a network file system or for other programs: only {busy}.",
            "Copy the files to a local disk, or measure again on an idle machine.",
        )
    if storage.samples / rate < _SHORT_PASS_SECONDS:
        return (
            f"Starting passes: a whole one takes only {1000 * storage.samples / rate:.1f} ms.",
            "Data this small will not hold up a training step.",
        )
    if storage.decodes_images:
        return (
            f"Decoding images: {busy}.",
            "Use more CPUs, or decode once and keep the pixels with cf.steps.cache.",
        )
    if batches_are_small:
        return f"The fixed cost of each batch: one holds only {first.batch_bytes:,.0f} bytes.", ""
    cause: tuple[str, str] = FORMATS[storage.format].data_class.cpu_bottleneck(storage, busy)
    return cause
