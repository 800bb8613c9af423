"""Drop or pad a short last batch, so that every batch has one shape and JAX compiles once."""

import collections
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from crossfeed.adapters.backends.tensorflow import structure_of
from crossfeed.adapters.batching.options import check_last_batch, round_up
from crossfeed.adapters.batching.rows import Rows
from crossfeed.loaders.empty_epochs import warn_of_empty_epochs
from crossfeed.loaders.tfdata import annotations, lineage
from crossfeed.loaders.tfdata.analysis import batching, ownership
from crossfeed.loaders.tfdata.analysis.batching import BatchSizes
from crossfeed.loaders.tfdata.epoch_variable import plain_function
from crossfeed.loaders.tfdata.length import with_length
from crossfeed.loaders.tfdata.raw_ops import check

ReadOnce = Callable[[tf.data.Dataset], Iterable[Any]]
"""Iterates a dataset without using up an epoch."""


@dataclass(frozen=True)
class Padded:
    """Marks padded elements: `(x, y, sample_weight)` if weighted, or else `(batch, mask)`."""

    weighted: bool


def apply_policy(
    dataset: tf.data.Dataset,
    policy: str,
    divisor: int,
    read_once: ReadOnce,
    scale: float | None = None,
) -> tf.data.Dataset:
    """Drops short batches, or pads to the batch size, rounded up to a multiple of `divisor`.

    `scale` is the weight of a real row, if other ranks' rows count too.
    """
    if policy == "keep":
        return dataset
    has_rows = batching.is_batched(dataset) is not False and any(Rows(dataset.element_spec).present)
    check_last_batch(structure_of(dataset.element_spec), has_rows, policy)
    length = int(dataset.cardinality())
    sizes = batching.find_batch_sizes(dataset)
    all_full = sizes and sizes.rows is not None and sizes.rows % sizes.size == 0
    rows = Rows(dataset.element_spec, sizes.size if sizes and all_full else None)
    row_counts = dataset.map(plain_function(lambda *batch: rows.count(batch)))
    if (
        sizes
        and sizes.mapped
        and not all(sizes.allows(int(n)) for n in read_once(row_counts.take(1)))
    ):
        sizes = None

    # How many batches have each number of rows. Only a length or a scale makes that worth a pass.
    census: dict[int, int] = {}
    if sizes and sizes.rows is not None:
        whole, rest = divmod(sizes.rows, sizes.size)
        census = {sizes.size: whole, rest: int(rest > 0)}
    elif (policy == "drop" and length > 0) or (
        policy == "pad_weighted" and length != tf.data.INFINITE_CARDINALITY
    ):
        census = collections.Counter(map(int, read_once(row_counts)))
    size = sizes.size if sizes else max(census, default=None)
    sized = _with_full_size(dataset, rows, size, 1 if policy == "drop" else divisor)

    if policy == "drop":
        kept = sized.filter(plain_function(lambda batch, count, full: count >= full))
        kept = kept.map(plain_function(lambda batch, count, full: batch))
        lineage.annotate(kept, annotations.FullBatches(dataset))
        if census and size:
            warn_of_empty_epochs(sum(count * times for count, times in census.items()), size)
            length = sum(times for count, times in census.items() if count >= size)
        return _with_length(kept, length)
    if policy == "pad":
        padded = sized.map(plain_function(lambda *element: rows.pad(*element)))
        if set(ownership.owners(dataset)) == {ownership.Owner.CONSUMER}:
            lineage.annotate(padded, annotations.FreshBuffers())
    else:
        # Keras averages the loss over all rows, padding included. One factor for every real row
        # undoes that, and leaves weighted metrics, which are ratios, as they were.
        real = sum(count * times for count, times in census.items())
        filled = sum(round_up(max(n, size or 0), divisor) * times for n, times in census.items())
        assumed = sizes if sizes and sizes.mapped and sizes.rows is not None else None
        padded = sized.map(_weigher(rows, scale or (filled / real if real else 1.0), assumed))
    return lineage.annotate(_with_length(padded, length), Padded(policy == "pad_weighted"))


def _with_full_size(
    dataset: tf.data.Dataset, rows: Rows, size: int | None, divisor: int
) -> tf.data.Dataset:
    """Makes each element a triple: the batch, its rows, and the rows that it should have.

    Without a `size`, the first batch sets it.
    """

    def measure(batch: Any, size: Any) -> Any:
        count = rows.count(batch)
        return batch, count, round_up(tf.maximum(size, count), divisor)

    @plain_function
    def with_size(*element: Any) -> Any:
        return measure(
            tf.nest.pack_sequence_as(dataset.element_spec, tf.nest.flatten(element)), size
        )

    @plain_function
    def with_first_size(first: tf.Tensor, batch: Any) -> Any:
        first = tf.where(first > 0, first, rows.count(batch))
        return first, measure(batch, first)

    return dataset.map(with_size) if size else dataset.scan(tf.constant(0), with_first_size)


def _weigher(rows: Rows, scale: float, assumed: BatchSizes | None) -> Any:
    @plain_function
    def weighted(batch: Any, count: tf.Tensor, full: tf.Tensor) -> Any:
        checks = []
        if assumed and assumed.rows is not None:
            remedy = (
                "last_batch='pad_weighted' met a batch whose rows a map has changed. "
                "Call .unbatch().batch(n) after that map."
            )
            expected = (count == assumed.size) | (count == assumed.rows % assumed.size)
            checks.append(check(expected, remedy))
        (x, y, *given), mask = rows.pad(batch, count, full)
        with tf.control_dependencies(checks):
            factor = tf.cast(mask, tf.float32) * scale
        if given and given[0] is not None:
            return x, y, tf.nest.map_structure(lambda own: _scaled(own, factor), given[0])
        # Keras lines weights up with a loss from the last axis, so they need the labels' rank.
        return x, y, tf.nest.map_structure(lambda labels: _per_row(factor, labels), y)

    return weighted


def _per_row(factor: tf.Tensor, like: Any) -> tf.Tensor:
    rank = 1 if like is None else like.shape.rank or 1
    return tf.reshape(factor, [-1] + [1] * (rank - 1))


def _scaled(weights: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    dtype = weights.dtype if weights.dtype.is_floating else tf.float32
    return tf.cast(weights, dtype) * tf.cast(_per_row(factor, weights), dtype)


def _with_length(dataset: tf.data.Dataset, length: int) -> tf.data.Dataset:
    return dataset if length == dataset.cardinality() else with_length(dataset, length)
