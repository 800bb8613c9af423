"""Make a function's `tf.random` draws follow a key, by swapping operations in its graph.

TensorFlow's stateful operations draw in the order in which threads arrive, and under a global
seed they start again with each iterator, so that every epoch gets the same augmentation.
"""

import itertools
import uuid
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from crossfeed.loaders.tfdata.analysis import graphs
from crossfeed.loaders.tfdata.analysis.operations import Property, draws_from_state, has
from crossfeed.loaders.tfdata.epoch_variable import plain_function
from crossfeed.loaders.tfdata.stateless_random import fold_in

# Each one's stateless twin, and the place of the key among the twin's inputs.
_TWINS = {
    "Multinomial": ("StatelessMultinomial", 2),
    "RandomStandardNormal": ("StatelessRandomNormal", 1),
    "RandomUniform": ("StatelessRandomUniform", 1),
    "RandomUniformInt": ("StatelessRandomUniformInt", 1),
    "SampleDistortedBoundingBoxV2": ("StatelessSampleDistortedBoundingBox", 3),
    "TruncatedNormal": ("StatelessTruncatedNormal", 1),
}
# How many inputs of each come before the arguments of its functions.
_CALLS = {"Case": 1, "If": 1, "StatefulPartitionedCall": 0}
_INT64 = tf.int64.as_datatype_enum


Rewrite = Callable[[Any, list[tf.Tensor], list[tf.Tensor]], object]
"""Changes a `GraphDef` in place, given its inputs and outputs."""


def trace(function: Callable[[Any], Any], value: Any) -> Any:
    """Returns `function` as a concrete function of the tensors in `value`."""

    @plain_function
    def of_leaves(*tensors: tf.Tensor) -> Any:
        return function(tf.nest.pack_sequence_as(value, tensors, expand_composites=True))

    leaves = tf.nest.flatten(value, expand_composites=True)
    return tf.function(of_leaves).get_concrete_function(*map(tf.TensorSpec.from_tensor, leaves))


def call_stateless(
    function: Callable[[Any], Any],
    value: Any,
    key: tf.Tensor,
    name: str,
    rewrite: Rewrite | None = None,
) -> Any:
    """Traces `function(value)`, with `key` deciding each of its stateful draws."""
    leaves = tf.nest.flatten(value, expand_composites=True)
    traced = trace(function, value)
    graph = traced.graph.as_graph_def(add_shapes=True)
    if any(has(node.op, Property.WRITES_VARIABLE) for node in graphs.all_nodes(graph)):
        raise ValueError(
            f"{name} writes to a variable, so its results would depend on threads. If it holds "
            "random layers in a tf.function that has already run, pass the layers themselves."
        )
    if rewrite is None and not any(map(draws_from_state, graphs.all_nodes(graph))):
        return function(value)

    graph.library.CopyFrom(traced.graph.as_graph_def().library)  # As the runtime knows them.
    if rewrite:
        rewrite(graph, traced.inputs[: len(leaves)], traced.outputs)
    sources = [*leaves, *traced.captured_inputs]
    inputs = {inner.name: outer for inner, outer in zip(traced.inputs, sources, strict=True)}
    numbers = itertools.count()

    def new_key() -> str:
        number = next(numbers)
        slot = graph.node.add(name=f"crossfeed_key_{number}", op="Placeholder")
        slot.attr["dtype"].type = _INT64
        inputs[f"{slot.name}:0"] = fold_in(key, number) if number else key
        return str(slot.name)

    _give_keys(list(graph.node), graph.library, new_key, name)
    if graph.library.function:
        with tf.init_scope():  # Only an eager import makes the copies known to the runtime.
            tf.graph_util.import_graph_def(tf.compat.v1.GraphDef(library=graph.library))
    outputs = tf.graph_util.import_graph_def(
        graph,
        # Inside a conditional, this also brings in tensors from the graph around it.
        {slot: tf.identity(tensor) for slot, tensor in inputs.items()},
        [output.name for output in traced.outputs],
    )
    for output, original in zip(outputs, traced.outputs, strict=True):
        output.set_shape(original.shape)
    return tf.nest.pack_sequence_as(traced.structured_outputs, outputs, expand_composites=True)


def _give_keys(nodes: list[Any], library: Any, new_key: Callable[[], str], name: str) -> None:
    """Swap each draw among `nodes` and in what they call. `new_key` names a key in their scope."""
    functions = {function.signature.name: function for function in library.function}

    def draws(node: Any) -> bool:
        inner = (n for callee in graphs.callees(node) for n in functions[callee.name].node_def)
        return draws_from_state(node) or any(map(draws, inner))

    for node in filter(draws, nodes):
        if node.op in _TWINS:
            _swap(node, new_key())
        elif node.op in _CALLS:
            _pass_keys(node, functions, library, new_key, name)
        else:
            how = f"with {node.op}" if draws_from_state(node) else "inside a loop"
            raise ValueError(
                f"{name} draws {how}, so its results would depend on threads. Give it a "
                "parameter named seed, and pass that to tf.random.stateless_* operations."
            )


def _pass_keys(
    call: Any, functions: dict[str, Any], library: Any, new_key: Callable[[], str], name: str
) -> None:
    """Point a call or a conditional at copies of its functions that take keys as arguments."""
    copies = []
    for callee in graphs.callees(call):
        copy = library.function.add()
        copy.CopyFrom(functions[callee.name])
        copy.signature.name = callee.name = f"{callee.name}_{uuid.uuid4().hex}"
        copy.attr.pop("_input_shapes", None)
        copies.append(copy)

    def new_argument() -> str:
        types = call.attr["Tin"].list.type
        argument = f"crossfeed_key_{len(types)}"
        call.input.insert(_CALLS[call.op] + len(types), new_key())
        types.append(_INT64)
        for copy in copies:  # The branches of a conditional all take the same arguments.
            copy.signature.input_arg.add(name=argument, type=_INT64)
        return argument

    for copy in copies:
        _give_keys(list(copy.node_def), library, new_argument, name)


def _swap(node: Any, key_name: str) -> None:
    node.op, place = _TWINS[node.op]
    node.input.insert(place, key_name)
    del node.attr["seed"], node.attr["seed2"]
    node.attr["Tseed"].type = _INT64
    if "Tout" in node.attr:
        node.attr["dtype"].type = node.attr["Tout"].type
        del node.attr["Tout"]
