"""Cut record files into parts, which the workers of tf.data service take as they need them."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import tensorflow as tf

from crossfeed.loaders.core.ordering.order import Order, Stretch
from crossfeed.loaders.tfdata import annotations
from crossfeed.loaders.tfdata.epoch_variable import plain_function
from crossfeed.loaders.tfrecord.compression import compression_of
from crossfeed.loaders.tfrecord.index import Index, RecordFile
from crossfeed.loaders.tfrecord.streams import graph_dataset
from crossfeed.loaders.tfrecord.streams.streaming import INTERLEAVED_FILES

# Each part costs a call to the dispatcher, which also keeps the list of parts of every pass.
_PART_BYTES, _MIN_PARTS, _MAX_PARTS = 2**20, 64, 4096
# To reach a part of a compressed file, a worker inflates all that comes before it.
_MIN_COMPRESSED_PARTS = 8
_PARTS_PER_OPEN_ONE = 8


@dataclass(frozen=True, kw_only=True)
class RecordParts:
    """Lists parts as rows of a file, a byte offset, and how many records to skip and to take."""

    files: Sequence[RecordFile]
    index: Index | None
    order: Order
    shuffle_buffer: int
    stretches: Sequence[Stretch] | None = None
    """The records to read, if not all. It needs the index."""

    def division(
        self, parse: Callable[[tf.data.Dataset], tf.data.Dataset]
    ) -> annotations.Divisible:
        """Tells workers how to share the parts. `parse` makes elements of a dataset of records."""
        return annotations.Divisible(
            self.order.seed, self._of_pass, lambda parts, key: parse(self._records(parts, key))
        )

    @functools.cached_property
    def _rows(self) -> list[tuple[int, int, int, int]]:
        if self.index is None:
            return [(file, 0, 0, graph_dataset.ALL) for file in range(len(self.files))]
        return list(self._cut(self.index))

    def _cut(self, index: Index) -> Iterator[tuple[int, int, int, int]]:
        whole_files = (Stretch(file, 0, None) for file in range(len(index.files)))
        stretches = [
            (file, start, index.scans[file].count if stop is None else stop)
            for file, start, stop in (whole_files if self.stretches is None else self.stretches)
        ]
        total = sum(stop - start for _, start, stop in stretches)
        held = self.order.shard_size(total)
        wanted = min(_PART_BYTES // max(index.record_bytes, 1), held // _MIN_PARTS)
        plain_step = max(wanted, total // _MAX_PARTS, 1)
        cuts = -(-_MIN_COMPRESSED_PARTS // max(len(stretches), 1))
        for file, start, stop in stretches:
            scan = index.scans[file]
            step = -(-scan.count // cuts) if scan.compression else plain_step
            for first in range(start, stop, step):
                offset, skip = (0, first) if scan.compression else (int(scan.edges[first]), 0)
                yield file, offset, skip, min(step, stop - first)

    def _of_pass(self, key: tf.Tensor) -> tf.data.Dataset:
        order = self.order
        rows = tf.reshape(tf.constant(self._rows, tf.int64), [-1, 4])
        if self.index is not None:
            dealt = graph_dataset.dealt_out(len(self._rows), order, key)
            counts = [count for *_, count in self._rows]
            _, start, count = graph_dataset.held_stretches(dealt, counts, order)
            file, offset, skip, _ = tf.unstack(tf.gather(rows, dealt), axis=1)
            rows = tf.boolean_mask(tf.stack([file, offset, skip + start, count], 1), count > 0)
        if order.shuffle:
            rows = tf.gather(rows, graph_dataset.turns(tf.shape(rows)[0], order, key))
        return tf.data.Dataset.from_tensor_slices(rows)

    def _records(self, parts: tf.data.Dataset, key: tf.Tensor) -> tf.data.Dataset:
        order = self.order
        names = [graph_dataset.name_for_tensorflow(file.source) for file in self.files]
        if self.index is None:
            compressions = [compression_of(file.source, file.identity.size) for file in self.files]
        else:
            compressions = [scan.compression for scan in self.index.scans]

        @plain_function
        def read(part: tf.Tensor) -> tf.data.Dataset:
            # tf.data's optimizer crashes if `skip` or `take` gets a later output of `tf.unstack`.
            file, offset, skip, count = (part[column] for column in range(4))
            name, kind = (tf.constant(each, tf.string)[file] for each in (names, compressions))
            variant = tf.raw_ops.TFRecordDatasetV2(
                filenames=name, compression_type=kind, buffer_size=2**18, byte_offsets=offset
            )
            records = tf.data.experimental.from_variant(variant, tf.TensorSpec([], tf.string))
            if self.index is None:
                shards = tf.constant(order.num_shards, tf.int64)
                return records.shard(shards, (order.shard_index + file) % shards)
            return graph_dataset.exactly(records.skip(skip), count, name)

        if not order.shuffle:
            return parts.flat_map(read)
        # A worker that opened all parts at once would leave none for the others.
        spare = len(self._rows) // order.num_shards // _PARTS_PER_OPEN_ONE
        records = parts.interleave(read, max(min(INTERLEAVED_FILES, spare), 1))
        return graph_dataset.shuffled(records, self.shuffle_buffer, order, key)
