"""Tell from a pipeline's stages whether its passes end, and whether they differ."""

from collections.abc import Iterator
from typing import Any, Literal

import tensorflow as tf

from crossfeed.loaders.tfdata import annotations, lineage
from crossfeed.loaders.tfdata.analysis import graphs
from crossfeed.loaders.tfdata.analysis.operations import Property, draws_from_state, has
from crossfeed.loaders.tfdata.epoch_variable import EpochVariable

Variation = Literal["order", "values"]


def is_endless(ds: tf.data.Dataset) -> bool:
    """Says whether a pass is known to go on for ever. TensorFlow forgets that at a `filter`."""
    length = int(ds.cardinality())
    if length != tf.data.UNKNOWN_CARDINALITY:
        return bool(length == tf.data.INFINITE_CARDINALITY)
    inputs = lineage.all_inputs(ds)
    if not inputs or has(ds, Property.ENDS_EARLY):
        return False
    combine = all if has(ds, Property.ENDS_WITH_SHORTEST) else any
    return combine(map(is_endless, inputs))


def variations(ds: tf.data.Dataset) -> set[Variation]:
    """Returns what is known to differ between passes. Python functions are not looked into."""
    return set(_variations(ds))


def draw_stream(ds: tf.data.Dataset) -> tuple[int, ...]:
    """Returns numbers that differ between any two steps of a pipeline, and between its shards."""
    earlier, shards = 0, []
    for node in lineage.ancestors(ds):
        earlier += lineage.annotation(node, annotations.RandomStep) is not None
        if shard := lineage.annotation(node, annotations.Shard):
            shards.append(shard.index)
        if plan := lineage.plan_of(node):
            shards.append(plan.order.shard_index)
    # Shard 0 draws like unsharded data, and so like the same values from any other source.
    return earlier, *filter(None, shards)


def is_shuffled_by_its_loader(ds: tf.data.Dataset) -> bool:
    if plan := lineage.plan_of(ds):
        return bool(plan.order.shuffle)
    return has(ds, Property.KEEPS_SHUFFLE) and is_shuffled_by_its_loader(lineage.inputs(ds)[0])


def own_variations(ds: tf.data.Dataset) -> Iterator[Variation]:
    """Yields the variations that come from the last operation alone."""
    if lineage.reshuffles(ds) or lineage.operation(ds) == "Random":
        yield "order"
    for function in lineage.functions(ds):
        for node in graphs.all_nodes(function.graph.as_graph_def()):
            if node.op.startswith("ShuffleDataset"):
                yield "order"
            elif draws_from_state(node) or has(node.op, Property.WRITES_VARIABLE):
                yield "values"


def unfrozen_inputs(ds: tf.data.Dataset) -> list[tf.data.Dataset]:
    """Lists the inputs that later passes read too, which those of a frozen cache are not."""
    return [] if lineage.annotation(ds, annotations.Frozen) else lineage.all_inputs(ds)


def _variations(ds: tf.data.Dataset) -> Iterator[Variation]:
    if lineage.annotation(ds, annotations.Frozen):
        return
    if planned := lineage.annotation(ds, annotations.Planned):
        if planned.plan.order.shuffle:
            yield "order"
        if planned.draws:
            yield "values"
    elif variable := lineage.annotation(ds, EpochVariable):
        if variable.random:
            yield "values"
    elif lineage.annotation(ds, annotations.Shuffling):
        yield "order"
        yield from _variations(lineage.all_inputs(ds)[-1])
    else:
        yield from own_variations(ds)
        for earlier in lineage.all_inputs(ds):
            yield from _variations(earlier)


def graph_reorders(ds: tf.data.Dataset) -> bool:
    """Says whether the graph shuffles or races, which covers interleaves and captured datasets."""
    return _reorders(graphs.dataset_graph(ds))


def function_reorders(ds: tf.data.Dataset) -> bool:
    """Says whether the last operation, or the datasets that its function makes, shuffle or race."""
    functions = lineage.functions(ds)
    captures = any(t.dtype == tf.variant for each in functions for t in each.captured_inputs)
    if captures or lineage.operation(ds) == "Interleave":  # Only the whole graph shows those.
        return graph_reorders(ds) and not graph_reorders(lineage.inputs(ds)[0])
    return any(_reorders(function.graph.as_graph_def()) for function in functions)


def _reorders(graph: Any) -> bool:
    attributes = (node.attr for node in graphs.all_nodes(graph)) if graph else ()
    return any(
        found["deterministic"].s == b"false" or found["reshuffle_each_iteration"].b
        for found in attributes
    )
