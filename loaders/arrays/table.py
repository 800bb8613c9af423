"""Pair the datasets of each file and group, and number the samples that they hold.

The table has a row per segment, which is a file or one group of it. It holds nothing per sample.
"""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from crossfeed.errors import DataError, DataWarning, listing, report_all
from crossfeed.loaders.arrays import geometry
from crossfeed.loaders.arrays.fields import Field
from crossfeed.loaders.arrays.geometry import Geometry
from crossfeed.loaders.arrays.indexed_file import IndexedFile
from crossfeed.loaders.arrays.storage.layouts import Lookup, Meaning
from crossfeed.loaders.core.fingerprint import Call
from crossfeed.loaders.core.ordering.order import SampleIds
from crossfeed.loaders.limits import MAX_SAMPLES


@dataclass(frozen=True, kw_only=True)
class Windows:
    """Says where samples start along the frame axis of each segment."""

    span: int
    """Frames that must fit from a sample's start."""
    step: int
    skip: int = 0
    limit: int | None = None
    skip_short: bool = False

    def in_version_1(self) -> Call:
        """Spells the windows as version 1 of fingerprints did."""
        given = {"span": self.span, "step": self.step, "skip": self.skip or None}
        return Call("Windows", {**given, "limit": self.limit, "skip_short": self.skip_short})

    def count(self, frames: int) -> int:
        usable = frames - self.skip if self.limit is None else min(frames - self.skip, self.limit)
        return max(0, (usable - self.span) // self.step + 1)


class Part(NamedTuple):
    """One field's dataset in one segment."""

    meaning: Meaning
    geometry: Geometry


class Segment(NamedTuple):
    file: IndexedFile
    matches: dict[int, int]
    """For each lookup, which of its matches in the file belongs to this segment."""
    parts: list[Part]

    def found(self, lookup: int) -> Any:
        return self.file.record[lookup][self.matches[lookup]].found

    def describe(self, lookup: int) -> str:
        layout = self.found(lookup)
        where = f"{layout.name!r} in {self.file.source_of(layout).name!r}"
        return where + f" (linked from {self.file.source.name!r})" * bool(layout.holder)


class Places(NamedTuple):
    """Locates some samples. Each of its arrays has one entry for each sample."""

    segments: SampleIds
    starts: SampleIds
    """The first frame of each window."""
    inner: SampleIds
    """The row-major index along the iterated axes."""

    def take(self, some: slice) -> "Places":
        return Places(self.segments[some], self.starts[some], self.inner[some])


class SampleTable:
    """Numbers the samples of all files, and locates a sample by its number.

    `fields` pairs each field with its lookup. Earlier `problems` are raised along with new ones.
    """

    def __init__(
        self,
        files: Sequence[IndexedFile],
        lookups: Sequence[Lookup],
        fields: Sequence[tuple[Field, int]],
        windows: Windows,
        problems: list[str],
    ) -> None:
        self.fields, self.windows, self._lookups = fields, windows, lookups
        self._geometries: dict[Any, Geometry] = {}
        self.segments: list[Segment] = []
        counts: list[tuple[int, int]] = []
        short: list[str] = []
        for file in files:
            try:
                for segment in self._each_frame_once(self._segments_of(file)):
                    frames, inner = self._extent(segment)
                    blocks = 1 if frames is None else windows.count(frames)
                    if blocks * inner:
                        self.segments.append(segment)
                        counts.append((blocks, inner))
                    elif frames or windows.skip_short:
                        short.append(f"{segment.describe(fields[0][1])} ({frames} frames)")
            except DataError as error:
                problems.append(str(error))
        if problems:
            raise report_all(problems)
        self._report_short(short, files)

        self.size = sum(blocks * inner for blocks, inner in counts)
        if self.size > MAX_SAMPLES:
            raise DataError(
                f"{self.segments[0].describe(fields[0][1])} and the rest declare {self.size} "
                f"samples, past the limit of {MAX_SAMPLES}. Use max_frames, or more frames per "
                "sample."
            )
        self.blocks, self.inner = np.array(counts, np.int64).T
        self.firsts = np.cumsum(self.blocks * self.inner) - self.blocks * self.inner

    def locate(self, ids: SampleIds) -> Places:
        segments = self.firsts.searchsorted(ids, side="right") - 1
        block, inner = np.divmod(ids - self.firsts[segments], self.inner[segments])
        return Places(segments, self.windows.skip + block * self.windows.step, inner)

    def _segments_of(self, file: IndexedFile) -> Iterator[Segment]:
        """Yields a segment for each match of the wildcards. A key without any is in them all."""
        shared, by_group = {}, {}
        for number, matches in enumerate(file.record):
            if matches and matches[0].group:
                by_group[number] = {match.group: index for index, match in enumerate(matches)}
            elif matches:
                shared[number] = 0
        groups = dict.fromkeys(group for found in by_group.values() for group in found)
        deepest = max(map(len, groups), default=0)
        above = {group[:n] for group in groups for n in range(len(group))}
        # A match with nothing below it comes up too, so that the key it lacks is reported.
        for group in [group for group in groups if group not in above] or [()]:
            chosen = dict(shared)
            for number, found in by_group.items():
                # A key with fewer wildcards belongs to every group below its own match.
                own = next((group[:n] for n in range(deepest, 0, -1) if group[:n] in found), None)
                if own is None:
                    raise DataError(
                        f"{file.source.name!r} has no match for {self._lookups[number].paths[0]!r} "
                        f"with {', '.join(map(repr, group))}, though another key has. Every group "
                        "needs every key; narrow the patterns or complete the file."
                    )
                chosen[number] = found[own]
            segment = Segment(file, chosen, [])
            segment.parts.extend(self._part(segment, index) for index in range(len(self.fields)))
            yield segment

    def _each_frame_once(self, segments: Iterator[Segment]) -> Iterator[Segment]:
        """Refuse groups that add no frames of their own, as each would repeat the shared ones."""
        seen: dict[tuple[int, ...], Segment] = {}
        for segment in segments:
            pairs = zip(self.fields, segment.parts, strict=True)
            framed = [lookup for (_, lookup), part in pairs if part.geometry.varying]
            first = seen.setdefault(tuple(segment.matches[lookup] for lookup in framed), segment)
            if framed and first is not segment:
                other = next(n for n, match in segment.matches.items() if match != first.matches[n])
                raise DataError(
                    f"Every frame of {segment.describe(framed[0])} would come once for each match "
                    f"of {self._lookups[other].paths[0]!r}: keys are paired by group, never by "
                    "position. Load them apart, or use Field(key, axis=None) for a shared value."
                )
            yield segment

    def _part(self, segment: Segment, index: int) -> Part:
        field, lookup = self.fields[index]
        meaning = segment.file.meaning(segment.found(lookup))
        key = index, meaning.shape, meaning.reversed_axes
        if key not in self._geometries:
            try:
                self._geometries[key] = geometry.cut(field, meaning.shape, meaning.reversed_axes)
            except geometry.UnfitShapeError as error:
                raise DataError(
                    f"{segment.describe(lookup)} has shape {meaning.shape}: {error}. "
                    "Check the axes and the selection."
                ) from None
        return Part(meaning, self._geometries[key])

    def _extent(self, segment: Segment) -> tuple[int | None, int]:
        """Returns the segment's frames (None if every field is whole) and samples per window."""
        counts = [part.geometry.counts for part in segment.parts]
        frames = {count[0] for count in counts if count}
        iterated = {count[1:] for count in counts if count[1:]}
        if len(frames) > 1 or len(iterated) > 1:
            lengths = ", ".join(
                f"{segment.found(lookup).name!r} has {' x '.join(map(str, count))}"
                for (_, lookup), count in zip(self.fields, counts, strict=True)
                if count
            )
            raise DataError(
                f"The keys have unequal lengths in {segment.file.source.name!r}: {lengths}. "
                "Load them apart, or use Field(key, axis=None) for a value that belongs to the "
                "whole file."
            )
        return next(iter(frames), None), math.prod(next(iter(iterated), ()))

    def _report_short(self, short: list[str], files: Sequence[IndexedFile]) -> None:
        need = f"a sample needs {self.windows.skip + self.windows.span} frames"
        if self.windows.limit is not None and self.windows.limit < self.windows.span:
            need += f", but only {self.windows.limit} of each file may be used"
        if not self.segments:
            empty = f"{self._lookups[0].paths[0]!r} is empty in {files[0].source.name!r}"
            raise DataError(
                f"There are no samples: {need}, and no file has that many: "
                f"{listing(short) or empty}. Ask for fewer frames, or give other files."
            )
        if short and not self.windows.skip_short:
            raise DataError(
                f"{len(short)} files or groups are too short, as {need}: {listing(short)}. "
                "Pass short='skip' to leave them out."
            )
        if short:
            message = (
                f"Skipped {len(short)} too-short files or groups, as {need}: {listing(short)}."
            )
            warnings.warn(message, DataWarning, stacklevel=2)
