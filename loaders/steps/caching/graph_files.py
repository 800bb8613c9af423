"""Find what a pipeline's graph takes from outside it: files, and things that cannot be known."""

from collections.abc import Collection, Mapping
from typing import Any

import tensorflow as tf

from crossfeed.loaders.tfdata.analysis import graphs

Texts = frozenset[bytes] | None
"""Every string that a value could hold, or None if some are computed when the pipeline runs."""

_NO_TEXT: Texts = frozenset()
_TEXT_TYPES = tf.string.as_datatype_enum, tf.variant.as_datatype_enum

# Operations are listed without their version suffix. A reader's first input names its files.
_READERS = {
    "CSVDataset",
    "FixedLengthRecordDataset",
    "ReadFile",
    "TFRecordDataset",
    "TextLineDataset",
}
_PYTHON = {"EagerPyFunc", "GeneratorDataset", "PyFunc", "PyFuncStateless"}
_OUTSIDE = {
    "DataServiceDataset",
    "ImmutableConst",
    "InitializeTableFromTextFile",
    "IteratorGetNext",
    "LMDBDataset",
    "LoadDataset",
    "MatchingFiles",
    "MatchingFilesDataset",
    "Placeholder",
    "ReaderRead",
    "Restore",
    "SnapshotChunkDataset",
    "SnapshotDataset",
    "SnapshotDatasetReader",
    "SqlDataset",
    "Timestamp",
}
_KEEP_FIRST_INPUT = {
    *("EnsureShape", "ExpandDims", "Gather", "Identity", "Reshape", "Squeeze", "StridedSlice"),
    "Unpack",
    *(
        f"{name}Dataset"
        for name in (
            *("AssertCardinality", "Batch", "Cache", "Filter", "Options", "Prefetch", "Repeat"),
            *("Shard", "Shuffle", "Skip", "Take", "Unbatch"),
        )
    ),
}
_KEEP_ALL_INPUTS = {
    "Pack",
    *(f"{name}Dataset" for name in ("Concatenate", "Range", "Tensor", "TensorSlice", "Zip")),
}
_GIVE_FUNCTION_RESULTS = {
    *("Case", "If", "PartitionedCall", "StatefulPartitionedCall", "StatelessCase", "StatelessIf"),
    *(
        f"{name}Dataset"
        for name in ("FlatMap", "Interleave", "Map", "ParallelInterleave", "ParallelMap")
    ),
    "LegacyParallelInterleaveDataset",
}
# These call their functions with nothing but their own inputs. A loop also feeds back results.
_CALL_WITH_INPUTS = _GIVE_FUNCTION_RESULTS | {"FilterDataset"}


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
        kind = node.op[:-2] if node.op[-2:-1] == "V" and node.op[-1].isdigit() else node.op
        inputs = [values[graphs.source_of(name)] for name in node.input if name[0] != "^"]
        if kind == "Const":
            return self._constant(node)
        self._inspect(node, kind, inputs)
        given = _union(inputs) if kind in _CALL_WITH_INPUTS else None
        names = [callee.name for callee in graphs.callees(node)]
        names += [node.op] if node.op in self._graph.functions else []
        results = [self._called(name, given) for name in names]
        if kind in _KEEP_FIRST_INPUT:
            return inputs[0]
        if kind in _KEEP_ALL_INPUTS:
            return _union(inputs)
        return _union(results) if kind in _GIVE_FUNCTION_RESULTS else None

    def _constant(self, node: Any) -> Texts:
        dtype = tf.as_dtype(node.attr["dtype"].type)
        if dtype == tf.string:
            return frozenset(graphs.constant(node).flat)
        if dtype == tf.resource:
            self.unknown.append("uses a resource whose content cannot be read")
        return None if dtype == tf.variant else _NO_TEXT

    def _inspect(self, node: Any, kind: str, inputs: list[Texts]) -> None:
        self.has_variables |= kind == "VarHandleOp" or kind.startswith("Mutable")
        if kind in _READERS:
            if inputs[0] is None:
                self.unknown.append("computes the names of files that it reads")
            self.paths.update(inputs[0] or ())
        elif kind in _PYTHON:
            self.unknown.append("calls Python, through py_function, numpy_function or a generator")
        elif kind == "CacheDataset" and inputs[1] != frozenset([b""]):
            self.unknown.append("reads a file of Dataset.cache")
        elif kind in _OUTSIDE or not (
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
