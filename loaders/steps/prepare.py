"""The usual stages of an input pipeline, in the one order in which they all work."""

import warnings
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from crossfeed.errors import DataWarning
from crossfeed.loaders import arguments
from crossfeed.loaders.core import fields
from crossfeed.loaders.core.ordering.order import Order
from crossfeed.loaders.empty_epochs import warn_of_empty_epochs
from crossfeed.loaders.steps import base, keras_layers, shuffle
from crossfeed.loaders.steps.augmenting.augment import Functions, checked_functions
from crossfeed.loaders.steps.augmenting.augment import augment as augmented
from crossfeed.loaders.steps.augmenting.functions import call_on_field
from crossfeed.loaders.steps.caching.cache import cache as cached
from crossfeed.loaders.steps.caching.cache_store import Directory
from crossfeed.loaders.steps.grouping import by_length, padding
from crossfeed.loaders.steps.image_axes import has_batch_axis
from crossfeed.loaders.tfdata import annotations, lineage
from crossfeed.loaders.tfdata.analysis import history, mistakes
from crossfeed.loaders.tfdata.analysis.arrangement import arrangement
from crossfeed.loaders.tfdata.analysis.batching import stated_batching
from crossfeed.loaders.tfdata.dataset import sharded_once
from crossfeed.loaders.tfdata.length import with_length_unchecked

_PREFETCH_BYTES = 2**20


@base.step
def prepare(
    ds: tf.data.Dataset,
    *,
    batch_size: int | Sequence[int] | None,
    training: bool,
    seed: int | None = None,
    num_shards: int = 1,
    shard_index: int = 0,
    preprocess: Functions | None = None,
    cache: bool | Directory | None = False,
    cache_key: str | None = None,
    shuffle_buffer: int | None = None,
    take: int | None = None,
    repeat: int | None = 1,
    drop_remainder: bool = False,
    padding_values: Any = None,
    boundaries: Sequence[int] = (),
    length: padding.Measure | None = None,
    pad_to_boundary: bool = False,
    report: padding.Report = None,
    augment: Functions | None = None,
    mask: fields.Field | None = None,
    prefetch: int | None = None,
) -> tf.data.Dataset:
    """Shards, preprocesses, caches, shuffles, takes, repeats, batches, augments and prefetches.

    The same arguments serve both modes. With `training=False` nothing is shuffled, repeated,
    dropped, bucketed or augmented, so each sample comes once and in order, padded as in training.

        train = prepare(ds, batch_size=64, training=True, cache=True, augment=RandomFlip(), seed=0)

    Args:
        batch_size: One per bucket is possible with `boundaries`. None leaves out batching.
            Evaluation takes the smallest size above 0.
        num_shards, shard_index, drop_remainder: As in `Batches`.
        seed: Makes the shuffle and the augmentation reproducible. All ranks pass the same one.
        preprocess: Functions as for `Dataset.map`, or Keras layers, which get the first part of a
            tuple. They must not be random.
        cache, cache_key: True for memory or a folder, and the `key`, as in `steps.cache`.
        shuffle_buffer: 0 turns shuffling off. By default everything after a cache in memory,
            nothing after a loader that shuffles, and otherwise 256 MiB, up to 1,048,576 elements.
            Where sizes vary it is 10,000 elements, or 1,000 if a field has three or more axes.
        take: The most samples per repeat and shard, in both modes.
        repeat: How many times one pass goes through the data. None is for ever.
        padding_values, boundaries, length, pad_to_boundary, report: As in `batch_by_length`.
            Batches are padded only if one of these is given.
        augment, mask: As in `steps.augment`. The functions get whole batches.
        prefetch: How many batches to keep ready. By default 2, or up to 16 that fit into 1 MiB.
    """
    training = arguments.flag("training", training)
    drop = arguments.flag("drop_remainder", drop_remainder) and training
    Order(seed=seed, num_shards=num_shards, shard_index=shard_index)
    arguments.optional_integer("shuffle_buffer", shuffle_buffer, 0)
    arguments.optional_integer("take", take, 0)
    arguments.optional_integer("repeat", repeat, 1)
    arguments.optional_integer("prefetch", prefetch, 0)
    augmentations = checked_functions(augment)
    limits, sizes = by_length.checked_buckets(
        boundaries, 1 if batch_size is None else batch_size, pad_to_boundary
    )
    padding.check_report(report)
    pads = bool(limits) or any(given is not None for given in (padding_values, length, report))
    _check_batching(ds, batch_size, pads)
    if not training:
        _check_evaluation(ds, take)

    # Sharding comes first so that no rank works on another's samples, and the cache before
    # everything that should differ between epochs.
    ds = _sharded(ds, num_shards, shard_index)
    for function in checked_functions(preprocess, "preprocess"):
        ds = _preprocessed(ds, function)
    if mask is not None:
        fields.path_of(ds.element_spec, mask)  # Checked in evaluation too.
    if cache is not False and cache is not None:
        ds = _cached(ds, None if cache is True else cache, cache_key, shuffle_buffer != 0)
    samples, options = int(ds.cardinality()), ds.options()
    if training:
        ds = _shuffled(ds, shuffle_buffer, seed, in_memory=cache is True)
    if take is not None:
        ds, samples = ds.take(take), _length_after(samples, lambda like: like.take(take))
    # Repeating after the shuffle keeps epochs apart, and before the batch keeps batches full.
    if training and repeat != 1:
        ds, samples = ds.repeat(repeat), _length_after(samples, lambda like: like.repeat(repeat))

    size = None if batch_size is None else min(filter(None, sizes))
    if drop and size:
        warn_of_empty_epochs(samples, size)
    if prefetch is None:
        prefetch = _default_prefetch(ds.element_spec, size)
    if pads and training:
        ds = by_length.batch_by_length(
            ds,
            sizes,
            boundaries=limits,
            length=length,
            padding_values=padding_values,
            pad_to_boundary=pad_to_boundary,
            report=report,
            drop_remainder=drop,
        )
    elif size is not None and pads:
        if length is not None:
            padding.measurer(ds.element_spec, length)  # Unused, but checked as in training.
        targets = limits if pad_to_boundary else ()
        ds = by_length.batch_in_order(ds, size, targets, padding_values, report)
    elif size is not None:
        ds = ds.batch(size, drop_remainder=drop)

    delivered = None
    if samples == tf.data.INFINITE_CARDINALITY:
        ds = with_length_unchecked(ds, samples)
    elif samples >= 0 and not (limits and training):
        count = Order(batch_size=size, drop_remainder=drop).count_batches(samples)
        ds = with_length_unchecked(ds, count)
        delivered = min(samples, count * (size or 1))
    if training and augmentations:
        chosen = _augmented_fields(ds, report, mask)
        ds = augmented(ds, augmentations, seed=seed, batched=True if size else None, **chosen)
    ds = (ds.prefetch(prefetch) if prefetch else ds).with_options(options)
    if size is not None and set(sizes) <= {0, size}:
        lineage.annotate(ds, annotations.Batching(size, delivered))
    return ds


def _check_batching(ds: tf.data.Dataset, batch_size: Any, pads: bool) -> None:
    if batch_size is None:
        if pads:
            raise ValueError("Padding needs a batch_size, got None")
    elif (batching := stated_batching(ds)) and batching.batch_size:
        raise ValueError(
            f"The elements are already batches of {batching.batch_size}. Load them without "
            "batch_size, or pass batch_size=None here."
        )


def _check_evaluation(ds: tf.data.Dataset, take: int | None) -> None:
    if take is None and history.is_endless(ds):
        raise ValueError("The pipeline is endless, so evaluation would be. Leave out its repeat.")
    if varying := history.variations(ds):
        message = f"Evaluation will differ between passes in its {' and '.join(sorted(varying))}"
        warnings.warn(f"{message}, as its input does.", DataWarning, stacklevel=2)


def _sharded(ds: tf.data.Dataset, count: int, index: int) -> tf.data.Dataset:
    if count == 1:
        return ds
    varies = any(move.per_pass or move.per_run for move in arrangement(ds).moves)
    if varies or ds.options().deterministic is False:
        raise ValueError(
            "The pipeline's order varies, so its shards would overlap. Give num_shards and "
            "shard_index to the loader, or leave the shuffling to prepare."
        )
    shard = ds.shard(count, index)
    mistakes.check(shard)
    return lineage.annotate(sharded_once(shard), annotations.Shard(index, count))


def _preprocessed(ds: tf.data.Dataset, function: Any) -> tf.data.Dataset:
    advice = "Pass it as augment, or use steps.augment for single samples."
    if not keras_layers.is_keras(function):
        ds = ds.map(function, num_parallel_calls=tf.data.AUTOTUNE, deterministic=True)
        if "values" in history.own_variations(ds):
            raise ValueError(f"preprocess must not be random, but {function!r} is. {advice}")
        return ds
    for name in keras_layers.random_layers(function):
        raise ValueError(f"preprocess would switch off the random layer {name!r}. {advice}")
    (path,) = fields.chosen_paths(ds.element_spec, None)
    batched = has_batch_axis(ds)

    def transform(element: Any) -> Any:
        result = call_on_field(function, fields.get(element, path), batched)
        return fields.replaced(element, path, result)

    return base.map_elements(ds, transform)


def _cached(
    ds: tf.data.Dataset, directory: Directory | None, key: str | None, shuffles: bool
) -> tf.data.Dataset:
    varying = history.variations(ds)
    if "values" in varying or (varying and not shuffles):
        raise ValueError(
            f"The pipeline varies in its {max(varying)}, which the cache would freeze. Leave "
            "shuffling and augmenting to prepare."
        )
    return cached(ds, directory, key=key, freeze=True)


def _shuffled(
    ds: tf.data.Dataset, buffer_size: int | None, seed: int | None, in_memory: bool
) -> tf.data.Dataset:
    if buffer_size is None:
        if history.is_shuffled_by_its_loader(ds):
            return ds
        # The buffer shares its elements' memory with such a cache.
        buffer_size = shuffle.EVERYTHING if in_memory else shuffle.default_buffer(ds.element_spec)
    return shuffle.shuffled(ds, buffer_size, seed) if buffer_size else ds


def _default_prefetch(sample_spec: Any, batch_size: int | None) -> int:
    """Prefetches more of small batches, or the threads would wake each other for each one."""
    sample_bytes = base.element_bytes(sample_spec) or _PREFETCH_BYTES
    return min(max(_PREFETCH_BYTES // (sample_bytes * (batch_size or 1)), 2), 16)


def _length_after(length: int, operation: Any) -> int:
    """Returns the length that TensorFlow would work out, had the shuffle not hidden it."""
    like = tf.data.Dataset.range(max(length, 0))
    if length == tf.data.INFINITE_CARDINALITY:
        like = tf.data.Dataset.range(1).repeat()
    elif length < 0:
        like = like.filter(lambda _: True)
    return int(operation(like).cardinality())


def _augmented_fields(
    ds: tf.data.Dataset, report: padding.Report, mask: fields.Field | None
) -> dict[str, Any]:
    """Finds the fields to augment when a report nests the batch, so that labels are left alone."""
    if report is None:
        return {"mask": mask}
    spec = ds.element_spec[0]
    nested = None if mask is None else (0, *fields.path_of(spec, mask))
    return {"fields": [(0, *fields.chosen_paths(spec, None)[0])], "mask": nested}
