"""Give every rank the same number of batches, so that no collective waits for ever."""

import bisect
import math
from typing import Any

import tensorflow as tf

from crossfeed.adapters.batching.last_batch import Padded, ReadOnce, apply_policy
from crossfeed.adapters.batching.options import PADDING, check_ranks, round_up, uncountable
from crossfeed.adapters.batching.rows import Rows
from crossfeed.loaders.tfdata import annotations, lineage
from crossfeed.loaders.tfdata.analysis import ownership
from crossfeed.loaders.tfdata.analysis.arrangement import arrangement
from crossfeed.loaders.tfdata.analysis.shard_sizes import Size, UnknownSize, size_on
from crossfeed.loaders.tfdata.epoch_variable import EpochVariable, plain_function, start_of
from crossfeed.loaders.tfdata.length import with_length_unchecked


def equal_batches(
    dataset: tf.data.Dataset, ranks: int, policy: str, divisor: int, read_once: ReadOnce
) -> tf.data.Dataset:
    """Applies the last-batch policy, and gives this rank as many batches as every other."""
    pads = policy in PADDING
    if pads:
        dataset = _uncut(dataset)
    try:
        most, fewest = size_on(dataset, 0), size_on(dataset, ranks - 1)
    except UnknownSize as error:
        raise uncountable(error) from None
    if math.isinf(fewest.rows):
        return apply_policy(dataset, policy, divisor, read_once)
    check_ranks(ranks, fewest.rows, most.rows)
    if pads:
        return _filled(dataset, ranks, policy, divisor, read_once)
    if fewest.shuffled and not fewest.only_full:  # The last batch need not be the short one.
        fewest = Size(fewest.batches)
    if policy == "drop" and fewest.per_batch == 1:
        raise ValueError(
            "last_batch='drop' would leave the ranks uneven again. Batch with drop_remainder=True."
        )
    return _cut(dataset, ranks, fewest._replace(only_full=fewest.only_full or policy == "drop"))


def _uncut(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Brings back the samples that an earlier loader dropped, since padding must count each."""

    def cut_from(node: tf.data.Dataset) -> tf.data.Dataset | None:
        equal = lineage.annotation(node, annotations.EqualBatches)
        return equal.source if equal and not equal.filled else None

    while (source := cut_from(dataset)) is not None:
        dataset = source
    if any(cut_from(node) is not None for node in lineage.ancestors(dataset)):
        raise ValueError(
            "An earlier Loader has evened out the ranks by dropping samples, which padding cannot "
            "bring back. Build that one with even=False, or with wrap_in_keras=False."
        )
    return dataset


def _cut(dataset: tf.data.Dataset, ranks: int, fewest: Size) -> tf.data.Dataset:
    """Cuts this rank to the rows of the smallest one, so that even the last batches agree."""
    size, rows_of = fewest.per_batch, Rows(dataset.element_spec)

    index = arrangement(dataset).shard_index
    own_rows = int(size_on(dataset, index).rows)

    def whole(rows: Any) -> Any:
        return rows - rows % size if fewest.only_full else rows

    @plain_function
    def rows_to_come(element: tf.Tensor) -> tf.data.Dataset:
        entry = start_of(element)
        usual = tf.constant(int(fewest.rows), tf.int64)
        rows = tf.where(entry.samples_left < 0, usual, entry.samples_left // ranks)
        resharded = (entry.samples_left - index + ranks - 1) // ranks
        excess = tf.where(entry.samples_left < 0, tf.constant(own_rows, tf.int64), resharded) - rows
        to_come = tf.data.Dataset.range(whole(rows) - entry.position * size, 0, -size)
        return tf.data.Dataset.zip(to_come, tf.data.Dataset.from_tensors(excess).repeat())

    @plain_function
    def trimmed(counts: tuple[tf.Tensor, tf.Tensor], batch: Any) -> Any:
        if fewest.only_full:
            return batch
        to_come, excess = counts
        return rows_of.cut(batch, tf.minimum(to_come, size), tf.minimum(to_come + excess, size))

    variable = EpochVariable(0, random=False)
    steps = variable.dataset(with_start=True).flat_map(rows_to_come)
    lineage.annotate(steps, annotations.ByPosition(variable))
    rows = int(whole(fewest.rows))
    result = tf.data.Dataset.zip(steps, dataset).map(trimmed)
    result = with_length_unchecked(result, -(-rows // size)).with_options(tf.data.Options())
    if set(ownership.owners(dataset)) == {ownership.Owner.CONSUMER}:
        lineage.annotate(result, annotations.FreshBuffers())
    if size > 1:
        lineage.annotate(result, annotations.Batching(size, rows))
    return lineage.annotate(result, annotations.EqualBatches(dataset, filled=False))


def _filled(
    dataset: tf.data.Dataset, ranks: int, policy: str, divisor: int, read_once: ReadOnce
) -> tf.data.Dataset:
    """Pads the batches. A rank with too few repeats its first one, with every row masked."""
    most, fewest, own = size_on(dataset, 0), size_on(dataset, ranks - 1), int(dataset.cardinality())
    if own < 0 or (policy == "pad_weighted" and most.per_batch == 1 and most != fewest):
        raise ValueError(
            f"last_batch={policy!r} cannot even out the ranks, as their samples cannot be counted. "
            "Batch after sharding, with no repeat in between."
        )
    scale = None
    if policy == "pad_weighted" and most.per_batch > 1 and most.rows:
        larger = bisect.bisect_left(range(ranks), True, key=lambda r: size_on(dataset, r) != most)
        real = larger * most.rows + (ranks - larger) * fewest.rows
        scale = ranks * most.batches * round_up(most.per_batch, divisor) / real
    padded = apply_policy(dataset, policy, divisor, read_once, scale)

    @plain_function
    def masked(*element: Any) -> Any:
        return *element[:-1], tf.nest.map_structure(tf.zeros_like, element[-1])

    if missing := int(most.batches) - own:
        result = padded.concatenate(padded.take(1).map(masked).repeat(missing))
    else:
        result = padded.with_options(tf.data.Options())
    lineage.annotate(result, Padded(policy == "pad_weighted"))
    return lineage.annotate(result, annotations.EqualBatches(padded, filled=True))
