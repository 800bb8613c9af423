"""Compare units between files, and convert times."""

import re
from fractions import Fraction

from crossfeed.loaders.arrays.conventions.convention import Convention
from crossfeed.loaders.arrays.meanings.decoding import ConflictError

_SECONDS = {
    "nanosecond": Fraction(1, 10**9),
    "microsecond": Fraction(1, 10**6),
    "millisecond": Fraction(1, 1000),
    "second": Fraction(1),
    "minute": Fraction(60),
    "hour": Fraction(3600),
    "day": Fraction(86400),
    "week": Fraction(7 * 86400),
}
# As in cftime, only these calendars have months or years of one length.
_CALENDAR_SECONDS = {
    "360_day": {"month": Fraction(30 * 86400)},
    "noleap": {"commonyear": Fraction(365 * 86400)},
}
# Each row is one unit, in its usual spellings.
_SPELLINGS = (
    *("nanosecond ns", "microsecond us", "millisecond ms msec", "second s sec", "minute min"),
    *("hour h hr", "day d", "week", "k kelvin degk", "degc c celsius degreec degreecelsius °c"),
    *("degf fahrenheit °f", "m meter metre", "km kilometer kilometre", "cm centimeter centimetre"),
    *("mm millimeter millimetre", "pa pascal", "hpa mb mbar millibar", "kpa", "v volt"),
    *("mv millivolt", "uv microvolt", "a amp ampere", "ms-1 m/s meter/second", "kmh-1 km/h"),
    *("knot kt", "% percent", "1 fraction", "kg kilogram", "g gram", "rad radian", "degree deg"),
    *("degreenorth degreen", "degreeeast degreee"),
)
_UNITS = {spelling: row.split()[0] for row in _SPELLINGS for spelling in row.split()}
_CALENDARS = {
    **dict.fromkeys(("", "gregorian", "proleptic_gregorian", "julian"), "standard"),
    "365_day": "noleap",
    "366_day": "all_leap",
}


class UnknownUnitsError(ConflictError):
    """Two units are spelt differently, and may or may not be the same."""


def conversion(own: Convention, wanted: Convention) -> tuple[float, float] | None:
    """Returns the factor and offset that lead to the `wanted` units, or None if none is needed."""
    if not own.units or (own.units, own.calendar) == (wanted.units, wanted.calendar):
        return None
    (unit, start), (wanted_unit, wanted_start) = _parsed(own.units), _parsed(wanted.units)
    differs = f"is in {own.units!r}, not {wanted.units!r}"
    calendars = [_CALENDARS.get(c.calendar.lower(), c.calendar.lower()) for c in (own, wanted)]
    if start and calendars[0] != calendars[1]:
        raise ConflictError(f"has the calendar {calendars[0]!r}, not {calendars[1]!r}")
    seconds = _SECONDS | _CALENDAR_SECONDS.get(calendars[0], {})
    if {unit, wanted_unit} <= seconds.keys() and bool(start) == bool(wanted_start):
        try:
            shift = _seconds(start, own.calendar) - _seconds(wanted_start, wanted.calendar)
        except (TypeError, ValueError) as error:
            raise ConflictError(f"{differs}, and one of those dates cannot be read") from error
        linear = float(seconds[unit] / seconds[wanted_unit]), float(shift / seconds[wanted_unit])
        return None if linear == (1, 0) else linear
    if (unit, start) == (wanted_unit, wanted_start):
        return None
    is_certain = start or wanted_start or {unit, wanted_unit} <= _UNITS.keys()
    raise ConflictError(differs) if is_certain else UnknownUnitsError(differs)


def as_date(time: float, convention: Convention) -> str:
    """Spells a time for a message: as a date if its units allow."""
    import cftime

    try:
        return str(cftime.num2date(time, convention.units, convention.calendar or "standard"))
    except (OverflowError, TypeError, ValueError):
        return f"{time:.15g}"


def _parsed(units: str) -> tuple[str, str]:
    """Returns a unit in its standard spelling, and the date that it counts from."""
    unit, *start = re.split(r"(?i)\s+since\s+", units.strip(), maxsplit=1)
    unit = re.sub(r"(?<=[a-z]{2})s\b|[\s*^.]", "", unit.lower().replace("_", " "))
    return _UNITS.get(unit) or _UNITS.get(f"{unit}s", unit), "".join(start)


def _seconds(date: str, calendar: str) -> Fraction:
    """Returns a date as the seconds since a day that all real calendars share."""
    if not date:
        return Fraction(0)
    import cftime  # Few loaders meet a time whose units differ.

    found = cftime.num2date(0, f"seconds since {date}", calendar.lower() or "standard")
    minutes = (found.toordinal() * 24 + found.hour) * 60 + found.minute
    return Fraction((minutes * 60 + found.second) * 10**6 + found.microsecond, 10**6)
