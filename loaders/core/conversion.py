"""Cast, check and scale values while they are still in the CPU's cache. Needs no TensorFlow."""

import functools
import math
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray


class UnfitValueError(Exception):
    """A value cannot be delivered. The reader adds which file and key hold it."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(problem)
        self.row = row


class Conversion(Protocol):
    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __call__(self, values: NDArray[Any], out: NDArray[Any]) -> None:
        """Fills `out`, which may be `values` itself. `values` may be overwritten."""


def _refuse(bad: NDArray[np.bool_], values: NDArray[Any], problem: str) -> None:
    if bad.any():
        first = np.unravel_index(bad.argmax(), bad.shape)
        raise UnfitValueError(int(first[0]) if first else 0, f"holds {values[first]}, {problem}")


@dataclass(frozen=True)
class Cast:
    """Changes the type. A float type may round a value; nothing else may be lost."""

    dtype: np.dtype[Any]

    def __call__(self, values: NDArray[Any], out: NDArray[Any]) -> None:
        if out is values:
            return
        problem = f"which does not fit {self.dtype}. Ask for a dtype that holds it."
        if values.dtype.kind == "c" and self.dtype.kind != "c":
            _refuse(values.imag != 0, values, problem)
            values = values.real
        with np.errstate(over="ignore", invalid="ignore"):
            out[...] = values
        # float32 may round an integer, but has room for any.
        is_in_range = values.dtype.kind in "iu" and self.dtype in (np.float32, np.float64)
        if is_in_range or np.can_cast(values.dtype, self.dtype):
            return
        if self.dtype.kind in "biu":
            _refuse(out != values, values, problem)
        elif not np.isfinite(out).all():
            _refuse(np.isfinite(values) & ~np.isfinite(out), values, problem)


@dataclass(frozen=True)
class RangeCheck:
    """Asks `Rescale` to refuse values outside its source range, in the words of its caller."""

    name: str
    """The argument through which the user gave the range."""
    remedy: str
    nan_remedy: str


@dataclass(frozen=True)
class Rescale:
    """Clips values to `source`, checks them, and maps them linearly onto `target`, as asked."""

    dtype: np.dtype[Any]
    source: tuple[float, float]
    clip: bool = False
    check: RangeCheck | None = None
    target: tuple[float, float] | None = None

    def __call__(self, values: NDArray[Any], out: NDArray[Any]) -> None:
        low, high = self.source
        if values.dtype.kind == "f" and values.dtype != self.dtype:
            # Checked as delivered: a float64 a hair past the bound rounds onto it.
            if self.clip and values.itemsize > self.dtype.itemsize:  # float16 would round a bound.
                np.clip(values, low, high, out=values)
            Cast(self.dtype)(values, out)
            values = out
        if self.clip:
            values = self._clipped(values, out)
        if self.check and values.size and self.must_check(values.dtype):
            self._check(values, self.check)
        for operation, number in self.steps().items():
            values = operation(values, number, out=out, dtype=out.dtype, casting="unsafe")
        if values is not out:
            out[...] = values

    def must_check(self, dtype: np.dtype[Any]) -> bool:
        """Says whether a value of this type could be refused as out of range."""
        return self.check is not None and not _always_within(dtype, *self.source)

    def _clipped(self, values: NDArray[Any], out: NDArray[Any]) -> NDArray[Any]:
        low, high = self.source
        if out.dtype.kind != "f":  # The bounds must be values of the type too.
            least, most = _extremes(out.dtype)
            low, high = (
                out.dtype.type(rounding(min(max(bound, least), most)))
                for bound, rounding in ((low, math.ceil), (high, math.floor))
            )
        out[...] = values
        return np.clip(out, low, high, out=out)

    def _check(self, values: NDArray[Any], check: RangeCheck) -> None:
        low, high = self.source
        least, most = values.min(), values.max()
        if not (least >= low and most <= high):  # Written so that NaN fails too.
            outside = f"outside {check.name}={self.source}"
            hopeless = f"{outside}, and no range or clipping takes it in. {check.nan_remedy}"
            _refuse(np.isnan(values), values, hopeless)
            _refuse(~((values >= low) & (values <= high)), values, f"{outside}. {check.remedy}")

    def steps(self) -> dict[np.ufunc, float]:
        """Returns the operations that map onto `target`, without those that change nothing."""
        if self.target is None:
            return {}
        (low, high), (start, stop) = self.source, self.target
        steps: list[tuple[np.ufunc, float, float]] = [
            (np.subtract, low, 0),
            (np.divide, high - low, 1),
            (np.multiply, stop - start, 1),
            (np.add, start, 0),
        ]
        return {operation: number for operation, number, neutral in steps if number != neutral}


@dataclass(frozen=True, eq=False)
class Standardize:
    """Subtracts `mean` and divides by `std`, which broadcast against the last axes of the values.

    It works in float32, after an `earlier` conversion if there is one. Values that float32 would
    round are done in float64, since they may differ from their mean in the last digits alone.
    """

    mean: NDArray[np.float64]
    std: NDArray[np.float64]
    earlier: Rescale | None = None
    tables: bytes = b""
    """For the compiled loop: both as float32, in the order of the output's memory."""

    dtype = np.dtype(np.float32)

    def __call__(self, values: NDArray[Any], out: NDArray[Any]) -> None:
        sizes = zip(reversed(self.mean.shape), reversed(values.shape), strict=False)
        if any(own not in (1, size) for own, size in sizes):  # Its size may vary between samples.
            if not values.size:
                return
            shapes = list(values.shape), list(self.mean.shape)
            raise UnfitValueError(
                0, "has the shape {}, which a mean of shape {} does not fit.".format(*shapes)
            )
        if self.earlier:
            self.earlier(values, out)
            values = out
        with np.errstate(over="ignore", invalid="ignore"):
            if np.can_cast(values.dtype, self.dtype):
                np.subtract(values, self.mean.astype(self.dtype), out=out, dtype=self.dtype)
                out /= self.std.astype(self.dtype)
            else:
                out[...] = (values - self.mean) / self.std


Scaling = Rescale | Standardize


@functools.cache
def _extremes(dtype: np.dtype[Any]) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def _always_within(dtype: np.dtype[Any], low: float, high: float) -> bool:
    return dtype.kind in "biu" and low <= _extremes(dtype)[0] and _extremes(dtype)[1] <= high
