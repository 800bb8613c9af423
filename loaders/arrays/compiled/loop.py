"""Loads the C extension, finds its codecs, and spells conversions as it takes them."""

import functools
import importlib
import math
import os
from typing import TYPE_CHECKING, Any

import numpy as np

from crossfeed.loaders.arrays.storage import codecs
from crossfeed.loaders.arrays.storage.layouts import Unpacking
from crossfeed.loaders.core.conversion import Cast, Conversion, Rescale, Standardize

if TYPE_CHECKING:
    from crossfeed.loaders.arrays.compiled import _loop as extension
else:
    try:
        extension = importlib.import_module("crossfeed.loaders.arrays.compiled._loop")
    except ImportError:
        extension = None

__all__ = ["Kernel", "description", "extension", "filters_for", "is_on", "kernel_for"]

Kernel = tuple[Any, ...]
"""The fields of `Conversion` in loop.h."""

is_on = extension is not None and os.environ.get("CROSSFEED_COMPILED") != "0"

# Both are in the order of their enums in loop.h.
_TYPES = ("", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8")
_WIDENED = {"u": len(_TYPES), "i": len(_TYPES) + 1}
_FILTERS = {
    codecs.SHUFFLE: "",
    codecs.FLETCHER32: "h5checksum",
    codecs.DEFLATE: "deflate",
    codecs.ZSTD: "zstd",
    codecs.LZ4: "lz4",
    codecs.LZF: "lzf",
    codecs.BLOSC: "blosc",
    codecs.GZIP: "deflate",
    codecs.LZ4_BLOCK: "lz4",
    codecs.CRC32C: "crc32c",
    codecs.LISTED_CRC32: "deflate",
}
_BLOCK = 1024  # As in loop.h.
_FLOAT = np.dtype(np.float32)
_WIDE_INTEGERS = tuple(map(np.dtype, ("i4", "i8", "u4", "u8")))
_LARGEST = float(np.finfo(_FLOAT).max)
_NO_STEPS = (0.0, 1.0, 1.0, -0.0)  # These change no float, not even the sign of a zero.


def description() -> str:
    """Says which path reads arrays, for the commands to print."""
    if not is_on:
        return f"Read path: NumPy, as the compiled loop is {'off' if extension else 'not built'}"
    missing = [name for code, name in _FILTERS.items() if filters_for((code,)) is None]
    lacks = f", without {', '.join(dict.fromkeys(missing))}" if missing else ""
    return f"Read path: compiled, for {extension.instruction_set()}{lacks}"


@functools.cache
def filters_for(codes: tuple[int, ...]) -> bytes | None:
    """Returns the loop's numbers for these filters, or None if it cannot undo them all."""
    if not all(code in _FILTERS and _link(code) for code in codes):
        return None
    return bytes(map(list(_FILTERS).index, codes))


def _link(code: int) -> bool:
    """Looks for a codec's functions in a package, which does not promise that they show there."""
    if not _FILTERS[code]:
        return True
    package = "google_crc32c" if code == codecs.CRC32C else "imagecodecs"
    try:
        library = importlib.import_module(f"{package}._{_FILTERS[code]}").__file__
    except ImportError:
        return False
    return extension.link(list(_FILTERS).index(code), str(library))


def kernel_for(stored: np.dtype[Any], conversion: Conversion | None = None) -> Kernel | None:
    """Describes how stored values become native or converted ones. None leaves that to NumPy."""
    if isinstance(conversion, Standardize):
        is_exact = conversion.earlier or np.can_cast(stored, _FLOAT)
        # A cast that changes nothing would only copy, and never reach the stage that follows it.
        first = kernel_for(stored, conversion.earlier or Rescale(_FLOAT, (-math.inf, math.inf)))
        return (*first, _repeated(conversion.tables)) if first and is_exact else None
    is_real = stored.kind in "iuf" and stored.str[1:] in _TYPES
    swaps, native = not stored.isnative, stored.newbyteorder("=")
    if conversion is None or conversion == Cast(native):
        fits = is_real or not (swaps or stored.hasobject)
        return (0, stored.itemsize, swaps, 0, 0, 0, 0.0, 0.0, *_NO_STEPS) if fits else None
    if isinstance(conversion, Cast):
        wide = conversion.dtype
        if stored.kind in "iu" and wide in _WIDE_INTEGERS and np.can_cast(stored, wide):
            return _WIDENED[stored.kind], stored.itemsize, swaps, 0, 0, 0, 0.0, 0.0, *_NO_STEPS
        conversion = Rescale(conversion.dtype, (-math.inf, math.inf))
    if not (is_real and isinstance(conversion, Rescale) and conversion.dtype == _FLOAT):
        return None

    (low, high), steps = conversion.source, conversion.steps()
    if any(_LARGEST < abs(number) < math.inf for number in (low, high, *steps.values())):
        return None  # NumPy warns of these.
    checks = conversion.must_check(native)
    if stored.kind != "f":
        checks = checks and not conversion.clip
        if checks:  # Rounded to float32, a bound such as 0.99999999 could let an integer in.
            low, high = float(np.ceil(low)), float(np.floor(high))
    operations = np.subtract, np.divide, np.multiply, np.add
    numbers = map(steps.get, operations, _NO_STEPS)
    flags = swaps, conversion.clip, checks, bool(steps)
    return _TYPES.index(stored.str[1:]), stored.itemsize, *flags, low, high, *numbers


def gives_floats(kernel: Kernel) -> bool:
    return bool(0 < kernel[0] < len(_TYPES))


def unpacking_kernel(
    stored: np.dtype[Any], unpacking: Unpacking, conversion: Conversion | None
) -> Kernel | None:
    """Describes how packed values are unpacked and then converted, if that ends in float32."""
    convention, dtype = unpacking.convention, unpacking.dtype
    delivered = conversion.dtype if conversion else dtype
    packed = np.dtype(stored.str.replace("i", "u")) if convention.unsigned else stored
    if packed.kind not in "iuf" or not np.can_cast(packed, _FLOAT) or delivered != _FLOAT:
        return None
    if dtype == _FLOAT and conversion in (None, Cast(_FLOAT)):
        conversion = Rescale(_FLOAT, (-math.inf, math.inf))
    with np.errstate(all="ignore"):
        # In an unsigned variable, a marker may be given as the signed value.
        marks = [
            (gap, np.array(gap).astype(stored if gap < 0 else packed)) for gap in convention.gaps
        ]
        gaps = {float(cast.view(packed)) for gap, cast in marks if cast == gap}
    if (
        len(gaps) > 2
        or dtype.name not in ("float32", "float64")
        or not (then := kernel_for(dtype, conversion))
    ):
        return None
    least, most = (
        x if bound is None else bound
        for bound, x in zip(convention.valid, (-math.inf, math.inf), strict=True)
    )
    scales = bool(convention.scale) or convention.offset is not None
    factors = (*convention.scale, 1.0)[0], -0.0 if convention.offset is None else convention.offset
    numbers = dtype != _FLOAT, scales, *[*gaps, math.nan, math.nan][:2], least, most, *factors
    source = _TYPES.index(packed.str[1:]), packed.itemsize, not packed.isnative
    return *source, *then[3:12], b"".join(then[12:]), numbers


def _repeated(tables: bytes) -> bytes:
    """Lets each table run on for one block, so that no block of values wraps around its end."""
    means, deviations = np.frombuffer(tables, _FLOAT).reshape(2, -1)
    return b"".join(np.resize(each, len(each) + _BLOCK).tobytes() for each in (means, deviations))
