"""`load_tfrecord`: TFRecord files as a `tf.data.Dataset`."""

import tensorflow as tf

from crossfeed.loaders.core.ordering.order import Order, Shuffle
from crossfeed.loaders.files.finding.find import Paths
from crossfeed.loaders.files.options import Remote
from crossfeed.loaders.limits import Limits, checked_limits
from crossfeed.loaders.tfrecord.records import ReadOptions, Records
from crossfeed.loaders.tfrecord.source import Features
from crossfeed.loaders.torch_keywords import translating_torch_keywords


@translating_torch_keywords
def load_tfrecord(
    paths: Paths,
    *,
    features: Features = None,
    batch_size: int | None = None,
    drop_remainder: bool = False,
    shuffle: Shuffle = False,
    seed: int | None = None,
    num_shards: int = 1,
    shard_index: int = 0,
    shuffle_buffer: int = 10_000,
    scan: bool = True,
    graph_only: bool = False,
    skip_damaged: bool = False,
    limits: Limits | None = None,
    remote: Remote | None = None,
) -> tf.data.Dataset:
    """Loads Example or SequenceExample records as dicts, with a known length.

    The compression comes from each file's content, and the schema from all of the records: a
    feature that always has one value is a scalar, one of constant length has that shape, and any
    other is ragged. Each record is in exactly one shard.

        dataset = load_tfrecord("train.tfrecord@8", batch_size=64, shuffle=True)

    Args:
        paths: A file, folder, glob, URL or `name@N`, or a list of them.
        features: The names to read; or a dict from name to a tf.io spec, a `RawArray`, an
            `EncodedImage`, or None to infer. The entry `...: None` adds all other features.
            "raw" yields each record's bytes in place of a dict.
        batch_size, drop_remainder, seed, num_shards, shard_index: As in `Batches`. All ranks must
            pass the same `seed`, or their shards overlap.
        shuffle: Plain files get a uniform shuffle. Compressed ones are read in a random order,
            several at once, through a buffer.
        shuffle_buffer: The most records in that buffer.
        scan: False starts without reading the files through. It needs a spec for each feature,
            leaves the length unknown, and reads all files as it would compressed ones.
        graph_only: Use only TensorFlow's own operations, as `Loader(service=...)` does by itself.
            The length is then unknown, since a worker may read only a part.
        skip_damaged: Leave out damaged records, and warn with their count.
        limits: `item_bytes` bounds a record, and `cache_bytes` the shuffle buffer.
        remote: Options for URLs.

    Raises:
        DataError: For damaged or unfit data, with the file, the record and its offset.
        FileNotFoundError: If a path, or a shard of a set, is missing.
    """
    options = ReadOptions(
        shuffle_buffer=shuffle_buffer,
        scan=scan,
        graph_only=graph_only,
        skip_damaged=skip_damaged,
        limits=checked_limits(limits),
        remote=remote,
    )
    order = Order(batch_size, drop_remainder, shuffle, seed, num_shards, shard_index)
    records = Records(paths, features, options)
    return records.dataset(records.plan(records.fingerprint(order), order))
