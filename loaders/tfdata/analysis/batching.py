"""Learn how a dataset was batched, from its lineage where possible."""

from typing import NamedTuple

import tensorflow as tf

from crossfeed.loaders.tfdata import annotations, lineage
from crossfeed.loaders.tfdata.analysis.operations import Property, has


class BatchSizes(NamedTuple):
    """Holds the batch size that an operation was given, and the rows that it batched."""

    size: int
    rows: int | None
    """The rows of all batches together, if that can be told without reading."""
    mapped: bool = False
    """A `map` came later, and may have changed the number of rows."""

    def allows(self, rows: int) -> bool:
        return rows == self.size or (self.rows is not None and rows == self.rows % self.size)


def stated_batching(dataset: tf.data.Dataset) -> annotations.Batching | None:
    """Returns what the plan or step that made this very dataset says of its batches."""
    if plan := lineage.plan_of(dataset):
        return annotations.Batching(plan.order.batch_size, plan.rows())
    return lineage.annotation(dataset, annotations.Batching)


def is_batched(dataset: tf.data.Dataset) -> bool | None:
    """Says whether elements have a batch axis, or returns None if the pipeline does not tell."""
    if known := stated_batching(dataset):
        return known.batch_size is not None
    if has(dataset, Property.SETS_BATCH_SIZE | Property.GIVES_SAMPLES):
        return has(dataset, Property.SETS_BATCH_SIZE)
    if not has(dataset, Property.KEEPS_BATCHING):
        return None
    before = is_batched(lineage.inputs(dataset)[0])
    # A `map` may make a batch of each element, from a slice of indices for instance.
    return None if before is False and lineage.operation(dataset) == "Map" else before


def find_batch_sizes(dataset: tf.data.Dataset) -> BatchSizes | None:
    if known := stated_batching(dataset):
        return BatchSizes(known.batch_size, known.samples) if known.batch_size else None
    operation = lineage.operation(dataset)
    if not has(dataset, Property.SETS_BATCH_SIZE | Property.KEEPS_BATCHING):
        return None
    source = lineage.inputs(dataset)[0]
    length, source_length = int(dataset.cardinality()), int(source.cardinality())
    if has(dataset, Property.SETS_BATCH_SIZE):
        size = lineage.batch_size(dataset)
        if size is None:
            return None
        counted = operation != "Rebatch" and source_length >= 0
        return BatchSizes(size, min(source_length, length * size) if counted else None)
    sizes = find_batch_sizes(source)
    if sizes is None:
        return None
    rows = sizes.rows if length == source_length else None
    return BatchSizes(sizes.size, rows, sizes.mapped or operation == "Map")
