"""Read the cells of a composite dataset, in any geometry."""

import copy
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crossfeed.loaders.arrays.fields import Field
from crossfeed.loaders.arrays.geometry import Geometry, Request, cut, pick
from crossfeed.loaders.arrays.indexing.indexed_file import IndexedFile
from crossfeed.loaders.arrays.sparse.dense import DenseRows, as_array
from crossfeed.loaders.arrays.sparse.matrix import (
    Rows,
    StoredRows,
    TransposedRows,
    parts_of,
    stored_axis,
)
from crossfeed.loaders.arrays.sparse.ranges import spread
from crossfeed.loaders.arrays.storage.cells import Resources, open_cells, read_as_hyperslabs
from crossfeed.loaders.arrays.storage.contiguous import CellReader, Runs
from crossfeed.loaders.arrays.storage.layouts import DatasetLayout

_opening = threading.Lock()


def is_sparse(layout: DatasetLayout) -> bool:
    return layout.composite is not None and layout.composite.encoding != "member"


def is_transposed(layout: DatasetLayout, geometry: Geometry) -> bool:
    """Says whether the frames of a sparse matrix cross the rows or columns that it is stored by."""
    return is_sparse(layout) and geometry.varying[:1] == (1 - stored_axis(layout),)


def open_composite(
    layout: DatasetLayout, geometry: Geometry, file: IndexedFile, resources: Resources
) -> CellReader:
    """Does the work of `open_cells` for a dataset that is made of others."""
    if not is_sparse(layout):
        (table,) = parts_of(layout)
        rows = open_cells(table, cut(Field("rows"), table.shape, False), file, resources, False)
        read = functools.partial(_read_member, rows, table, layout.name[len(table.name) + 1 :])
        return functools.partial(read_as_hyperslabs, geometry, read)
    axis = geometry.varying[0] if geometry.varying else stored_axis(layout)
    matrix = _open_matrix(layout, axis, file, resources)
    if len(geometry.varying) == 1:
        return functools.partial(_read_rows, DenseRows(matrix, geometry.selection[0]))
    read = functools.partial(_read_hyperslabs, matrix, axis)
    return functools.partial(read_as_hyperslabs, geometry, read)


def scan_matrix(layout: DatasetLayout, file: IndexedFile, resources: Resources) -> Iterator[int]:
    """Reads and checks all of a sparse matrix as it is stored, and yields counts of bytes."""
    for _, entries in StoredRows(layout, file, resources).scan():
        yield entries.indices.nbytes + entries.values.nbytes


def _open_matrix(layout: DatasetLayout, axis: int, file: IndexedFile, resources: Resources) -> Rows:
    key = file, layout.holder, layout.name
    known: Any = resources.matrices.get(key)
    if known is None or known[0] is not layout:
        caching = copy.copy(resources)
        caching.tiles = resources.matrix_tiles
        stored = StoredRows(layout, file, caching)
        with _opening:
            if (known := resources.matrices.get(key)) is None or known[0] is not layout:
                known = resources.matrices[key] = layout, stored, TransposedRows(stored)
    as_stored: Rows = known[1]
    return as_stored if axis == stored_axis(layout) else known[2]


def _read_rows(dense: DenseRows, runs: Runs, out: NDArray[Any]) -> None:
    if out.size and runs:
        rows, targets, counts = np.array(runs, np.int64).T
        dense.read(spread(rows, counts), spread(targets, counts), out.reshape(len(out), -1))


def _read_hyperslabs(matrix: Rows, axis: int, requests: Sequence[Request]) -> None:
    for slab, out in requests:
        rows, target = as_array(slab[axis]), out.T if axis else out
        dense = target if target.flags.c_contiguous else np.empty(target.shape, out.dtype)
        if dense.size:
            DenseRows(matrix, slab[1 - axis]).read(rows, np.arange(len(rows)), dense)
        if dense is not target:
            target[...] = dense


def _read_member(
    read: CellReader, table: DatasetLayout, member: str, requests: Sequence[Request]
) -> None:
    for (rows, *rest), out in requests:
        values = np.empty(len(rows), table.dtype)
        if isinstance(rows, range) and rows.step == 1:
            read([(rows.start, 0, len(rows))], values)
        else:
            read([(int(row), place, 1) for place, row in enumerate(rows)], values)
        out[...] = pick(values[member], [range(len(rows)), *rest], [0] * out.ndim)
