"""Turn stored values into the numbers that they stand for."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crossfeed.errors import DataError
from crossfeed.loaders.arrays.conventions.convention import Convention
from crossfeed.loaders.arrays.geometry import Geometry
from crossfeed.loaders.arrays.storage.layouts import Decoder, RareGaps, Unpacking


class ConflictError(Exception):
    """Datasets cannot be brought to common terms. The text completes "'x' in 'b.h5' ..."."""


def packed_type(stored: np.dtype[Any], unsigned: bool) -> np.dtype[Any]:
    return np.dtype(stored.str.replace("i", "u")) if unsigned else stored


def gaps_in(values: NDArray[Any], convention: Convention) -> NDArray[np.bool_]:
    """Marks the stored values that stand for missing ones."""
    packed = values.view(packed_type(values.dtype, convention.unsigned))
    low, high = convention.valid
    # In an unsigned variable, a marker may be given as the signed value or as the unsigned one.
    marks = [(values if gap < 0 else packed) == gap for gap in convention.gaps]
    marks += [] if low is None else [packed < low]
    marks += [] if high is None else [packed > high]
    return np.asarray(functools.reduce(np.logical_or, marks or [False]))


def decoder(
    convention: Convention,
    geometry: Geometry,
    dtype: np.dtype[Any],
    where: str,
    codes: Mapping[int, int] | None = None,
    linear: tuple[float, float] | None = None,
) -> Decoder:
    """Returns a function from stored cells, which it may overwrite, to `dtype`.

    `codes` maps each category to another code, and `linear` is a last factor and offset.
    """
    scale = _along_cells(convention.scale, geometry, dtype) if convention.scale else None
    marks_gaps = dtype.kind == "f"
    is_scaled = scale is not None or convention.offset is not None or linear is not None

    def decode(values: NDArray[Any]) -> NDArray[Any]:
        if values.dtype.names:
            joined = np.empty(values.shape, dtype)
            joined.real, joined.imag = values["real"], values["imag"]
            return joined
        packed = values.view(packed_type(values.dtype, convention.unsigned))
        result = packed.astype(dtype, copy=False)
        if marks_gaps and (gaps := gaps_in(values, convention)).any():
            result[gaps] = np.nan
        if codes is not None:
            _recode(result, codes, where)
        if scale is not None:
            result *= scale
        if convention.offset is not None:
            result += convention.offset
        if linear is not None:
            result *= linear[0]
            result += linear[1]
        counts = packed.dtype.kind in "iu" and packed.itemsize == 8 and not is_scaled
        if counts and dtype.kind == "f" and (np.abs(result) >= 2**53).any():
            raise DataError(
                f"{where} holds integers that float64 would round, so its gaps cannot become NaN. "
                "Load it with conventions=False."
            )
        return result

    is_plain = marks_gaps and codes is None and linear is None and len(set(convention.scale)) <= 1
    return Unpacking(decode, convention, dtype) if is_plain else decode


def watcher(convention: Convention, then: Decoder | None, report: Callable[[], None]) -> Decoder:
    """Returns a decoder that calls `report` if it meets a gap, and leaves the rest to `then`."""

    def watch(values: NDArray[Any]) -> NDArray[Any]:
        if gaps_in(values, convention).any():
            report()
        return then(values) if then else values

    return watch


def rare_gaps(convention: Convention, report: Callable[[], None] | None) -> RareGaps:
    """Says where gaps cannot lie. Any that turn up are reported, or with no `report` become NaN."""
    least, most = convention.valid
    # netCDF's default fill values lie at the ends of their types, so what is beyond them is rare.
    edges = [
        gap / 2 if isinstance(gap, float) else gap - gap // abs(gap) for gap in convention.gaps
    ]
    low = max([-math.inf if least is None else least, *(edge for edge in edges if edge < 0)])
    high = min([math.inf if most is None else most, *(edge for edge in edges if edge > 0)])

    def with_nan(values: NDArray[Any]) -> NDArray[Any]:
        values[gaps_in(values, convention)] = np.nan
        return values

    return RareGaps(low, high, watcher(convention, None, report) if report else with_nan)


def _along_cells(factors: tuple[float, ...], geometry: Geometry, dtype: np.dtype[Any]) -> Any:
    """Shapes one factor, or one for each index of axis 1, to broadcast over cells."""
    if len(set(factors)) == 1:
        return dtype.type(factors[0])
    if 1 not in geometry.fixed:
        raise ConflictError("has a gain for each channel, so axis 1 must stay within a sample")
    place = geometry.fixed.index(1)
    chosen = np.array(factors, dtype)[np.asarray(geometry.selection[place], np.int64)]
    shape = [len(each) if n == place else 1 for n, each in enumerate(geometry.selection)]
    whole = np.broadcast_to(chosen.reshape(shape), tuple(map(len, geometry.selection)))
    return whole.reshape(geometry.cell_shape)


def _recode(values: NDArray[Any], codes: Mapping[int, int], where: str) -> None:
    """Replaces codes in place. NaN and -1 mark what has no category, and stay."""
    old, new = np.array(sorted({-1: -1, **codes}.items())).T
    places = old.searchsorted(values).clip(max=len(old) - 1)
    is_known = old[places] == values
    if len(unknown := values[~is_known & (values == values)]):
        raise DataError(f"{where} holds the code {unknown[0]}, which has no category. Correct it.")
    np.copyto(values, new[places], "unsafe", is_known)
