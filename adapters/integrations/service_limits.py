"""Refuse what tf.data service's workers cannot run, or would get wrong on a share of the data."""

import re
from collections.abc import Iterable
from typing import Any, NoReturn

import tensorflow as tf

from crossfeed.loaders.tfdata import annotations, lineage
from crossfeed.loaders.tfdata.analysis.operations import Property, draws_from_state, has

_AFTERWARDS = "Chain it on the Loader instead, where it runs in this process"
_IN_SEQUENCE = (
    "needs its elements in sequence, and each worker has only some. Write the results as records, "
    "or leave out service"
)
_REASONS = {
    "Cache": f"has a cache, which workers would drop after each pass. {_AFTERWARDS}",
    "Concatenate": "concatenates datasets. Give each its own Loader, and concatenate those",
    "DirectedInterleave": "samples from several datasets. Give each its own Loader, and mix those",
    "Repeat": f"has a repeat, and workers make one pass. {_AFTERWARDS}",
    "Scan": f"has a scan or steps.windows, which {_IN_SEQUENCE}",
    "Shard": "has a shard, and workers divide the data anew. Give num_shards to the load function",
    "Window": f"has a window or steps.windows, which {_IN_SEQUENCE}",
    "Zip": "has a zip or enumerate, whose sides workers would divide apart. Use one map instead",
}


def refuse(reason: str) -> NoReturn:
    raise ValueError(f"service cannot be used. The pipeline {reason}.")


def refuse_operation(operation: str) -> NoReturn:
    method = re.sub(r"\B([A-Z])", r"_\1", operation).lower()
    general = f"has a {method}, which each worker would apply to its own share. {_AFTERWARDS}"
    refuse(_REASONS.get(operation, general))


def check_annotations(dataset: tf.data.Dataset) -> None:
    """Refuses what annotations show to be unfit: the source first, as no other change helps it."""
    for node in reversed(list(lineage.ancestors(dataset))):
        planned = lineage.annotation(node, annotations.Planned)
        if planned and isinstance(planned.division, annotations.Indivisible):
            refuse(planned.division.reason)
        if lineage.annotation(node, annotations.Frozen):
            refuse_operation("Cache")
    if any(isinstance(s, tf.data.DatasetSpec) for s in tf.nest.flatten(dataset.element_spec)):
        refuse("yields nested datasets, which cannot be sent. Flatten them with flat_map")


def check_for_python(nodes: Iterable[Any]) -> None:
    if any(has(node.op, Property.CALLS_PYTHON) for node in nodes):
        refuse(
            "calls Python (numpy_function, py_function, a generator, or a model outside "
            "TensorFlow), which workers cannot run. If a map does so, chain it on the Loader "
            "instead; otherwise leave out service"
        )


def check_for_state(nodes: Iterable[Any]) -> None:
    """Refuses seeded draws and writes to variables. Each worker seeds other draws by itself."""
    for node in nodes:
        unseeded = "seed2" in node.attr and not (node.attr["seed"].i or node.attr["seed2"].i)
        if has(node.op, Property.WRITES_VARIABLE) or (draws_from_state(node) and not unseeded):
            refuse(
                "has a function that draws from a seed or writes to a variable, and each worker "
                "would start every pass from the same state. Draw in steps.augment"
            )
