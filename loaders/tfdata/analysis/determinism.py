"""Finds what keeps a second run of a pipeline from giving the same elements as the first."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from crossfeed.loaders.tfdata import annotations, lineage
from crossfeed.loaders.tfdata.analysis import graphs, history
from crossfeed.loaders.tfdata.analysis.operations import Property, draws_from_state, has
from crossfeed.loaders.tfdata.epoch_variable import EpochVariable, own_variables

_OWN_SHUFFLE = "Pass shuffle=True to the loader, or use steps.prepare"


def reasons(dataset: tf.data.Dataset) -> list[str]:
    """Lists why no run repeats another. Each reason completes "The pipeline ..."."""
    found = [reason for node in users_nodes(dataset) for reason in _own_reasons(node)]
    if dataset.options().deterministic is False:
        found.append("has the option deterministic=False")
    return list(dict.fromkeys(found))


def is_opaque(dataset: tf.data.Dataset) -> bool:
    """Says whether elements depend on foreign data or on Python, which only reading can check."""
    return any(
        not (lineage.all_inputs(node) or lineage.plan_of(node))
        or (
            _is_users(node) and any(has(n.op, Property.USERS_PYTHON) for n in _function_nodes(node))
        )
        for node in users_nodes(dataset)
    )


def is_stateless(node: tf.data.Dataset) -> bool:
    """Says whether the last operation treats an element the same, whatever came before it."""
    found = _function_nodes(node)
    if lineage.annotation(node, annotations.RandomStep):
        return not any(has(n.op, Property.USERS_PYTHON) for n in found)
    return not any(
        has(n.op, Property.USERS_PYTHON | Property.KEEPS_STATE) or draws_from_state(n)
        for n in found
    )


def users_nodes(dataset: tf.data.Dataset) -> Iterator[tf.data.Dataset]:
    """Yields the stages that the user chained, last first, without this package's inner ones."""
    hidden = annotations.StatedLength, annotations.ByPosition
    for node in lineage.ancestors(dataset, users_inputs):
        if not any(lineage.annotation(node, kind) for kind in hidden):
            yield node


def users_inputs(node: tf.data.Dataset) -> list[tf.data.Dataset]:
    """Lists a stage's inputs, last first, passing over this package's inner stages."""
    if inner := (
        lineage.annotation(node, annotations.StatedLength)
        or lineage.annotation(node, annotations.EqualBatches)
        or lineage.annotation(node, annotations.FullBatches)
        or lineage.annotation(node, annotations.Captured)
    ):
        return [inner.source]
    return [] if lineage.annotation(node, annotations.ByPosition) else lineage.inputs(node)[::-1]


def _is_users(node: tf.data.Dataset) -> bool:
    kinds = annotations.Planned, annotations.Captured, annotations.EqualBatches, EpochVariable
    return not any(lineage.annotation(node, kind) for kind in kinds)


def _own_reasons(node: tf.data.Dataset) -> Iterator[str]:
    if unrepeatable := lineage.annotation(node, annotations.Unrepeatable):
        yield unrepeatable.reason
        return
    operation = lineage.operation(node)
    if lineage.annotation(node, annotations.Frozen):
        cached = _unfrozen_variables(lineage.all_inputs(node)[-1])
        if any(variable.given is None for variable in cached):
            yield "caches an order or draws that have no seed. Give them one"
    elif operation == "Cache" and any(_unfrozen_variables(node)):
        yield "caches the order or the draws of whichever epoch came first. Use steps.cache"
    if not _is_users(node) or lineage.annotation(node, annotations.RandomStep) is not None:
        return
    if lineage.reshuffles(node):
        yield f"has a tf.data shuffle, which keeps its own count of epochs. {_OWN_SHUFFLE}"
    if lineage.redraws(node):
        yield "samples at random without a seed, or anew for each iterator"
    if lineage.races(node):
        yield "has a map or batch with deterministic=False"
    inner = _function_nodes(node)
    if has(node, Property.FLATTENS) and not _is_generator(inner):
        if history.graph_reorders(node):
            yield f"shuffles or races in a flat_map or interleave, or before one. {_OWN_SHUFFLE}"
        if _captures_a_variable(node):
            yield "reads a loader inside a flat_map or interleave, where no epoch reaches it"
    if any(draws_from_state(n) and "Dataset" not in n.op for n in inner):
        yield "draws from TensorFlow's own generator. Draw in steps.augment"
    elif any(has(n.op, Property.KEEPS_STATE) for n in inner):
        yield "keeps state in a variable, as random Keras layers do. Put those in steps.augment"


def _unfrozen_variables(dataset: tf.data.Dataset) -> list[EpochVariable]:
    nodes = lineage.ancestors(dataset, history.unfrozen_inputs)
    return [variable for node in nodes for variable in own_variables(node) if variable.random]


def _is_generator(nodes: list[Any]) -> bool:
    return any(node.op == "GeneratorDataset" for node in nodes)


def _captures_a_variable(node: tf.data.Dataset) -> bool:
    captured = (t for function in lineage.functions(node) for t in function.captured_inputs)
    for variant in (tensor for tensor in captured if tensor.dtype == tf.variant):
        graph = graphs.dataset_graph(tf.data.experimental.from_variant(variant, node.element_spec))
        if graph and any(inner.op == "ResourceCountUpTo" for inner in graphs.all_nodes(graph)):
            return True
    return False


def _function_nodes(node: tf.data.Dataset) -> list[Any]:
    definitions = (function.graph.as_graph_def() for function in lineage.functions(node))
    return [inner for definition in definitions for inner in graphs.all_nodes(definition)]
