"""Bring the axes of a dataset, and what lies along them, into the order of the first file's."""

import collections
import dataclasses
from typing import Any, NamedTuple

import numpy as np

from crossfeed.errors import listing
from crossfeed.loaders.arrays import geometry
from crossfeed.loaders.arrays.conventions.convention import Axis, pack, unpack
from crossfeed.loaders.arrays.fields import Field
from crossfeed.loaders.arrays.geometry import Geometry, Indices
from crossfeed.loaders.arrays.meanings.decoding import ConflictError
from crossfeed.loaders.arrays.storage.layouts import CellOrder

_ROWS = Field("rows")


class Labelled(NamedTuple):
    """A dataset's axes and stored shape, and how a field cuts it."""

    axes: tuple[Axis, ...]
    shape: tuple[int, ...]
    geometry: Geometry


class Alignment(NamedTuple):
    geometry: Geometry
    cell_order: CellOrder
    difference: str
    """How the dataset differs from the first. It completes "'x' in 'b.h5' ..."."""


def aligned(
    field: Field, own: Labelled, first: Labelled, may_vary: bool, in_any_order: bool = False
) -> Alignment | None:
    """Says how to read `own` so that its samples are laid out like those of `first`, unless it is.

    The frame axis and the iterated axes make samples, so what lies along them may differ.
    `in_any_order` says that indices cost the same in any order, as those of a sparse matrix do.
    """
    if len(own.axes) != len(first.axes):
        return None
    names, first_names = ([axis.name for axis in each.axes] for each in (own, first))
    order, differences = _stored_axes(names, first_names), []
    if order != sorted(order):
        differences.append(f"has the axes {tuple(names)}, not {tuple(first_names)}")
        if any(order[axis] != axis for axis in first.geometry.varying):
            raise ConflictError(f"{differences[0]}, so its samples lie along another axis")
    try:
        cut = geometry.cut(field, tuple(own.shape[axis] for axis in order), False)
    except geometry.UnfitShapeError as error:
        raise ConflictError(f"{differences[0]}, and then {error}") from None

    selectors = {axis % len(order): selector for axis, selector in field.select.items()}
    kept = [axis for axis in cut.fixed if not isinstance(selectors.get(axis), int)]
    selection, cell_order = list(cut.selection), []
    for place, axis in enumerate(cut.fixed):
        mine, theirs, size = own.axes[order[axis]], first.axes[axis], own.shape[order[axis]]
        wanted = first.geometry.selection[place] if axis in selectors else None
        indices = _by_label(mine, theirs, wanted, may_vary)
        if indices is None and mine.direction * theirs.direction < 0:
            indices = size - 1 - np.asarray(selection[place], np.int64)
        if indices is None or np.array_equal(indices, selection[place]):
            continue
        if len(indices) != len(selection[place]):
            raise ConflictError(f"has {size} entries along {mine.name!r}, not {first.shape[axis]}")
        differences.append(f"has another order along {mine.name!r}")
        # Reading in stored order decodes each chunk once, and suits the compiled loop.
        ascending, back = np.unique(indices, return_inverse=True)
        if in_any_order or len(ascending) < len(indices):
            selection[place] = indices
            continue
        selection[place] = _as_range(ascending)
        if axis in kept and (np.diff(back) < 0).any():
            cell_order.append((kept.index(axis), back))
    if not differences:
        return None
    fixed = tuple(order[axis] for axis in cut.fixed)
    found = dataclasses.replace(cut, fixed=fixed, selection=tuple(selection))
    return Alignment(found, tuple(cell_order), differences[0])


def check_cells(own: Labelled, first: Labelled, may_vary: bool) -> None:
    """Raises unless two fields, which may cut and select differently, deliver their cells alike."""
    names, first_names = ([axis.name for axis in each.axes] for each in (own, first))
    is_cut_apart = names == first_names and own.geometry.fixed != first.geometry.fixed
    if is_cut_apart or not (names and first_names):
        return
    if found := aligned(_ROWS, _as_delivered(own, first), _as_delivered(first, own), may_vary):
        raise ConflictError(found.difference)


def _as_delivered(own: Labelled, other: Labelled) -> Labelled:
    """Describes a field's cells as the rows of a dataset of their own."""
    cut, other_names = own.geometry, {other.axes[axis].name for axis in other.geometry.fixed}
    axes, shape = [Axis(own.axes[cut.varying[0]].name if cut.varying else "")], [1]
    for number, indices in zip(cut.fixed, cut.selection, strict=True):
        axis = own.axes[number]
        if len(indices) <= 1 and not (len(indices) and axis.name and axis.name in other_names):
            continue
        # From an axis that both files have, the caller has chosen different parts on purpose.
        if axis in other.axes:
            axis = Axis(axis.name)
        labels = axis.labels and unpack(axis.labels)
        axes.append(
            axis._replace(
                labels=pack(labels[index] for index in indices) if labels else "",
                direction=axis.direction * (-1 if indices[-1] < indices[0] else 1),
            )
        )
        shape.append(len(indices))
    return Labelled(tuple(axes), tuple(shape), geometry.cut(_ROWS, tuple(shape), False))


def _stored_axes(own: list[str], first: list[str]) -> list[int]:
    """Returns the axis that plays the part of each of the first's: by name, or else in turn."""
    shared = {name for name in own if name and own.count(name) == first.count(name) == 1}
    rest = (axis for axis, name in enumerate(own) if name not in shared)
    return [own.index(name) if name in shared else next(rest) for name in first]


def _by_label(own: Axis, first: Axis, wanted: Indices | None, may_vary: bool) -> Any:
    """Returns where the `wanted` labels of `first` lie, or all; or None if labels do not tell."""
    if not (own.labels and first.labels) or own.labels == first.labels:
        return None
    labels, needed = unpack(own.labels), unpack(first.labels)
    # Levels may differ where the caller has said that shapes do, as between ocean profiles.
    is_strict = first.is_strict and not (may_vary and first.direction)
    if not is_strict and set(labels) != set(needed):
        return None
    needed = needed if wanted is None else tuple(needed[index] for index in wanted)
    counts = collections.Counter(labels)
    unclear = [label for label in needed if counts[label] != 1]
    extra = sorted(counts.keys() - set(needed), key=repr) if wanted is None else []
    if not (unclear or extra):
        places = {label: place for place, label in enumerate(labels)}
        return np.array([places[label] for label in needed], np.int64)
    if not is_strict:
        return None
    fault = "lacks or repeats" if unclear else "also has"
    shown = listing([repr(label) for label in unclear or extra], most=5)
    raise ConflictError(f"{fault} {shown} along {own.name!r}")


def _as_range(ascending: Any) -> Indices:
    step = int(ascending[1] - ascending[0]) if len(ascending) > 1 else 1
    evenly = range(int(ascending[0]), int(ascending[-1]) + 1, step)
    return evenly if (np.diff(ascending) == step).all() else np.asarray(ascending, np.int64)
