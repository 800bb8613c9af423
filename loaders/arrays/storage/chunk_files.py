"""What a format supplies if a dataset's chunks lie in many files, and are too many to list."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from crossfeed.loaders.arrays.geometry import Hyperslab

WHOLE_FILE = -1
"""The size of a chunk that fills a file of its own."""


class Located(NamedTuple):
    """Tells the compiled loop where some chunks lie."""

    sources: list[Any]
    """Paths, and empty bytes for the chunks that are missing."""
    which: NDArray[np.int64]
    """The source of each chunk."""
    table: NDArray[np.int64]
    """The offset, size and mask of each chunk. A missing one has size 0."""
    after_reading: Sequence[Callable[[], None]] = ()
    """Each is to be called once the chunks have been read."""


class ChunkFiles(Protocol):
    """Finds chunks by their place, which is their row-major number in the grid."""

    is_local: bool
    """Whether the chunks lie as they are in local files, as `locate` needs."""
    checks: tuple[int, ...]
    """Filters that follow the layout's own for chunks from `locate`. `fetch` undoes them itself."""

    def fetch(self, places: Sequence[int]) -> list[memoryview | None]:
        """Returns the stored bytes of each chunk, or None if it is missing."""

    def locate(self, places: NDArray[np.int64]) -> Located | None:
        """Returns None at any fault, which `fetch` will then name."""

    def watch(self, slab: Hyperslab) -> None:
        """Notes that these values are about to be cached, so a later change must be noticed."""


def locate_all(
    datasets: Sequence[ChunkFiles], owners: NDArray[np.int64], places: NDArray[np.int64]
) -> Located | None:
    """Locates chunks of several datasets. `owners` has the dataset of each place."""
    if len(datasets) == 1:
        return datasets[0].locate(places)
    sources, notes = list[Any](), list[Callable[[], None]]()
    which, table = np.empty_like(places), np.empty((len(places), 3), np.int64)
    order = owners.argsort(kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1) if len(order) else ():
        if (found := datasets[owners[rows[0]]].locate(places[rows])) is None:
            return None
        which[rows], table[rows] = found.which + len(sources), found.table
        sources += found.sources
        notes += found.after_reading
    return Located(sources, which, table, notes)
