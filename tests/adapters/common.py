"""Small pipelines and probes that the adapters' tests share."""

import threading

import numpy as np
import tensorflow as tf

import crossfeed as cf
from crossfeed.loaders.tfdata.python_call import call_python
from tests.support import write_h5

Dataset = tf.data.Dataset


def numbers(folder, count=24, **order):
    """The numbers below `count` from an HDF5 file, shuffled with a seed, in batches of 4."""
    path = folder / f"{count}.h5"
    if not path.exists():
        write_h5(path, {"n": np.arange(count, dtype=np.int32)})
    return cf.load_hdf5(path, "n", **{"batch_size": 4, "shuffle": True, "seed": 7, **order})


def flat(batches):
    return [n for batch in batches for n in np.ravel(cf.testing.to_numpy(batch)).tolist()]


def epochs_of(dataset, count):
    """The order of each of the first epochs, by TensorFlow alone."""
    return [flat(dataset) for _ in range(count)]


def read_by(function, count):
    """A pipeline that calls Python for each number, as the file readers do."""
    return Dataset.range(count).map(
        lambda n: tf.reshape(call_python(function, [n], [tf.int64])[0], [])
    )


def pass_threads():
    names = [thread.name for thread in threading.enumerate()]
    return [name for name in names if name in ("crossfeed-prefetch", "crossfeed-stop")]
