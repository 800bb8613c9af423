"""NumPy's dates and durations, which are delivered as counts of their unit."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from crossfeed.loaders.arrays.conventions.convention import Convention

_TIME_UNITS = {
    "Y": "years",
    "M": "months",
    "W": "weeks",
    "D": "days",
    "h": "hours",
    "m": "minutes",
    "s": "seconds",
    "ms": "milliseconds",
    "us": "microseconds",
    "ns": "nanoseconds",
}
_NOT_A_TIME = -(2**63)


def with_counted_times(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Returns the type of the same bytes in which dates and durations are int64."""
    if dtype.names:
        fields: Any = dtype.fields
        layout: Any = {"names": dtype.names, "itemsize": dtype.itemsize}
        layout["offsets"] = [fields[name][1] for name in dtype.names]
        layout["formats"] = [with_counted_times(dtype[name]) for name in dtype.names]
        compound: np.dtype[Any] = np.dtype(layout)
        return compound
    if dtype.subdtype:
        return np.dtype((with_counted_times(dtype.base), dtype.shape))
    return np.dtype(f"{dtype.str[0]}i8") if dtype.kind in "mM" else dtype


def time_convention(dtype: np.dtype[Any]) -> Convention | None:
    """Keeps the units that counts of time lose, so that files are compared by them."""
    if dtype.kind not in "mM":
        units = ", ".join(_member_units(dtype))
        return Convention(name="NumPy", units=units) if units else None
    unit, count = np.datetime_data(dtype)
    units = f"{count} " * (count != 1) + _TIME_UNITS.get(unit, unit)
    units += " since 1970-01-01" * (dtype.kind == "M")
    return Convention(name="NumPy", units=units, gaps=(_NOT_A_TIME,), may_have_gaps=True)


def _member_units(dtype: np.dtype[Any]) -> Iterator[str]:
    for name in dtype.names or ():
        member = dtype[name].base
        yield from [f"{name}: {member.name}"] if member.kind in "mM" else _member_units(member)
