"""Tell whether a loader would read values that were never written, and so deliver fill values."""

import threading
import warnings
from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from crossfeed.errors import DataError, DataWarning, callers_level, listing
from crossfeed.loaders.arrays.cutting.table import SampleTable
from crossfeed.loaders.arrays.geometry import Indices

MissingChunks = Literal["warn", "fill", "error"]
Boxes = NDArray[np.int64]
"""Disjoint boxes of a dataset, each a row of starts and a row of stops: shape (boxes, 2, axes)."""


class MissingReport:
    """Warns once of chunks that have no file, or refuses them each time. It is thread-safe."""

    def __init__(self, missing_chunks: MissingChunks) -> None:
        self._missing_chunks, self._once = missing_chunks, threading.Lock()

    @property
    def is_wanted(self) -> bool:
        return self._missing_chunks != "fill" and not self._once.locked()

    def __call__(self, where: str) -> None:
        message = (
            f"Chunks of {where} are missing, and would read as fill values. Either they hold "
            "nothing else and were never written, or they were lost in a copy. Copy the store "
            "again, or pass missing_chunks='fill' if it is complete."
        )
        if self._missing_chunks == "error":
            raise DataError(message)
        if self.is_wanted and self._once.acquire(blocking=False):
            warnings.warn(message, DataWarning, stacklevel=callers_level())


def check_written(
    table: SampleTable,
    missing_chunks: MissingChunks,
    max_samples: int | None = None,
    limiter: str = "max_frames",
) -> None:
    """Warns or raises if the first `max_samples` use frames that lack any of their values.

    `limiter` is the caller's argument that leaves frames out.
    """
    found: dict[str, None] = {}
    for number, segment in enumerate(table.segments if missing_chunks != "fill" else ()):
        for (field, lookup), (_, geometry) in zip(table.fields, segment.parts, strict=True):
            layout = segment.found(lookup)
            # Which values of its parts a frame needs shows only as it is read, so all count.
            for part in layout.composite.parts if layout.composite else ():
                whole = list(map(range, part.shape))
                if part.written is not None and (missing := count_missing(part.written, whole)):
                    where = f"{part.name!r} in {segment.file.source_of(part).name!r}"
                    found[f"{where} ({missing:,} values)"] = None
            if layout.written is None or (layout.declares_fill and missing_chunks != "error"):
                continue
            if layout.convention and layout.convention.refusal and missing_chunks == "warn":
                continue  # It has had its own warning, or is wanted as it is stored.
            samples = max_samples or table.size
            if not (table.patches[number] and (samples > table.firsts[number] or table.is_joined)):
                continue
            varying = list(map(range, geometry.counts))
            if varying and not field.is_whole:
                varying[0] = table.frames_used(number, field, samples)
            slab = geometry.hyperslab(varying)
            if all(map(len, slab)) and (missing := count_missing(layout.written, slab)):
                found[f"{segment.describe(lookup)} ({missing:,} of the values to read)"] = None
    if not found:
        return
    if report := table.segments[0].file.missing:
        report(listing(list(found)))
        return
    message = (
        f"Parts of {listing(list(found))} were never written, and would read as fill values. Leave "
        f"them out, as with {limiter}, or pass missing_chunks='fill' if that is meant."
    )
    if missing_chunks == "error":
        raise DataError(message)
    warnings.warn(message, DataWarning, stacklevel=callers_level())


def count_missing(written: Boxes, slab: Sequence[Indices]) -> int:
    """Counts the values of a hyperslab that lie in no box. The hyperslab may be huge."""
    total, inside = 1, np.ones(len(written), np.int64)
    # An array type adds axes to the hyperslab, along which all or nothing is written.
    for ends, indices in zip(written.transpose(2, 1, 0), slab, strict=False):
        if isinstance(indices, range):
            before = (-((indices.start - ends) // indices.step)).clip(0, len(indices))
        else:
            before = np.sort(indices).searchsorted(ends)
        total, inside = total * len(indices), inside * (before[1] - before[0])
    return total - int(inside.sum())
