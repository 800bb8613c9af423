"""Read TensorFlow graphs: what a pipeline computes, whatever its operations are named."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from crossfeed.loaders.core.fingerprint import digest
from crossfeed.loaders.tfdata.analysis.operations import Property, has

T = TypeVar("T")

# These attributes differ between runs or processes, and change no value.
_INCIDENTAL = {"config_proto", "container", "metadata", "shared_name", "token"}
_IGNORE_EXTERNAL_STATE = 1


def dataset_graph(ds: tf.data.Dataset) -> Any:
    """Returns the `GraphDef` with the values of constants, variables and tables, or None."""
    try:
        serialized = tf.raw_ops.DatasetToGraphV2(
            input_dataset=tf.data.experimental.to_variant(ds),
            external_state_policy=_IGNORE_EXTERNAL_STATE,
            strip_device_assignment=True,
        ).numpy()
    except tf.errors.OpError:
        return None
    if not serialized:
        return None
    graph = tf.compat.v1.GraphDef.FromString(serialized)
    for node in graph.node:
        if has(node.op, Property.HOLDS_RESOURCE):
            del node.input[-1]
    return graph


def all_nodes(graph: Any) -> Iterator[Any]:
    return itertools.chain(graph.node, *(part.node_def for part in graph.library.function))


def callees(node: Any) -> list[Any]:
    """Lists the node's attributes that name a function."""
    attributes = [node.attr[name] for name in sorted(node.attr)]
    return [
        callee for value in attributes for callee in (value.func, *value.list.func) if callee.name
    ]


def constant(node: Any) -> Any:
    tensor = node.attr["value"].tensor  # `tf.make_ndarray` fails on strings written by C++.
    value = tf.io.parse_tensor(tensor.SerializeToString(), tensor.dtype).numpy()
    return np.asarray(value, object if isinstance(value, bytes) else None)


def source_of(reference: str) -> str:
    """Names the node behind an input such as "^name", "name:1" or "name:output:0"."""
    return reference.lstrip("^").partition(":")[0]


class Body:
    """Holds the nodes of a graph or of one function, and what it returns."""

    def __init__(self, definition: Any) -> None:
        if hasattr(definition, "signature"):
            signature = definition.signature
            self.nodes = {node.name: node for node in definition.node_def}
            self.arguments = [argument.name for argument in signature.input_arg]
            self.results = [definition.ret[result.name] for result in signature.output_arg]
            self.result_types = [result.type for result in signature.output_arg]
            self.effects = list(definition.control_ret.values())
        else:
            self.nodes = {node.name: node for node in definition.node}
            self.arguments, self.result_types, self.effects = [], [], []
            self.results = [node.input[0] for node in definition.node if node.op == "_Retval"]

    def evaluate(self, known: Mapping[str, T], value_of: Callable[[Any, Any], T]) -> dict[str, T]:
        """Calls `value_of(node, values)` for each node that is needed, inputs first.

        The search stops at the names in `known`. It keeps its own stack, as graphs are deep.
        """
        values = dict(known)
        pending = [source_of(reference) for reference in (*self.results, *self.effects)]
        while pending:
            name = pending.pop()
            if name in values:
                continue
            node = self.nodes[name]
            if missing := [s for s in map(source_of, node.input) if s not in values]:
                pending += [name, *missing]
            else:
                values[name] = value_of(node, values)
        return values


class Graph:
    """Computes digests that depend on operations, attributes and wiring, and not on names."""

    def __init__(self, definition: Any) -> None:
        self.body = Body(definition)
        self.functions = {part.signature.name: Body(part) for part in definition.library.function}
        self._function_digests: dict[str, str] = {}

    def node_digests(self, known: Mapping[str, str]) -> dict[str, str]:
        return self._digests(self.body, known)

    def result_digest(self, known: Mapping[str, str]) -> str:
        """Hashes the results. `known` gives some nodes' digests, which hides all before them."""
        return digest(*_of_inputs(self.body.results, self.node_digests(known)))

    def function_digest(self, name: str) -> str:
        if name not in self._function_digests:
            body = self.functions[name]
            values = self._digests(body, {a: str(place) for place, a in enumerate(body.arguments)})
            effects = [f"^{effect}" for effect in body.effects]
            self._function_digests[name] = digest(*_of_inputs(body.results + effects, values))
        return self._function_digests[name]

    def _digests(self, body: Body, known: Mapping[str, str]) -> dict[str, str]:
        return body.evaluate(known, lambda node, values: self._node_digest(body, node, values))

    def _node_digest(self, body: Body, node: Any, values: Mapping[str, str]) -> str:
        inputs = list(node.input)
        parts: list[str | bytes] = [
            self.function_digest(node.op) if node.op in self.functions else node.op,
            *(self.function_digest(callee.name) for callee in callees(node)),
        ]
        if node.op == "Assert":  # Its message quotes the names of tensors.
            return digest(*parts, *_of_inputs(inputs[:1], values))
        if node.op == "LookupTableImportV2":  # A table lists its pairs in any order.
            columns = [body.nodes.get(source_of(reference)) for reference in inputs[1:3]]
            if all(column is not None and column.op == "Const" for column in columns):
                keys, entries = map(constant, columns)
                order = np.argsort(keys)
                parts.append(repr([keys[order].tolist(), entries[order].tolist()]))
                del inputs[1:3]
        for name in sorted(node.attr):
            value = node.attr[name]
            if not (name[0] == "_" or name in _INCIDENTAL or value.func.name or value.list.func):
                parts += [name, value.SerializeToString(deterministic=True)]
        return digest(*parts, *_of_inputs(inputs, values))


def _of_inputs(references: Iterable[str], values: Mapping[str, str]) -> list[str]:
    """Lists the digests of data inputs in order, with ports, and then of control inputs, sorted."""
    data, control = [], []
    for reference in references:
        value = values[source_of(reference)]
        if reference.startswith("^"):
            control.append(f"^{value}")
        else:
            data.append(f"{value}:{reference.partition(':')[2]}")
    return data + sorted(control)
