"""A workload's limit: only read, inflate and scale into a reused buffer, in C, on every CPU.

There is no framework, no GIL to share, no check, no resizing, and nobody receives the batches.
Each stored chunk is decoded once, and values are scaled while they are in the CPU's cache.
"""

import ctypes
import functools
import itertools
import math
import multiprocessing
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import h5py
import numpy as np
from imagecodecs import _blosc, _deflate
from isal import isal_zlib

from benchmarks.harness import CPUS, compiled, hold_the_gil
from benchmarks.workloads import EPISODE_KEYS, KEY, WORKLOADS, Workload

_PIECE_BYTES = 2**16
_WAITING_PROCESSES = 64


class _Work(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("inflate", "inflater", "blosc")),
        *((name, ctypes.c_void_p) for name in ("stored", "decoded", "batch")),
        *((name, ctypes.c_int64) for name in ("batch_values", "position", "is_float")),
        *((name, ctypes.c_float) for name in ("low", "width")),
    )


class Plan(NamedTuple):
    reads: np.ndarray
    """A file, an offset and a size for each read, in random order."""
    slot: int
    """Bytes to set aside for what one read decodes to."""
    values: int
    """How many values are scaled in an epoch."""


def settings(workload: Workload) -> list[dict[str, Any]]:
    counts = [CPUS, _WAITING_PROCESSES // 4, _WAITING_PROCESSES] if workload.is_slow else [CPUS]
    return [{"processes": count} for count in counts]


@functools.cache
def plan(name: str) -> Plan:
    workload, generator = WORKLOADS[name], np.random.default_rng(0)
    reads = []
    for number, path in workload.repeats * [*enumerate(workload.files.paths())]:
        with h5py.File(path) as file:
            spans, slot = _spans(workload, file, generator)
        reads += [(number, *span) for span in spans]
    side = workload.resize or workload.crop or workload.files.shape[-1]
    values = 0 if workload.is_episodes else workload.samples * workload.frames * side**2
    return Plan(generator.permutation(np.array(reads)), slot, values)


def _spans(workload: Workload, file: h5py.File, generator: Any) -> tuple[list[Any], int]:
    """The offset and size of each read from one file, and the most that one decodes to."""
    if workload.is_episodes:
        spans = []
        for group, key in itertools.product(file["data"].values(), EPISODE_KEYS):
            start, step = group[key].id.get_offset(), group[key].nbytes // len(group[key])
            spans += [(start + n * step, workload.frames * step) for n in range(workload.windows)]
        return spans, max(size for _, size in spans)
    dataset, crop = file[KEY], workload.crop
    count, side, _ = dataset.shape
    corners = generator.integers(0, side - crop + 1, (count, 2)) * bool(crop)
    if not dataset.chunks:
        row = side * dataset.dtype.itemsize
        starts = dataset.id.get_offset() + (np.arange(count) * side + corners[:, 0]) * row
        return [(start, (crop or side) * row) for start in starts.tolist()], (crop or side) * row
    chunks: list[Any] = []
    dataset.id.chunk_iter(chunks.append)

    def is_needed(frame: int, *corner: int) -> bool:
        pairs = zip(corner, corners[frame], dataset.chunks[1:], strict=True)
        return not crop or all(start - size < at < start + crop for at, start, size in pairs)

    spans = [(chunk.byte_offset, chunk.size) for chunk in chunks if is_needed(*chunk.chunk_offset)]
    return spans, math.prod(dataset.chunks)


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(compiled("bare.c", "-O3", "-march=native"))
    library.scale.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64
    library.run.argtypes = ctypes.c_void_p, ctypes.c_void_p, *[ctypes.c_int64] * 3
    return library


def _new_work(workload: Workload, slot: int) -> _Work:
    side = workload.resize or workload.crop or workload.files.shape[-1]
    sample = sum(map(math.prod, EPISODE_KEYS.values())) if workload.is_episodes else side**2
    batch = np.ones(workload.batch_size * workload.frames * sample, np.float32)
    stored, decoded = np.ones((2, 2 * max(slot, workload.frames * sample)), np.uint8)
    low, high = workload.files.value_range
    work = _Work(batch_values=len(batch), low=low, width=high - low)
    work.arrays = stored, decoded, batch
    work.stored, work.decoded, work.batch = (array.ctypes.data for array in work.arrays)
    work.is_float = workload.files.dtype == "float32"
    if workload.files.storage.get("compression") == "gzip":
        deflate = ctypes.CDLL(_deflate.__file__)
        deflate.libdeflate_alloc_decompressor.restype = ctypes.c_void_p
        work.inflater = deflate.libdeflate_alloc_decompressor()
        work.inflate = ctypes.cast(deflate.libdeflate_zlib_decompress, ctypes.c_void_p)
    elif workload.files.storage:
        work.blosc = ctypes.cast(ctypes.CDLL(_blosc.__file__).blosc_decompress_ctx, ctypes.c_void_p)
    return work


def _hdf5_work(name: str, part: int, parts: int) -> Callable[[], None]:
    workload, (reads, slot, values) = WORKLOADS[name], plan(name)
    work, mine = _new_work(workload, slot), reads[part::parts].copy()
    descriptors = np.array([os.open(path, os.O_RDONLY) for path in workload.files.paths()])
    mine[:, 0] = descriptors[mine[:, 0]]

    def run() -> None:
        arguments = mine.ctypes.data, len(mine), slot, values // len(reads)
        if _library().run(ctypes.byref(work), *arguments):
            raise RuntimeError("A read failed, or a chunk did not decode.")

    return run


def _tfrecord_work(name: str, part: int, parts: int) -> Callable[[], None]:
    """ISA-L's output is scaled as it comes, with no framing, checksum or parsing."""
    workload = WORKLOADS[name]
    work = _new_work(workload, 0)

    def run() -> None:
        for path in workload.files.paths()[part::parts]:
            inflater = isal_zlib.decompressobj(31)
            with path.open("rb", buffering=0) as file:
                while data := inflater.unconsumed_tail or file.read(_PIECE_BYTES):
                    values = inflater.decompress(data, work.batch_values)
                    _library().scale(ctypes.byref(work), values, len(values))

    return run


def rate(name: str, processes: int) -> float:
    """Samples per second. The clock starts when every process is ready."""
    workload, context = WORKLOADS[name], multiprocessing.get_context("fork")
    count = processes + bool(workload.step_ms)  # One more takes the steps.
    barrier = context.Barrier(count + 1, timeout=60)
    _library()

    def run(part: int) -> None:
        steps = workload.samples / workload.batch_size
        work: Callable[[], None] = functools.partial(hold_the_gil, workload.step_ms * steps)
        if part < processes:
            work = (_tfrecord_work if workload.is_tfrecord else _hdf5_work)(name, part, processes)
        barrier.wait()
        began[part] = time.perf_counter()
        work()
        ended[part] = time.perf_counter()
        barrier.wait()

    began, ended = (context.RawArray("d", count) for _ in range(2))
    children = [context.Process(target=run, args=(part,)) for part in range(count)]
    for child in children:
        child.start()
    barrier.wait()
    barrier.wait()
    for child in children:
        child.join()
    return workload.samples / (max(ended) - min(began))
