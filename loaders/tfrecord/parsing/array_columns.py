"""Columns of typed arrays: raw bytes that the user describes, and what `write_tfrecord` stored."""

import math
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from crossfeed.loaders.tfdata import raw_ops
from crossfeed.loaders.tfrecord.parsing import expectations as expect
from crossfeed.loaders.tfrecord.parsing.columns import Column, Parsed, Shaped, Values, map_strings
from crossfeed.loaders.tfrecord.parsing.survey import Key, Survey
from crossfeed.loaders.tfrecord.protos import BYTES, INTEGERS
from crossfeed.loaders.tfrecord.stored_format import NUMBERS, SHAPE_PREFIX, ArrayType

_SIGNED_TWINS = {"uint32": tf.int32, "uint64": tf.int64}  # `decode_raw` lacks these two.


def _from_bytes(strings: tf.Tensor, dtype: str) -> tf.Tensor:
    if dtype in _SIGNED_TWINS:
        return tf.bitcast(tf.io.decode_raw(strings, _SIGNED_TWINS[dtype]), dtype)
    return tf.io.decode_raw(strings, tf.as_dtype(dtype))


@dataclass(frozen=True)
class RawArrays(Column):
    """Decodes an array of one shape from each string, however many strings a record has."""

    strings: Values
    dtype: str
    shape: tuple[Any, ...]

    @property
    def is_dense(self) -> bool:
        return self.strings.is_dense

    def specs(self) -> dict[Key, Any]:
        return self.strings.specs()

    def check(self, survey: Survey) -> None:
        self.strings.check(survey)
        size = math.prod(self.shape) * NUMBERS[self.dtype].itemsize
        expect.exactly(survey, self.strings.key, "bytes", size)

    def batch(self, parsed: Parsed) -> Any:
        strings = self.strings.batch(parsed)
        return map_strings(strings, lambda flat: _from_bytes(flat, self.dtype), self.shape)


@dataclass(frozen=True)
class Array(Shaped):
    """Reads one array from each record. Its shape may vary."""

    key: Key
    dtype: str
    shape: tuple[int | None, ...]
    kind: str
    is_raw: bool
    shapes: Values | None = None
    """Each record's shape. Without it only the first axis may vary."""

    @property
    def _unit(self) -> int:
        """Returns the bytes or values in all the axes of constant size."""
        itemsize = NUMBERS[self.dtype].itemsize if self.is_raw else 1
        return itemsize * math.prod(size for size in self.shape if size is not None)

    @property
    def _values(self) -> Values:
        width = 1 if self.is_raw else self._unit if self.is_dense else None
        return Values(self.key, self.kind, width)

    def specs(self) -> dict[Key, Any]:
        return self._values.specs() | (self.shapes.specs() if self.shapes else {})

    def check(self, survey: Survey) -> None:
        self._values.check(survey)
        expect.present(survey, self.key)
        fits = expect.exactly if self.is_dense else expect.multiple
        fits(survey, self.key, "bytes" if self.is_raw else "values", self._unit)

    def flat(self, parsed: Parsed) -> tuple[tf.Tensor, tf.Tensor | None]:
        stored = self._values.batch(parsed)
        if self.is_dense:
            if self.is_raw:
                return _from_bytes(stored, self.dtype), None
            return (stored if self.kind == BYTES else tf.cast(stored, self.dtype)), None
        if self.is_raw:
            sizes = tf.cast(tf.strings.length(stored), tf.int64)
            values = _from_bytes(tf.strings.reduce_join(stored), self.dtype)
        else:
            sizes, values = stored.row_lengths(), stored.values
        if self.shapes:
            return values, self._matching(self.shapes.batch(parsed), sizes)
        rest = [tf.fill(tf.shape(sizes), tf.constant(size, tf.int64)) for size in self.shape[1:]]
        return values, tf.stack([sizes // self._unit, *rest], axis=1)

    def _matching(self, shapes: tf.Tensor, sizes: tf.Tensor) -> tf.Tensor:
        """Checks the shapes, since an array changed without its shape would shift other samples."""
        itemsize = NUMBERS[self.dtype].itemsize if self.is_raw else 1
        fits = tf.reduce_all(tf.reduce_prod(shapes, axis=1) * itemsize == sizes)
        problem = f"In some record, {self.key} does not fit its stored shape. Write the file again."
        with tf.control_dependencies([raw_ops.check(fits, problem)]):
            return tf.identity(shapes)


def stored_array(key: Key, stored: ArrayType, shape: tuple[int | None, ...]) -> Array:
    """Returns the column that restores what `write_tfrecord` was given."""
    shapes = None
    if stored.rank > 1 and None in shape:
        shapes = Values(Key(SHAPE_PREFIX + key.name), INTEGERS, stored.rank)
    return Array(key, stored.dtype, shape, stored.kind, stored.is_raw, shapes)
