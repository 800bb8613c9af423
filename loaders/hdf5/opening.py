"""Open files with h5py, and say why when that fails."""

import contextlib
import errno
import io
import os
from collections.abc import Iterator
from typing import Any

import h5py
import hdf5plugin  # noqa: F401  (Importing it registers its filters with h5py.)

from crossfeed.errors import DamageError, DataError, printable
from crossfeed.loaders.files.base import SourceFile, with_retries
from crossfeed.loaders.files.inodes import InodeSet
from crossfeed.loaders.files.stream import Stream

H5PY_ERRORS = (OSError, KeyError, RuntimeError, TypeError, ValueError, OverflowError)
"""h5py maps HDF5's errors onto all of these."""

_REMOTE_BLOCK_BYTES = 64 * 1024  # Metadata comes in many small reads that lie close together.
_NO_LOCKING = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, 524)
_OTHER_FORMATS = {
    b"CDF": "a classic netCDF file. Convert it with `nccopy -k netCDF-4`",
    b"MATLAB 5": "a MATLAB file from before version 7.3. Save it with `-v7.3`",
    b"\x0e\x03\x13\x01": "an HDF4 file. Convert it with `h4toh5`",
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull`",
    b"\x1f\x8b": "compressed with gzip. Unpack it",
    b"PK\x03\x04": "a zip archive. Unpack it",
    b"\x93NUMPY": "a NumPy file",
    **dict.fromkeys(
        (b"<!DOCTYPE", b"<!doctype", b"<html"), "a web page, perhaps a login. Fetch the file itself"
    ),
}


@contextlib.contextmanager
def opened(source: SourceFile) -> Iterator[h5py.File]:
    """Opens the file briefly, as a handle held open would restrict how the user may open it."""
    open_file = open_by_name if source.local_path else open_by_bytes
    with source.read_under_lock(), open_file(source) as file:
        yield file


def open_by_name(source: SourceFile) -> h5py.File:
    try:
        return with_retries(source.name, lambda: open_path(str(source.local_path)), _is_transient)
    except H5PY_ERRORS as error:
        raise _explained(source, error) from error


def open_path(path: str) -> h5py.File:
    """Opens a file with each locking setting in turn, as all its handles must agree on one."""
    for locking in (None, False, True):
        try:
            return h5py.File(path, "r", locking=locking)
        except OSError as error:
            if not ("locking" in str(error) or error.errno in _NO_LOCKING):
                raise
    return h5py.File(path, "r", locking="best-effort")


def open_by_bytes(source: SourceFile) -> h5py.File:
    """Opens a handle that takes no lock or descriptor, and so never conflicts with the user's."""
    stream: Any = Stream(source)
    if source.local_path is None:
        stream = io.BufferedReader(stream, _REMOTE_BLOCK_BYTES)
    try:
        return h5py.File(stream, "r")
    except H5PY_ERRORS as error:
        raise _explained(source, error) from error


def files_being_written() -> set[str]:
    """Returns the inodes of files that this process is writing, whose bytes may lag behind."""
    inodes = InodeSet()
    kinds = h5py.h5f.OBJ_FILE | h5py.h5f.OBJ_GROUP | h5py.h5f.OBJ_DATASET
    for identifier in h5py.h5f.get_obj_ids(types=kinds):
        with contextlib.suppress(*H5PY_ERRORS):  # Closed meanwhile, or not on a disk.
            file = h5py.h5i.get_file_id(identifier)
            if file.get_intent() & h5py.h5f.ACC_RDWR:
                inodes.add(str(os.stat(file.name).st_ino))
    return inodes


def _is_transient(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.EIO, errno.ESTALE, errno.ETIMEDOUT)


def _explained(source: SourceFile, error: Exception) -> Exception:
    name, text = source.name, str(error)
    if isinstance(error, FileNotFoundError):
        return FileNotFoundError(f"{name!r} does not exist.")
    if isinstance(error, BlockingIOError) or "already open for write" in text:
        return DataError(
            f"{name!r} is locked: another process has it open for writing. Let that process close "
            "it. If the writer crashed, run `h5clear -s` on the file."
        )
    if "truncated file" in text:
        return DamageError(f"{name!r} is truncated. Copy or download it again. ({printable(text)})")
    if "signature not found" in text:
        return DamageError(f"{name!r} is not an HDF5 file: {_what_it_is(source)}.")
    if isinstance(error, OSError) and error.errno:
        return DataError(f"{name!r} cannot be opened: {os.strerror(error.errno)}.")
    return DamageError(f"{name!r} is damaged. Restore it from a copy. ({printable(text)})")


def _what_it_is(source: SourceFile) -> str:
    start = bytes(source.read_bytes(0, min(32, source.identity().size)))
    known = (what for magic, what in _OTHER_FORMATS.items() if start.startswith(magic))
    what = next(known, "of some other format" if start else "empty")
    return f"it is {what}, or leave it out of the paths"
