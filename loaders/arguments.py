"""Checks of arguments, with messages that name the argument and its value."""

import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

_INFINITE_CARDINALITY = -1


def integer(name: str, value: Any, minimum: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if minimum is not None and int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value!r}")
    return int(value)


def optional_integer(name: str, value: Any, minimum: int | None = None) -> int | None:
    return None if value is None else integer(name, value, minimum)


def integers(name: str, values: Any, minimum: int | None = None) -> tuple[int, ...]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a sequence of integers, got {values!r}")
    return tuple(integer(f"each of {name}", value, minimum) for value in values)


def integer_pair(name: str, values: Any, minimum: int | None = None) -> tuple[int, int]:
    pair = integers(name, values, minimum)
    if len(pair) != 2:
        raise ValueError(f"{name} must hold two integers, got {values!r}")
    return pair[0], pair[1]


def number_pair(name: str, values: Any) -> tuple[float, float]:
    try:
        first, second = (float(value) for value in values)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must hold two numbers, got {values!r}") from None
    if math.isnan(first) or math.isnan(second):
        raise ValueError(f"{name} must hold two numbers, got {values!r}")
    return first, second


def ascending_pair(name: str, values: Any) -> tuple[float, float]:
    low, high = number_pair(name, values)
    if low >= high:
        raise ValueError(f"{name} must run from low to high, got {values!r}")
    return low, high


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_ | numbers.Integral) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def choice(name: str, value: T, options: Sequence[Any]) -> T:
    if value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}; got {value!r}")
    return value


def is_endless(values: Any) -> bool:
    """Says whether `values` is a `tf.data.Dataset` known to be endless. Needs no TensorFlow."""
    return hasattr(values, "cardinality") and bool(values.cardinality() == _INFINITE_CARDINALITY)


def seed(value: Any) -> int | None:
    checked = optional_integer("seed", value, 0)
    if checked is not None and checked >= 2**63:
        raise ValueError(f"seed must be below 2**63, got {value!r}")
    return checked
