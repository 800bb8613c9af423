"""`Source.statistics`: the moments of a field, in float64 and with each frame counted once."""

import functools
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import optree
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import NDArray

from crossfeed.loaders.core import fields
from crossfeed.loaders.core.combinators.joining import read_sound
from crossfeed.loaders.core.ordering.sequences import SampleIds
from crossfeed.loaders.core.provenance import Frames
from crossfeed.loaders.core.reader import Leaf
from crossfeed.loaders.core.rescaling import Rescaling
from crossfeed.loaders.core.scanning import groups_of, scan

if TYPE_CHECKING:
    from crossfeed.loaders.core.source import Source

_VALUES_AT_ONCE = 2**18  # Their float64 copies stay in the CPU's cache.


@dataclass(frozen=True, eq=False)
class Statistics:
    """Sums up the values of one field. Each number has the axes of a sample that were not reduced.

    `count` leaves out NaN, which `nan_count` counts. `std` is the population's, as in NumPy.
    `Source.standardize` takes the whole object, so that it knows the `field` and the `axis`.
    """

    count: Any
    mean: Any
    std: Any
    min: Any
    max: Any
    nan_count: Any
    field: fields.Path
    axis: tuple[int, ...]


class _Moments(NamedTuple):
    values: Any
    nans: Any
    mean: Any
    squares: Any
    """The sum of squared distances from `mean`, which unlike a plain one loses no digits."""
    least: Any
    most: Any

    def merged(self, other: "_Moments") -> "_Moments":
        count, step = self.values + other.values, other.mean - self.mean
        share = other.values / np.maximum(count, 1)
        squares = self.squares + other.squares + step * step * self.values * share
        bounds = np.minimum(self.least, other.least), np.maximum(self.most, other.most)
        return _Moments(count, self.nans + other.nans, self.mean + step * share, squares, *bounds)


_NOTHING = _Moments(0, 0, 0.0, 0.0, np.inf, -np.inf)


@np.errstate(invalid="ignore", over="ignore")
def statistics(source: "Source", field: fields.Field | None, axis: Any) -> Statistics:
    (number,) = fields.real_leaves(source.spec, None if field is None else [field], "field")
    reading = source._only([number])
    (leaf,) = reading.collator.leaves
    axes = _checked_axes(leaf, axis)
    counter, reduced = _FrameCounter(source, number, axes), (0, *(each + 1 for each in axes))
    kept = _KeptShape(leaf, axes)

    @np.errstate(invalid="ignore", over="ignore")
    def work(task: tuple[SampleIds, list[tuple[Frames, NDArray[np.bool_]]]]) -> _Moments:
        ids, parts = task
        total = _NOTHING
        for frames, is_new in parts:
            (values,), rows = read_sound(reading, ids[frames.rows], None)
            for some, own in _pieces(values, rows):
                if some.size or not leaf.varies:
                    kept.check(some.shape[1:])
                    mask = _mask(some, is_new[own], frames.take(own))
                    total = total.merged(_moments(some, mask, reduced))
        return total

    total = _NOTHING
    for part in scan(reading, "Statistics", work, map(counter.new_frames, groups_of(reading))):
        total = total.merged(part)
    shape = kept.shape
    count, nans, mean, squares, least, most = (np.broadcast_to(each, shape) for each in total)
    is_constant = (least == most) & np.isfinite(least)  # Rounding must not give it a deviation.
    mean = np.where(np.isinf(least) | np.isinf(most), _infinite(least) + _infinite(most), mean)
    spread = np.where(is_constant, 0, np.sqrt(squares / np.maximum(count, 1)))
    results = np.where(is_constant, least, mean), spread, least, most
    mean, spread, least, most = (np.where(count > 0, each, np.nan)[()] for each in results)
    path = fields.leaf_paths(source.spec)[number]
    return Statistics(count.copy()[()], mean, spread, least, most, nans.copy()[()], path, axes)


def standardizing(spec: Any, given: Any, chosen: fields.Fields | None) -> Rescaling:
    """Checks the arguments of `Source.standardize`."""
    if isinstance(given, Statistics):
        mean, std = (np.expand_dims(each, given.axis) for each in (given.mean, given.std))
        if chosen is None and given.field in fields.leaf_paths(spec):
            chosen = [given.field]
    elif isinstance(given, list | tuple) and len(given) == 2:
        mean, std = given
    else:
        raise TypeError(f"Pass the result of statistics, or a pair (mean, std); got {given!r}")
    specs = optree.tree_leaves(spec)
    return Rescaling.standardizing(
        mean, std, {n: specs[n] for n in fields.real_leaves(spec, chosen)}
    )


def _infinite(values: NDArray[Any]) -> NDArray[Any]:
    return np.where(np.isinf(values), values, 0)


def _checked_axes(leaf: Leaf, axis: Any) -> tuple[int, ...]:
    rank = len(leaf.shape)
    axes = tuple(sorted(normalize_axis_tuple(range(rank) if axis is None else axis, rank, "axis")))
    for each in range(rank) if leaf.ragged_rows else ():
        if each not in axes:
            raise ValueError(
                f"Samples of shape {list(leaf.shape)} vary in size, so axis must include {each}."
            )
    return axes


class _KeptShape:
    """Holds all samples to one size along each axis that is not reduced, even if it may vary."""

    def __init__(self, leaf: Leaf, axes: tuple[int, ...]) -> None:
        self._axes = [each for each in range(len(leaf.shape)) if each not in axes]
        self._sizes = {each: size for each, size in enumerate(leaf.shape) if size is not None}

    @property
    def shape(self) -> list[int]:
        return [self._sizes.get(each, 0) for each in self._axes]

    def check(self, shape: tuple[int, ...]) -> None:
        for each in self._axes:
            if (size := self._sizes.setdefault(each, shape[each])) != shape[each]:
                raise ValueError(
                    f"Samples have the sizes {size} and {shape[each]} along axis {each}, so axis "
                    f"must include {each}."
                )


class _FrameCounter:
    """Remembers which stored frames have been counted, in a byte for each."""

    def __init__(self, source: "Source", leaf: int, axes: tuple[int, ...]) -> None:
        self._source, self._leaf, self._axes = source, leaf, axes
        self._seen: dict[Hashable, NDArray[np.bool_]] = {}

    def new_frames(
        self, ids: SampleIds
    ) -> tuple[SampleIds, list[tuple[Frames, NDArray[np.bool_]]]]:
        """Marks the frames that no earlier sample had, and drops the samples that have none."""
        parts = []
        for frames in self._source._frames(ids, self._leaf):
            numbers, width, is_real = frames.numbers, frames.numbers.shape[1], frames.numbers >= 0
            if frames.axis is not None and frames.axis not in self._axes:
                numbers = numbers[:, :1]  # Each place in a window then has a result of its own.
            # Taking every `width`-th window first lets most of those between them go unread.
            turns = (np.arange(len(numbers)) % width).argsort(kind="stable")
            flat = numbers[turns].ravel()
            seen = self._seen.get(key := (id(frames.owner), frames.axis, frames.conversions))
            if seen is None:
                seen = self._seen[key] = np.zeros(frames.total + 1, bool)  # With one for -1.
            firsts = np.unique(flat, return_index=True)[1]
            is_new = np.zeros(len(flat), bool)
            is_new[firsts] = ~seen[flat[firsts]]
            seen[flat] = True
            marks = (is_new.reshape(numbers.shape)[turns.argsort()] | (numbers < 0)) & is_real
            if (wanted := marks.any(axis=1)).any():
                parts.append((frames.take(wanted), marks[wanted]))
        return ids, parts


def _pieces(values: Any, rows: SampleIds) -> Iterator[tuple[NDArray[Any], SampleIds]]:
    """Yields arrays with an axis of samples, each with the `rows` of those."""
    if isinstance(values, np.ndarray):
        step = max(1, _VALUES_AT_ONCE // max(math.prod(values.shape[1:]), 1))
        for start in range(0, len(values), step):
            yield values[start : start + step], rows[start : start + step]
    else:
        yield from zip((sample[None] for sample in values), rows[:, None], strict=True)


def _mask(values: NDArray[Any], is_new: NDArray[np.bool_], frames: Frames) -> Any:
    """Marks the values that count, or returns None if all do."""
    marks, axis = [], frames.axis
    if axis is not None and not is_new.all():
        marks.append((axis, is_new.repeat(values.shape[axis + 1] // is_new.shape[1], axis=1)))
    for each, ends in (frames.boxes or {}).items():
        indices = np.arange(values.shape[each + 1])
        if each == axis:  # Frames that are concatenated each have the box.
            indices %= len(indices) // is_new.shape[1]
        marks.append((each, (ends[:, :1] <= indices) & (indices < ends[:, 1:])))
    others = set(range(1, values.ndim))
    shaped = [np.expand_dims(mark, tuple(others - {each + 1})) for each, mark in marks]
    return (
        np.broadcast_to(functools.reduce(np.logical_and, shaped), values.shape) if marks else None
    )


def _moments(stored: NDArray[Any], mask: Any, axes: tuple[int, ...]) -> _Moments:
    if stored.dtype == object:  # It holds rows of varying length, and all axes are reduced.
        rows = stored.ravel() if mask is None else stored[np.broadcast_to(mask, stored.shape)]
        stored, mask, axes = np.concatenate([np.empty(0), *rows]), None, (0,)
    values = stored.astype(np.float64)
    is_nan = np.isnan(values)
    count, nans, where = math.prod(values.shape[each] for each in axes), 0, np.True_
    if mask is not None or is_nan.any():
        mask = True if mask is None else mask
        where = ~is_nan & mask
        count, nans = where.sum(axes), (is_nan & mask).sum(axes)
    least = values.min(axes, where=where, initial=np.inf)
    most = values.max(axes, where=where, initial=-np.inf)
    mean = values.sum(axes, where=where) / np.maximum(count, 1)
    values -= np.expand_dims(mean, axes)
    return _Moments(
        count, nans, mean, np.square(values, out=values).sum(axes, where=where), least, most
    )
