"""Tell whether a loader would read chunks that were never written, and so deliver fill values."""

import warnings
from typing import Any, Literal

import numpy as np

from crossfeed.errors import DataError, DataWarning, callers_level, listing
from crossfeed.loaders.arrays.geometry import Hyperslab, Indices, span
from crossfeed.loaders.arrays.storage.layouts import DatasetLayout
from crossfeed.loaders.arrays.table import SampleTable

MissingChunks = Literal["warn", "fill", "error"]


def check_written(table: SampleTable, missing_chunks: MissingChunks) -> None:
    """Warns or raises if the frames that the table uses lack any of their chunks."""
    found: dict[str, None] = {}
    for number, segment in enumerate(table.segments if missing_chunks != "fill" else ()):
        for (field, lookup), (_, geometry) in zip(table.fields, segment.parts, strict=True):
            layout = segment.found(lookup)
            if layout.written is None or (layout.declares_fill and missing_chunks != "error"):
                continue
            if layout.convention and layout.convention.refusal and missing_chunks == "warn":
                continue  # It has had its own warning, or is wanted as it is stored.
            last = table.windows.skip + (int(table.blocks[number]) - 1) * table.windows.step
            step = table.windows.step if field.frame_count == 1 else 1
            frames = range(table.windows.skip + field.offset, last + field.reach, step)
            varying = [frames, *map(range, geometry.counts[1:])][: len(geometry.varying)]
            if missing := _missing(layout, geometry.hyperslab(varying)):
                some = f"{missing:,} of the chunks to read" if layout.chunks else "all of it"
                found[f"{segment.describe(lookup)} ({some})"] = None
    if not found:
        return
    message = (
        f"Parts of {listing(list(found))} were never written, and would read as fill values. Leave "
        "them out, as with max_frames, or pass missing_chunks='fill' if that is meant."
    )
    if missing_chunks == "error":
        raise DataError(message)
    warnings.warn(message, DataWarning, stacklevel=callers_level())


def _missing(layout: DatasetLayout, slab: Hyperslab) -> int:
    """Counts the chunks that a hyperslab touches and the file lacks. The grid may be huge."""
    written: Any = layout.written
    touched, is_touched = 1, np.ones(len(written), bool)
    for axis, (indices, size) in enumerate(zip(slab, layout.chunks or layout.shape, strict=True)):
        count, among = _chunks_along(indices, size, written[:, axis])
        touched *= count
        is_touched &= among
    return touched - int(is_touched.sum())


def _chunks_along(indices: Indices, size: int, written: Any) -> tuple[int, Any]:
    """Returns how many chunks these indices touch, and which of `written` are among them."""
    if not isinstance(indices, range) or not indices:
        chunks = np.unique(np.asarray(indices, np.int64) // max(size, 1))
        return len(chunks), np.isin(written, chunks)
    first, last = indices[0] // size, (span(indices).stop - 1) // size
    within = (written >= first) & (written <= last)
    if indices.step <= size:
        return last - first + 1, within
    return len(indices), within & ((indices.start - written * size) % indices.step < size)
