"""Show a .npy file, a headerless file or a .npz archive as a `Tree` of arrays."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crossfeed.errors import DamageError, DataError
from crossfeed.loaders.arrays.indexing.lookups import FlatTree
from crossfeed.loaders.arrays.raw_array import RawArray
from crossfeed.loaders.arrays.storage.chunks import byte_view
from crossfeed.loaders.arrays.storage.layouts import DatasetLayout
from crossfeed.loaders.files import zips
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.files.finding.kinds import ending_in
from crossfeed.loaders.files.names import COMPRESSED_ENDINGS, is_hidden
from crossfeed.loaders.npy.header import SIGNATURE, Header, read_header

ROOT = "/"
"""The key of a file's only array."""

_EMPTY_ZIP = b"PK\x05\x06"
_BLOCK_BYTES = 2**20
_TELLING_BYTES = 32
_OTHER_FORMATS = {
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull`",
    b"\x89HDF\r\n": "an HDF5 file. Use open_hdf5",
    **dict.fromkeys((b"<!DOCTYPE", b"<!doctype", b"<html>"), "a web page. Fetch the file itself"),
    **dict.fromkeys((b"\x1f\x8b\x08", b"BZh", b"\xfd7zXZ", b"(\xb5/\xfd"), "compressed. Unpack it"),
    **dict.fromkeys(
        (b"\x80\x02c", b"\x80\x03c", b"\x80\x04\x95", b"\x80\x05\x95"),
        "a pickle, which could run any code. If you trust it, unpickle it and use np.save",
    ),
}


def is_npy(file: SourceFile) -> bool:
    return _first_bytes(file) == SIGNATURE


def is_npz(file: SourceFile) -> bool:
    """Says whether a file is a zip with a .npy member. A damaged one is known by its name."""
    if not _first_bytes(file).startswith((zips.SIGNATURE, _EMPTY_ZIP)):
        return False
    try:
        return file.name.lower().endswith(".npz") or bool(NpzTree(file).paths)
    except DamageError:
        return False


def _first_bytes(file: SourceFile) -> bytes:
    return bytes(file.read_bytes(0, min(len(SIGNATURE), file.identity().size)))


NUMPY = dataclasses.replace(ending_in((".npy", ".npz")), has_content=is_npy, signature=SIGNATURE)
HEADERLESS = ending_in((".bin", ".raw", ".dat", ".npy"))  # np.memmap writes no header to a .npy.


def open_tree(file: SourceFile, raw: RawArray | None = None) -> "NpyTree | NpzTree":
    """Returns the arrays of a file, which is told by its content and not by its name."""
    first = _first_bytes(file)
    if raw is None and first.startswith((zips.SIGNATURE, _EMPTY_ZIP)):
        return NpzTree(file)
    if raw is not None and (first == SIGNATURE or is_npz(file)):
        raise DataError(f"{file.name!r} has a header, which is not data. Leave out raw=.")
    if first != SIGNATURE:
        _refuse_other_formats(file, raw)
    return NpyTree(file, raw)


def _refuse_other_formats(file: SourceFile, raw: RawArray | None) -> None:
    """Names a well-known kind of file, of which raw= would make nonsense."""
    head = bytes(file.read_bytes(0, min(_TELLING_BYTES, file.identity().size)))
    # Values may begin as a short signature does by chance, so there the name must agree.
    trusts_short = raw is None or file.name.lower().endswith(COMPRESSED_ENDINGS)
    for signature, problem in _OTHER_FORMATS.items():
        if head.startswith(signature) and (trusts_short or len(signature) > 5):
            raise DamageError(f"{file.name!r} is {problem}.")


class NpyTree(FlatTree):
    """A file that is one array, at the root."""

    def __init__(self, file: SourceFile, raw: RawArray | None) -> None:
        super().__init__([""])
        self._file, self._raw = file, raw

    def layout(self, path: str) -> DatasetLayout:
        file, size = self._file, self._file.identity().size
        if self._raw is None:
            header = read_header(lambda n: bytes(file.read_bytes(0, n)), size, repr(file.name))
            return header.layout(ROOT, "contiguous")
        shape: Any = self._raw.shape
        dtype = np.dtype(self._raw.dtype)
        count, left = divmod(size, frame_bytes := math.prod(shape) * dtype.itemsize)
        if left:
            raise DamageError(
                f"{file.name!r} has {left} bytes left over after {count} frames of {frame_bytes} "
                f"bytes. Either it is truncated, or {self._raw} has the wrong type or shape."
            )
        return Header((count, *shape), dtype).layout(ROOT, "contiguous")


class NpzTree(FlatTree):
    """An archive, whose arrays are named as by `np.load`. A compressed one is a single chunk."""

    def __init__(self, file: SourceFile) -> None:
        self._zip = zips.Zip(file)
        names = (name for name in self._zip.members if name.endswith(".npy"))
        self._members = {
            "/".join(parts): name
            for name in names
            if (parts := [part for part in name.removesuffix(".npy").split("/") if part])
            and not any(map(is_hidden, parts[:-1]))
        }
        super().__init__(self._members)

    def layout(self, path: str) -> DatasetLayout:
        file, name = self._zip.source, self._members[path]
        start, size = self._zip.stored_offset(name), self._zip.members[name].file_size

        def read(count: int) -> bytes:
            if start is not None:
                return bytes(file.read_bytes(start, count))
            with self._zip.open(name) as stream:
                return stream.read(count)

        header = read_header(read, size, f"{path!r} in {file.name!r}")
        if start is not None or not header.value_bytes:
            return header.layout(path, "contiguous", start or 0)
        layout = header.layout(path, "library")
        layout.chunks = layout.shape or None
        return layout

    def unpack(self, layout: DatasetLayout, out: NDArray[Any]) -> None:
        """Fills a contiguous array with all values of a compressed member, and checks its CRC."""
        view = byte_view(out)
        with self._zip.open(self._members[layout.name]) as stream:
            stream.read(layout.offset)
            for start in range(0, len(view), _BLOCK_BYTES):
                wanted = view[start : start + _BLOCK_BYTES]
                if len(block := stream.read(len(wanted))) < len(wanted):
                    raise EOFError("it ends early")
                wanted[:] = block

    def check(self, path: str, advance: Callable[[int], Any] = lambda _: None) -> None:
        """Reads a member to its end, and raises `DamageError` if its CRC is wrong.

        `advance` is told the size of each block that is read.
        """
        with self._zip.open(self._members[path]) as stream:
            while block := stream.read(_BLOCK_BYTES):
                advance(len(block))
