from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

_Numbers = NDArray[np.int64]

def copy(
    sources: list[Any],
    opened: Mapping[str, int],
    which: _Numbers,
    starts: _Numbers,
    strides: tuple[int, ...],
    out: NDArray[Any],
    kernel: tuple[Any, ...],
    rows: _Numbers | None,
    parts: _Numbers | None,
    chunks: _Numbers | None,
    encoding: tuple[bytes, int, bytes] | None,
    /,
) -> bool:
    """Copies boxes of values into `out`. Returns False if one cannot be read, decoded or converted.

    Args:
        sources: Paths of files, or contiguous arrays.
        opened: The descriptors of the files that are open. Any other is opened for this call.
        which: The source of each box.
        starts: The byte at which each box begins, in its source or in its decoded chunk.
        strides: In bytes, in the source. A box fills this many of the last axes of `out`.
        kernel: What `loop.kernel_for` or `loop.unpacking_kernel` returns.
        rows: The row-major number of each box's place in the other axes. By default, in order.
        parts: For each box that fills only a part of its axes, its corner and then its shape.
        chunks: For each box that lies in a chunk, its offset, its size and its skipped filters.
            A size of -1 is that of the file.
        encoding: The filters, a decoded chunk's bytes, and the value of a chunk of size 0.

    Raises:
        ValueError: If a box lies outside its source or `out`.
    """

def scatter(
    values: NDArray[Any],
    is_float: bool,
    indices: NDArray[Any],
    index_size: int,
    counts: _Numbers,
    rows: _Numbers,
    places: NDArray[np.uint32] | None,
    width: int,
    out: NDArray[Any],
    /,
) -> bool:
    """Makes row `rows[i]` of `out` of the next `counts[i]` entries of a sparse matrix.

    Returns False if an index lies outside `width`.

    Args:
        values: They have the type of `out`: float32, float64 or any integer.
        indices: int32 or int64, as `index_size` says in bytes.
        places: A uint32 for each column: 1 + its place in `out`, or 0 to leave it out.

    Raises:
        ValueError: If a row lies outside `out`, or the sizes of the arrays do not agree.
    """

def are_unchanged(paths: bytes, files: _Numbers, which: _Numbers, /) -> bool:
    """Says whether these files still have the size, inode and two times that follow their path.

    A row of `files` begins with the start of its path in `paths`, where a zero byte ends each.
    """

def link(filter: int, library: str, /) -> bool:
    """Looks up a filter's functions through a shared library, and says whether all were found."""

def instruction_set(wanted: str = "", /) -> str:
    """Returns the instruction set in use, after changing to `wanted` if this CPU has it."""
