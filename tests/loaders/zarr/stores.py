"""Write small stores with zarr-python."""

import shutil
import warnings
import zipfile

import numpy as np
import zarr

import crossfeed as cf

NO_CACHE = cf.Limits(cache_bytes=0)


def write(path, values, name=None, **options):
    """Writes one array, as a store of its own or under `name`. Every chunk gets a file."""
    options = {"chunks": (1, *values.shape[1:])[: values.ndim], "dtype": values.dtype, **options}
    options.setdefault("config", {"write_empty_chunks": True})
    with warnings.catch_warnings(action="ignore"):  # Of codecs and types outside the standard.
        array = zarr.create_array(path, name=name, shape=values.shape, **options)
        if values.size:
            array[...] = values
    return path


def write_group(path, arrays, **options):
    for name, values in arrays.items():
        write(path, np.asarray(values), name, **options)
    return path


def zipped(folder, compression=zipfile.ZIP_STORED, top="", remove=False):
    path = folder.with_name(f"{folder.name}.zip")
    with zipfile.ZipFile(path, "w", compression) as archive:
        for file in sorted(folder.rglob("*")):
            archive.write(file, f"{top}{file.relative_to(folder)}")
    if remove:
        shutil.rmtree(folder)
    return path


def everything(source):
    return source.read(slice(None))


def flip(file, place):
    content = bytearray(file.read_bytes())
    content[place] ^= 1
    file.write_bytes(content)
