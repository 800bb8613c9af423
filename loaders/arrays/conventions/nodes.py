"""Read attributes and small arrays through what the groups and arrays of h5py and Zarr share."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Node = Any
"""A group, with `attrs`, `get` and `in`; or an array, with `attrs`, `shape`, `dtype` and `[]`."""

_MAX_CHUNK_BYTES = 2**26
_MAX_LABELS = 2**24


def is_array(node: Node) -> bool:
    return hasattr(node, "dtype")


def is_group(node: Node) -> bool:
    return hasattr(node, "keys")


def group_at(root: Node, parts: list[str]) -> Node:
    """Returns the node that these names lead to, or None."""
    return root.get("/".join(parts)) if parts else root


def text(node: Node, name: str) -> str:
    """Returns an attribute that is one string, and otherwise ""."""
    value = _attribute(node, name)
    found = _plain(value.item()) if value.size == 1 else None
    return found if isinstance(found, str) else ""


def numbers(node: Node, name: str) -> NDArray[Any]:
    """Returns an attribute's numbers in one row, which is empty if it has none."""
    value = _attribute(node, name)
    return value.ravel() if value.dtype.kind in "biuf" and value.itemsize <= 8 else np.empty(0)


def is_small(array: Node, most: int) -> bool:
    """Says whether an array has at most this many values, in chunks that are cheap to decode."""
    chunk_bytes = math.prod(array.chunks or ()) * array.dtype.itemsize
    return math.prod(array.shape) <= most and chunk_bytes <= _MAX_CHUNK_BYTES


def values(array: Node) -> NDArray[Any]:
    """Reads an array that describes another. Raises `ValueError` if it is missing or huge."""
    if not is_array(array) or not is_small(array, _MAX_LABELS):
        raise ValueError("an array that describes it is missing, or too large")
    return np.asarray(array[...])


def labels(found: NDArray[Any]) -> list[Any]:
    """Returns names or numbers as a flat list of JSON values."""
    return [_plain(each) for each in found.ravel().tolist()]


def _attribute(node: Node, name: str) -> NDArray[Any]:
    try:
        return np.asarray(node.attrs[name] if name in node.attrs else ())  # noqa: SIM401
    except (OSError, TypeError, ValueError):  # NumPy lacks its type, so no convention uses it.
        return np.empty(0)


def _plain(value: Any) -> Any:
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value
