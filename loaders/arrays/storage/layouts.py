"""Describe what an index knows about a file, as plain data that is cached without pickle."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crossfeed.loaders.arrays.conventions.convention import Convention

if TYPE_CHECKING:
    from crossfeed.loaders.arrays.meanings.terms import FieldTerms
    from crossfeed.loaders.arrays.storage.chunk_files import ChunkFiles

CHUNK_TABLE = np.dtype([("offset", "<i8"), ("size", "<u4"), ("mask", "<u4")])
"""One row per chunk of the grid, in row-major order. An unwritten chunk has size 0."""

Access = Literal["contiguous", "chunked", "library", "linked", "memory", "composite"]
"""The first two are read directly. The format's fallback reads "library", and also "linked": values
that lie in other files or are not yet flushed, and so are never cached. Nor is "memory", which the
compiled loop copies from a `MemoryFile`, and the fallback otherwise. A "composite" is read from its
parts, and counts as "linked" if one of those is."""


class Lookup(NamedTuple):
    """Names one thing to find in every file."""

    kind: Literal["dataset", "attribute", "optional scalar"]
    paths: tuple[str, ...]
    """Patterns to try in turn."""
    attribute: str = ""
    by_convention: bool = False
    """Names are those that the file's writer shows, where it stores a dataset under another."""


class Composite(NamedTuple):
    """Says how a dataset is made of others."""

    encoding: Literal["csr", "csc", "member"]
    parts: tuple["DatasetLayout", ...]
    """The data, indices and indptr of a sparse matrix, or the table that holds a member."""


@dataclass(slots=True)
class DatasetLayout:
    """Says where the values of one dataset lie, and how they are encoded."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    """The stored type of one value. An array type adds its axes to `shape` instead."""
    access: Access
    convention: Convention | None = None
    offset: int = 0
    chunks: tuple[int, ...] | None = None
    filters: tuple[int, ...] = ()
    fill: bytes = b""
    table: NDArray[Any] | None = None
    holder: str = ""
    """The file that holds the dataset, if an external link leads to it."""
    source_chunk_bytes: int = 0
    """The largest chunk among the sources of a virtual dataset."""
    written: NDArray[np.int64] | None = None
    """If some values were never written, the `Boxes` of all others."""
    declares_fill: bool = False
    """The writer chose the value that the unwritten ones read as."""
    strides: tuple[int, ...] = ()
    """The bytes from one value to the next along each axis of an array in memory."""
    reversed_axes: bool = False
    """The values lie in Fortran order, so the user's axes are those of `shape` in reverse."""
    composite: Composite | None = None
    files: "ChunkFiles | None" = None
    """Takes the place of `table` where the chunks are looked up only as they are read."""
    chunk_order: tuple[int, ...] = ()
    """The axes of a stored chunk from the slowest to the fastest, unless that is row-major."""


Decoder = Callable[[NDArray[Any]], NDArray[Any]]
CellOrder = tuple[tuple[int, NDArray[np.intp]], ...]
"""Axes of a cell, each with the indices to take along it once the cell is read."""


@dataclass(frozen=True, slots=True)
class Unpacking:
    """A `Decoder` that only makes NaN of gaps and scales, as the compiled loop can do too."""

    decode: Decoder
    convention: Convention
    dtype: np.dtype[Any]

    def __call__(self, values: NDArray[Any]) -> NDArray[Any]:
        return self.decode(values)


class RareGaps(NamedTuple):
    """Takes the place of a decoder where only gaps need one, and there are probably none."""

    low: float
    high: float
    """No value from `low` to `high` is a gap."""
    decode: Decoder


@dataclass(frozen=True, slots=True)
class Meaning:
    """The shape and type that a dataset has for the user, and how its values are decoded."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    reversed_axes: bool = False
    decode: Decoder | None = None
    cell_order: CellOrder = ()
    terms: "FieldTerms | None" = None
    gaps: RareGaps | None = None


class Match(NamedTuple):
    group: tuple[str, ...]
    """The text that each wildcard matched."""
    found: Any
    """A `DatasetLayout` for a dataset, and otherwise the value as an array."""
    elsewhere: bool = False
    """An external link leads to it."""
    passed_over: tuple[str, ...] = ()
    """Sparse matrices and categoricals that the same pattern matches, and leaves out."""


FileRecord = list[list[Match]]
"""The matches of each lookup."""
