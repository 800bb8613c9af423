import contextlib
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
from hypothesis import strategies as st

import crossfeed as cf
from crossfeed.loaders.arrays.compiled import loop
from tests.support import write_h5

SIDES = st.sampled_from(["repeat", "fill", None])
EDGES = st.none() | SIDES | st.tuples(SIDES, SIDES)
STORAGE = st.fixed_dictionaries(
    {
        "chunk": st.sampled_from([None, 1, 2, 3, 100]),
        "filters": st.sampled_from([{}, {"compression": "gzip"}, {"scaleoffset": 0}]),
        "compiled": st.booleans(),
        "cache_bytes": st.sampled_from([0, 2**10, 2**20]),
    }
)


def sides_of(edges):
    return edges if isinstance(edges, tuple) else (edges, edges)


@contextlib.contextmanager
def stored(files, storage):
    """Writes each dict of arrays as a file, and gives a function that opens them all."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(loop, "is_on", loop.is_on and storage["compiled"]),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Skipped|.*will decode about", cf.DataWarning)
        paths = [_write(Path(folder, f"{n}.h5"), each, storage) for n, each in enumerate(files)]
        limits = cf.Limits(cache_bytes=storage["cache_bytes"])
        yield lambda key, **options: cf.open_hdf5(paths, key, limits=limits, **options)


def _write(path, datasets, storage):
    with h5py.File(write_h5(path, {}), "a") as file:
        for name, values in datasets.items():
            options = {}
            if storage["chunk"] and np.ndim(values) and np.size(values):
                chunks = tuple(min(storage["chunk"], size) for size in values.shape)
                options = {"chunks": chunks, **storage["filters"]}
            file.create_dataset(name, data=values, **options)
    return path


def everything(source):
    return source.read(slice(None))


def assert_statistics(found, values):
    values = np.concatenate([np.ravel(each) for each in values]).astype("float64")
    assert found.count == len(values)
    np.testing.assert_allclose([found.mean, found.std], [values.mean(), values.std()], atol=1e-9)
