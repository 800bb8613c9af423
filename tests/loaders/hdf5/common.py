"""What the tests of HDF5 and remote files share."""

import numpy as np

from crossfeed.loaders.arrays.cutting.windows import Windows
from crossfeed.loaders.arrays.keys import Keys
from crossfeed.loaders.arrays.opening import open_reader
from crossfeed.loaders.hdf5.source import Hdf5Files
from crossfeed.loaders.limits import Limits


def read_all(paths, key, max_frames=None, **field_options):
    """The samples of one plain key, from beneath tf.data, whose tracing takes most of the time."""
    windows = Windows(span=1, step=1, limit=max_frames)
    reader = open_reader(Hdf5Files(paths), Keys(key, field_options), windows, Limits())
    (values,) = reader.read(np.arange(reader.size))
    return values
