"""Write and verify the HDF5 files of `convert`, which docs/topics/stored_formats.md describes."""

import contextlib
import json
import math
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import h5py
import hdf5plugin
import numpy as np
from numpy.typing import NDArray

from crossfeed.cli import child
from crossfeed.cli.arrays.reading import PIECE_BYTES, Piece
from crossfeed.cli.digests import digest_of, mismatch
from crossfeed.cli.hdf5.reading import open_pieces
from crossfeed.cli.hdf5.walk import encoded
from crossfeed.cli.watchdog import working_on
from crossfeed.errors import DamageError, DataError, printable
from crossfeed.loaders.arrays import dtypes
from crossfeed.loaders.arrays.locality import NEGLIGIBLE_BYTES
from crossfeed.loaders.files.local import LocalFile, OpenFiles
from crossfeed.loaders.hdf5 import layout
from crossfeed.loaders.hdf5.opening import H5PY_ERRORS, open_path, opened

VERSION = 1
MARK = "__crossfeed__"
# HDF5 1.8 is the first with attributes over 64 kB, and 1.10 is widely installed.
_LIBRARY_VERSIONS = ("v108", "v110")
# h5py sets `errno` on only some of the errors that have this cause.
_FAILED_WRITE = re.compile(r"(?s)(?:write failed|unable to (?:extend|close)).*?errno = (\d+)")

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


@contextlib.contextmanager
def created(draft: Path, **settings: Any) -> Iterator[h5py.File]:
    """Creates a file in a child process, and ends that at the first write that fails.

    libhdf5 crashes when it goes on to close what it could not write. Many writes happen only as
    h5py frees an object, where no exception can be raised.
    """

    def stop_if_disk_failed(error: BaseException | None) -> None:
        if found := _FAILED_WRITE.search(str(error)):
            child.give_up(OSError(int(found[1]), os.strerror(int(found[1]))))

    sys.unraisablehook = lambda lost: stop_if_disk_failed(lost.exc_value)
    try:
        file = h5py.File(draft, "x", libver=_LIBRARY_VERSIONS, **settings)
        yield file
        with working_on(size=draft.stat().st_size):
            file.close()
    except Exception as error:
        stop_if_disk_failed(error)
        raise


def write(dataset: h5py.Dataset, piece: Piece, values: NDArray[Any]) -> None:
    where = tuple(slice(run.start, run.stop) for run in piece[: dataset.ndim])
    with working_on(size=max(values.nbytes, PIECE_BYTES)):
        if dtypes.row_dtype(dataset.dtype) is None:
            dataset[where] = values
        else:  # Assignment takes rows that happen to have one length for a further axis.
            dataset.write_direct(values, dest_sel=where)


def read_back(draft: Path, written: Written, origin: str = "") -> Iterator[str]:
    """Compares each piece with its digest, and then yields the name of its dataset."""
    source = LocalFile(str(draft), OpenFiles(1))
    with opened(source) as file:
        for name, digests in written.items():
            values = open_pieces(layout.describe(file[encoded(name)], name, source, False), source)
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
    except H5PY_ERRORS as error:
        raise DamageError(f"The attributes of {name!r} are damaged: {printable(error)}") from error
    if version != VERSION:
        raise DataError(
            f"{name!r} is in version {version!r} of crossfeed's format, and this release knows "
            f"version {VERSION}. Upgrade crossfeed."
        )
