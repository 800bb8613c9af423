"""A column is one entry of the elements: what it asks of tf.io's parser, and what it does next."""

import abc
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from crossfeed.loaders.tfrecord.framing import Record
from crossfeed.loaders.tfrecord.parsing import expectations as expect
from crossfeed.loaders.tfrecord.parsing.inference import LIST_PREFIX, FeatureType
from crossfeed.loaders.tfrecord.parsing.survey import Key, Survey
from crossfeed.loaders.tfrecord.protos import INTEGERS
from crossfeed.loaders.tfrecord.stored_format import NATIVE_DTYPES, NATIVE_KINDS

DTYPES = {kind: tf.as_dtype(name) for kind, name in NATIVE_DTYPES.items()}
KINDS = {dtype: kind for kind, dtype in DTYPES.items()}
TF_SPECS = (
    tf.io.FixedLenFeature,
    tf.io.FixedLenSequenceFeature,
    tf.io.RaggedFeature,
    tf.io.SparseFeature,
    tf.io.VarLenFeature,
)


class Parsed(NamedTuple):
    """Holds a batch of records as tf.io's parser returns it."""

    values: Mapping[Key, Any]
    rows: tf.Tensor
    places: tf.Tensor | None
    """The file, number and offset of each record, if a column needs them."""


class Column(abc.ABC):
    needs_places = False

    @property
    @abc.abstractmethod
    def is_dense(self) -> bool:
        """Says whether all samples have one shape."""

    @abc.abstractmethod
    def specs(self) -> dict[Key, Any]: ...

    @abc.abstractmethod
    def check(self, survey: Survey) -> None:
        """Raise `DataError` if a surveyed record cannot be read this way."""

    def check_contents(self, records: Iterable[Record]) -> None:  # noqa: B027
        """Warns of what a survey cannot see. Most columns need not read the records at all."""

    @abc.abstractmethod
    def batch(self, parsed: Parsed) -> Any: ...

    def sample(self, parsed: Parsed) -> Any:
        """Returns the sample in a batch of one."""
        batch = self.batch(parsed)
        if isinstance(batch, tf.SparseTensor):
            return tf.SparseTensor(batch.indices[:, 1:], batch.values, batch.dense_shape[1:])
        return batch.values if isinstance(batch, tf.RaggedTensor) else batch[0]


@dataclass(frozen=True)
class Values(Column):
    """Reads a feature's own values, with an axis of steps if it is a feature list."""

    key: Key
    kind: str
    width: int | None
    """The values in a record or step, if constant. One value has no axis."""
    steps: int | None = None

    @classmethod
    def of(cls, key: Key, inferred: FeatureType) -> "Values":
        steps, rest = (
            (inferred.shape[0], inferred.shape[1:]) if key.in_lists else (None, inferred.shape)
        )
        return cls(key, NATIVE_KINDS[inferred.dtype], rest[0] if rest else 1, steps)

    @property
    def is_dense(self) -> bool:
        return self.width is not None and (self.steps is not None or not self.key.in_lists)

    @property
    def _shape(self) -> list[int | None]:
        return [] if self.width == 1 else [self.width]

    def specs(self) -> dict[Key, Any]:
        if self.width and not self.key.in_lists:
            return {self.key: tf.io.FixedLenFeature(self._shape, DTYPES[self.kind])}
        return {self.key: tf.io.RaggedFeature(DTYPES[self.kind], row_splits_dtype=tf.int64)}

    def check(self, survey: Survey) -> None:
        expect.kind(survey, self.key, self.kind)
        if self.width is not None:
            expect.exactly(survey, self.key, "values", self.width)
        if self.width and not self.key.in_lists:
            expect.present(survey, self.key)

    def batch(self, parsed: Parsed) -> Any:
        values = parsed.values[self.key]
        if self.width is None or not isinstance(values, tf.RaggedTensor):
            return values
        if self.is_dense:
            steps = [self.steps] if self.key.in_lists else []
            return tf.reshape(values.flat_values, [parsed.rows, *steps, *self._shape])
        return values.with_values(
            tf.reshape(values.flat_values, [values.row_splits[-1], *self._shape])
        )


@dataclass(frozen=True)
class Specified(Column):
    """Reads exactly what tf.io makes of the user's spec."""

    key: Key
    spec: Any

    @property
    def is_dense(self) -> bool:
        return isinstance(self.spec, tf.io.FixedLenFeature)

    def specs(self) -> dict[Key, Any]:
        return {self.key: self.spec}

    def check(self, survey: Survey) -> None:
        spec = self.spec
        key = self.key._replace(name=getattr(spec, "value_key", None) or self.key.name)
        expect.in_context(survey, key, LIST_PREFIX)
        expect.kind(survey, key, KINDS[tf.as_dtype(spec.dtype)])
        indices = tf.nest.flatten(getattr(spec, "index_key", []))
        partitions = [each.key for each in getattr(spec, "partitions", ()) if hasattr(each, "key")]
        for name in (*indices, *partitions):
            expect.kind(survey, key._replace(name=name), INTEGERS)
        if isinstance(spec, tf.io.FixedLenFeature):
            expect.exactly(survey, key, "values", math.prod(spec.shape))
            if spec.default_value is None:
                expect.present(survey, key)
        elif isinstance(spec, tf.io.FixedLenSequenceFeature):
            fits = expect.exactly if key.in_lists else expect.multiple
            fits(survey, key, "values", math.prod(spec.shape))
            if not spec.allow_missing:
                expect.present(survey, key)

    def batch(self, parsed: Parsed) -> Any:
        return parsed.values[self.key]


class Shaped(Column):
    """Builds arrays from flat values and a shape for each sample."""

    shape: tuple[int | None, ...]

    @property
    def is_dense(self) -> bool:
        return None not in self.shape

    @abc.abstractmethod
    def flat(self, parsed: Parsed) -> tuple[tf.Tensor, tf.Tensor | None]:
        """Returns all values of the batch and, unless it is dense, an int64 shape for each row."""

    def batch(self, parsed: Parsed) -> Any:
        values, shapes = self.flat(parsed)
        if shapes is None:
            return tf.reshape(values, [parsed.rows, *self.shape])
        ragged_axes = max(axis for axis, size in enumerate(self.shape) if size is None) + 1
        # For each axis, how many rows of it each sample has.
        rows = [tf.reduce_prod(shapes[:, :axis], axis=1) for axis in range(ragged_axes + 1)]
        inner = tf.reshape(values, [tf.reduce_sum(rows[-1]), *self.shape[ragged_axes:]])
        lengths = [tf.repeat(shapes[:, axis], rows[axis]) for axis in range(ragged_axes)]
        return tf.RaggedTensor.from_nested_row_lengths(inner, lengths, validate=False)

    def sample(self, parsed: Parsed) -> Any:
        values, shapes = self.flat(parsed)
        shape = self.shape if shapes is None else shapes[0]
        return tf.ensure_shape(tf.reshape(values, shape), self.shape)


def map_strings(strings: Any, decode: Any, shape: tuple[int | None, ...]) -> Any:
    """Replace each string of a dense or ragged batch by an array. `decode` gets them flat."""
    if isinstance(strings, tf.RaggedTensor):
        return strings.with_flat_values(map_strings(strings.flat_values, decode, shape))
    outer = [tf.shape(strings)[0], *strings.shape[1:]]
    return tf.reshape(decode(tf.reshape(strings, [-1])), [*outer, *shape])
