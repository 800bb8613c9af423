"""Join the segments of several files into series, in their order or in that of their times."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crossfeed.errors import DataError, printable
from crossfeed.loaders.arrays.conventions.convention import Convention
from crossfeed.loaders.arrays.cutting.segments import Group, Segment
from crossfeed.loaders.arrays.cutting.windows import Windows
from crossfeed.loaders.arrays.meanings import decoding, units
from crossfeed.loaders.arrays.storage.cells import Resources
from crossfeed.loaders.arrays.storage.whole import read_whole

_MAX_FRAMES = 2**62
_GAP_FACTOR = 1.125  # The longest month is 1.107 times the shortest.
_SAME_TIME = 1e-3  # Of the median step. One time in two units may differ by its rounding.
_MAX_ROUNDING = 0.25  # Of the shortest step.
_NO_CONVENTION = Convention(name="")

Times = NDArray[np.float64]


class Series(NamedTuple):
    """Segments whose frames follow each other."""

    segments: Sequence[Segment]
    breaks: Sequence[int] = ()
    """The frames, counted through all segments, that come after a gap."""

    def stretches(self, frames: range) -> Iterator[range]:
        """Divides these frames at the gaps."""
        inside = (frame for frame in self.breaks if frames.start < frame < frames.stop)
        return itertools.starmap(range, itertools.pairwise([frames.start, *inside, frames.stop]))


class Joiner:
    """Makes one series of each group's segments. `time` is the lookup of a coordinate, if any."""

    def __init__(
        self, time: int | None, may_break: bool, windows: Windows, resources: Resources
    ) -> None:
        self._time, self._may_break, self._resources = time, may_break, resources
        self._windows = windows

    def __call__(self, segments: Sequence[Segment], lookup: int) -> list[Series]:
        """Joins the segments. Messages name the datasets of `lookup`."""
        by_group: dict[Group, list[Segment]] = {}
        for segment in segments:
            if segment.frames is None:
                raise DataError(
                    f"{segment.describe(lookup)} has no frames to join, as it is a scalar or the "
                    "patches cut all of its axes. Cut its first axis with frames= instead."
                )
            by_group.setdefault(segment.group, []).append(segment)
        if sum(segment.frames or 0 for segment in segments) > _MAX_FRAMES:
            raise DataError(f"The files declare more than {_MAX_FRAMES} frames. Load fewer.")
        numbers = {file: n for n, file in enumerate(dict.fromkeys(s.file for s in segments))}
        joined = []
        for own in by_group.values():
            if self._time is None:
                _check_no_file_between(own, numbers, lookup)
            if own := [segment for segment in own if segment.frames]:
                if other := next((s for s in own if s.inner != own[0].inner), None):
                    raise DataError(
                        f"{other.describe(lookup)} has {other.inner} indices to iterate, but "
                        f"{own[0].describe(lookup)} has {own[0].inner}. Load them without join."
                    )
                joined.append(Series(own) if self._time is None else self._in_time(own, self._time))
        return joined

    def _in_time(self, segments: list[Segment], lookup: int) -> Series:
        first = segments[0].found(lookup).convention or _NO_CONVENTION
        times, errors = zip(*(self._times(s, lookup, segments[0]) for s in segments), strict=True)
        order = sorted(range(len(segments)), key=lambda number: times[number][0])
        segments = [segments[number] for number in order]
        joined = np.concatenate([times[number] for number in order])
        firsts = np.cumsum([0] + [segment.frames or 0 for segment in segments])

        def name(frame: int) -> str:
            number = int(firsts.searchsorted(frame, side="right")) - 1
            date = units.as_date(joined[frame], first)
            return f"{date} (frame {frame - firsts[number]} of {segments[number].describe(lookup)})"

        if not len(steps := np.diff(joined)):
            return Series(segments)
        tiny = _SAME_TIME * np.quantile(np.abs(steps), 0.5, method="lower")
        if len(wrong := np.flatnonzero(steps <= tiny)):
            frame = int(wrong[0])
            (same,) = np.nonzero(np.abs(joined[: frame + 1] - joined[frame + 1]) <= tiny)
            fault = f"repeats {name(same[0])}" if len(same) else f"comes after {name(frame)}"
            raise DataError(
                f"The time {name(frame + 1)} {fault}. A series needs rising times, so leave out "
                "files that overlap, or sort the frames."
            )
        # Rounding, as of float32, is no gap. But the allowance must never hide a missing step.
        error = np.concatenate([errors[number] for number in order])
        error = np.minimum(error[:-1] + error[1:], _MAX_ROUNDING * steps.min())
        breaks = np.flatnonzero(steps - error > _GAP_FACTOR * (steps + error).min()) + 1
        usable = self._windows.usable(len(joined))
        breaks = breaks[(usable.start < breaks) & (breaks < usable.stop)]
        if len(breaks) and not self._may_break:
            more = f", and {len(breaks) - 1} more" * (len(breaks) > 1)
            raise DataError(
                f"There is a gap from {name(breaks[0] - 1)} to {name(breaks[0])}{more}: it is "
                f"{steps[breaks[0] - 1] / steps.min():.3g} times the shortest step. Add the "
                "missing files, or pass gaps='break' so that no window crosses a gap."
            )
        return Series(segments, breaks.tolist())

    def _times(self, segment: Segment, lookup: int, first: Segment) -> tuple[Times, Times]:
        """Returns each frame's time in the units of `first`, and how far it may be rounded."""
        layout, where = segment.found(lookup), segment.describe(lookup)
        own, wanted = (s.found(lookup).convention or _NO_CONVENTION for s in (segment, first))
        if np.prod(layout.shape) != segment.frames or layout.dtype.kind not in "iufMm":
            raise DataError(
                f"{where} is {layout.dtype} of shape {layout.shape}, but join needs one number for "
                f"each of the {segment.frames} frames. Name another coordinate, or check axis."
            )
        if own.refusal:
            raise DataError(f"{where} {own.refusal}.")
        stored = read_whole(segment.file, layout, self._resources).ravel()
        if stored.dtype.kind in "Mm":
            zero: Any = np.array(0).astype(stored.dtype)
            times = (stored - zero) / np.timedelta64(1, "s")
        else:
            times = np.where(decoding.gaps_in(stored, own), np.nan, stored.astype(np.float64))
            times = times * np.prod(own.scale) + (own.offset or 0)
        if not np.isfinite(times).all():
            raise DataError(f"{where} lacks some times. Complete it, or pass join=True.")
        try:
            if bool(own.units) != bool(wanted.units):
                raise decoding.ConflictError(f"has the units {own.units!r}, not {wanted.units!r}")
            factor, offset = units.conversion(own, wanted) or (1, 0)
        except decoding.ConflictError as error:
            message = f"{where} {error}, unlike {first.describe(lookup)}. Load them apart."
            raise DataError(printable(message)) from None
        rounded = stored if stored.dtype.kind == "f" else times
        rounding = np.spacing(np.abs(rounded)).astype(np.float64) / 2 * factor
        return np.asarray(times * factor + offset, np.float64), rounding


def _check_no_file_between(segments: list[Segment], numbers: dict[Any, int], lookup: int) -> None:
    for one, other in itertools.pairwise(segments):
        if numbers[other.file] > (between := numbers[one.file] + 1):
            raise DataError(
                f"{list(numbers)[between].source.name!r} lacks the frames between "
                f"{one.describe(lookup)} and {other.describe(lookup)}. Complete it, or name a "
                "coordinate with join= and pass gaps='break'."
            )
