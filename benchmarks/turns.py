"""One timed turn of one contestant, in that contestant's process."""

import ctypes
import functools
import gc
import itertools
import math
import pkgutil
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from benchmarks import bare
from benchmarks.contestants import CONTESTANTS, Setting
from benchmarks.harness import hold_the_gil
from benchmarks.workloads import WORKLOADS, chill

LIMIT = "limit"


class Epoch(NamedTuple):
    samples: int
    rate: float
    """Samples per second, from asking for the first batch to holding the last."""
    first_batch: float
    """Seconds, building the loader included."""


def run_epoch(
    build: Callable[[], Iterable[Any]],
    seconds: float = math.inf,
    endless_after: int = 0,
    before: Callable[[], None] = lambda: None,
    step_ms: int = 0,
) -> Epoch:
    """One pass over a new loader, or until `seconds` after its first batch.

    Of an endless stream, `endless_after` batches are timed, once its shuffle buffer is full.
    """
    began = time.perf_counter()
    loader = build()
    building = time.perf_counter() - began
    before()
    start = time.perf_counter()
    batches = iter(loader)
    head = next(batches)
    first_batch = building + time.perf_counter() - start
    deadline = time.perf_counter() + seconds
    timed: Iterable[Any] = itertools.chain([head], batches)
    if endless_after:
        start, timed = time.perf_counter(), itertools.islice(batches, endless_after)
    samples = 0
    del head
    for batch in timed:
        leaf = batch[0] if isinstance(batch, tuple | list) else batch
        samples += leaf.shape[0]
        if step_ms:
            hold_the_gil(step_ms)
        if time.perf_counter() > deadline:
            break
    values = np.asarray(leaf)
    rate = samples / (time.perf_counter() - start)
    if values.dtype != np.float32 or values.min() < 0 or not 0 < values.max() <= 1:
        raise RuntimeError("The batches are not float32 from 0 to 1.")
    return Epoch(samples, rate, first_batch)


def delay_reads(milliseconds: int) -> None:
    """Needs slow_reads.c to be preloaded."""
    ctypes.c_int.in_dll(ctypes.CDLL(None), "delay_microseconds").value = 1000 * milliseconds


def take_turn(name: str, workload_name: str, setting: Setting, seconds: float) -> Epoch:
    workload = WORKLOADS[workload_name]

    def slow_down() -> None:
        if workload.cold:
            chill(workload.files.paths())
        if workload.latency_ms:
            delay_reads(workload.latency_ms)

    try:
        if name == LIMIT:
            if not workload.is_tfrecord:
                bare.plan(workload_name)
            slow_down()
            return Epoch(workload.samples, bare.rate(workload_name, **setting), 0)
        contestant = CONTESTANTS[name]
        pkgutil.resolve_name(contestant.module)
        batches = 2 * workload.samples // workload.batch_size * workload.endless
        build = functools.partial(contestant.build, workload, **setting)
        epoch = run_epoch(build, seconds, batches, slow_down, workload.step_ms)
    finally:
        if workload.latency_ms:
            delay_reads(0)
    cut_short = workload.endless or contestant.zea or epoch.samples / epoch.rate > seconds
    if epoch.samples != workload.samples and not cut_short:
        raise RuntimeError(f"An epoch held {epoch.samples} samples, not {workload.samples}.")
    gc.collect()  # What is left of the loader must not run into the next contestant's turn.
    return epoch
