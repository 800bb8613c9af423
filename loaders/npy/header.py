"""Read the header of the .npy format, and describe any NumPy array as a `DatasetLayout`."""

import ast
import functools
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from crossfeed.errors import DamageError, DataError
from crossfeed.loaders.arrays.conventions.datetimes import time_convention, with_counted_times
from crossfeed.loaders.arrays.storage.layouts import Access, DatasetLayout

SIGNATURE = b"\x93NUMPY"

_VERSIONS = {(1, 0): (2, "latin1"), (2, 0): (4, "latin1"), (3, 0): (4, "utf8")}
"""The bytes that hold the header's length, and its encoding."""
_FIRST_READ_BYTES = 512
_MAX_HEADER_BYTES = 2**20  # Parsing takes a hundred times as much memory.


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fortran_order: bool = False
    size: int = 0
    """The bytes before the values."""

    @property
    def value_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def layout(self, name: str, access: Access, start: int = 0) -> DatasetLayout:
        """Returns the layout of an array whose header begins at `start`."""
        shape = self.shape[::-1] if self.fortran_order else self.shape
        layout = DatasetLayout(name, shape, with_counted_times(self.dtype), access)
        layout.offset, layout.reversed_axes = start + self.size, self.fortran_order
        layout.convention = time_convention(self.dtype)
        return layout


def read_header(read: Callable[[int], bytes], size: int, where: str) -> Header:
    """Reads and checks the header of an array that takes `size` bytes in all.

    `read(n)` returns its first `n` bytes.
    """
    head = read(min(size, _FIRST_READ_BYTES))
    if not head.startswith(SIGNATURE):
        raise DamageError(
            f"{where} {'does not begin like a .npy file' if size else 'is empty'}. If tofile or "
            "np.memmap wrote it, it has no header: pass raw=RawArray(dtype, shape) to open_npy."
        )
    version = tuple(head[len(SIGNATURE) :][:2])
    if len(version) == 2 and version not in _VERSIONS:
        raise DamageError(
            f"{where} is damaged, or has the unknown .npy version {version}. Save it again."
        )
    width, encoding = _VERSIONS.get(version, _VERSIONS[1, 0])  # type: ignore[arg-type]
    start = len(SIGNATURE) + 2 + width
    stop = start + int.from_bytes(head[start - width : start], "little")
    if stop > size:
        raise DamageError(f"{where} is truncated within its header. Copy or download it again.")
    if stop > _MAX_HEADER_BYTES:
        raise DataError(
            f"{where} has a header of {stop} bytes, past the limit of {_MAX_HEADER_BYTES}. "
            "Save the members of its type as separate arrays."
        )
    try:
        header = _parsed((head if stop <= len(head) else read(stop))[start:stop], encoding, stop)
    except (SyntaxError, ValueError, TypeError, LookupError, RecursionError, MemoryError) as error:
        raise DamageError(f"{where} has a damaged header. Copy or save it again.") from error
    if header.dtype.hasobject:
        raise DataError(
            f"{where} holds pickled Python objects, and loading those could run any code. If you "
            "trust it, load it with np.load(allow_pickle=True), and save plain arrays."
        )
    if (missing := stop + header.value_bytes - size) > 0:
        raise DamageError(
            f"{where} is truncated: {missing} of the {header.value_bytes} bytes of its shape "
            f"{header.shape} are missing. Copy or download it again."
        )
    if missing:
        raise DataError(
            f"{where} has {-missing} bytes after its array of shape {header.shape}, which would be "
            "lost. If more was appended, as by calling np.save again on one open file, load each "
            "part and save it as a file of its own."
        )
    return header


@functools.lru_cache(maxsize=256)  # The files of a folder mostly have one header.
def _parsed(stored: bytes, encoding: str, size: int) -> Header:
    text = stored.decode(encoding)
    try:
        found = ast.literal_eval(text)
    except SyntaxError:  # Python 2 wrote a long integer as 3L.
        found = ast.literal_eval(re.sub(r"\b([0-9]+)L(?=[,)])", r"\1", text))
    shape, fortran_order = found["shape"], found["fortran_order"]
    dtype = np.lib.format.descr_to_dtype(found["descr"])
    is_shape = type(shape) is tuple and all(type(n) is int and 0 <= n < 2**63 for n in shape)
    if not is_shape or type(fortran_order) is not bool or dtype.subdtype:
        raise ValueError(text)
    return Header(shape, dtype, fortran_order and len(shape) > 1, size)
