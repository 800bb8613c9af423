"""Number the samples of all files, and find the frames of a sample by its number.

The table has a row per segment, or per stretch of one between gaps. It holds nothing per sample.
"""

import bisect
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crossfeed.errors import DataError, DataWarning, listing, report_all
from crossfeed.loaders.arrays.cutting.segments import ChooseGroups, Pairing, Segment
from crossfeed.loaders.arrays.cutting.series import Series
from crossfeed.loaders.arrays.cutting.windows import Windows
from crossfeed.loaders.arrays.fields import Field
from crossfeed.loaders.arrays.indexing.indexed_file import IndexedFile
from crossfeed.loaders.arrays.storage.layouts import Lookup
from crossfeed.loaders.core.ordering.order import SampleIds
from crossfeed.loaders.limits import MAX_SAMPLES

if TYPE_CHECKING:
    from crossfeed.loaders.arrays.cutting.volumes import Volumes

Join = Callable[[Sequence[Segment], int], list[Series]]

_MAX_FRAME = 2**63 - 1


class Places(NamedTuple):
    """Locates some samples. Each of its arrays has one entry for each sample."""

    segments: SampleIds
    starts: SampleIds
    """The anchor frame of each window."""
    inner: SampleIds
    """The row-major index along the iterated axes."""
    corners: SampleIds | None = None
    """Where each patch starts along each patched axis."""

    def take(self, some: slice | NDArray[Any]) -> "Places":
        corners = None if self.corners is None else self.corners[some]
        return Places(self.segments[some], self.starts[some], self.inner[some], corners)


class _Row(NamedTuple):
    """Frames are counted within the segment, so `low` may be negative in a joined series."""

    anchor: int
    blocks: int
    """How many windows are anchored here."""
    start: int
    stop: int
    """From `start` up to here lie the row's own usable frames."""
    low: int
    high: int
    """From `low` up to here lie those that its windows may use."""
    before: int
    """How many frames all joined series have before the segment."""
    series: int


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
        choose: ChooseGroups | None = None,
        join: Join | None = None,
    ) -> None:
        self.fields, self.windows, self.is_joined = fields, windows, join is not None
        self.may_cross = self.is_joined or any(windows.sides)
        """Whether a window may reach past the frames of its row."""
        pairing, found = Pairing(lookups, fields, choose), list[Segment]()
        for file in files:
            try:
                found.extend(pairing.segments(file))
            except DataError as error:
                problems.append(str(error))
        if problems:
            raise report_all(problems)
        named = next((lookup for field, lookup in fields if field.axis is not None), fields[0][1])
        all_series = join(found, named) if join else [Series([segment]) for segment in found]

        self.segments: list[Segment] = []
        rows, short, before = list[_Row](), list[str](), 0
        for number, series in enumerate(all_series):
            for segment, row in self._rows_of(series, number, before, short):
                self.segments.append(segment)
                rows.append(row)
            before += sum(segment.frames or 0 for segment in series.segments) if join else 0
        empty = f"{lookups[0].paths[0]!r} is empty in {files[0].source.name!r}" if files else ""
        self._report_short(short, "groups names none" if choose and not found else empty)
        counted = [s for each in all_series for s in each.segments] if join else self.segments
        used = dict.fromkeys(segment.file for segment in counted)
        self.files = list(used)
        """The files that decide the samples, in the samples' order."""
        self.given_files = [file for file in files if file in used]
        """The same files in their given order, which opens the same samples again."""

        self._check_size(sum(r.blocks * s.inner for r, s in zip(rows, self.segments, strict=True)))
        columns = np.array(rows, np.int64).T.copy()
        self.anchors, self.blocks, self._starts, self._stops = columns[:4]
        self._low, self._high, self.before, self.series = columns[4:]
        self._positions = self.before + self._starts
        self.inner = np.array([segment.inner for segment in self.segments], np.int64)
        self.volumes: Volumes | None = None
        self._number([1] * len(rows))
        self._cells_per_frame = [
            np.array([math.prod(s.parts[index].geometry.counts[1:]) for s in self.segments])
            if field.iterate
            else None
            for index, (field, _) in enumerate(fields)
        ]

    def cut_into(self, volumes: "Volumes") -> None:
        """Numbers the patches of each window in place of the windows."""
        self.volumes = volumes
        self._number(volumes.counts)

    def locate(self, ids: SampleIds) -> Places:
        segments = self.firsts.searchsorted(ids, side="right") - 1
        within = ids - self.firsts[segments]
        if self.volumes:
            within //= self.patches[segments]
        block, inner = np.divmod(within, self.inner[segments])
        return Places(segments, self.anchors[segments] + block * self.windows.step, inner)

    def patch_numbers(self, ids: SampleIds, places: Places) -> SampleIds:
        """Says which patch of its volume each sample is."""
        return np.asarray((ids - self.firsts[places.segments]) % self.patches[places.segments])

    def seen_by(self, index: int, places: Places, offset: int) -> Places:
        """Says where a field starts along its first varying axis, and along the others."""
        if (cells := self._cells_per_frame[index]) is not None and self.fields[index][0].is_whole:
            starts, inner = np.divmod(places.inner, cells[places.segments])
            return places._replace(starts=starts, inner=inner)
        return places._replace(starts=places.starts + offset) if offset else places

    def cell_numbers(self, index: int, own: Places) -> SampleIds:
        """Numbers the cells at places that `seen_by` gave, unless their dataset is one cell."""
        if (cells := self._cells_per_frame[index]) is None:
            return own.starts
        return np.asarray(own.starts * cells[own.segments] + own.inner)

    def crossing(self, field: Field, places: Places) -> NDArray[np.bool_]:
        """Marks the samples in which a field has frames outside of their row."""
        is_early = places.starts + field.offset < self._starts[places.segments]
        return np.asarray(is_early | (places.starts + field.reach > self._stops[places.segments]))

    def outside(self, field: Field, places: Places) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Marks each frame of each sample that lies before its series, and after it."""
        frames, rows = places.starts[:, None] + field.offsets, places.segments[:, None]
        return frames < self._low[rows], frames >= self._high[rows]

    def frames_of(self, field: Field, places: Places) -> Places:
        """Lists each frame of each sample. For one outside its series, the nearest one stands."""
        samples = places.take(np.arange(len(places.starts)).repeat(field.frame_count))
        rows, frames = samples.segments, (places.starts[:, None] + field.offsets).ravel()
        frames = np.minimum(np.maximum(frames, self._low[rows]), self._high[rows] - 1)
        if self.is_joined:
            frames += self.before[rows]
            rows = self._positions.searchsorted(frames, side="right") - 1
            frames -= self.before[rows]
        return samples._replace(segments=rows, starts=frames)

    def touched(self, places: Places) -> SampleIds:
        """Lists the rows that these samples have frames in, some of them more than once."""
        if not self.is_joined:
            return places.segments
        rows, anchors = places.segments, places.starts + self.before[places.segments]
        ends = anchors - self.windows.lead, anchors + self.windows.span - 1
        firsts, lasts = (self._positions.searchsorted(each, side="right") - 1 for each in ends)
        steps = np.zeros(len(self.segments) + 1, np.int64)
        np.add.at(steps, np.clip(firsts, 0, rows), 1)
        np.add.at(steps, lasts + 1, -1)
        return np.flatnonzero(steps.cumsum())

    def frames_used(self, row: int, field: Field, samples: int) -> range:
        """Returns frames of a row that include all which a field has in the first `samples`."""
        if self.may_cross:
            return range(int(self._starts[row]), int(self._stops[row]))
        each = int(self.inner[row]) * int(self.patches[row])
        blocks = min(int(self.blocks[row]), -(-(samples - int(self.firsts[row])) // each))
        first, step = int(self.anchors[row]), self.windows.step
        last, step = (
            first + (blocks - 1) * step,
            math.gcd(step, field.stride * (field.frame_count > 1)),
        )
        return range(first + field.offset, last + field.reach, step)

    def _number(self, patches: Sequence[int]) -> None:
        rows = zip(self.blocks.tolist(), self.inner.tolist(), patches, strict=True)
        counts = list(map(math.prod, rows))
        self.size = sum(counts)
        self._check_size(self.size)
        self.patches, self.counts = np.array([patches, counts], np.int64)
        self.firsts = np.cumsum(self.counts) - self.counts

    def _check_size(self, size: int) -> None:
        if size > MAX_SAMPLES:
            raise DataError(
                f"{self.segments[0].describe(self.fields[0][1])} and the rest declare {size} "
                f"samples, past the limit of {MAX_SAMPLES}. Use max_frames, or more frames per "
                "sample."
            )

    def _rows_of(
        self, series: Series, number: int, before: int, short: list[str]
    ) -> Iterator[tuple[Segment, _Row]]:
        """Yields the rows of a series, and adds its stretches that are too short to `short`."""
        segments, windows = series.segments, self.windows
        if segments[0].frames is None:
            if segments[0].inner:
                yield segments[0], _Row(windows.skip, 1, 0, 1, 0, 1, before, number)
            return
        firsts = [0, *itertools.accumulate(segment.frames or 0 for segment in segments)]
        rows: list[list[_Row]] = [[] for _ in segments]
        for stretch in series.stretches(windows.usable(firsts[-1])):
            anchors = windows.anchors(stretch)
            first = min(bisect.bisect_right(firsts, stretch.start), len(segments)) - 1
            if anchors and segments[0].inner:
                for place in range(first, bisect.bisect_left(firsts, stretch.stop)):
                    own = range(firsts[place], firsts[place + 1])
                    rows[place].append(_row(own, stretch, anchors, before, number))
            elif firsts[-1] or windows.skip_short:
                size = f"{firsts[-1]} frames" + " in its series" * self.is_joined
                if series.breaks:
                    size = f"{len(stretch)} frames in a row from {stretch.start - firsts[first]} on"
                short.append(f"{segments[first].describe(self.fields[0][1])} ({size})")
        if not any(rows):
            return
        for segment, at, own_rows in zip(segments, firsts, rows, strict=False):
            # An unused file has a row too, as all files decide the units, codes and order of axes.
            for row in own_rows or [_Row(0, 0, 0, 0, 0, 0, before + at, number)]:
                if series.breaks:  # Each row's parts get their meaning apart.
                    segment = segment._replace(parts=list(segment.parts))
                yield segment, row

    def _report_short(self, short: list[str], empty: str) -> None:
        windows = self.windows
        need = f"a sample needs {windows.skip + windows.fewest_frames} frames"
        if windows.limit is not None and windows.limit < windows.fewest_frames:
            need += f", but only {windows.limit} of each file may be used"
        if not self.segments:
            raise DataError(
                f"There are no samples: {need}, and no file has that many: "
                f"{listing(short) or empty}. Ask for fewer frames, or give other files."
            )
        report_short(short, need, windows.skip_short)


def _row(own: range, stretch: range, anchors: range, before: int, series: int) -> _Row:
    """Returns the row of the segment that has the frames `own`. All ranges count in the series."""
    at, start, stop = own.start, max(stretch.start, own.start), min(stretch.stop, own.stop)
    earlier, upto = (
        max(0, -((anchors.start - min(end, anchors.stop)) // anchors.step)) for end in (start, stop)
    )
    anchor = anchors.start + earlier * anchors.step if upto > earlier else start
    start, stop, low, high = (
        min(end - at, _MAX_FRAME) for end in (start, stop, stretch.start, stretch.stop)
    )
    return _Row(anchor - at, upto - earlier, start, stop, low, high, before + at, series)


def report_short(short: list[str], need: str, skip: bool, remedy: str = "") -> None:
    """Raises for files or groups that give no sample, or with `skip` warns of them."""
    if short and not skip:
        raise DataError(
            f"{len(short)} files or groups are too short, as {need}: {listing(short)}. "
            f"Pass short='skip' to leave them out{remedy}."
        )
    if short:
        message = f"Skipped {len(short)} too-short files or groups, as {need}: {listing(short)}."
        warnings.warn(message, DataWarning, stacklevel=2)
