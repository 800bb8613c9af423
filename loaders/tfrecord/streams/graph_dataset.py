"""Serialized records from TensorFlow's own reader, for workers that cannot call Python.

The steps are those of `Order.stretches` and `RecordStream`, with TensorFlow's random numbers.
"""

import os
from collections.abc import Sequence

import tensorflow as tf

from crossfeed.loaders.core.ordering.order import Order
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.tfdata.epoch_variable import EpochVariable, plain_function
from crossfeed.loaders.tfdata.raw_ops import shuffle_directly
from crossfeed.loaders.tfdata.stateless_random import key_from
from crossfeed.loaders.tfrecord.compression import compression_of
from crossfeed.loaders.tfrecord.index import RecordFile
from crossfeed.loaders.tfrecord.streams.streaming import INTERLEAVED_FILES

_DEAL, _EPOCH, _BUFFER = 0, 1, 2
ALL = -1


def dataset_from_graph_ops(
    files: Sequence[RecordFile],
    counts: Sequence[int] | None,
    order: Order,
    shuffle_buffer: int,
    threads: int,
) -> tf.data.Dataset:
    """Reads the files with graph operations, as `(records,)` batched as the order says."""
    names = [name_for_tensorflow(file.source) for file in files]
    compressions = [compression_of(file.source, file.identity.size) for file in files]
    takes_turns = counts is None and order.num_shards > 1

    @plain_function
    def read(file: tf.Tensor, start: tf.Tensor, count: tf.Tensor) -> tf.data.Dataset:
        name, compression = (tf.constant(each, tf.string)[file] for each in (names, compressions))
        records = tf.data.TFRecordDataset(name, compression).skip(start)
        return records if counts is None else exactly(records, count, name)

    def records_of(stretches: tuple[tf.Tensor, ...]) -> tf.data.Dataset:
        width = INTERLEAVED_FILES if order.shuffle else 1
        # Handing each record to another thread costs more than it gains, unless it is inflated.
        calls = min(threads, width) if order.shuffle and any(compressions) else None
        records = (
            tf.data.Dataset.from_tensor_slices(stretches)
            .filter(plain_function(lambda file, start, count: tf.not_equal(count, 0)))
            .interleave(
                read, width, num_parallel_calls=calls, deterministic=True if calls else None
            )
        )
        return records.shard(order.num_shards, order.shard_index) if takes_turns else records

    @plain_function
    def shuffled_pass(key: tf.Tensor) -> tf.data.Dataset:
        stretches = held_stretches(dealt_out(len(files), order, key), counts, order)
        if not takes_turns:
            places = turns(len(files), order, key)
            stretches = tuple(tf.gather(column, places) for column in stretches)
        return shuffled(records_of(stretches), shuffle_buffer, order, key)

    if order.shuffle:
        records = EpochVariable(order.seed).dataset().flat_map(shuffled_pass)
    else:
        records = records_of(held_stretches(tf.range(len(files)), counts, order))
    return batched(records, order)


def batched(records: tf.data.Dataset, order: Order) -> tf.data.Dataset:
    """Batches records as the order says, into elements of `(records,)`."""
    if order.batch_size is not None:
        records = records.batch(order.batch_size, drop_remainder=bool(order.drop_remainder))
    return tf.data.Dataset.zip((records,))


def exactly(records: tf.data.Dataset, count: tf.Tensor, name: tf.Tensor) -> tf.data.Dataset:
    """Takes the first `count` records, and raises if the file ends before those."""
    return records.concatenate(tf.data.Dataset.from_tensors(name).map(_ended_early)).take(count)


@plain_function
def _ended_early(name: tf.Tensor) -> tf.Tensor:
    problem = (
        "has fewer records than the scan found. Either it has changed, so build the loader again; "
        "or it joins several ZLIB streams, of which TensorFlow reads just the first."
    )
    with tf.control_dependencies([tf.debugging.Assert(tf.constant(False), [name, problem])]):
        return tf.identity(name)


def name_for_tensorflow(source: SourceFile) -> bytes:
    scheme = source.name.partition("://")[0]
    if source.local_path is None and scheme not in tf.io.gfile.get_registered_schemes():
        raise ValueError(
            f"graph_only and service read with TensorFlow, which cannot open {source.name!r}. "
            "Pass remote=Remote(download=True), or put the files where every worker can read them."
        )
    return os.fsencode(source.local_path or source.name)


def dealt_out(count: int, order: Order, key: tf.Tensor) -> tf.Tensor:
    """Returns the numbers of `count` files or parts, in the order that the shards divide."""
    if not order.shuffle or order.seed is None or order.num_shards == 1:
        return tf.range(count)
    return _permutation(count, key_from(key[0], _DEAL, key[1]))


def turns(count: tf.Tensor | int, order: Order, key: tf.Tensor) -> tf.Tensor:
    """Returns the order in which one pass of a shard reads its files or parts."""
    return _permutation(count, key_from(key[0], _EPOCH, key[2], key[3], order.shard_index))


def _permutation(count: tf.Tensor | int, key: tf.Tensor) -> tf.Tensor:
    return tf.random.experimental.stateless_shuffle(tf.range(count), key)


def held_stretches(
    dealt: tf.Tensor, counts: Sequence[int] | None, order: Order
) -> tuple[tf.Tensor, ...]:
    """Returns each file, with how many of its records this shard skips and how many it takes."""
    if counts is None:
        zeros = tf.zeros_like(dealt, tf.int64)
        return dealt, zeros, zeros + ALL
    sizes = tf.gather(tf.constant(counts, tf.int64), dealt)
    before = tf.cumsum(sizes, exclusive=True)
    start, stop = (
        tf.minimum(tf.maximum(bound - before, 0), sizes) for bound in order.shard_span(sum(counts))
    )
    return dealt, start, stop - start


def shuffled(
    records: tf.data.Dataset, buffer: int, order: Order, key: tf.Tensor
) -> tf.data.Dataset:
    seeds = key_from(key[0], _BUFFER, key[2], key[3], order.shard_index)
    return shuffle_directly(records, buffer, seeds[0], seeds[1])
