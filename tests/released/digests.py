"""Short texts that stand for the batches of a pass."""

import hashlib
import os

import numpy as np

import crossfeed as cf


def digest(batches, folder, grid=None):
    """Return the number of batches, and a hash of their structures, dtypes, shapes and bytes.

    Args:
        folder: Where the data lies. It is left out of strings, as it differs from run to run.
        grid: Floats are rounded to multiples of this, if it is given.
    """
    parts = [list(_parts(cf.testing.to_numpy(batch), folder, grid)) for batch in batches]
    return f"{len(parts)} batches, {hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]}"


def _parts(value, folder, grid):
    if isinstance(value, dict):
        yield "dict", list(value)
        for each in value.values():
            yield from _parts(each, folder, grid)
    elif isinstance(value, tuple):
        yield type(value).__name__, len(value), getattr(value, "_fields", None)
        for each in value:
            yield from _parts(each, folder, grid)
    elif isinstance(value, bytes):
        yield value.replace(os.fsencode(folder), b"")
    elif value.dtype == object:
        yield "object", value.shape
        for each in value.flat:
            yield from _parts(each, folder, grid)
    else:
        yield value.dtype.str, value.shape
        if grid and value.dtype.kind == "f":
            value = np.rint(value / grid).astype("<i4")
        yield hashlib.sha256(value.tobytes()).hexdigest()
