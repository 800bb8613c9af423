"""Runs a plan as a `tf.data.Dataset`, which carries the plan as its annotation."""

import dataclasses
from collections.abc import Callable
from typing import Any

import optree
import tensorflow as tf

from crossfeed.loaders.core.ordering.order import Order, SampleIds
from crossfeed.loaders.core.plan import Plan
from crossfeed.loaders.core.reader import Leaf
from crossfeed.loaders.tfdata import annotations, gpus, lineage, transport
from crossfeed.loaders.tfdata.checked import with_checks
from crossfeed.loaders.tfdata.epoch_variable import (
    find_epoch_variables,
    plain_function,
)
from crossfeed.loaders.tfdata.length import with_length, with_length_unchecked
from crossfeed.loaders.tfdata.python_call import call_python
from crossfeed.loaders.tfdata.raw_ops import map_directly
from crossfeed.loaders.tfdata.sample_numbers import sample_numbers

Stage = Callable[[tf.data.Dataset], tf.data.Dataset]
Division = annotations.Divisible | annotations.Indivisible

NEEDS_PYTHON = annotations.Indivisible(
    "reads its files through Python, as is done for HDF5, and workers cannot run Python. Give each "
    "process a shard with num_shards and shard_index, or write TFRecord files with "
    "`crossfeed convert`"
)


def plan_dataset(
    plan: Plan,
    stage: Stage | None = None,
    *,
    stage_batches: bool = False,
    stage_collates: bool = False,
    division: Division = NEEDS_PYTHON,
) -> tf.data.Dataset:
    """Returns the dataset of a plan that has random access.

    Args:
        stage: Operations that finish each element, such as parsing. They must keep positions.
        stage_batches: The stage gets single samples, and makes the plan's batches of them.
        stage_collates: The stage does just what the plan's collator does on threads.
        division: How the workers of tf.data service could share the reading.
    """
    singly = dataclasses.replace(plan.order, batch_size=None, drop_remainder=False)
    gpus.keep_to_own_gpus()  # The rank may have been set up since this module was imported.
    with tf.device("CPU:0"):
        dataset = _read(dataclasses.replace(plan, order=singly) if stage_batches else plan)
        draws = plan.batch_size if stage_batches else 1
        only_reads = stage is None or stage_collates
        return with_plan(stage(dataset) if stage else dataset, plan, division, only_reads, draws)


def with_plan(
    dataset: tf.data.Dataset,
    plan: Plan,
    division: Division,
    only_reads: bool = False,
    draws_per_element: int = 1,
) -> tf.data.Dataset:
    """Gives a dataset that yields the plan's elements its length, options and annotation."""
    plan.warn_if_empty()
    variables = tuple(find_epoch_variables(dataset))
    if plan.is_endless:
        dataset = with_length(dataset, tf.data.INFINITE_CARDINALITY)
    elif (rows := plan.rows()) is not None:
        stated = with_length_unchecked if plan.can_seek else with_length
        dataset = stated(dataset, plan.order.count_batches(rows))
    options = tf.data.Options()
    # An injected prefetch is tuned against all free memory, which is no stated budget.
    options.experimental_optimization.inject_prefetch = False
    # The autotuner's thread can miss its signal to stop, and the end of a pass then waits for it
    # for up to a minute. Without it, AUTOTUNE in a later `map` means one call per CPU.
    options.autotune.enabled = False
    dataset = dataset.with_options(options)
    if plan.order.num_shards > 1:
        dataset = sharded_once(dataset)
    planned = annotations.Planned(plan, variables, only_reads, division, draws_per_element)
    return lineage.annotate(with_checks(dataset), planned)


def _read(plan: Plan) -> tf.data.Dataset:
    """Reads groups of samples in parallel, and divides them into the plan's elements."""
    (reader, collator, threads, *_), order, group = plan.random_access, plan.order, plan.group_size
    leaves, tree = optree.tree_flatten(reader.structure)
    regular = not reader.may_skip and not any(leaf.varies for leaf in leaves)
    groups_are_batches = regular and group == order.batch_size
    whole_groups = groups_are_batches and bool(order.drop_remainder)

    def read(ids: SampleIds) -> list[Any]:
        values = plan.random_access.read_group(ids)
        return [part for pair in zip(leaves, values, strict=True) for part in transport.pack(*pair)]

    def read_group(ids: tf.Tensor) -> Any:
        wires = [transport.wire_dtypes(leaf) for leaf in leaves]
        tensors = iter(call_python(read, [ids], [dtype for wire in wires for dtype in wire]))
        rows = [
            transport.unpack_group(
                leaf, [next(tensors) for _ in wire], group if whole_groups else None
            )
            for leaf, wire in zip(leaves, wires, strict=True)
        ]
        return tree.unflatten(rows) if regular else tuple(rows)

    dataset = sample_numbers(plan).rebatch(group, whole_groups)
    # Reads block, and must not occupy the threads that run a model's operations.
    if any(leaf.varies for leaf in leaves):
        options = {"deterministic": True, "use_unbounded_threadpool": True}
        dataset = dataset.map(plain_function(read_group), threads, **options)
    else:
        dataset = map_directly(dataset, read_group, threads, blocking=True)
    if not regular:
        return _batch_irregular(dataset.unbatch(), leaves, tree, order, collator.pad)
    if order.batch_size is None:
        return dataset.unbatch()
    drop = bool(order.drop_remainder)
    return dataset if groups_are_batches else dataset.rebatch(order.batch_size, drop)


def _batch_irregular(
    rows: tf.data.Dataset, leaves: list[Leaf], tree: optree.PyTreeSpec, order: Order, pad: bool
) -> tf.data.Dataset:
    @plain_function
    def to_sample(*row: Any) -> Any:
        pairs = zip(leaves, row, strict=True)
        return tree.unflatten([transport.unpack_sample(*pair, pad) for pair in pairs])

    samples = rows.map(to_sample)
    if order.batch_size is None:
        return samples
    drop = bool(order.drop_remainder)
    if pad:
        values = tree.unflatten([transport.padding(leaf) for leaf in leaves])
        return samples.padded_batch(order.batch_size, padding_values=values, drop_remainder=drop)
    return samples.ragged_batch(order.batch_size, drop_remainder=drop)


def sharded_once(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Marks a shard, so that `tf.distribute` will not divide it again."""
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return dataset.with_options(options)
