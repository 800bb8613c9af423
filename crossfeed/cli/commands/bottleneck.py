"""What limits a loader, judged from timed runs and from how its data is stored."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from crossfeed.cli.formats import FORMATS
from crossfeed.loaders.arrays.locality import WASTE_TO_WARN_OF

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
    has_blocks: bool = False
    """Whether `shuffle="blocks"` differs from a uniform shuffle."""
    over_read: float = 1.0
    slow_keys: Sequence[str] = ()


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


def diagnose(
    storage: Storage, first: Timing, again: Timing, changes: Mapping[str, Timing], cpus: int
) -> tuple[str, list[str]]:
    """The bottleneck, and what to change: first what was measured to help."""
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
        return (
            f"The chunks: a shuffle decodes {storage.over_read:.0f} times the bytes it delivers.",
            "Rechunk the files: crossfeed convert SRC DST.",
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
