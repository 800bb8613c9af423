"""Checks an installed copy from outside the checkout: `check_installed.py CHECKOUT compiled|numpy`.

The copy must hold the source and nothing else, and read by the path that is named. The script
prints a digest of the batches of each kind of data, which must not depend on that path.
"""

import contextlib
import hashlib
import os
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import h5py
import numpy as np
import scipy.sparse
import zarr
from PIL import Image

import crossfeed as cf
from crossfeed.loaders.arrays.compiled import loop


def check_files(root):
    assert not Path(cf.__file__).is_relative_to(root / "crossfeed")
    expected = {"crossfeed/py.typed", "crossfeed/loaders/arrays/compiled/_loop.pyi"}
    # This follows no symlink, so it leaves out `adapters` and `loaders`.
    expected |= {str(path.relative_to(root)) for path in (root / "crossfeed").rglob("*.py")}
    for folder in ("adapters", "loaders"):
        expected |= {f"crossfeed/{p.relative_to(root)}" for p in (root / folder).rglob("*.py")}
    if loop.is_on:
        expected.add("crossfeed/loaders/arrays/compiled/_loop.abi3.so")
    installed = {
        str(path)
        for path in metadata.files("crossfeed")
        if path.suffix != ".pyc" and not path.parts[0].endswith((".dist-info", ".."))
    }
    assert installed == expected, installed ^ expected
    assert cf.__version__ == metadata.version("crossfeed")
    for name in cf.__all__:
        getattr(cf, name)


def sources():
    """Writes one small set of each kind into the working folder, and opens them."""
    rng = np.random.default_rng(0)
    rows, volumes = rng.uniform(-1, 1, (90, 100)), rng.integers(0, 4096, (3, 16, 24, 24), "int16")
    counts = scipy.sparse.csr_array(rng.poisson(0.1, (90, 200)).astype("float32"))
    with h5py.File("data.h5", "w") as file:
        file.create_dataset("rows", data=rows, compression="gzip")
        file.create_dataset("volumes", data=volumes, chunks=(1, 8, 8, 8), compression="lzf")
        cells = file.create_group("X")
        cells.attrs.update({"encoding-type": "csr_matrix", "shape": counts.shape})
        cells.update(data=counts.data, indices=counts.indices, indptr=counts.indptr)
    np.save("rows.npy", rows.astype(">f4"))
    zarr.create_array("rows.zarr", data=rows, chunks=(5, 50), shards=(30, 100))
    for number in range(12):
        path = Path("images", "ab"[number % 2], f"{number}.{'png' if number % 3 else 'jpg'}")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (20 + number, 30, 3), "uint8")).save(path)

    patches = cf.open_hdf5("data.h5", "volumes", patches=cf.Patches((6, 10, 10), count=8))
    images = cf.open_image_folder("images", size=16)
    stored = cf.open_zarr("rows.zarr")
    return {
        "hdf5": cf.open_hdf5("data.h5", "rows").rescale((-1, 1), (0.1, 7)),
        "npy": cf.open_npy("rows.npy", frames=4).rescale((-1, 1), (0, 1)),
        "zarr": stored.standardize(stored.statistics()),
        "cells": cf.open_hdf5("data.h5", "X"),
        "patches": patches.rescale((0, 4095), (-1, 1)),
        "images": images.rescale((0, 255), (0, 1), fields=0),
    }


def digest(source):
    found = hashlib.sha256()
    for batch in cf.Batches(source, "numpy", batch_size=8, shuffle=True, seed=0):
        for array in batch if isinstance(batch, tuple) else [batch]:
            found.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
    return found.hexdigest()


if __name__ == "__main__":
    checkout, read_path = sys.argv[1:]
    assert loop.is_on == (read_path == "compiled"), loop.description()
    check_files(Path(checkout).resolve())
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["CROSSFEED_CACHE_DIR"] = str(Path(folder, "cache"))
        for kind, source in sources().items():
            print(kind, len(source), digest(source))
