"""Collects the facts for a pipeline's fingerprint, from its plans and what is chained on them.

Saved states hold these, so they are a stored format. The functions of a `map` are left out.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from crossfeed.loaders.core.fingerprint import Fact, Verbatim, array_digest, short_digest, text_of
from crossfeed.loaders.tfdata import annotations, lineage
from crossfeed.loaders.tfdata.analysis import batching, graphs
from crossfeed.loaders.tfdata.analysis.determinism import users_nodes
from crossfeed.loaders.tfdata.analysis.operations import Property, has

_PROBED_ELEMENTS = 16


def facts(dataset: tf.data.Dataset, version: int) -> Iterator[Fact]:
    for node in reversed(list(users_nodes(dataset))):
        yield from _own_facts(node, version)
        # The other entries are the same whether samples are batched before or after a repeat.
        if version > 1 and lineage.operation(node) == "Repeat" and batching.is_batched(node):
            yield "repeated", "batches"


def checksum(tensors: Sequence[Any]) -> str:
    """Hashes an element's tensors, in whichever order they come."""
    values = [t.numpy() for t in tensors if t is not None and t.dtype != tf.variant]
    return short_digest(*sorted(map(array_digest, values)))


def _own_facts(node: tf.data.Dataset, version: int) -> Iterator[Fact]:
    operation = lineage.operation(node)
    if plan := lineage.plan_of(node):
        yield from plan.fingerprint.facts(plan.order, plan.total, version)
    elif lineage.annotation(node, annotations.EqualBatches):
        yield "even", True
    elif shuffling := lineage.annotation(node, annotations.Shuffling):
        yield "steps", Verbatim(f"Shuffle({shuffling.wanted_size})")
    elif lineage.annotation(node, annotations.FullBatches):
        yield "last_batch", "drop"
    elif grouping := lineage.annotation(node, annotations.Grouping):
        yield "steps", Verbatim(grouping.step + text_of(grouping.numbers))
        if grouping.batch_size is not None:
            yield "batch_size", grouping.batch_size
    elif has(node, Property.BATCHES):
        yield "batch_size", lineage.batch_size(node)
        yield "drop_remainder", bool(lineage.argument(node, "drop_remainder"))
    elif operation == "Shard":
        yield "num_shards", lineage.argument(node, "num_shards")
        yield "shard_index", lineage.argument(node, "index")
    elif has(node, Property.HOLDS_ARRAYS):
        yield "samples", int(node.cardinality())
        yield "data", Verbatim(_of_elements(node))
    elif not has(node, Property.KEEPS_POSITIONS) and not lineage.annotation(
        node, annotations.Captured
    ):
        yield "steps", Verbatim(f"{operation}({','.join(_numbers_of(node))})")


def _numbers_of(node: tf.data.Dataset) -> Iterator[str]:
    """Yields an operation's whole-number arguments, and what a filter compares with."""
    operation = lineage.operation(node)
    if has(node, Property.HAS_NUMBERS):
        yield from (str(tensor.numpy().tolist()) for tensor in lineage.tensors(node))
    elif operation == "Interleave":
        yield from (str(lineage.argument(node, name)) for name in ("cycle_length", "block_length"))
    elif operation == "Filter":
        (function,) = lineage.functions(node)
        nodes = graphs.all_nodes(function.graph.as_graph_def())
        constants = (graphs.constant(inner) for inner in nodes if inner.op == "Const")
        numbers = (value for value in constants if value.size == 1 and value.dtype != object)
        yield from sorted({str(value.item()) for value in numbers})


def _of_elements(node: tf.data.Dataset) -> str:
    """Hashes the first elements, less their strings, which often name files that may move."""
    flat = (tf.nest.flatten(each, expand_composites=True) for each in node.take(_PROBED_ELEMENTS))
    kept = ([t for t in tensors if t is not None and t.dtype != tf.string] for tensors in flat)
    return short_digest(*map(checksum, kept))
