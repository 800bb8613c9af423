"""Work out what reading a sparse matrix costs, and refuse what would not fit the limits."""

import functools
import math

import numpy as np

from crossfeed.errors import DataError, listing
from crossfeed.loaders.arrays.cutting.table import SampleTable
from crossfeed.loaders.arrays.fields import Field
from crossfeed.loaders.arrays.geometry import Geometry, cut
from crossfeed.loaders.arrays.sparse.cells import is_sparse, is_transposed
from crossfeed.loaders.arrays.sparse.matrix import TransposedRows, parts_of, stored_axis
from crossfeed.loaders.arrays.sparse.ranges import is_uncompressed
from crossfeed.loaders.arrays.storage.cells import Resources
from crossfeed.loaders.arrays.storage.layouts import DatasetLayout

# Rows end anywhere within a chunk, so the chunks at both ends of a block are decoded twice.
_CHUNKS_IN_A_BLOCK = 4


def reserve_memory(table: SampleTable, resources: Resources) -> None:
    """Takes the memory for transposed matrices out of the cache, and checks the sizes of chunks."""
    needs: dict[str, int] = {}
    by_gene, limits = False, resources.limits
    for segment in table.segments:
        for (_, lookup), part in zip(table.fields, segment.parts, strict=True):
            layout = segment.found(lookup)
            for each in parts_of(layout):
                if (size := math.prod(each.chunks or ()) * each.dtype.itemsize) > limits.item_bytes:
                    raise DataError(
                        f"{segment.describe(lookup)} has chunks of {size} bytes, past the limit of "
                        f"{limits.item_bytes}. If that is right, raise Limits(item_bytes=)."
                    )
            if is_transposed(layout, part.geometry):
                needs[segment.describe(lookup)] = TransposedRows.bytes_for(layout)
                by_gene |= stored_axis(layout) == 1
    if (total := sum(needs.values())) > limits.cache_bytes:
        stored, wanted = ("gene (CSC)", "csr") if by_gene else ("cell (CSR)", "csc")
        raise DataError(
            f"{listing(list(needs), most=3)} {'is' if len(needs) == 1 else 'are'} stored by "
            f"{stored}, and transposing in memory takes {total:,} bytes, more than cache_bytes. "
            f"Pass limits=Limits(cache_bytes={total + limits.cache_bytes}), or write the file "
            f"again after `adata.X = adata.X.to{wanted}()`."
        )
    resources.tiles.budget -= total


def as_dense(
    layout: DatasetLayout, geometry: Geometry, in_blocks: bool = False
) -> tuple[DatasetLayout, Geometry]:
    """Returns a dense dataset that costs about as much to read, or any other dataset as it is.

    Its rows have the bytes of an average row's entries, and its chunks as many rows as the stored
    ones do. With `in_blocks`, its chunks are the blocks of `shuffle="blocks"`.
    """
    if not is_sparse(layout):
        return layout, geometry
    parts, rows = parts_of(layout)[:2], layout.shape[stored_axis(layout)]
    entries = parts[0].shape[0] / max(rows, 1)
    shape = rows, max(1, round(entries * sum(part.dtype.itemsize for part in parts)))
    dense = DatasetLayout(layout.name, shape, np.dtype(np.uint8), "library")
    if entries and len(geometry.varying) == 1 and not is_transposed(layout, geometry):
        if all(part.access in ("contiguous", "chunked") for part in parts):
            dense.access = "contiguous"
        chunks = [p.chunks[0] for p in parts if p.chunks and (in_blocks or not is_uncompressed(p))]
        if chunks:
            depth = math.ceil(max(chunks) * (_CHUNKS_IN_A_BLOCK if in_blocks else 1) / entries)
            dense.chunks = min(depth, rows), shape[1]
            dense.access = "chunked" if dense.access == "contiguous" else "library"
    return dense, _by_rows(shape)


@functools.lru_cache(maxsize=256)
def _by_rows(shape: tuple[int, int]) -> Geometry:
    return cut(Field("rows"), shape, False)
