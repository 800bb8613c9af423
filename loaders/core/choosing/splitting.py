"""`Source.split` and `Source.folds`: which samples go into which part."""

import numbers
from collections.abc import Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import numpy as np

from crossfeed.loaders import arguments
from crossfeed.loaders.core.choosing import apportioning, labels
from crossfeed.loaders.core.ordering.order import MAX_TABLE_SAMPLES, frozen_generator
from crossfeed.loaders.core.ordering.sequences import SampleIds
from crossfeed.loaders.core.provenance import Spans

if TYPE_CHECKING:
    from crossfeed.loaders.core.source import Source

_SPLIT_STREAM = 3  # Orders use the streams below it.
_MAX_DENOMINATOR = 10**9


def checked_shares(fractions: Any, total: int) -> list[Fraction]:
    """Reads fractions that add up to 1, or counts that add up to `total`, as they were written."""
    given = list(fractions) if isinstance(fractions, Sequence | np.ndarray) else []
    if not given or not all(isinstance(each, numbers.Real) for each in given):
        raise TypeError(f"fractions must be a list such as [0.9, 0.1], got {fractions!r}")
    if not all(0 < each < np.inf for each in given):
        raise ValueError(f"Each fraction must be above 0, or its part is empty; got {fractions!r}")
    are_counts = all(isinstance(each, numbers.Integral) for each in given)
    if abs(sum(given) - 1) > 1e-6 and not (are_counts and sum(given) == total):
        raise ValueError(
            f"fractions must add up to 1, or as counts to the {total} samples, but they add up to "
            f"{sum(given):g}."
        )
    shares = [Fraction(float(each)).limit_denominator(_MAX_DENOMINATOR) for each in given]
    return [share / sum(shares) for share in shares]


class Splitter:
    """Gives each sample of a source one of several parts, with these shares of the samples."""

    def __init__(
        self, source: "Source", shares: list[Fraction], by: Any, stratify: Any, seed: int
    ) -> None:
        self._count, total = len(shares), len(source)
        arguments.seed(arguments.integer("seed", seed))
        if total > MAX_TABLE_SAMPLES:
            raise ValueError(
                f"A split needs a table of all {total:,} samples, past the limit of "
                f"{MAX_TABLE_SAMPLES:,}. Open each part apart, with skip_frames and max_frames."
            )
        self._in_time: list[Spans] = []
        keyword = by if isinstance(by, str) and by in ("file", "group", "time") else None
        spans = source._spans(np.arange(total)) if keyword or by is None else []
        if keyword == "time":
            if stratify is not None:
                raise ValueError("by='time' cuts in stored order, so it cannot stratify.")
            leading = _first_with_files(spans) or spans[0]
            _check_field_of_times(source, leading)
            self._parts, self._in_time = _in_stored_order(leading, shares), spans
            return
        if by is None:
            _refuse_overlap(spans)
            units = np.arange(total)
        elif keyword:
            units = _stored_units(source, spans, keyword)
        else:
            units = labels.numbered(labels.one_for_each(source, "by", by))
        units = _without_gaps(units)
        if (count := int(units.max()) + 1) < len(shares):
            kind = "samples" if by is None else f"{keyword or 'unit'}s"
            raise ValueError(f"{count} {kind} cannot fill {len(shares)} parts.")
        strata = np.zeros(total, np.int64)
        if stratify is not None:
            strata = _without_gaps(labels.classes(source, "stratify", stratify))
        generator = frozen_generator(seed, _SPLIT_STREAM)
        self._parts = apportioning.parts_of_units(units, strata, shares, generator, by is not None)

    def split(self) -> list[SampleIds]:
        """Lists the samples of each part. A window that reaches into a later part is left out."""
        return [
            self._nonempty(part, self._clear_of(self._parts == part, self._parts > part))
            for part in range(self._count)
        ]

    def folds(self) -> list[tuple[SampleIds, SampleIds]]:
        """Pairs each part with all other samples that share no frame with it."""
        pairs = []
        for part in range(self._count):
            held_out = self._parts == part
            own = self._nonempty(part, held_out)
            pairs.append((self._nonempty(part, self._clear_of(~held_out, held_out)), own))
        return pairs

    def _clear_of(self, chosen: Any, others: Any) -> Any:
        for spans in self._in_time:
            starts, stops = np.full((2, len(spans.series)), [[2**63 - 1], [-(2**63)]])
            np.minimum.at(starts, spans.which[others], spans.starts[others])
            np.maximum.at(stops, spans.which[others], spans.stops[others])
            is_before, is_after = (
                spans.stops <= starts[spans.which],
                spans.starts >= stops[spans.which],
            )
            chosen = chosen & (is_before | is_after)
        return chosen

    def _nonempty(self, part: int, chosen: Any) -> SampleIds:
        if not chosen.any():
            raise ValueError(
                f"Part {part + 1} of {self._count} would get 0 of the {len(chosen)} samples. Give "
                "it a larger share, or ask for fewer parts."
            )
        return np.flatnonzero(chosen)


def _without_gaps(codes: SampleIds) -> SampleIds:
    return np.asarray(np.unique(codes, return_inverse=True)[1])


def _refuse_overlap(all_spans: list[Spans]) -> None:
    for spans in all_spans:
        order = np.lexsort((spans.starts, spans.lanes, spans.which))
        which, lanes, starts, stops = (each[order] for each in spans[1:])
        shared = (which[1:] == which[:-1]) & (lanes[1:] == lanes[:-1]) & (starts[1:] < stops[:-1])
        if shared.any():
            first, second = sorted(order[shared.argmax() :][:2].tolist())
            raise ValueError(
                f"Samples {first} and {second} overlap, as do {shared.sum() - 1} more, so a random "
                "split would train on frames that it holds out. Pass by='file', by='group', "
                "by='time', or an array that names each sample's unit."
            )


def _first_with_files(all_spans: list[Spans]) -> Spans | None:
    return next((each for each in all_spans if all(x.file for x in each.series)), None)


def _has_field(source: "Source", name: str) -> bool:
    spec = source.spec
    return name in (spec if isinstance(spec, dict) else getattr(spec, "_fields", ()))


def _stored_units(source: "Source", all_spans: list[Spans], keyword: str) -> SampleIds:
    """Numbers each sample's file or group. Of zipped sources, the first that has files decides."""
    spans, has_field = _first_with_files(all_spans), _has_field(source, keyword)
    if spans is None and has_field:
        return labels.numbered(labels.one_for_each(source, "by", keyword))
    if spans is None:
        raise ValueError(
            f"by={keyword!r} needs samples that come from files. Pass an array that names each "
            "sample's unit."
        )
    if keyword == "file" and any(each.is_joined for each in spans.series):
        raise ValueError(
            "Joined files are one series, and windows cross them. Pass by='time', or open the "
            "files of each part on their own."
        )
    names = (each.file if keyword == "file" else each for each in spans.series)
    units = labels.numbered(labels.numbered(np.fromiter(names, object))[spans.which])
    if has_field and (units != labels.numbered(labels.one_for_each(source, "by", keyword))).any():
        raise ValueError(
            f"by={keyword!r} could mean each stored {keyword} or the field {keyword!r}, and they "
            f"differ. Pass by=source.values({keyword!r}) for the field, or else rename it."
        )
    return units


def _check_field_of_times(source: "Source", spans: Spans) -> None:
    """Raises if a field named "time", which the caller may have meant, is not in stored order."""
    times = source.values("time") if _has_field(source, "time") else None
    if not isinstance(times, np.ndarray) or not times.size or times.dtype.kind not in "iuf":
        return
    order = np.lexsort((spans.starts, spans.lanes, spans.which))
    firsts = times.reshape(len(times), -1)[order, 0]
    goes_on = (np.diff(spans.which[order]) == 0) & (np.diff(spans.lanes[order]) == 0)
    if len(falls := np.flatnonzero(goes_on & (firsts[1:] < firsts[:-1]))):
        raise ValueError(
            f"by='time' cuts in stored order, but the field 'time' falls from {firsts[falls[0]]} "
            f"to {firsts[falls[0] + 1]} in that order. To cut by the field, use "
            "subset(source.values('time') < cut); or else rename it."
        )


def _in_stored_order(spans: Spans, shares: list[Fraction]) -> SampleIds:
    order = np.lexsort((spans.starts, spans.which))
    is_new = np.diff(spans.which[order], prepend=-1) | np.diff(spans.starts[order], prepend=-1)
    # Samples that start at one time, such as those of several sensors, stay together.
    moments = np.maximum.accumulate(np.where(is_new, np.arange(len(order)), 0))
    parts = np.empty(len(order), np.int64)
    cuts = np.cumsum(apportioning.largest_remainder(len(order), shares))
    parts[order] = cuts.searchsorted(moments, side="right")
    return parts
