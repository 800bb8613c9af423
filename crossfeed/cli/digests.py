"""Hash values, to compare what was read back with what was written."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from crossfeed.errors import DataError


def digest_of(value: Any) -> int:
    """Hashes the shapes, types and bits of an array, a string, or a dict of those."""
    digest = hashlib.sha256()
    for part in _parts(value):
        digest.update(part)
    return int.from_bytes(digest.digest())


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):
        for name in sorted(value):
            yield from (*_parts(name), *_parts(value[name]))
    elif isinstance(value, str | bytes):
        data = value if isinstance(value, bytes) else value.encode(errors="surrogateescape")
        yield b"%d:%b" % (len(data), data)
    elif (array := np.asarray(value)).dtype.names:  # The padding between members may differ.
        yield from _parts({name: array[name] for name in array.dtype.names})
    elif array.dtype.hasobject:
        yield repr(array.shape).encode() if array.ndim else b""
        for each in array.flat:
            yield from _parts(each)
    else:
        yield f"{array.dtype.str}{array.shape}".encode()
        yield np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def mismatch(what: str) -> DataError:
    return DataError(
        f"{what} reads back with other values than were written, so nothing was kept. "
        "Check the disk, and report this if it is sound."
    )
