"""Judge how well an order of samples suits the way that the data is chunked."""

import math
import warnings

import numpy as np

from crossfeed.errors import DataWarning
from crossfeed.loaders.arrays.cutting.segments import Segment
from crossfeed.loaders.arrays.cutting.table import SampleTable
from crossfeed.loaders.arrays.cutting.volumes import Volumes
from crossfeed.loaders.arrays.geometry import Geometry, count_chunks
from crossfeed.loaders.arrays.sparse.budgets import as_dense
from crossfeed.loaders.arrays.storage.cells import tile_extents
from crossfeed.loaders.arrays.storage.kept_chunks import chunks_at_once
from crossfeed.loaders.arrays.storage.layouts import DatasetLayout
from crossfeed.loaders.core.ordering.order import Blocks, Order, SampleIds

# The rest of the cache holds tiles that are finished with, and those of batches being read ahead.
_WINDOW_SHARE_OF_CACHE = 0.5
WASTE_TO_WARN_OF = 4
NEGLIGIBLE_BYTES = 16 * 1024  # Reading this much costs no more than reading one value.
_MAX_BYTES_PER_IO_THREAD = 4 * 2**20
_READ_DIRECTLY = ("contiguous", "chunked", "memory")


def chunk_blocks(table: SampleTable, cache_bytes: int) -> Blocks | None:
    """Returns the runs of samples that start in the same tiles, or None if none share a tile."""
    windows, depths, heaviest = table.windows, [], 0
    span = windows.lead + windows.span
    for segment in table.segments:
        # The deepest tile would do, but small fields (labels) are often one chunk per file.
        tiles = [_tile(table, segment, index) for index in range(len(table.fields))]
        depth = max(tiles, key=lambda tile: tile[1])[0]
        depth = max(depth, span) if any(size for _, size in tiles) else 1
        reach = depth + span - 1
        heaviest = max(heaviest, sum(size * deep * -(-reach // deep) for deep, size in tiles))
        depths.append(depth)
    if not heaviest:
        return None
    rows = (each.tolist() for each in (table.firsts, table.anchors, table.blocks, table.counts))
    starts = [
        first + _first_windows(anchor, windows.step, blocks, depth) * (count // blocks)
        for first, anchor, blocks, count, depth in zip(*rows, depths, strict=True)
        if count
    ]
    return Blocks(
        np.concatenate(starts), max(1, int(cache_bytes * _WINDOW_SHARE_OF_CACHE / heaviest))
    )


def _first_windows(anchor: int, step: int, count: int, depth: int) -> SampleIds:
    """Returns those of `count` windows that are the first to start in a tile of `depth` frames."""
    if step >= depth:
        return np.arange(count)
    last = anchor + (count - 1) * step
    borders = np.arange(anchor // depth + 1, last // depth + 1) * depth
    return np.concatenate([[0], -((anchor - borders) // step)])


def _tile(table: SampleTable, segment: Segment, index: int) -> tuple[int, int]:
    """Returns a tile's depth in frames, and a frame's bytes in the cache (0 if not cached)."""
    (field, lookup), windows, volumes = table.fields[index], table.windows, table.volumes
    layout, geometry = segment.found(lookup), segment.parts[index].geometry
    layout, geometry = as_dense(layout, geometry, in_blocks=True)
    is_patched = bool(volumes and volumes.axes[index])
    if is_patched and not layout.chunks:
        return 1, 0
    extents = tile_extents(layout, geometry)[: not field.is_whole] or (1,) * is_patched
    is_reused = is_patched or windows.lead + windows.span > windows.step
    cached = math.prod(tile_extents(layout, geometry)) > 1 or (is_reused and layout.chunks)
    if not (extents and cached):
        return 1, 0
    cells = math.prod(geometry.counts[not field.is_whole :])
    return extents[0], cells * geometry.cell_size * layout.dtype.itemsize


def suits_many_threads(table: SampleTable, index: int) -> bool:
    """Says whether a field is read without the fallback, and with little memory for each read."""
    lookup, layouts = table.fields[index][1], {}
    for segment in table.segments:
        layout, geometry = as_dense(segment.found(lookup), segment.parts[index].geometry)
        layouts[layout.access, layout.chunks, layout.dtype, id(geometry)] = layout, geometry
    for layout, geometry in layouts.values():
        tile = math.prod(tile_extents(layout, geometry)) * geometry.cell_size
        size = max(tile, math.prod(layout.chunks or ())) * layout.dtype.itemsize
        if layout.access not in _READ_DIRECTLY or size > _MAX_BYTES_PER_IO_THREAD:
            return False
    return True


def warn_of_waste(table: SampleTable, order: Order, cache_bytes: float) -> None:
    """Warns once if the loader will decode many times the bytes that it delivers."""
    worst, where, kept = 0.0, (0, 0), 0
    seen = set()
    datasets = [
        (number, index, layout, geometry)
        for number, segment in enumerate(table.segments)
        for index, (_, lookup) in enumerate(table.fields)
        for layout, geometry in [as_dense(segment.found(lookup), segment.parts[index].geometry)]
        if layout.chunks or geometry.varying[:1] != (0,)
    ]
    for _, _, layout, geometry in datasets:
        kept += math.prod(geometry.counts) * geometry.cell_size * layout.dtype.itemsize
    scattered = order.shuffle and order.shuffle != "blocks"
    miss_rate = max(0.0, 1 - cache_bytes / max(kept, 1)) if scattered else 0.0
    for number, index, layout, geometry in datasets:
        if (key := (id(geometry), layout.chunks, layout.dtype.itemsize)) not in seen:
            seen.add(key)
            frames = table.fields[index][0].frame_count
            if (volumes := table.volumes) and volumes.axes[index]:
                is_kept = chunks_at_once(layout, cache_bytes) > 0
                is_kept |= not volumes.is_tiled(index, layout, geometry)
                missed = miss_rate if is_kept else 1.0
                waste = missed * _patch_over_read(layout, geometry, frames, volumes, index)
            else:
                waste = over_read(layout, geometry, frames, miss_rate, cache_bytes, order)
            worst, where = max((worst, where), (waste, (number, index)))
    if worst < WASTE_TO_WARN_OF:
        return
    segment, lookup = table.segments[where[0]], table.fields[where[1]][1]
    chunks = segment.found(lookup).chunks
    in_fortran_order = segment.found(lookup).reversed_axes and not chunks
    remedy = "Rewrite the file " + (
        "in C order" if in_fortran_order else "with chunks shaped like a sample"
    )
    cause = f"has chunks of {chunks}" if chunks else "interleaves its samples"
    if segment.found(lookup).composite:
        remedy = "Rewrite the file as uncompressed HDF5"
        cause = "has many rows in each chunk"
    if table.volumes and table.volumes.axes[where[1]]:
        remedy = "Rewrite the file with chunks no larger than a patch"
    if miss_rate:
        remedy = f"Pass shuffle='blocks' or Limits(cache_bytes={2 * kept}), or r{remedy[1:]}"
    elif 2 * kept > cache_bytes:
        remedy = f"Pass Limits(cache_bytes={2 * kept}), or r{remedy[1:]}"
    warnings.warn(
        f"{segment.describe(lookup)} {cause}, so reading will decode about {worst:.0f} times the "
        f"bytes that it delivers. {remedy}.",
        DataWarning,
        stacklevel=2,
    )


def _patch_over_read(
    layout: DatasetLayout, geometry: Geometry, frames: int, volumes: Volumes, index: int
) -> float:
    """Returns the bytes decoded per byte of a patch that lies as well as it can in the chunks."""
    if not layout.filters or not layout.chunks:  # Plain bytes are read by position.
        return 1.0
    wanted = dict(zip(geometry.fixed, map(len, geometry.selection), strict=True))
    wanted |= {axis: frames if n == 0 else 1 for n, axis in enumerate(geometry.varying)}
    for axis, size in zip(volumes.axes[index], volumes.size + 2 * volumes.halo, strict=True):
        wanted[geometry.fixed[geometry.kept[axis]]] = int(size)
    sizes = list(map(min, layout.chunks, layout.shape))
    if math.prod(sizes) * layout.dtype.itemsize <= NEGLIGIBLE_BYTES:
        return 1.0
    return math.prod(max(1.0, sizes[axis] / max(size, 1)) for axis, size in wanted.items())


def over_read(
    layout: DatasetLayout,
    geometry: Geometry,
    frames: int,
    miss_rate: float,
    cache_bytes: float,
    order: Order,
) -> float:
    """Returns the bytes decoded per byte delivered, if `miss_rate` of reads miss the cache."""
    cell_bytes = max(1, geometry.cell_size * layout.dtype.itemsize)
    cells = math.prod(tile_extents(layout, geometry))
    decoded = cell_bytes
    if layout.chunks:
        touched = [
            count_chunks(indices, layout.chunks[axis])
            * min(layout.chunks[axis], layout.shape[axis])
            for axis, indices in zip(geometry.fixed, geometry.selection, strict=True)
        ]
        decoded = math.prod(touched) * layout.dtype.itemsize
    if cells * decoded <= NEGLIGIBLE_BYTES:
        return 1.0
    if 2 * cells * cell_bytes > cache_bytes:  # Too large to cache: decoded anew for each run.
        run = frames if order.shuffle else frames * (order.batch_size or 1)
        return decoded / cell_bytes * max(1.0, cells / run)
    return decoded / cell_bytes * max(1.0, cells / frames * miss_rate)
