"""How arrays are laid into Example records, so that their dtypes and shapes can be restored.

docs/formats/tfrecord.md describes the format. Any change to it needs a new `VERSION`.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from crossfeed.errors import DataError
from crossfeed.loaders.tfrecord.framing import Place
from crossfeed.loaders.tfrecord.protos import BYTES, FLOATS, INTEGERS

VERSION = 1
DESCRIPTION_KEY = "__crossfeed__"
SHAPE_PREFIX = f"{DESCRIPTION_KEY}/shape/"

_FIT_INT64 = ("bool", "int8", "int16", "int32", "uint8", "uint16", "uint32")
_OTHERS = ("int64", "uint64", "float16", "float32", "float64", "complex64", "complex128")
NUMBERS: dict[str, np.dtype[Any]] = {
    **{name: np.dtype(name) for name in (*_FIT_INT64, *_OTHERS)},
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
}
NATIVE_KINDS = {"string": BYTES, "float32": FLOATS, "int64": INTEGERS}
NATIVE_DTYPES = {kind: dtype for dtype, kind in NATIVE_KINDS.items()}
MAX_AXES = 64


class ArrayType(NamedTuple):
    dtype: str
    """A key of `NUMBERS`, or "string"."""
    rank: int

    @property
    def kind(self) -> str:
        if self.rank == 0 and self.dtype in _FIT_INT64:
            return INTEGERS
        return NATIVE_KINDS.get(self.dtype, BYTES)

    @property
    def is_raw(self) -> bool:
        """Says whether the whole array is one string of little-endian bytes."""
        return self.kind == BYTES and self.dtype != "string"

    def __str__(self) -> str:
        return f"{self.dtype} of rank {self.rank}"


def describe(types: Mapping[str, ArrayType]) -> bytes:
    """Returns the description feature's value, without what inference gets right unaided."""
    listed = {
        name: each for name, each in types.items() if each.rank or each.dtype not in NATIVE_KINDS
    }
    content = {"version": VERSION, "arrays": listed}
    return json.dumps(content, separators=(",", ":"), sort_keys=True).encode()


def read_description(text: str, place: Place) -> dict[str, ArrayType]:
    try:
        content = json.loads(text)
        if content["version"] != VERSION:
            raise DataError(
                f"{place}: it is in version {content['version']!r} of crossfeed's format, and "
                f"this release reads version {VERSION}. Upgrade crossfeed."
            )
        types = {name: ArrayType(*each) for name, each in content["arrays"].items()}
        if all(map(_is_known, types.values())):
            return types
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        pass
    raise DataError(
        f"{place}: its feature {DESCRIPTION_KEY!r} is not as write_tfrecord writes it. "
        "Write the file again, or give a tf.io spec for each feature."
    )


def _is_known(each: ArrayType) -> bool:
    has_rank = isinstance(each.rank, int) and 0 <= each.rank <= MAX_AXES
    return has_rank and (each.dtype == "string" or each.dtype in NUMBERS)
