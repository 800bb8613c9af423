"""The HDF5 workloads, and the files that they read."""

import os
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import h5py
import hdf5plugin
import numpy as np

from benchmarks.harness import data_folder, isolated

KEY = "data/image"
ANGLES = 100
EPISODES = 200
EPISODE_KEYS = {"states": (32,), "actions": (7,), "rewards": (), "discounts": ()}


@dataclass(frozen=True)
class Files:
    """A folder of equal files of noise. `shape` is that of each file's dataset."""

    name: str
    count: int
    shape: tuple[int, ...]
    dtype: str
    storage: dict[str, Any] = field(default_factory=dict)

    @property
    def value_range(self) -> tuple[int, int]:
        return (0, 255) if self.dtype == "uint8" else (-60, 0)

    def paths(self) -> list[Path]:
        """Written on first use."""
        folder = data_folder(f"{self.name}-{self.count}")
        paths = [folder / f"{number}.hdf5" for number in range(self.count)]
        for number, path in enumerate(paths):
            if not path.exists():
                partial = path.with_suffix(".partial")
                with h5py.File(partial, "w") as file:
                    self.fill(file, np.random.default_rng(number))
                settle(partial)
                partial.rename(path)
        return paths

    def fill(self, file: h5py.File, generator: np.random.Generator) -> None:
        speckle = generator.rayleigh(4, self.shape)  # gzip halves it.
        values = speckle if self.dtype == "uint8" else (speckle - 60).clip(-60, 0)
        file.create_dataset(KEY, data=values.astype(self.dtype), **self.storage)


class Episodes(Files):
    """Groups of four datasets, as robot demonstrations are stored. `shape` is a group's steps."""

    def fill(self, file: h5py.File, generator: np.random.Generator) -> None:
        for episode in range(EPISODES):
            for key, shape in EPISODE_KEYS.items():
                file[f"data/{episode}/{key}"] = generator.random(self.shape + shape, np.float32)


class Worms(Files):
    """WormPose's GZIP TFRecord files."""

    def paths(self) -> list[Path]:
        paths = [data_folder(self.name) / f"{number}.tfrecord" for number in range(self.count)]
        if not paths[-1].exists():  # Writing needs TensorFlow, which not every contestant has.
            isolated("tfrecord_files", "worms")
        return paths


@dataclass(frozen=True)
class Workload:
    files: Files
    batch_size: int = 32
    frames: int = 1
    """In a sample. One starts at every frame."""
    resize: int = 0
    crop: int = 0
    repeats: int = 1
    """Passes over the files in an epoch, where one would be too short to time."""
    cold: bool = False
    """The files are dropped from the page cache before each epoch."""
    latency_ms: int = 0
    endless: bool = False
    step_ms: int = 0
    """After each batch, the consumer runs pure Python for this long."""

    @property
    def is_slow(self) -> bool:
        return self.cold or bool(self.latency_ms)

    @property
    def is_tfrecord(self) -> bool:
        return isinstance(self.files, Worms)

    @property
    def is_episodes(self) -> bool:
        return isinstance(self.files, Episodes)

    @property
    def windows(self) -> int:
        """Samples in one file or group."""
        return self.files.shape[0] - self.frames + 1

    @property
    def samples(self) -> int:
        groups = self.files.count * (EPISODES if self.is_episodes else 1)
        return self.repeats * groups * self.windows

    @property
    def decodes_twice(self) -> bool:
        """Whether a reader with no cache would decode a chunk more than once in an epoch."""
        storage = self.files.storage
        return bool(storage) and (self.frames > 1 or "chunks" not in storage)


def settle(path: Path) -> None:
    """Backdate a new file: the index of one that was written moments ago is not cached."""
    os.utime(path, (time.time() - 60,) * 2)


def warm(paths: Iterable[Path]) -> None:
    """Bring files into the page cache."""
    buffer = bytearray(2**20)
    for path in paths:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def chill(paths: Iterable[Path]) -> None:
    """Drop files from the page cache."""
    for path in paths:
        with path.open("rb") as file:
            os.fdatasync(file)  # Only clean pages can go.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


_FRAMES, _LARGE = (100, 256, 256), (50, 1024, 1024)
_GZIP = Files("gzip", 60, _FRAMES, "uint8", {"compression": "gzip", "chunks": (1, 256, 256)})
_WORMS = Worms("wormpose", 4, (2500, 128, 128), "uint8")
_TILED = {"compression": "gzip", "chunks": (1, 128, 128)}
_AS_ZEA = {**hdf5plugin.Blosc("zstd", 7, hdf5plugin.Blosc.BITSHUFFLE), "chunks": (1, 256, 256)}

WORKLOADS = {
    "small": Workload(Files("small", 16, (50_000, 32, 32), "uint8"), batch_size=256),
    "raw": Workload(Files("raw", 120, _FRAMES, "float32")),
    "gzip": Workload(_GZIP),
    "auto": Workload(Files("auto", 60, _FRAMES, "uint8", {"compression": "gzip"})),
    "blosc": Workload(Files("blosc", 100, _FRAMES, "uint8", _AS_ZEA)),
    "clips": Workload(replace(_GZIP, count=20), frames=8, resize=112),
    "crops": Workload(Files("large", 80, _LARGE, "uint8"), crop=64, repeats=10),
    "crops-tiled": Workload(Files("tiled", 40, _LARGE, "uint8", _TILED), crop=64, repeats=5),
    "episodes": Workload(Episodes("episodes", 1, (1000,), "float32"), batch_size=256, frames=16),
    "wormpose": Workload(_WORMS, batch_size=128),
    "wormpose-train": Workload(_WORMS, batch_size=128, endless=True),
    "gzip-gil": Workload(_GZIP, step_ms=5),
    "gzip-cold": Workload(_GZIP, cold=True),
    "gzip-5ms": Workload(_GZIP, latency_ms=5),
}
