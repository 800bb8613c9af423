import numpy as np
import tensorflow as tf

import crossfeed as cf

Dataset = tf.data.Dataset


def elements(ds):
    """One pass, with lists for arrays."""
    return [
        tf.nest.map_structure(lambda leaf: np.asarray(leaf).tolist(), element)
        for element in ds.as_numpy_iterator()
    ]


def epochs(ds, count=2):
    loader = cf.Loader(ds, "numpy")
    return [elements(loader) for _ in range(count)]


def sequences(lengths):
    """Element i is `lengths[i]` copies of i + 1."""
    numbered = Dataset.from_tensor_slices(tf.constant(lengths, tf.int32)).enumerate(1)
    return numbered.map(tf.autograph.experimental.do_not_convert(lambda i, n: tf.fill([n], i)))


def with_threads(ds, count):
    options = tf.data.Options()
    options.threading.private_threadpool_size = count
    return ds.with_options(options)


def padded(rows, value=0, width=None):
    width = max(map(len, rows)) if width is None else width
    return [[*row, *[value] * (width - len(row))] for row in rows]
