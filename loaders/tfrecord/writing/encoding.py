"""Serialize dicts of arrays as Example records, in the layout of `stored_format`."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crossfeed.errors import DataError
from crossfeed.loaders.tfrecord import stored_format
from crossfeed.loaders.tfrecord.protos import BYTES, FLOATS, INTEGERS, PackedExample
from crossfeed.loaders.tfrecord.stored_format import DESCRIPTION_KEY, SHAPE_PREFIX, ArrayType

_MAX_RECORD_BYTES = 2**31 - 1  # Protobuf's own limit.


def serialize(features: Mapping[str, tuple[str, Any]]) -> bytes:
    """Serialize an Example from each feature's kind and values."""
    example = PackedExample()
    for name, (kind, values) in features.items():
        target = getattr(example.features.entries.add(key=name.encode()).value, kind)
        target.SetInParent()
        if kind == FLOATS:
            target.value = np.asarray(values, "<f4").tobytes()
        else:
            target.value.extend(values)
    data: bytes = example.SerializeToString()
    return data


class ExampleEncoder:
    """Encodes examples. The first fixes the names, dtypes and ranks, while sizes may differ."""

    def __init__(self) -> None:
        self._types: dict[str, ArrayType] = {}
        self._description = b""
        self._began_empty: set[str] = set()
        self._count = 0

    def encode(self, example: Mapping[str, Any]) -> bytes:
        if not isinstance(example, Mapping) or not example:
            raise TypeError(f"An example must be a dict of one or more arrays, got {example!r:.80}")
        arrays = {name: self._as_array(name, value) for name, value in example.items()}
        if sum(map(_size, arrays.values())) > _MAX_RECORD_BYTES:
            raise self._too_large()
        types = {
            name: ArrayType("string" if array.dtype == object else array.dtype.name, array.ndim)
            for name, array in arrays.items()
        }
        if not self._count:
            self._description = stored_format.describe(types)
            self._began_empty = {name for name, array in arrays.items() if not array.size}
        elif types != self._types:
            raise self._unlike_first(types)
        features: dict[str, tuple[str, Any]] = {DESCRIPTION_KEY: (BYTES, [self._description])}
        for name in sorted(arrays):
            try:
                features[name] = types[name].kind, _stored_values(arrays[name], types[name])
            except UnicodeEncodeError as error:
                raise DataError(
                    f"{name!r} in example {self._count} is no valid text: {error}. Give it as "
                    "bytes, with os.fsencode if it is a file's name."
                ) from None
            if arrays[name].ndim > 1:
                features[SHAPE_PREFIX + name] = INTEGERS, arrays[name].shape
        record = serialize(features)
        if len(record) > _MAX_RECORD_BYTES:  # Integers and text can grow as they are encoded.
            raise self._too_large()
        self._types, self._count = types, self._count + 1
        return record

    def _too_large(self) -> DataError:
        return DataError(f"Example {self._count} is over 2 GiB, protobuf's limit. Split it.")

    def _unlike_first(self, types: dict[str, ArrayType]) -> DataError:
        name = min(name for name, _ in types.items() ^ self._types.items())
        remedy = "Give all examples the same names, dtypes and ranks."
        if name in self._began_empty and name in types:
            remedy = (
                "It is empty there, and an empty list shows no dtype or rank. Give an array, such "
                "as np.zeros((0, 4), np.int64), or np.zeros(0, str) for strings."
            )
        return DataError(
            f"{name!r} is {types.get(name, 'absent')} in example {self._count}, but "
            f"{self._types.get(name, 'absent')} in the first. {remedy}"
        )

    def _as_array(self, name: Any, value: Any) -> NDArray[Any]:
        if not isinstance(name, str) or not name or name.startswith(DESCRIPTION_KEY):
            raise ValueError(
                f"A name must be a non-empty str not starting with {DESCRIPTION_KEY}, got {name!r}"
            )
        problem = f"{name!r} in example {self._count} must be a regular array of numbers or strings"
        if isinstance(value, str | bytes):
            return np.array(value, object)
        try:
            array = np.asarray(value)
        except (RuntimeError, TypeError, ValueError) as error:
            raise TypeError(f"{problem}: {error}") from None
        if _has_masked(value, array.ndim):
            raise TypeError(f"{problem}, but has masked values. Fill them first.")
        if isinstance(value, list | tuple | range | deque):
            array = self._from_list(name, value, array)
        if array.dtype.name in stored_format.NUMBERS:
            return array
        # NumPy's own string types drop trailing zero bytes, and turn numbers into text.
        texts = np.asarray(value, object) if array.dtype.kind in "SUT" else array
        if texts.dtype != object or not all(isinstance(each, str | bytes) for each in texts.flat):
            raise TypeError(f"{problem}, got {value!r:.80}")
        return texts

    def _from_list(self, name: str, value: Any, array: NDArray[Any]) -> NDArray[Any]:
        """Correct the float64 that NumPy picks for an empty list, or for very large integers."""
        if array.size == 0 and name in self._types:
            return array.astype(stored_format.NUMBERS.get(self._types[name].dtype, object))
        if array.dtype in (np.float64, np.complex128) and (np.abs(array) >= 2**53).any():
            exact = np.asarray(value, object)
            numbers = (np.asarray(each).item() for each in exact.flat)  # Some may be tensors.
            integers = [each for each in numbers if isinstance(each, int)]
            if len(integers) == exact.size:
                dtype = np.int64 if max(integers) < 2**63 else np.uint64
                if dtype is np.int64 or min(integers) >= 0:
                    return np.array(integers, dtype).reshape(exact.shape)
                return exact
            if any(each != int(float(each)) for each in integers):
                return exact  # No dtype holds all of these, so the caller refuses them.
        return array


def _has_masked(value: Any, rank: int) -> bool:
    if rank > 1 and isinstance(value, Sequence) and not isinstance(value, memoryview):
        return any(_has_masked(row, rank - 1) for row in value)
    return bool(np.ma.is_masked(value))


def _size(array: NDArray[Any]) -> int:
    return sum(map(len, array.flat)) if array.dtype == object else array.nbytes


def _stored_values(array: NDArray[Any], of: ArrayType) -> Any:
    if of.is_raw:
        return [(array.byteswap() if array.dtype.str[0] == ">" else array).tobytes()]
    if of.kind == BYTES:
        return [each.encode() if isinstance(each, str) else bytes(each) for each in array.flat]
    return array if of.kind == FLOATS else array.astype(np.int64).ravel().tolist()
