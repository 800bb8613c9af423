"""Helpers that many tests share."""

import importlib.util
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import h5py
import numpy as np
import optree
import pytest

import crossfeed as cf

ROOT = Path(__file__).parent.parent
SAMPLES = Path(os.environ.get("CROSSFEED_SAMPLES", ROOT.parent / "shared" / "samples"))
KERAS_BACKEND = os.environ["KERAS_BACKEND"]


def needs(module):
    missing = importlib.util.find_spec(module) is None
    return pytest.mark.skipif(missing, reason=f"{module} is not installed")


needs_samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason="the public samples are absent")
trains = pytest.mark.skipif(KERAS_BACKEND == "numpy", reason="Keras cannot train on NumPy")
_BACKENDS = "numpy", "tensorflow", "jax", "torch"
every_backend = pytest.mark.parametrize(
    "backend", [pytest.param(name, marks=needs(name)) for name in _BACKENDS]
)


def write_h5(path, datasets, **options):
    """A file that looks an hour old, as the index cache requires."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, values in datasets.items():
            file.create_dataset(name, data=values, **options)
    return aged(path)


def aged(path):
    os.utime(path, (time.time() - 3600,) * 2)
    return path


def counting(*shape, dtype="float32", start=0):
    return np.arange(start, start + np.prod(shape)).reshape(shape).astype(dtype)


def batches(dataset):
    """One pass, as NumPy."""
    loader = dataset if isinstance(dataset, cf.Loader) else cf.Loader(dataset, "numpy")
    return [cf.testing.to_numpy(batch) for batch in loader]


def joined(dataset):
    """All batches of one pass, concatenated leaf by leaf."""
    return optree.tree_map(lambda *leaves: np.concatenate(leaves), *batches(dataset))


def load_all(paths, key, **options):
    return joined(cf.load_hdf5(paths, key, **{"batch_size": 7, **options}))


def assert_same(actual, expected):
    """Equal structure, shapes, dtypes and values."""
    leaves, structure = optree.tree_flatten(actual)
    expected_leaves, expected_structure = optree.tree_flatten(expected)
    assert structure == expected_structure
    for leaf, expected_leaf in zip(leaves, expected_leaves, strict=True):
        np.testing.assert_array_equal(leaf, expected_leaf, strict=True)


def run_python(code, *arguments, check=True, **environment):
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=200,
        env={**os.environ, **environment},
    )
    assert not check or result.returncode == 0, result.stderr[-3000:]
    return result


def eventually(condition):
    """Wait for what a background thread is about to do. The limit only ends a failing test."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
