"""What the index knows about a file. Plain data, which the cache stores without pickle."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

CHUNK_TABLE = np.dtype([("offset", "<i8"), ("size", "<u4"), ("mask", "<u4")])
"""One row per chunk of the grid, in row-major order. An unwritten chunk has size 0."""

Access = Literal["contiguous", "chunked", "library", "linked"]
"""How the values are read: directly (the first two); by h5py from the file's bytes; or by h5py
from the file's name, for data in other files or not yet flushed by this process."""


class Lookup(NamedTuple):
    """One thing to find in every file."""

    kind: Literal["dataset", "attribute", "optional scalar"]
    paths: tuple[str, ...]
    """Patterns to try in turn."""
    attribute: str = ""


@dataclass(slots=True)
class DatasetLayout:
    """Where the values of one dataset lie."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    """As h5py reads it. An array type adds its axes to `shape`."""
    access: Access
    convention: dict[str, Any] = field(default_factory=dict)
    """The MATLAB or netCDF attributes that bear on the values."""
    offset: int = 0
    chunks: tuple[int, ...] | None = None
    filters: tuple[int, ...] = ()
    fill: bytes = b""
    table: NDArray[Any] | None = None
    holder: str = ""
    """The file that holds the dataset, if an external link leads to it."""
    source_chunk_bytes: int = 0
    """The largest chunk among the sources of a virtual dataset."""


Decoder = Callable[[NDArray[Any]], NDArray[Any]]


@dataclass(frozen=True, slots=True)
class Meaning:
    """The shape and type that a dataset has for the user, and how its values are decoded."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    reversed_axes: bool = False
    decode: Decoder | None = None


class Match(NamedTuple):
    group: tuple[str, ...]
    """The text that each wildcard matched."""
    found: Any
    """A `DatasetLayout` for a dataset, and otherwise the value as an array."""
    elsewhere: bool = False
    """An external link leads to it."""


FileRecord = list[list[Match]]
"""The matches of each lookup."""
