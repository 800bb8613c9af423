"""Turns a field or an array into a class or a unit for each sample, and reads whole fields."""

import numbers
from typing import TYPE_CHECKING, Any

import numpy as np
import optree
from numpy.typing import NDArray

from crossfeed.errors import DataError
from crossfeed.loaders.core import fields
from crossfeed.loaders.core.ordering.sequences import SampleIds
from crossfeed.loaders.core.scanning import groups_of, scan

if TYPE_CHECKING:
    from crossfeed.loaders.core.source import Source


def read_field(source: "Source", field: fields.Field | None) -> Any:
    """Returns one field of every sample, as one batch."""
    spec = source.spec
    path = fields.chosen_paths(spec, None)[0] if field is None else fields.path_of(spec, field)
    reading = source._here()._only(fields.leaves_under(spec, path))
    parts: list[Any] = []
    groups = scan(reading, "Values", lambda ids: (ids, reading.read(ids, None)), groups_of(reading))
    for ids, values in groups:
        if len(values[0]) < len(ids):
            raise DataError(
                f"{fields.label(path)} is damaged in one of the samples {ids[0]} to {ids[-1]}, so "
                "the values would not line up with the samples. Leave it out with subset."
            )
        parts.append(values)
    columns = [
        [sample for part in each for sample in part] if leaf.varies else np.concatenate(each)
        for leaf, each in zip(reading.collator.leaves, zip(*parts, strict=True), strict=True)
    ]
    return optree.tree_structure(fields.get(spec, path)).unflatten(reading.collator.batch(columns))


def one_for_each(source: "Source", name: str, given: Any) -> NDArray[Any]:
    """Returns one value for each sample, from a field or an array that the argument `name` gave."""
    is_field = _is_field(source, given)
    found = read_field(source, given) if is_field else given
    if isinstance(found, dict) or (is_field and isinstance(found, tuple)):
        raise ValueError(f"{name} must be one array of one shape, but {given!r} is not.")
    values = _as_array(name, found)
    if not values.ndim:
        raise TypeError(f"{name} must be a field or an array, got {given!r}")
    if len(values) != len(source):
        raise ValueError(f"{name} has {len(values)} entries for {len(source)} samples.")
    if np.ma.is_masked(found):
        values = np.where(np.ma.getmaskarray(found), None, values)  # type: ignore[call-overload]
    rows = values.reshape(len(values), -1)
    if rows.shape[1] == 1 or (rows.shape[1] and (rows == rows[:, :1]).all()):
        return rows[:, 0]
    if values.ndim == 2 and np.isin(rows, (0, 1)).all() and (rows.sum(axis=1) == 1).all():
        return np.asarray(rows.argmax(axis=1))
    raise ValueError(
        f"{name} has the shape {values.shape[1:]} for each sample, and is not one-hot. Pass an "
        "array with one value for each sample, such as one column of source.values(field). To "
        "combine columns, pass np.unique(columns, axis=0, return_inverse=True)[1]."
    )


def _as_array(name: str, given: Any) -> NDArray[Any]:
    try:
        values = np.asarray(given)
        if values.dtype == object and any(isinstance(x, list | np.ndarray) for x in values.flat):
            values = np.array(values.tolist())  # A column of pandas that holds rows.
    except ValueError as error:
        raise ValueError(f"{name} must be one array of one shape, but its rows differ.") from error
    if values.dtype.kind in "SU" and isinstance(given, list | tuple):
        values = np.array(given, object)  # Beside text, NumPy turns NaN into the text "nan".
    if values.dtype == object and values.ndim == 1:
        found = {isinstance(x, str | bytes): x for x in values if not _is_absent(x)}
        if len(found) > 1:
            raise ValueError(
                f"{name} holds both {found[True]!r} and {found[False]!r}, so 7 and '7' would count "
                "as two. Give all entries one type, and None for those that are missing."
            )
    return values


def _is_field(source: "Source", given: Any) -> bool:
    if not (isinstance(given, tuple) and len(given) == len(source)):
        return isinstance(given, str | int | tuple)
    try:
        fields.path_of(source.spec, given)
    except ValueError:
        return False
    return True


def numbered(values: NDArray[Any]) -> SampleIds:
    """Numbers the distinct values in the order in which they first come. NaN and None get -1."""
    if values.dtype == object:
        known: dict[Any, int] = {}
        codes = (-1 if _is_absent(x) else known.setdefault(x, len(known)) for x in values)
        return np.fromiter(codes, np.int64, len(values))
    found, is_there = np.full(len(values), -1), values == values
    _, firsts, which = np.unique(values[is_there], return_index=True, return_inverse=True)
    found[is_there] = firsts.argsort().argsort()[which]
    return found


def _is_absent(value: Any) -> bool:
    """Knows None, NaN and pandas' NA, which is not even unequal to itself."""
    is_itself = value == value
    return value is None or not (isinstance(is_itself, bool | np.bool_) and is_itself)


def classes(source: "Source", name: str, given: Any) -> SampleIds:
    """Numbers the class of each sample. One whose label is missing gets -1.

    Where the files list their categories, any other code is a missing label. Elsewhere a single
    negative number is, unless the labels are just -1 and 1.
    """
    values = one_for_each(source, name, given)
    found = numbered(values)
    if _is_field(source, given):
        leaves = fields.leaves_under(source.spec, fields.path_of(source.spec, given))
        (leaf,) = source._here()._only(leaves).collator.leaves
        may_be_one_hot = leaf.shape not in ((), (1,)) and leaf.codes <= {0, 1}
        if leaf.codes and not may_be_one_hot:
            return np.where(np.isin(values, list(leaf.codes)), found, -1)
    if values.dtype == object and all(isinstance(x, numbers.Real) for x in values[found >= 0]):
        values = np.where(found >= 0, values, 0).astype(np.float64)
    if values.dtype.kind in "if":
        distinct = np.unique(values[found >= 0])
        if len(broken := distinct[distinct != np.round(distinct)]):
            raise ValueError(
                f"{name} holds {broken[0]}, which is no class. Divide continuous values into bins "
                "first, as np.digitize does."
            )
        if (distinct < 0).sum() == 1 and distinct.tolist() != [-1, 1]:
            found[values < 0] = -1
    if (found < 0).all():
        raise ValueError(f"The labels of all {len(source)} samples are missing.")
    return found


def balancing_weights(source: "Source", labels: Any) -> NDArray[np.float64]:
    """Weights each sample so that all classes are equally likely."""
    found = classes(source, "labels", labels) + 1
    counts = np.bincount(found)
    return np.where(found > 0, 1 / counts[found], 0.0)
