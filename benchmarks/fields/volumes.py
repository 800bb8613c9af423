"""Random patches of CT volumes, and the same through h5py in torch's `DataLoader`."""

import functools
import os
from pathlib import Path
from typing import Any

import h5py
import numpy as np

import crossfeed as cf
from benchmarks.fields.contest import Contest, spread, written

KEYS = "image", "label"
# The compression, and the bytes that a process may keep of decoded chunks.
CASES = {
    "gzip": ("gzip", 2**30),
    "gzip, 8 times the cache": ("gzip", 2**25),
    "Contiguous": (None, 2**30),
}
_VOLUMES, _SIDE, _COUNT, _FOREGROUND, _BATCH_SIZE = 8, 96, 64, 0.5, 4


def write(folder: Path, compression: str | None) -> None:
    """Writes a noisy body in air, with one labelled organ. h5py chooses the chunks."""
    rng = np.random.default_rng(0)
    for number in range(_VOLUMES):
        shape = rng.integers(140, 200), 256, 256
        z, y, x = np.ix_(*(np.linspace(-1, 1, size) for size in shape))
        centre = rng.uniform(-0.4, 0.4, 3)
        organ = (z - centre[0]) ** 2 + (y - centre[1]) ** 2 + (x - centre[2]) ** 2 < 0.06
        tissue = 40 + 60 * organ + 20 * rng.standard_normal(shape, np.float32)
        image = np.where(y**2 / 0.6 + x**2 / 0.9 < 1, tissue, -1000)
        with h5py.File(folder / f"{number}.h5", "w") as file:
            file.create_dataset("image", data=image.astype("i2"), compression=compression)
            file.create_dataset("label", data=organ.astype("u1"), compression=compression)


@functools.cache
def _generator(process: int) -> np.random.Generator:
    return np.random.default_rng(process)


class RandomPatches:
    """Finds the foreground beforehand, and keeps the datasets and their chunk caches open."""

    def __init__(self, folder: Path, cache_bytes: int) -> None:
        self.paths, self.cache_bytes, self.foreground = sorted(folder.iterdir()), cache_bytes, []
        for path in self.paths:
            with h5py.File(path) as file:
                self.foreground.append(np.argwhere(file["label"][()]))

    def __len__(self) -> int:
        return _COUNT * len(self.paths)

    @functools.cached_property
    def volumes(self) -> list[list[h5py.Dataset]]:
        cache = {"rdcc_nbytes": self.cache_bytes // (len(KEYS) * len(self.paths)), "rdcc_w0": 0}
        files = [h5py.File(path, rdcc_nslots=100_003, **cache) for path in self.paths]
        return [[file[key] for key in KEYS] for file in files]

    def cut(self, volume: int, corner: Any) -> tuple[Any, ...]:
        box = tuple(slice(start, start + _SIDE) for start in corner.tolist())
        return tuple(dataset[box] for dataset in self.volumes[volume])

    def __getitem__(self, number: int) -> tuple[Any, ...]:
        volume, rng = number // _COUNT, _generator(os.getpid())
        last, voxels = np.subtract(self.volumes[volume][0].shape, _SIDE), self.foreground[volume]
        if rng.random() < _FOREGROUND:
            return self.cut(volume, (voxels[rng.integers(len(voxels))] - _SIDE // 2).clip(0, last))
        return self.cut(volume, rng.integers(0, last + 1))


def contest(case: str) -> Contest:
    compression, cache_bytes = CASES[case]
    folder = written(f"volumes-{compression}", lambda to: write(to, compression))
    patches = cf.Patches((_SIDE,) * 3, count=_COUNT, foreground=("label", _FOREGROUND))
    options = {"axis": None, "patches": patches, "limits": cf.Limits(cache_bytes=cache_bytes)}

    def pairs(peer: Any) -> Any:
        located = cf.open_hdf5(folder, (KEYS, cf.Origin(position=True)), **options)
        for number in spread(located):
            patch, origin = located[number]
            yield patch, peer.cut(number // _COUNT, origin["position"])

    peers = {"h5py": RandomPatches(folder, cache_bytes)}
    return Contest(cf.open_hdf5(folder, KEYS, **options), peers, _BATCH_SIZE, pairs)
