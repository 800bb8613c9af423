"""Find what a pipeline's graph takes from outside it: files, and things that cannot be known."""

from collections.abc import Collection, Mapping
from typing import Any

import tensorflow as tf

from crossfeed.loaders.tfdata.analysis import graphs
from crossfeed.loaders.tfdata.analysis.operations import Property, has, unversioned

Texts = frozenset[bytes] | None
"""Every string that a value could hold, or None if some are computed when the pipeline runs."""

_NO_TEXT: Texts = frozenset()
_TEXT_TYPES = tf.string.as_datatype_enum, tf.variant.as_datatype_enum


class Outside:
    """Follows strings from constants to the operations that open files.

    Where it cannot follow, it adds a reason to `unknown`. It may list too many paths, never too
    few. The nodes named in `covered`, and all before them, are left out.
    """

    def __init__(self, graph: graphs.Graph, covered: Collection[str]) -> None:
        self.paths: set[bytes] = set()
        self.unknown: list[str] = []
        self.has_variables = False
        """Whether the graph holds the present value of a variable or a table."""
        self._graph = graph
        graph.body.evaluate(dict.fromkeys(covered), self._texts)

    def _texts(self, node: Any, values: Mapping[str, Texts]) -> Texts:
        kind = unversioned(node.op)
        inputs = [values[graphs.source_of(name)] for name in node.input if name[0] != "^"]
        if kind == "Const":
            return self._constant(node)
        self._inspect(node, kind, inputs)
        given = _union(inputs) if has(kind, Property.CALLS_WITH_INPUTS) else None
        names = [callee.name for callee in graphs.callees(node)]
        names += [node.op] if node.op in self._graph.functions else []
        results = [self._called(name, given) for name in names]
        if has(kind, Property.KEEPS_FIRST_TEXT):
            return inputs[0]
        if has(kind, Property.KEEPS_ALL_TEXT):
            return _union(inputs)
        return _union(results) if has(kind, Property.RETURNS_RESULTS) else None

    def _constant(self, node: Any) -> Texts:
        dtype = tf.as_dtype(node.attr["dtype"].type)
        if dtype == tf.string:
            return frozenset(graphs.constant(node).flat)
        if dtype == tf.resource:
            self.unknown.append("uses a resource whose content cannot be read")
        return None if dtype == tf.variant else _NO_TEXT

    def _inspect(self, node: Any, kind: str, inputs: list[Texts]) -> None:
        self.has_variables |= kind == "VarHandleOp" or kind.startswith("Mutable")
        if has(kind, Property.READS_FILES):
            if inputs[0] is None:
                self.unknown.append("computes the names of files that it reads")
            self.paths.update(inputs[0] or ())
        elif has(kind, Property.CALLS_PYTHON):
            self.unknown.append("calls Python, through py_function, numpy_function or a generator")
        elif kind == "CacheDataset" and inputs[1] != frozenset([b""]):
            self.unknown.append("reads a file of Dataset.cache")
        elif has(kind, Property.READS_OUTSIDE) or not (
            hasattr(tf.raw_ops, node.op) or node.op in self._graph.functions
        ):
            self.unknown.append(f"uses {node.op}, whose results its graph does not decide")

    def _called(self, name: str, given: Texts) -> Texts:
        body = self._graph.functions[name]
        values = body.evaluate(dict.fromkeys(body.arguments, given), self._texts)
        typed = zip(body.results, body.result_types, strict=True)
        return _union([values[graphs.source_of(r)] for r, dtype in typed if dtype in _TEXT_TYPES])


def _union(parts: list[Texts]) -> Texts:
    known = [part for part in parts if part is not None]
    return frozenset().union(*known) if len(known) == len(parts) else None
