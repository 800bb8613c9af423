"""Padded batches, optionally from buckets of similar length."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from crossfeed.loaders import arguments
from crossfeed.loaders.steps import base
from crossfeed.loaders.steps.grouping import padding
from crossfeed.loaders.tfdata import annotations, lineage
from crossfeed.loaders.tfdata.epoch_variable import plain_function


@base.step
def batch_by_length(
    ds: tf.data.Dataset,
    batch_size: int | Sequence[int],
    *,
    boundaries: Sequence[int] = (),
    length: padding.Measure | None = None,
    padding_values: Any = None,
    pad_to_boundary: bool = False,
    report: padding.Report = None,
    drop_remainder: bool = False,
) -> tf.data.Dataset:
    """Makes batches padded to their longest element. Fields of a fixed shape are only stacked.

        ds = batch_by_length(ds, [64, 32, 0], boundaries=[16, 64], pad_to_boundary=True)

    Args:
        batch_size: One for all buckets, or one per bucket, where 0 drops the bucket.
        boundaries: The greatest length in each bucket, ascending. One more bucket holds the rest.
        length: The field to measure, or a function of the element, whose result is rounded up. By
            default the longest first axis among those that vary.
        padding_values: One value, or a mapping of fields to values. The default is 0 or "".
        pad_to_boundary: Pad each varying first axis to the bucket's boundary, which none may
            exceed. The last bucket has none, and is padded to its longest element. With
            `drop_remainder` and a last size of 0, JAX compiles once for each bucket.
        report: "lengths" or "mask" yields `(batch, lengths)` or `(batch, mask)`, the second
            structured like the first.
        drop_remainder: Leave out each bucket's short last batch.
    """
    limits, batch_sizes = checked_buckets(boundaries, batch_size, pad_to_boundary)
    drop = arguments.flag("drop_remainder", drop_remainder)
    padding.check_report(report)
    values = padding.fillers(ds.element_spec, padding_values)
    ds = padding.dense(ds, values)
    spec = ds.element_spec
    measure = padding.measurer(spec, length) if limits or length is not None else None
    if report:
        ds = base.map_elements(ds, lambda x: (x, tf.nest.map_structure(padding.length_of, x)))
        values = values, tf.nest.map_structure(lambda _: 0, spec)

    if measure is None or not limits:
        batches = ds.padded_batch(batch_sizes[0], padding_values=values, drop_remainder=drop)
    else:

        def bucket_of(element: Any) -> tf.Tensor:
            measured = measure(element[0] if report else element)
            longer = measured > tf.constant(limits, measured.dtype)
            return tf.reduce_sum(tf.cast(longer, tf.int64))

        def size_of(bucket: tf.Tensor) -> Any:
            if len(set(batch_sizes) - {0}) == 1:  # A constant keeps the batch axis static.
                return tf.constant(max(batch_sizes), tf.int64)
            return tf.constant(batch_sizes, tf.int64)[bucket]

        def batch(bucket: tf.Tensor, window: tf.data.Dataset) -> tf.data.Dataset:
            shapes = None
            if pad_to_boundary:
                shapes = _padded_shapes(
                    ds.element_spec, tf.constant([*limits, -1], tf.int64)[bucket]
                )
            return window.padded_batch(size_of(bucket), shapes, values, drop_remainder=drop)

        if 0 in batch_sizes:
            kept = [size > 0 for size in batch_sizes]
            ds = ds.filter(
                base.on_element(ds.element_spec, lambda x: tf.gather(kept, bucket_of(x)))
            )
        batches = ds.group_by_window(
            base.on_element(ds.element_spec, bucket_of),
            plain_function(batch),
            window_size_func=plain_function(size_of),
        )
        lineage.annotate(
            batches, annotations.Grouping("batch_by_length", limits, (batch_sizes, drop))
        )
        if pad_to_boundary:
            batches = _with_static_axes(batches, ds.element_spec)
    if report == "mask":
        return base.map_elements(batches, lambda pair: (pair[0], padding.masks(*pair)))
    return batches


def batch_in_order(
    ds: tf.data.Dataset,
    batch_size: int,
    boundaries: Sequence[int],
    padding_values: Any,
    report: padding.Report,
) -> tf.data.Dataset:
    """Makes padded batches in the source's order, lengthened to the next boundary if any."""
    if not boundaries:
        return batch_by_length(ds, batch_size, padding_values=padding_values, report=report)
    batches = batch_by_length(ds, batch_size, padding_values=padding_values, report="lengths")
    values = padding.fillers(ds.element_spec, padding_values)

    def lengthen(pair: Any) -> Any:
        batch, lengths = pair
        varying = [tf.shape(leaf)[1] for leaf in tf.nest.flatten(batch) if _rows_vary(leaf)]
        longest = tf.reduce_max([0, *varying])
        bucket = tf.reduce_sum(tf.cast(longest > tf.constant(boundaries), tf.int32))
        target = tf.stack([*boundaries, longest])[bucket]

        def grown(leaf: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
            if not _rows_vary(leaf):
                return leaf
            return padding.grown(leaf, [target, *base.sizes(leaf)[2:]], value)

        batch = tf.nest.map_structure(grown, batch, values)
        if report is None:
            return batch
        return batch, lengths if report == "lengths" else padding.masks(batch, lengths)

    return base.map_elements(batches, lengthen)


def _rows_vary(batch: tf.Tensor) -> bool:
    return bool(batch.shape[1:2].as_list() == [None])


def checked_buckets(
    boundaries: Sequence[int], batch_size: int | Sequence[int], pad_to_boundary: bool
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Checks the arguments, and returns the boundaries and a batch size for each bucket."""
    limits = arguments.integers("boundaries", boundaries, 1)
    if any(low >= high for low, high in itertools.pairwise(limits)):
        raise ValueError(f"boundaries must be strictly ascending, got {boundaries!r}")
    if arguments.flag("pad_to_boundary", pad_to_boundary) and not limits:
        raise ValueError("pad_to_boundary=True needs boundaries")
    buckets = len(limits) + 1
    if not isinstance(batch_size, Iterable):
        return limits, (arguments.integer("batch_size", batch_size, 1),) * buckets
    sizes = arguments.integers("batch_size", batch_size, 0)
    if len(sizes) != buckets or not any(sizes):
        raise ValueError(
            f"batch_size must hold {buckets} sizes, not all 0: one up to each boundary and one "
            f"for longer elements. Got {batch_size!r}"
        )
    return limits, sizes


def _padded_shapes(spec: Any, boundary: tf.Tensor) -> Any:
    def shape(leaf: tf.TensorSpec) -> Any:
        if not padding.varies_in_length(leaf):
            return leaf.shape
        return tf.stack([boundary, *(-1 if size is None else size for size in leaf.shape[1:])])

    return tf.nest.map_structure(shape, spec)


def _with_static_axes(batches: tf.data.Dataset, spec: Any) -> tf.data.Dataset:
    """Put back the fixed sizes that `padded_batch` forgets when a shape is a tensor."""
    pairs = zip(tf.nest.flatten(batches.element_spec), tf.nest.flatten(spec), strict=True)
    if all(batch.shape[1:].as_list() == leaf.shape.as_list() for batch, leaf in pairs):
        return batches

    def restored(batch: tf.Tensor, leaf: tf.TensorSpec) -> tf.Tensor:
        return tf.ensure_shape(batch, [None, *leaf.shape])

    return base.map_elements(batches, lambda batch: tf.nest.map_structure(restored, batch, spec))
