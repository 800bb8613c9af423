"""Classify stored dtypes, write them as JSON, and find the one type that several files fit.

A variable-length type is `object` with its element type under "vlen" in the dtype's metadata.
h5py marks them in the same way, so its dtypes need no translation.
"""

import functools
import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

VARIABLE_TEXT = np.dtype(object, metadata={"vlen": str})


def rows_of(element: np.dtype[Any]) -> np.dtype[Any]:
    """Returns the type whose values are variable-length rows of `element`."""
    return np.dtype(object, metadata={"vlen": element})


def row_dtype(dtype: np.dtype[Any]) -> np.dtype[Any] | None:
    """Returns the element type of variable-length rows of numbers, and None for other types."""
    base = _element(dtype)
    return None if base is None or base in (str, bytes) else np.dtype(base)


def is_text(dtype: np.dtype[Any]) -> bool:
    """Says whether the type holds strings of any kind, or opaque bytes."""
    plain_void = dtype.kind == "V" and not (dtype.names or dtype.subdtype or dtype.isbuiltin == 2)
    return plain_void or dtype.kind in "STU" or _element(dtype) in (str, bytes)


def as_bytes(values: NDArray[Any]) -> NDArray[Any]:
    """Returns text of any kind as an object array of bytes. Unicode becomes UTF-8."""
    texts = values.astype(object)
    if values.dtype.kind in "OTU":  # Where files differ in their kind of text, these are mixed.
        encoded = (
            each.encode(errors="surrogatepass") if isinstance(each, str) else each
            for each in texts.flat
        )
        return np.fromiter(encoded, object, texts.size).reshape(texts.shape)
    return texts


def _element(dtype: np.dtype[Any]) -> Any:
    return dtype.metadata.get("vlen") if dtype.metadata else None


def to_text(dtype: np.dtype[Any]) -> str:
    return json.dumps(_encoded(dtype))


@functools.lru_cache(maxsize=256)
def from_text(text: str) -> np.dtype[Any]:
    return _decoded(json.loads(text))


def _encoded(dtype: np.dtype[Any]) -> Any:
    if dtype.fields:
        members = [[name, _encoded(item[0]), item[1]] for name, item in dtype.fields.items()]
        return ["compound", members, dtype.itemsize]
    if dtype.subdtype:
        return ["array", _encoded(dtype.base), dtype.shape]
    if (row := row_dtype(dtype)) is not None:
        return ["rows", _encoded(row)]
    if dtype.kind == "O":
        return ["text"] if is_text(dtype) else ["plain", "O"]
    return ["plain", dtype.name if dtype.isbuiltin == 2 else dtype.str]


def _decoded(code: Any) -> np.dtype[Any]:
    match code:
        case ["compound", members, itemsize]:
            names, formats, offsets = zip(*members, strict=True)
            layout: Any = {"names": names, "offsets": offsets, "itemsize": itemsize}
            layout["formats"] = [_decoded(each) for each in formats]
            compound: np.dtype[Any] = np.dtype(layout)
            return compound
        case ["array", base, shape]:
            return np.dtype((_decoded(base), tuple(shape)))
        case ["rows", base]:
            return rows_of(_decoded(base))
        case ["text"]:
            return VARIABLE_TEXT
        case _:
            return np.dtype(str(code[1]))


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def common(*found: np.dtype[Any]) -> np.dtype[Any] | None:
    """Returns a type that holds every value of these types exactly, or None.

    They are promoted at once: pair by pair, uint32 and int8 make int64, which no float holds.
    """
    first = found[0]
    if len(set(map(to_text, found))) == 1:
        return first
    if any(dtype.names for dtype in found):
        if any(dtype.names != first.names for dtype in found):
            return None
        members = [(name, common(*(d[name] for d in found))) for name in first.names or ()]
        return None if any(dtype is None for _, dtype in members) else np.dtype(members)
    if any(dtype.subdtype for dtype in found):
        alike = all(dtype.shape == first.shape for dtype in found)
        base = common(*(dtype.base for dtype in found)) if alike else None
        return None if base is None else np.dtype((base, first.shape))
    if all(map(is_text, found)):
        return VARIABLE_TEXT
    rows = [row for row in map(row_dtype, found) if row is not None]
    if len(rows) == len(found):
        row = common(*rows)
        return None if row is None else rows_of(native(row))
    if any(dtype.kind not in "biufc" for dtype in found):
        return None
    promoted = np.result_type(*found)
    # NumPy promotes 64-bit integers to float64, which rounds them.
    rounds = promoted.kind in "fc" and any(d.kind in "iu" and d.itemsize == 8 for d in found)
    return None if rounds else promoted
