"""Write and verify the HDF5 files of `convert`, which docs/formats.md describes."""

import contextlib
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import h5py
import hdf5plugin
import numpy as np
from numpy.typing import NDArray

from crossfeed.cli.digests import digest_of, mismatch
from crossfeed.cli.hdf5.reading import PIECE_BYTES, DatasetReader, Piece
from crossfeed.cli.hdf5.walk import encoded
from crossfeed.errors import DataError
from crossfeed.loaders.arrays import dtypes
from crossfeed.loaders.arrays.locality import NEGLIGIBLE_BYTES
from crossfeed.loaders.files.local import LocalFile, OpenFiles
from crossfeed.loaders.hdf5 import layout
from crossfeed.loaders.hdf5.opening import H5PY_ERRORS, open_path, opened

VERSION = 1
MARK = "__crossfeed__"
# HDF5 1.8 is the first with attributes over 64 kB, and 1.10 is widely installed.
LIBRARY_VERSIONS = ("v108", "v110")

CODECS: dict[str, Any] = {
    "none": {},
    "gzip": {"compression": "gzip"},
    "lzf": {"compression": "lzf"},
    "lz4": hdf5plugin.LZ4(),
    "zstd": hdf5plugin.Zstd(),
    "blosc": hdf5plugin.Blosc(),
}
Written = dict[str, dict[Piece, int]]  # The digest of each piece of each dataset.


def chunks_for(shape: Sequence[int], itemsize: int, axis: int | None) -> tuple[int, ...]:
    """Returns a chunk shape that holds one sample, several small ones, or part of a huge one."""
    chunks = [max(1, size) for size in shape]
    if axis is not None:
        chunks[axis] = 1
        chunks[axis] = max(1, min(shape[axis], NEGLIGIBLE_BYTES // (math.prod(chunks) * itemsize)))
    for place in range(len(chunks)):
        rest = math.prod(chunks[place + 1 :]) * itemsize
        chunks[place] = max(1, min(chunks[place], PIECE_BYTES // rest))
    return tuple(chunks)


def write(dataset: h5py.Dataset, piece: Piece, values: NDArray[Any]) -> None:
    where = tuple(slice(run.start, run.stop) for run in piece[: dataset.ndim])
    if dtypes.row_dtype(dataset.dtype) is None:
        dataset[where] = values
    else:  # Assignment takes rows that happen to have one length for a further axis.
        dataset.write_direct(values, dest_sel=where)


def read_back(draft: Path, written: Written, origin: str = "") -> Iterator[str]:
    """Compares each piece with its digest, and then yields the name of its dataset."""
    source = LocalFile(str(draft), OpenFiles(1))
    with opened(source) as file:
        for name, digests in written.items():
            values = DatasetReader(
                layout.describe(file[encoded(name)], name, source, False), source
            )
            for piece, digest in digests.items():
                if digest_of(values.read(piece)) != digest:
                    raise mismatch(f"The copy of {name!r} in {origin!r}" if origin else repr(name))
                yield name


def mark(file: h5py.File, source_format: str, **details: str) -> None:
    file.attrs[MARK] = np.bytes_(json.dumps({"from": source_format, **details, "version": VERSION}))


def read_mark(path: Path) -> dict[str, Any] | None:
    """Returns a file's mark, which is empty if none can be read, or None if it is not HDF5."""
    with contextlib.suppress(*H5PY_ERRORS):
        if not h5py.is_hdf5(path):
            return None
        with open_path(str(path)) as file:
            return dict(json.loads(file.attrs[MARK]))
    return {}


def check_mark(file: h5py.File, name: str) -> None:
    """Refuses a file of a later version, whose meaning a conversion might lose."""
    try:
        version = json.loads(file.attrs[MARK])["version"] if MARK in file.attrs else VERSION
    except (KeyError, TypeError, ValueError):
        version = "unknown"
    if version != VERSION:
        raise DataError(
            f"{name!r} is in version {version!r} of crossfeed's format, and this release knows "
            f"version {VERSION}. Upgrade crossfeed."
        )
