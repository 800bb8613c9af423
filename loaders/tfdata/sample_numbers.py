"""Yields the sample numbers of each pass of a plan, as a dataset."""

import threading

import numpy as np
import tensorflow as tf

from crossfeed.loaders.core.ordering.order import PassKey, SampleIds
from crossfeed.loaders.core.plan import Group, Pieces, Plan
from crossfeed.loaders.tfdata.epoch_variable import KEY_SIZE, EpochVariable, PassStart
from crossfeed.loaders.tfdata.python_call import call_python
from crossfeed.loaders.tfdata.raw_ops import flat_map_directly, map_directly

_MAX_PASSES_KEPT = 2  # An iterator may be dropped unseen, and its order may hold a large table.


def sample_numbers(plan: Plan) -> tf.data.Dataset:
    """Yields the `Pieces` of each repeat, one after the other."""
    variable = EpochVariable(plan.order.seed, random=plan.is_random)
    passes, reading = _Passes(plan, variable), plan.random_access

    def piece(key: tf.Tensor, number: tf.Tensor | int = 0) -> tf.Tensor:
        (ids,) = call_python(passes.piece, [key, number], [tf.int64])
        ids.set_shape([None, 2] if reading.salt else [None])
        return ids

    def pieces(key: tf.Tensor) -> tf.data.Dataset:
        (count,) = call_python(passes.count, [key], [tf.int64])
        numbers = tf.data.Dataset.range(tf.reshape(count, []))
        return map_directly(numbers, lambda number: piece(key, number))

    keys, held = variable.dataset(with_start=True), plan.order.shard_size(reading.reader.size)
    if plan.repeats != 1 and held:
        keys = keys.repeat(plan.repeats)
    return map_directly(keys, piece) if plan.has_one_piece else flat_map_directly(keys, pieces)


class _Passes:
    """Keeps the order of a pass from its first piece to its last."""

    def __init__(self, plan: Plan, variable: EpochVariable) -> None:
        self._plan, self._starts, self._watch = plan, variable.starts, variable.watch
        self._kept: dict[tuple[int, ...], Pieces] = {}
        self._lock = threading.Lock()

    def count(self, element: SampleIds) -> np.int64:
        with self._lock:
            return np.int64(len(self._pieces(tuple(element.tolist()))))

    def piece(self, element: SampleIds, number: int) -> Group:
        numbers = tuple(element.tolist())
        if not number and not PassStart(*numbers[KEY_SIZE:]).restarts:
            self._watch.report(PassKey(*numbers[:KEY_SIZE]).epoch)
        with self._lock:
            pieces = self._pieces(numbers)
            if number + 1 >= len(pieces):
                del self._kept[numbers]
            return pieces.piece(int(number))

    def _pieces(self, numbers: tuple[int, ...]) -> Pieces:
        found = self._kept.pop(numbers, None)
        if found is None:
            if len(self._kept) == _MAX_PASSES_KEPT:
                del self._kept[next(iter(self._kept))]
            key, start = PassKey(*numbers[:KEY_SIZE]), PassStart(*numbers[KEY_SIZE:])
            found = self._plan.pieces(key, self._starts[start.start_index], start.restarts)
        self._kept[numbers] = found
        return found
