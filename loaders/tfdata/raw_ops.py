"""`map`, `flat_map` and `scan` for this package's own functions, run as they are written.

TensorFlow places and optimises every function of a pipeline anew for each pass, which takes 5 to
50 ms apiece before the first element. It skips that for a function that is marked as having its
integers on the device. Each call is cheaper too.

A function gets its element whole, and is not converted by AutoGraph. It takes dense tensors or
datasets. It gives dense tensors, or for `flat_map_directly` any dataset.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from crossfeed.loaders.tfdata import lineage

_NOT_OPTIMISED = {"experimental_ints_on_device": True}


def is_dense(spec: Any) -> bool:
    return all(isinstance(leaf, tf.TensorSpec) for leaf in tf.nest.flatten(spec))


def map_directly(
    dataset: tf.data.Dataset,
    function: Callable[[Any], Any],
    parallel_calls: int | None = None,
    *,
    blocking: bool = False,
) -> tf.data.Dataset:
    """Maps in order. `blocking` calls get threads of their own, not those that run operations."""
    traced = _traced(function, dataset.element_spec)
    spec = _spec_of(traced.structured_outputs)
    arguments = _arguments(dataset, traced) | _types(spec)
    # Parallel calls that run inline fill TensorFlow's pool. They must not wait for it as well.
    needs_pool = parallel_calls is not None and _calls_functions(traced)
    arguments |= {"preserve_cardinality": True, "use_inter_op_parallelism": needs_pool}
    if parallel_calls is None:
        variant = tf.raw_ops.MapDataset(**arguments, force_synchronous=True)
    else:
        variant = tf.raw_ops.ParallelMapDatasetV2(
            **arguments,
            num_parallel_calls=parallel_calls,
            deterministic="true",
            use_unbounded_threadpool=blocking,
        )
    return lineage.RawCall(variant, spec, "Map", dataset, traced)


def flat_map_directly(
    dataset: tf.data.Dataset, function: Callable[[Any], tf.data.Dataset]
) -> tf.data.Dataset:
    specs, types = [], {}

    def variant_of(element: Any) -> tf.Tensor:
        made = function(element)
        specs.append(made.element_spec)
        types.update(raw_types(made))
        return tf.data.experimental.to_variant(made)

    traced = _traced(variant_of, dataset.element_spec)
    variant = tf.raw_ops.FlatMapDataset(**_arguments(dataset, traced), **types)
    return lineage.RawCall(variant, specs[0], "FlatMap", dataset, traced)


def scan_directly(
    dataset: tf.data.Dataset, state: Any, state_spec: Any, function: Callable[[Any, Any], Any]
) -> tf.data.Dataset:
    """Scans with `function(state, element)`, which returns a state of `state_spec` and a result."""
    traced = _traced(lambda pair: function(*pair), (state_spec, dataset.element_spec))
    spec = _spec_of(traced.structured_outputs[1])
    variant = tf.raw_ops.ScanDataset(
        **_arguments(dataset, traced),
        **_types(spec),
        initial_state=tf.nest.flatten(state),
        preserve_cardinality=True,
    )
    return lineage.RawCall(variant, spec, "Scan", dataset, traced)


def shuffle_directly(dataset: tf.data.Dataset, size: int, seed: Any, seed2: Any) -> tf.data.Dataset:
    """Shuffles in a buffer by these seeds alone. `Dataset.shuffle` would mix in the global seed."""
    variant = tf.raw_ops.ShuffleDataset(
        input_dataset=tf.data.experimental.to_variant(dataset),
        buffer_size=size,
        seed=seed,
        seed2=seed2,
        reshuffle_each_iteration=False,
        **raw_types(dataset),
    )
    return tf.data.experimental.from_variant(variant, dataset.element_spec)


def check(condition: tf.Tensor, *message: Any) -> Any:
    # `tf.debugging.Assert` adds a slow, stateful branch, behind which `ownership` must copy.
    return tf.raw_ops.Assert(condition=condition, data=list(message))


def raw_types(dataset: tf.data.Dataset) -> dict[str, Any]:
    """Returns the elements' types for a raw operation. Unless they are dense, it needs tracing."""
    if is_dense(dataset.element_spec):
        return _types(dataset.element_spec)
    model = tf.data.experimental.to_variant(dataset.take(0)).op
    return {name: model.get_attr(name) for name in ("output_types", "output_shapes")}


def _traced(function: Callable[[Any], Any], spec: Any) -> Any:
    def direct(*leaves: Any) -> Any:
        return function(tf.nest.pack_sequence_as(spec, leaves))

    def trace(attributes: dict[str, bool] | None) -> Any:
        marked = tf.function(direct, autograph=False, experimental_attributes=attributes)
        return marked.get_concrete_function(*tf.nest.flatten(spec))

    traced = trace(_NOT_OPTIMISED)
    # The mark changes how an int32 is returned, and tf.data's rewrites then fail on the function.
    return trace(None) if any(output.dtype == tf.int32 for output in traced.outputs) else traced


def _calls_functions(traced: Any) -> bool:
    """Says whether a traced function calls others, as `tf.cond` and `tf.while_loop` do."""
    operations = traced.graph.get_operations()
    return any("func" in attribute.type for op in operations for attribute in op.op_def.attr)


def _arguments(dataset: tf.data.Dataset, traced: Any) -> dict[str, Any]:
    source = tf.data.experimental.to_variant(dataset)
    return {"input_dataset": source, "other_arguments": traced.captured_inputs, "f": traced}


def _spec_of(tensors: Any) -> Any:
    return tf.nest.map_structure(lambda leaf: tf.TensorSpec(leaf.shape, leaf.dtype), tensors)


def _types(spec: Any) -> dict[str, Any]:
    leaves = tf.nest.flatten(spec)
    return {
        "output_types": [leaf.dtype for leaf in leaves],
        "output_shapes": [leaf.shape for leaf in leaves],
    }
