"""Work out how many batches any rank gets, from the pipeline of this one."""

import math
from typing import NamedTuple

import tensorflow as tf

from crossfeed.loaders.core.plan import UNCOUNTED
from crossfeed.loaders.tfdata import annotations, lineage
from crossfeed.loaders.tfdata.analysis import history
from crossfeed.loaders.tfdata.analysis.operations import Property, has


class Size(NamedTuple):
    """Counts the rows and batches that one rank gets in one pass."""

    rows: float
    """Infinite for an endless pass."""
    per_batch: int = 1
    only_full: bool = True
    """Whether a short batch would be dropped."""
    shuffled: bool = False
    """Whether the batches are shuffled, so that a short one may come anywhere."""

    @property
    def batches(self) -> float:
        return self.rows if math.isinf(self.rows) else -(-self.rows // self.per_batch)


class UnknownSize(Exception):
    """Names the operation whose result cannot be counted beforehand."""


def shard_counts(dataset: tf.data.Dataset) -> list[int]:
    """Lists each `num_shards` in the pipeline, as the very object that was given."""
    counts = []
    for node in lineage.ancestors(dataset):
        if plan := lineage.plan_of(node):
            counts.append(plan.order.num_shards)
        elif shard := lineage.annotation(node, annotations.Shard):
            counts.append(shard.num_shards)
    return counts + [
        lineage.argument(node, "num_shards")
        for node in lineage.ancestors(dataset)
        if lineage.operation(node) == "Shard"
    ]


def size_on(node: tf.data.Dataset, rank: int) -> Size:
    """Returns the size of a pass on any rank. Earlier ranks never have less than later ones."""
    if plan := lineage.plan_of(node):
        rows = math.inf if plan.repeats < 0 else plan.rows(min(rank, plan.order.num_shards - 1))
        if rows is None:
            raise UnknownSize(UNCOUNTED)
        return _batched(rows, plan.batch_size, bool(plan.order.drop_remainder))
    if lineage.annotation(node, annotations.EqualBatches):
        return Size(int(node.cardinality()))
    stated = lineage.annotation(node, annotations.StatedLength)
    if inner := stated or lineage.annotation(node, annotations.Captured):
        size = size_on(inner.source, rank)
        shuffling = lineage.annotation(node, annotations.Shuffling)
        return size._replace(shuffled=True) if shuffling else size
    is_shared = max(shard_counts(node), default=1) == 1
    if is_shared and (length := int(node.cardinality())) >= 0:
        return Size(length)
    try:
        return _after_operation(node, rank)
    except UnknownSize:
        if history.is_endless(node):
            return Size(math.inf)
        raise


def _after_operation(node: tf.data.Dataset, rank: int) -> Size:
    operation = lineage.operation(node)
    counted = has(node, Property.KEEPS_COUNT | Property.BATCHES)
    if not (counted or operation in ("Repeat", "Shard", "Take")):
        raise UnknownSize(f"a {operation} operation")
    size = min((size_on(each, rank) for each in lineage.inputs(node)), key=lambda s: s.batches)
    if has(node, Property.BATCHES):
        dropping = bool(lineage.argument(node, "drop_remainder"))
        return _batched(size.batches, lineage.batch_size(node) or 1, dropping)
    if operation == "Shard" and not math.isinf(size.rows):
        count = lineage.argument(node, "num_shards")
        return Size(len(range(min(rank, count - 1), int(size.batches), count)))
    if operation == "Repeat":
        count = lineage.argument(node, "count")
        return Size(size.batches and size.batches * (math.inf if count < 0 else count))
    if operation == "Shuffle":
        return size._replace(shuffled=True)
    if operation == "Take" and (count := lineage.argument(node, "count")) >= 0:
        return size._replace(rows=min(size.rows, count * size.per_batch))
    return size


def _batched(rows: float, size: int, dropping: bool) -> Size:
    if dropping and not math.isinf(rows):
        rows -= rows % size
    return Size(rows, int(size), dropping or size == 1)
