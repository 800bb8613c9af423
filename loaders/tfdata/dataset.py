"""Build the `tf.data.Dataset` over any `SampleReader`: order, then read whole batches."""

import functools
from collections.abc import Callable
from typing import Any

import optree
import tensorflow as tf

from crossfeed.loaders.core.order import Order, PassKey, SampleIds
from crossfeed.loaders.core.reader import Leaf, SampleReader
from crossfeed.loaders.core.resuming import resumed_ids
from crossfeed.loaders.tfdata import annotations, lineage, transport
from crossfeed.loaders.tfdata.epoch_variable import (
    KEY_SIZE,
    EpochVariable,
    PassStart,
    plain_function,
)
from crossfeed.loaders.tfdata.length import with_length, with_length_unchecked
from crossfeed.loaders.tfdata.python_call import call_python
from crossfeed.loaders.tfdata.raw_ops import map_directly

# A call into Python costs as much as reading some megabytes, so small batches are read
# several at a time. The cap on samples keeps the first batch quick.
_GROUP_BYTES = 2**22
_GROUP_SAMPLES = 4096

ENDLESS = -1

Renumber = Callable[[SampleIds, PassKey], SampleIds]


def dataset_from_reader(
    reader: SampleReader,
    order: Order,
    *,
    threads: int,
    pad: bool = False,
    repeats: int = 1,
    renumber: Renumber | None = None,
) -> tf.data.Dataset:
    """The reader's samples, ordered and batched as `order` says.

    Leaves of varying shape are batched as ragged tensors, or padded with `pad`. The shard is
    read `repeats` times (or `ENDLESS`) before batching, in a new order each time. A reader that
    draws at random learns of the pass through the numbers that `renumber` makes for it.
    """
    leaves, tree = optree.tree_flatten(reader.structure)
    regular = not reader.may_skip and not any(leaf.varies for leaf in leaves)
    group = _group_size(order, reader.sample_bytes)
    groups_are_batches = regular and group == order.batch_size
    whole_groups = groups_are_batches and bool(order.drop_remainder)

    def read(ids: SampleIds) -> list[Any]:
        values = reader.read(ids)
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

    root = EpochVariable(order.seed, random=bool(order.shuffle or renumber))
    with tf.device("CPU:0"):
        dataset = _ids(reader, order, root, repeats, renumber).rebatch(group, whole_groups)
        # Reads block, and must not occupy the threads that run a model's operations.
        if any(leaf.varies for leaf in leaves):
            options = {"deterministic": True, "use_unbounded_threadpool": True}
            dataset = dataset.map(plain_function(read_group), threads, **options)
        else:
            dataset = map_directly(dataset, read_group, threads, blocking=True)
        if not regular:
            dataset = _batch_irregular(dataset.unbatch(), leaves, tree, order, pad)
        elif order.batch_size is None:
            dataset = dataset.unbatch()
        elif not groups_are_batches:
            dataset = dataset.rebatch(order.batch_size, drop_remainder=bool(order.drop_remainder))
        # Repeats that fit into a dropped batch are counted only if the pass is read to its end.
        tiny = order.drop_remainder and order.shard_size(reader.size) < (order.batch_size or 1)
        if not (reader.may_skip or (tiny and repeats > 1)):
            extent = annotations.Extent(order, reader.size, repeats)
            lineage.annotate(dataset, annotations.RandomAccess(root, extent))
        return with_known_facts(dataset, order, reader.size, repeats, exact=not reader.may_skip)


def _group_size(order: Order, sample_bytes: int) -> int:
    batch = int(order.batch_size or 1)
    wanted = min(_GROUP_SAMPLES, _GROUP_BYTES // max(sample_bytes, 1))
    if order.shuffle == "blocks":  # Reading far ahead would push unfinished blocks out of a cache.
        wanted //= 4
    return batch * max(1, wanted // batch)


def _ids(
    reader: SampleReader, order: Order, root: EpochVariable, repeats: int, renumber: Renumber | None
) -> tf.data.Dataset:
    """One vector of sample numbers for each repeat."""
    blocks = functools.cache(reader.blocks) if order.shuffle == "blocks" else lambda: None

    starts = root.starts

    def shard_ids(element: SampleIds) -> SampleIds:
        numbers = element.tolist()
        key, entry = PassKey(*numbers[:KEY_SIZE]), PassStart(*numbers[KEY_SIZE:])
        ids = resumed_ids(
            order, reader.size, key, blocks(), starts[entry.start_index], entry.restarts
        )
        return renumber(ids, key) if renumber else ids

    def ids_of_pass(key: tf.Tensor) -> tf.Tensor:
        (ids,) = call_python(shard_ids, [key], [tf.int64])
        ids.set_shape([None])
        return ids

    keys = root.dataset(with_start=True)
    if repeats != 1 and order.shard_size(reader.size):
        keys = keys.repeat(repeats)
    return map_directly(keys, ids_of_pass)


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


def with_known_facts(
    dataset: tf.data.Dataset, order: Order, total: int, repeats: int, *, exact: bool
) -> tf.data.Dataset:
    """Tell TensorFlow the length, if `total` is exact, and a `Loader` how the batches are made."""
    count = order.shard_size(total)
    samples = None
    if repeats == ENDLESS and count:
        dataset = with_length(dataset, tf.data.INFINITE_CARDINALITY)
    elif exact:
        samples = count * max(repeats, 0)
        seeks = any(
            lineage.annotation(n, annotations.RandomAccess) for n in lineage.ancestors(dataset)
        )
        stated = with_length_unchecked if seeks else with_length
        dataset = stated(dataset, order.count_batches(samples))
        if order.drop_remainder:
            samples -= samples % (order.batch_size or 1)
    options = tf.data.Options()
    # An injected prefetch is tuned against all free memory, which is no stated budget.
    options.experimental_optimization.inject_prefetch = False
    # The autotuner's thread can miss its signal to stop, and the end of a pass then waits for it
    # for up to a minute. Without it, AUTOTUNE in a later `map` means one call per CPU.
    options.autotune.enabled = False
    dataset = dataset.with_options(options)
    if order.num_shards > 1:
        dataset = sharded_once(dataset)
    lineage.annotate(dataset, annotations.FreshBuffers())
    lineage.annotate(dataset, annotations.Extent(order, total if exact else None, repeats))
    return lineage.annotate(dataset, annotations.Batching(order.batch_size, samples))


def sharded_once(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """A shard that `tf.distribute` will not divide again."""
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return dataset.with_options(options)
