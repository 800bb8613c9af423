"""The `tf.data.Dataset` of serialized records over a `RecordStream`."""

import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from crossfeed.loaders.core.buffers import BufferPool
from crossfeed.loaders.core.ordering.order import PassKey
from crossfeed.loaders.tfdata.epoch_variable import EpochVariable, plain_function
from crossfeed.loaders.tfdata.python_call import call_python
from crossfeed.loaders.tfdata.raw_ops import flat_map_directly, map_directly
from crossfeed.loaders.tfrecord.framing import Record
from crossfeed.loaders.tfrecord.streams.streaming import RecordStream

# A call into Python is costly, so it fetches further batches until it has either of these.
_GROUP_RECORDS = 1024
_GROUP_BYTES = 2**20


class _OpenPasses:
    """Keeps the passes in progress, each under a pass id that its iterator holds.

    `Dataset.from_generator` would be simpler, but it fixes glibc's mmap threshold at 128 kB,
    after which the whole process pays page faults for every large array.
    """

    def __init__(self, stream: RecordStream) -> None:
        self._stream = stream
        self._open: dict[int, Iterator[Record]] = {}
        self._pass_ids = itertools.count()

    def new_pass_id(self, key: NDArray[np.int64]) -> NDArray[np.int64]:
        # TensorFlow adopts an aligned array and drops it some time after the iterator. It gives
        # no other sign that a pass was abandoned, and the pass's buffer and threads must go then.
        pass_id = BufferPool(spare=0).empty((1,), np.dtype(np.int64))
        pass_id[0] = number = next(self._pass_ids)
        weakref.finalize(pass_id, self._open.pop, number, None).atexit = False
        return pass_id

    def next_group(self, pass_id: int, key: PassKey) -> list[Record]:
        """Returns a pass's next records, or none at the end of the pass and after an error."""
        if pass_id not in self._open:
            self._open[pass_id] = self._stream.records(key)
        group = _next_group(self._open[pass_id], int(self._stream.order.batch_size or 1))
        if not group:
            del self._open[pass_id]
        return group


def dataset_from_stream(stream: RecordStream, located: bool, repeats: int) -> tf.data.Dataset:
    """Yields `(records,)`, or `(records, places)` if `located`, batched as the order says."""
    order, passes = stream.order, _OpenPasses(stream)
    file_numbers = {file.source.name: number for number, file in enumerate(stream.files)}

    def read(pass_id: NDArray[Any], key: NDArray[Any]) -> list[NDArray[Any]]:
        group = passes.next_group(int(pass_id[0]), PassKey(*key.tolist()))
        records = np.fromiter([record[0] for record in group], object, len(group))
        if not located:
            return [records]
        places = [(file_numbers[file], record, offset) for _, file, record, offset in group]
        return [records, np.array(places, np.int64).reshape(-1, 3)]

    def read_group(id_and_key: tuple[tf.Tensor, tf.Tensor]) -> tuple[tf.Tensor, ...]:
        tensors = call_python(read, id_and_key, [tf.string, tf.int64][: 1 + located])
        return tuple(map(tf.ensure_shape, tensors, [[None], [None, 3]]))

    def begin(key: NDArray[np.int64]) -> NDArray[np.int64]:
        if not (numbers := PassKey(*key.tolist())).repeat:
            watch.report(numbers.epoch)
        return passes.new_pass_id(key)

    def groups_of_pass(key: tf.Tensor) -> tf.data.Dataset:
        (pass_id,) = call_python(begin, [key], [tf.int64])
        calls = tf.data.Dataset.from_tensors((pass_id, key)).repeat()
        groups = map_directly(calls, read_group)
        return groups.take_while(plain_function(lambda records, *_: tf.size(records) > 0))

    variable = EpochVariable(order.seed, random=bool(order.shuffle))
    watch = variable.watch
    groups = flat_map_directly(variable.dataset().repeat(repeats), groups_of_pass)
    if order.batch_size is None:
        return groups.unbatch()
    return groups.rebatch(order.batch_size, drop_remainder=bool(order.drop_remainder))


def _next_group(records: Iterator[Record], batch_size: int) -> list[Record]:
    group: list[Record] = []
    size = 0
    while len(group) < _GROUP_RECORDS and size < _GROUP_BYTES:
        batch = list(itertools.islice(records, batch_size))
        if not batch:
            break
        group += batch
        size += sum([len(record[0]) for record in batch])
    return group
