"""The Climate and Forecast conventions, which netCDF files and xarray's Zarr stores follow."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from crossfeed.errors import DataError
from crossfeed.loaders.arrays.conventions import nodes
from crossfeed.loaders.arrays.conventions.convention import Axis, Convention, Number, pack
from crossfeed.loaders.arrays.conventions.nodes import Node
from crossfeed.loaders.arrays.meanings.decoding import gaps_in, packed_type

NAME = "netCDF"
_FACTORS = ("scale_factor", "add_offset")
_GAPS = ("_FillValue", "missing_value")
_RANGES = ("valid_range", "valid_min", "valid_max")
ATTRIBUTES = frozenset((*_FACTORS, *_GAPS, *_RANGES, "_Unsigned", "units", "flag_meanings"))

# Bytes are left out, as netCDF's guide advises: all of their 256 values are usually data.
_DEFAULT_FILLS: dict[str, Number] = {
    "int16": 1 - 2**15,
    "int32": 1 - 2**31,
    "int64": 2 - 2**63,
    "uint16": 2**16 - 1,
    "uint32": 2**32 - 1,
    "uint64": 2**64 - 2,
    **dict.fromkeys(("float32", "float64"), 15.0 * 2**119),
}
_NOT_A_TIME = -(2**63)  # xarray stores NumPy's NaT as it is, and declares no marker.
_MAX_VALUES_PROBED = 2**16
_MAX_COORDINATES = 2**14
_PRESSURES = ("pa", "hpa", "mb", "mbar", "millibar", "millibars")

Dimension = tuple[str, Node]
"""The name of an axis, and its coordinate variable or None."""


def describe(array: Node, dimensions: Sequence[Dimension], has_default_fill: bool) -> Convention:
    """Says what a variable means. With `has_default_fill`, netCDF's own library wrote it."""
    # The bounds of a coordinate have its units, and need not repeat them.
    own_name = _own_name(array)
    bounded = [c for _, c in dimensions if c is not None and nodes.text(c, "bounds") == own_name]
    measured = bounded[0] if bounded and "units" not in array.attrs else array
    found = Convention(
        name=NAME,
        units=nodes.text(measured, "units") if array.dtype.kind in "iuf" else "",
        calendar=nodes.text(measured, "calendar"),
        categories=_flags(array),
        axes=tuple(_axis(*dimension) for dimension in dimensions),
    )
    return _with_packing(found, array, has_default_fill) if array.dtype.kind in "iuf" else found


def default_fill(dtype: np.dtype[Any]) -> Number | None:
    """Returns what netCDF stores for a missing value in a variable that names no marker."""
    return _DEFAULT_FILLS.get(dtype.name)


def _own_name(array: Node) -> str:
    return str(array.name).rpartition("/")[2]


def _with_packing(found: Convention, array: Node, has_default_fill: bool) -> Convention:
    factors = {name: nodes.numbers(array, name) for name in _FACTORS if name in array.attrs}
    for name, factor in factors.items():
        if len(factor) != 1:
            whose = f"the {name} of {_own_name(array)!r}"
            refusal = f"cannot be unpacked: {whose} there is not a single number. Apply it yourself"
            return dataclasses.replace(found, refusal=refusal)
    unsigned = nodes.text(array, "_Unsigned").lower() == "true" and array.dtype.kind == "i"
    packed = packed_type(array.dtype, unsigned)
    # NaN as the marker of gaps means what it says already.
    gaps = [gap for name in _GAPS for gap in nodes.numbers(array, name).tolist() if gap == gap]
    is_declared = bool(factors or gaps)
    if has_default_fill and "_FillValue" not in array.attrs and not unsigned:
        gaps += filter(None, [default_fill(array.dtype)])
    if packed.name == "int64" and " since " in found.units:
        gaps.append(_NOT_A_TIME)
    unpacked = dataclasses.replace(
        found,
        dtype=np.result_type(np.float32, packed, *(each.dtype for each in factors.values())).name,
        unsigned=unsigned,
        scale=tuple(map(float, factors.get("scale_factor", ()))),
        offset=next(map(float, factors.get("add_offset", ())), None),
        gaps=tuple(gaps),
        valid=_valid_range(array, packed, bool(factors)),
    )
    has_gaps = is_declared or _has_gaps(array, unpacked)
    if has_gaps is False:
        return dataclasses.replace(found, dtype=packed.name * unsigned, unsigned=unsigned)
    return dataclasses.replace(unpacked, may_have_gaps=not has_gaps)


def _has_gaps(array: Node, convention: Convention) -> bool | None:
    """Looks at a small variable, since most that could have gaps have none. None is unknown."""
    if not convention.gaps and convention.valid == (None, None):
        return False
    if nodes.is_small(array, _MAX_VALUES_PROBED):
        with contextlib.suppress(OSError, DataError):  # The sample that it affects reports damage.
            return bool(gaps_in(np.asarray(array[...]), convention).any())
    return None


def _valid_range(array: Node, packed: np.dtype[Any], is_scaled: bool) -> tuple[Any, Any]:
    both, *ends = (nodes.numbers(array, name) for name in _RANGES)

    def bound(given: Any) -> Number | None:
        # A bound is a stored value. Some writers give an unpacked one, which its type betrays.
        if len(given) != 1 or (is_scaled and given.dtype.kind == "f" and packed.kind != "f"):
            return None
        with np.errstate(all="ignore"):
            cast = given.astype(packed)
        number: Number = cast.item()
        return number if cast == given or cast.astype(array.dtype) == given else None

    low, high = (both[:1], both[1:]) if len(both) == 2 else ends
    return bound(low), bound(high)


def _flags(array: Node) -> str:
    codes, names = nodes.numbers(array, "flag_values"), nodes.text(array, "flag_meanings").split()
    if not names or len(codes) != len(names) or "flag_masks" in array.attrs:
        return ""
    return pack(sorted(zip(codes.tolist(), names, strict=True)))


def _axis(name: str, coordinate: Node) -> Axis:
    if coordinate is None or len(coordinate.shape) != 1 or not coordinate.shape[0]:
        return Axis(name)
    units = nodes.text(coordinate, "units").lower()
    is_time, is_small = " since " in units, nodes.is_small(coordinate, _MAX_COORDINATES)
    if coordinate.dtype.kind not in "iuf":
        names = pack(nodes.labels(nodes.values(coordinate))) if is_small else ""
        return Axis(name, names, is_strict=True)
    if not nodes.is_small(coordinate, 2**63):
        return Axis(name, is_time=is_time)
    stored = coordinate[...] if is_small else [coordinate[0], coordinate[-1]]
    scale, offset = (nodes.numbers(coordinate, factor) for factor in _FACTORS)
    found = np.asarray(stored, np.float64) * scale.prod() + offset.sum()
    steps = np.diff(found)
    direction = int((steps > 0).all()) - int((steps < 0).all())
    if is_time or not is_small:
        return Axis(name, "", direction, is_time=is_time)
    if units.startswith("degree") and units.endswith(("east", "_e")):
        found %= 360  # Some writers count longitudes from -180, and others from 0.
    # Files may differ in whether their coordinates are float32.
    labels = found.astype(np.float32) if (found % 1).any() else found
    is_level = "positive" in coordinate.attrs or nodes.text(coordinate, "axis") == "Z"
    return Axis(name, pack(labels.tolist()), direction, is_level or units in _PRESSURES)
