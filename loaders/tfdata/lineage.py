"""Walks back along a tf.data pipeline, and keeps the annotations of its datasets.

TensorFlow has no public way to ask a dataset for its inputs. This module holds the only uses
of its private attributes and class names; test_lineage.py pins each of them.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

import tensorflow as tf

from crossfeed.loaders.core.plan import Plan
from crossfeed.loaders.tfdata import annotations

T = TypeVar("T")

_annotations: "weakref.WeakKeyDictionary[tf.data.Dataset, list[object]]" = (
    weakref.WeakKeyDictionary()
)


class Wrapper(tf.data.Dataset):
    """Wraps a dataset, so that TensorFlow takes the wrapper for the dataset itself."""

    def __init__(self, dataset: tf.data.Dataset) -> None:
        self._wrapped = dataset
        super().__init__(tf.data.experimental.to_variant(dataset))

    @property
    def element_spec(self) -> Any:
        return self._wrapped.element_spec

    def _inputs(self) -> list[tf.data.Dataset]:
        return [self._wrapped]


class RawCall(tf.data.Dataset):
    """Wraps the result of a raw `operation` that calls a traced function on `source`'s elements."""

    def __init__(
        self, variant: tf.Tensor, spec: Any, operation: str, source: tf.data.Dataset, function: Any
    ) -> None:
        self._spec, self._wrapped = spec, source
        self.operation, self.function = operation, function
        super().__init__(variant)

    @property
    def element_spec(self) -> Any:
        return self._spec

    def _inputs(self) -> list[tf.data.Dataset]:
        return [self._wrapped]


def inputs(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    """Lists the datasets that feed this one, less any in a function. A plan's dataset has none."""
    return [] if plan_of(dataset) else list(dataset._inputs())


def all_inputs(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    """Lists `inputs`, and the dataset that one of this package's steps has captured."""
    captured = annotation(dataset, annotations.Captured)
    return inputs(dataset) + ([captured.source] if captured else [])


def ancestors(last: T, inputs_of: Callable[[T], Iterable[T]] = all_inputs) -> Iterator[T]:
    """Yields a dataset and all before it: depth first, last input first, and once for each path."""
    pending = [last]
    while pending:
        node = pending.pop()
        yield node
        pending.extend(inputs_of(node))


def operation(dataset: tf.data.Dataset) -> str:
    """Names the dataset's last operation, such as "Batch", "Map" or "Prefetch"."""
    if plan_of(dataset):
        return "Plan"
    if isinstance(dataset, Wrapper):
        return "Wrapper"
    if isinstance(dataset, RawCall):
        return dataset.operation
    return type(dataset).__name__.lstrip("_").removeprefix("Parallel").removesuffix("Dataset")


def reshuffles(dataset: tf.data.Dataset) -> bool:
    """Says whether the last operation gives another order in each pass, or in each run."""
    return operation(dataset) == "Shuffle" and bool(
        dataset._reshuffle_each_iteration or not (dataset._seed or dataset._seed2)
    )


def redraws(dataset: tf.data.Dataset) -> bool:
    """Says whether the last operation is a `Dataset.random` that differs between passes or runs."""
    return operation(dataset) == "Random" and bool(
        dataset._rerandomize or not (dataset._seed or dataset._seed2)
    )


def races(dataset: tf.data.Dataset) -> bool:
    """Says whether the last operation is a parallel map or batch with `deterministic=False`."""
    return hasattr(dataset, "_deterministic") and dataset._deterministic == "false"


def batch_size(dataset: tf.data.Dataset) -> int | None:
    """Returns the size given to a "Batch", "PaddedBatch" or "Rebatch", if it is one constant."""
    size = dataset._batch_sizes if operation(dataset) == "Rebatch" else dataset._batch_size
    value = tf.get_static_value(size)
    return int(value.item()) if value is not None and value.size == 1 else None


def argument(dataset: tf.data.Dataset, name: str) -> int:
    """Returns an integer that the last operation was given, such as "count" or "drop_remainder"."""
    return int(getattr(dataset, f"_{name}"))


def name(dataset: tf.data.Dataset) -> str | None:
    """Returns the `name` that a "Zip" was given."""
    return cast(str | None, dataset._name)


def functions(dataset: tf.data.Dataset) -> list[Any]:
    """Lists the traced functions that the dataset's last operation calls."""
    if isinstance(dataset, RawCall):
        return [dataset.function]
    return [wrapper.function for wrapper in dataset._functions()]


def tensors(dataset: tf.data.Dataset) -> list[tf.Tensor]:
    """Lists the last operation's arguments, such as a shard's index, and any captured tensors."""
    held = [value for _, value in sorted(vars(dataset).items())]
    held += [tensor for function in functions(dataset) for tensor in function.captured_inputs]
    dense = (value for value in held if isinstance(value, tf.Tensor))
    return [tensor for tensor in dense if tensor.dtype not in (tf.variant, tf.resource)]


def plan_of(dataset: tf.data.Dataset) -> Plan | None:
    """Returns the plan that this very dataset runs, with nothing chained on it."""
    planned = annotation(dataset, annotations.Planned)
    return planned.plan if planned else None


def annotate(dataset: tf.data.Dataset, fact: object) -> tf.data.Dataset:
    """Attach a fact to a dataset for as long as it lives. The fact must not refer to it."""
    _annotations.setdefault(dataset, []).append(fact)
    return dataset


def annotations_of(dataset: tf.data.Dataset) -> list[object]:
    return _annotations.get(dataset, [])


def annotation(dataset: tf.data.Dataset, kind: type[T]) -> T | None:
    return next((fact for fact in annotations_of(dataset) if isinstance(fact, kind)), None)
