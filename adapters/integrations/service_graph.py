"""Rewrite a pipeline so that each worker of tf.data service can run it on a share of the data.

The dispatcher divides every dataset that has no input among the workers, and none that a function
makes or captures. So the source becomes a list of parts, each epoch variable gives every worker a
key of its own, and whatever needs the whole data is refused.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from crossfeed.adapters.integrations import service_limits as limits
from crossfeed.loaders.tfdata import annotations, lineage
from crossfeed.loaders.tfdata.analysis import graphs
from crossfeed.loaders.tfdata.analysis.operations import Property, has
from crossfeed.loaders.tfdata.epoch_variable import (
    FRESH_START,
    EpochVariable,
    key_of_pass,
    plain_function,
)
from crossfeed.loaders.tfdata.stateless_random import Stream, fold_in

Watch = Callable[[tf.data.Dataset], tf.data.Dataset]

_SOURCE = "crossfeed_source"


def one_for_each_worker() -> tf.data.Dataset:
    """Returns a dataset from which each worker gets one number that no other worker gets."""
    return tf.data.Dataset.range(2**62).take(1)


class WorkerPipeline:
    """Holds a pipeline's graph, with placeholders for all that differs between passes."""

    def __init__(self, dataset: tf.data.Dataset) -> None:
        limits.check_annotations(dataset)
        self._spec = dataset.element_spec
        self._graph = graphs.dataset_graph(dataset)
        if self._graph is None:
            limits.refuse("has a part that TensorFlow cannot serialize. Leave out service")
        self._nodes = {node.name: node for node in self._graph.node}
        self._library = {part.signature.name: part for part in self._graph.library.function}
        self._slots: dict[str, Callable[[tf.Tensor], Any]] = {}
        (result,) = graphs.Body(self._graph).results
        self._result = self._rewritten(dataset, result)
        self._prune()

    @property
    def seed(self) -> int | None:
        return self._source.seed

    def of_pass(self, key: tf.Tensor, watch: Watch) -> tuple[tf.data.Dataset, tf.Tensor]:
        """Traces the dataset that a worker runs, and the count of all parts that `watch` sees."""
        parts = self._source.parts(key)
        source = self._source.read(watch(parts), key)
        values = {name: value_of(key) for name, value_of in self._slots.items()}
        inputs = {
            f"{name}:0": tf.identity(
                tf.data.experimental.to_variant(v) if isinstance(v, tf.data.Dataset) else v
            )
            for name, v in {**values, _SOURCE: source}.items()
        }
        (variant,) = tf.graph_util.import_graph_def(self._graph, inputs, [f"{self._result}:0"])
        return tf.data.experimental.from_variant(variant, self._spec), parts.cardinality()

    def _rewritten(self, ds: tf.data.Dataset, name: str, trusted: Any = None) -> str:
        """Rewrites node `name` of `ds`, and names the result. All stages after `trusted` fit."""
        trusted = None if ds is trusted else trusted
        node, inputs = self._nodes[name], lineage.inputs(ds)
        operation = _operation(node)
        planned = lineage.annotation(ds, annotations.Planned)
        if planned and isinstance(planned.division, annotations.Divisible):
            return self._as_source(planned.division)
        if (variable := lineage.annotation(ds, EpochVariable)) and _SOURCE in self._nodes:
            own_key = functools.partial(_own_key, variable.value, ds.element_spec)
            return self._slot(tf.variant, own_key)
        # A stated length is dropped, since a worker's share is shorter.
        if stated := lineage.annotation(ds, annotations.StatedLength):
            while ds is not stated.source:
                ds, name = self._before(ds, name)
            return self._rewritten(ds, name, trusted)
        if inputs and (operation == "AssertCardinality" or _is_alias(ds)):
            return self._rewritten(*self._before(ds, name), trusted)
        if shuffling := lineage.annotation(ds, annotations.Shuffling):
            # The variable comes first, and then the input that the step's function has captured.
            (name,) = (n for n in node.input[1:] if "Dataset" in self._nodes[n].op)
            size = self._slot(tf.int64, lambda _: tf.constant(shuffling.buffer_size, tf.int64))
            return self._as_shuffle(node, self._rewritten(lineage.all_inputs(ds)[-1], name), size)
        if operation == "Shuffle":
            return self._as_shuffle(node, self._rewritten(inputs[0], node.input[0]), node.input[1])
        if has(node.op, Property.DIVISIBLE):
            division = annotations.Divisible(None, lambda _: ds, lambda parts, _: parts)
            return self._as_source(division)

        if regrouped := lineage.annotation(ds, annotations.Regrouped):
            trusted = regrouped.source
        has_keys = operation == "Zip" and len(inputs) > 1 and all(map(_is_keys, inputs[1:]))
        limits.check_for_python(self._called_by(node))
        limits.check_for_state(self._called_by(node))
        if not (has(node.op, Property.FITS_A_SHARE) or has_keys or trusted is not None):
            limits.refuse_operation(operation)
        node.input[0] = self._rewritten(inputs[0], node.input[0], trusted)
        for place, side in enumerate(inputs[1:], 1):
            if has_keys:
                node.input[place] = self._rewritten(side, node.input[place])
            else:
                node.input[place] = self._slot(tf.variant, functools.partial(_undivided, side))
        if has(node.op, Property.FITS_A_SHARE):
            self._keep_live(node, ds)
        return name

    def _before(self, ds: tf.data.Dataset, name: str) -> tuple[tf.data.Dataset, str]:
        return lineage.inputs(ds)[0], name if _is_alias(ds) else self._nodes[name].input[0]

    def _slot(self, dtype: tf.DType, value_of: Callable[[tf.Tensor], Any]) -> str:
        name = f"crossfeed_slot_{len(self._slots)}"
        self._slots[name] = value_of
        return self._placeholder(name, dtype)

    def _placeholder(self, name: str, dtype: tf.DType) -> str:
        self._nodes[name] = self._graph.node.add(name=name, op="Placeholder")
        self._nodes[name].attr["dtype"].type = dtype.as_datatype_enum
        return name

    def _as_source(self, source: annotations.Divisible) -> str:
        self._source = source
        key = EpochVariable(0).dataset().get_single_element()
        trial = graphs.dataset_graph(source.read(source.parts(key), key))
        limits.check_for_python(graphs.all_nodes(trial))
        return self._placeholder(_SOURCE, tf.variant)

    def _as_shuffle(self, node: Any, source: str, size: str) -> str:
        """Makes the node a shuffle with new seeds per pass. A copied generator would restart."""
        stream = Stream.SHUFFLE, len(self._slots)
        seeds = [
            self._slot(tf.int64, lambda key, half=half: key_of_pass(key, stream)[half])  # type: ignore[misc]
            for half in range(2)
        ]
        node.op, node.input[:] = "ShuffleDataset", [source, size, *seeds]
        for name in set(node.attr) - {"output_shapes", "output_types"}:
            del node.attr[name]
        return str(node.name)

    def _keep_live(self, node: Any, ds: tf.data.Dataset) -> None:
        """Send variables and tables as they are at the start of each pass."""
        captured = [t for function in lineage.functions(ds) for t in function.captured_inputs]
        for place, tensor in enumerate(captured, 1):
            if tensor.dtype == tf.resource:
                node.input[place] = self._slot(tf.resource, lambda _, held=tensor: held)  # type: ignore[misc]

    def _called_by(self, node: Any) -> Iterator[Any]:
        for name in _names_called(node):
            for inner in self._library[name].node_def if name in self._library else ():
                yield inner
                yield from self._called_by(inner)

    def _prune(self) -> None:
        """Drops the nodes and functions that the rewritten graph no longer uses."""
        body = graphs.Body(self._graph)
        body.results = [self._result]
        needed = body.evaluate({}, lambda *_: None)
        kept = [node for node in self._graph.node if node.name in needed]
        self._graph = tf.compat.v1.GraphDef(node=kept, versions=self._graph.versions)
        callers = [*kept, *(inner for node in kept for inner in self._called_by(node))]
        called = {name for node in callers for name in _names_called(node)}
        self._graph.library.function.extend(f for n, f in self._library.items() if n in called)
        self._nodes, self._library = {}, {}


def _operation(node: Any) -> str:
    return str(node.op).removeprefix("Parallel").partition("Dataset")[0]


def _names_called(node: Any) -> list[str]:
    return [node.op, *(callee.name for callee in graphs.callees(node))]


def _is_alias(ds: tf.data.Dataset) -> bool:
    """Says whether the dataset only gives its input another class or structure."""
    variant = tf.data.experimental.to_variant
    return variant(ds) is variant(lineage.inputs(ds)[0])


def _is_keys(ds: tf.data.Dataset) -> bool:
    if lineage.annotation(ds, annotations.Captured):
        return False
    inputs = lineage.inputs(ds)
    return bool(lineage.annotation(ds, EpochVariable)) or (len(inputs) == 1 and _is_keys(inputs[0]))


def _own_key(seed: int, spec: tf.TensorSpec, key: tf.Tensor) -> tf.data.Dataset:
    """Stands in for an epoch variable: yields the pass's key, with this worker's own seed."""

    @plain_function
    def own(worker: tf.Tensor) -> tf.Tensor:
        folded = fold_in(fold_in(tf.constant([seed, 0], tf.int64), worker), 0)
        whole = tf.concat([folded[:1], key[1:], tf.constant(FRESH_START, tf.int64)], 0)
        return whole[: spec.shape[0]]

    return one_for_each_worker().map(own)


def _undivided(ds: tf.data.Dataset, _: tf.Tensor) -> tf.data.Dataset:
    return one_for_each_worker().flat_map(plain_function(lambda _: ds))
