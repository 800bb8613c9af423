"""Sum up all that decides a dataset's elements: its operations, constants and files."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping
from importlib import metadata
from typing import Any

import numpy as np
import tensorflow as tf

from crossfeed.loaders.core.fingerprint import Unknown, digest
from crossfeed.loaders.files.base import Identity, wait_until_changes_would_show
from crossfeed.loaders.files.inodes import lasting_states
from crossfeed.loaders.files.local import LocalFile, OpenFiles
from crossfeed.loaders.steps import base
from crossfeed.loaders.steps.caching.graph_files import Outside
from crossfeed.loaders.tfdata import annotations, lineage
from crossfeed.loaders.tfdata.analysis import graphs
from crossfeed.loaders.tfdata.analysis.operations import Property, has
from crossfeed.loaders.tfdata.epoch_variable import EpochVariable

# A graph is a protocol buffer, which cannot reach 2 GiB.
_MAX_CONSTANT_BYTES = 2**30


class PipelineIdentity:
    """Computes a `digest` that is the same in any process, for as long as the elements would be."""

    def __init__(self, ds: tf.data.Dataset) -> None:
        self.unknown: list[str] = []
        """Each completes "The pipeline ...", and names something that the digest misses."""
        self._files: list[tuple[str, Callable[[], Identity | None], Identity | None]] = []
        self._ds, self._has_variables, self._open_files = ds, False, OpenFiles()
        # An upgrade may change what an operation or a loader computes.
        versions = tf.__version__, _own_version()
        pipeline = self._of_dataset(ds)
        identities = [identity for _, _, identity in self._files if identity]
        wait_until_changes_would_show(identities)
        self.digest = digest(*versions, pipeline, *map(repr, lasting_states(identities)))

    @property
    def file_names(self) -> list[str]:
        return list(dict.fromkeys(name for name, _, identity in self._files if identity))

    def files_are_unchanged(self) -> bool:
        try:
            return all(identify() == identity for _, identify, identity in self._files)
        except OSError:
            return False

    def variables_are_unchanged(self) -> bool:
        return not self._has_variables or PipelineIdentity(self._ds).digest == self.digest

    def _of_dataset(self, ds: tf.data.Dataset) -> str:
        spec = repr(ds.element_spec)
        if plan := lineage.plan_of(ds):
            files = [self._of_file(file.name, file.identity) for file in plan.fingerprint.files]
            return digest(spec, self._of_value((plan.order, plan.fingerprint.calls)), *files)
        if step := lineage.annotation(ds, annotations.StepIdentity):
            earlier = "" if step.source is None else self._of_dataset(step.source)
            return digest(spec, self._of_value(step.describe()), earlier)
        if variable := lineage.annotation(ds, EpochVariable):
            return digest("root", repr(variable.given))
        if _constant_bytes(ds) > _MAX_CONSTANT_BYTES:
            return self._of_outline(ds, "holds more than 1 GiB of arrays")
        if (definition := graphs.dataset_graph(ds)) is None:
            return self._of_outline(ds, "comes from a generator, or from something else unsaved")
        return digest(spec, self._of_graph(ds, graphs.Graph(definition)))

    def _of_graph(self, ds: tf.data.Dataset, graph: graphs.Graph) -> str:
        # A part that describes itself is found in the graph by the digest of its own graph.
        digests, known = graph.node_digests({}), {}
        for part in _described_parts(ds):
            own = graphs.Graph(graphs.dataset_graph(part))
            wanted = own.node_digests({})[graphs.source_of(own.body.results[0])]
            description = self._of_dataset(part)
            for name in (name for name, found in digests.items() if found == wanted):
                known[name] = description
        outside = Outside(graph, known)
        self.unknown += outside.unknown
        self._has_variables |= outside.has_variables
        paths = map(os.fsdecode, sorted(outside.paths))
        return digest(graph.result_digest(known), *map(self._of_path, paths))

    def _of_outline(self, ds: tf.data.Dataset, reason: str) -> str:
        """Hashes what shows without the graph: all but the source's data, variables and tables."""
        self.unknown.append(reason)
        parts = [lineage.operation(ds), repr(ds.element_spec), str(int(ds.cardinality()))]
        parts += [self._of_value(tensor.numpy()) for tensor in lineage.tensors(ds)]
        for function in lineage.functions(ds):
            definition = function.graph.as_graph_def()
            definition.library.function.append(function.function_def)
            parts.append(
                graphs.Graph(definition).function_digest(function.function_def.signature.name)
            )
        return digest(*parts, *map(self._of_dataset, lineage.all_inputs(ds)))

    def _of_path(self, path: str) -> str:
        if "://" in path:
            return self._of_file(path, lambda: _remote_identity(path))
        file = LocalFile(os.path.abspath(path), self._open_files)
        return self._of_file(file.name, lambda: _local_identity(file))

    def _of_file(self, name: str, identify: Callable[[], Identity | None]) -> str:
        identity = identify()
        self._files.append((name, identify, identity))
        return digest(name, "present" if identity else "absent")

    def _of_value(self, value: Any) -> str:
        parts: list[Any]
        if isinstance(value, Unknown):
            self.unknown.append(value.reason)
            return "unknown"
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return digest(str(value.dtype), str(value.shape), value.tobytes())
        if isinstance(value, np.ndarray):
            parts = [value.tolist()]
        elif isinstance(value, Mapping):
            parts = sorted(map(self._of_value, value.items()))
        elif isinstance(value, set | frozenset):
            parts = sorted(map(self._of_value, value))
        elif isinstance(value, list | tuple):
            parts = list(value)
        elif isinstance(value, slice):
            parts = [value.start, value.stop, value.step]
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            parts = [getattr(value, field.name) for field in dataclasses.fields(value)]
        elif isinstance(value, _PRINTED_IN_FULL):
            return repr(value)
        else:
            return self._of_value(Unknown(f"depends on a {type(value).__name__}"))
        return digest(type(value).__name__, *map(self._of_value, parts))


_PRINTED_IN_FULL = (
    *(bytes, complex, float, int, range, str, type, type(None), type(...)),
    *(np.dtype, tf.DType, tf.TensorShape, tf.TypeSpec),
)


def _described_parts(ds: tf.data.Dataset) -> Iterator[tf.data.Dataset]:
    for earlier in lineage.all_inputs(ds):
        kinds = annotations.Planned, annotations.StepIdentity, EpochVariable
        if any(lineage.annotation(earlier, kind) for kind in kinds):
            yield earlier
        else:
            yield from _described_parts(earlier)


def _constant_bytes(ds: tf.data.Dataset) -> int:
    if not has(ds, Property.HOLDS_ARRAYS):
        return sum(map(_constant_bytes, lineage.all_inputs(ds)))
    leaves = tf.nest.flatten(ds.element_spec)
    return int(ds.cardinality()) * sum(base.element_bytes(leaf) or 0 for leaf in leaves)


def _local_identity(file: LocalFile) -> Identity | None:
    """Returns a file's identity, or None if its name is no file's (such as a label)."""
    try:
        return file.identity()
    except (OSError, ValueError):
        return None


def _remote_identity(url: str) -> Identity | None:
    try:
        status = tf.io.gfile.stat(url)
    except (OSError, ValueError, tf.errors.NotFoundError, tf.errors.UnimplementedError):
        return None
    return Identity(status.length, "", status.mtime_nsec)


def _own_version() -> str:
    try:
        return metadata.version("crossfeed")
    except metadata.PackageNotFoundError:
        return ""
