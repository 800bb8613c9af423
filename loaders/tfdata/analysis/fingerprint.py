"""A few short texts that tell whether two pipelines put the same samples at the same positions.

Saved states hold these texts, so a later release must produce them unchanged. That is why defaults,
paths, times, and the functions of a `map` are left out.
"""

import dataclasses
import posixpath
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.tfdata import annotations, lineage
from crossfeed.loaders.tfdata.analysis import graphs
from crossfeed.loaders.tfdata.analysis.determinism import users_nodes
from crossfeed.loaders.tfdata.analysis.operations import (
    Property,
    has,
)
from crossfeed.loaders.tfdata.epoch_variable import EpochVariable, find_epoch_variables

DIVISION = ("batch_size", "drop_remainder", "num_shards", "shard_index", "even", "last_batch")
"""The entries that say how the samples are handed out, and not which there are."""

_MAX_CHARACTERS = {"arguments": 200, "steps": 80}
_OTHERS_CHARACTERS = 32
_PROBED_FILES, _PROBES_PER_FILE, _PROBE_BYTES = 16, 8, 8192
_PROBED_ELEMENTS = 16


def describe(dataset: tf.data.Dataset) -> dict[str, str]:
    found: defaultdict[str, list[str]] = defaultdict(list)
    for node in reversed(list(users_nodes(dataset))):
        for name, value in _facts(node):
            found[name].append(_text(value))
    found["seed"] = [_text(root.given_seed) for root in random_variables(dataset)]
    return {
        name: _shortened(", ".join(texts), _MAX_CHARACTERS.get(name, _OTHERS_CHARACTERS))
        for name, texts in found.items()
        if texts
    }


def random_variables(dataset: tf.data.Dataset) -> list[EpochVariable]:
    """In an order that is the same for equally built pipelines."""
    return [root for root in find_epoch_variables(dataset) if root.random]


def checksum(tensors: Sequence[Any]) -> str:
    """Of an element's tensors, in whichever order they come."""
    values = [t.numpy() for t in tensors if t is not None and t.dtype != tf.variant]
    return _hashed(*sorted(map(_of_array, values)))


def _facts(node: tf.data.Dataset) -> Iterator[tuple[str, object]]:
    operation = lineage.operation(node)
    if source := lineage.annotation(node, annotations.SourceIdentity):
        extents = (
            lineage.annotation(earlier, annotations.Extent) for earlier in lineage.ancestors(node)
        )
        yield "samples", next(filter(None, extents)).total
        yield "data", _Plain(_of_files(source.files))
        yield "arguments", source.settings
        shuffle = source.order.shuffle
        yield "shuffle", shuffle if isinstance(shuffle, str) else bool(shuffle)
        if source.order.batch_size is not None:
            yield "batch_size", source.order.batch_size
            yield "drop_remainder", bool(source.order.drop_remainder)
        yield "num_shards", source.order.num_shards
        yield "shard_index", source.order.shard_index
    elif lineage.annotation(node, annotations.EqualBatches):
        yield "even", True
    elif shuffling := lineage.annotation(node, annotations.Shuffling):
        yield "steps", _Plain(f"Shuffle({shuffling.wanted_size})")
    elif lineage.annotation(node, annotations.FullBatches):
        yield "last_batch", "drop"
    elif grouping := lineage.annotation(node, annotations.Grouping):
        yield "steps", _Plain(grouping.step + _text(grouping.numbers))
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
        yield "data", _Plain(_of_elements(node))
    elif not has(node, Property.KEEPS_POSITIONS) and not lineage.annotation(
        node, annotations.Captured
    ):
        yield "steps", _Plain(f"{operation}({','.join(_numbers_of(node))})")


class _Plain(str):
    """Text that is shown without quotes."""


def _numbers_of(node: tf.data.Dataset) -> Iterator[str]:
    """An operation's whole-number arguments, and what a filter compares with."""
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


def _of_files(files: Sequence[SourceFile]) -> str:
    """All names, and the size and some of the bytes of some files. The folder plays no part."""
    names = [posixpath.basename(file.name.partition("?")[0]) for file in files]
    parts: list[str | bytes] = [*names] if len(files) > 1 else []
    for file in (files[index] for index in _spread(len(files) - 1, _PROBED_FILES) if files):
        size = file.identity().size
        length = min(size, _PROBE_BYTES)
        offsets = _spread(size - length, _PROBES_PER_FILE)
        probes = [(offset, memoryview(bytearray(length))) for offset in offsets]
        if length:
            file.read_ranges(probes)
        parts += [str(size), *(bytes(probe) for _, probe in probes)]
    return _hashed(*parts)


def _spread(last: int, count: int) -> list[int]:
    return sorted({last * step // (count - 1) for step in range(count)})


def _of_elements(node: tf.data.Dataset) -> str:
    """Strings are left out, since they are often the names of files that may be moved."""
    flat = (tf.nest.flatten(each, expand_composites=True) for each in node.take(_PROBED_ELEMENTS))
    kept = ([t for t in tensors if t is not None and t.dtype != tf.string] for tensors in flat)
    return _hashed(*map(checksum, kept))


def _of_array(value: Any) -> str:
    array = np.asarray(value, object if isinstance(value, bytes) else None)
    content = repr(array.tolist()) if array.dtype.hasobject else array.tobytes()
    return _hashed(str(array.shape), content)


def _text(value: Any) -> str:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, _Plain | np.dtype):
        return str(value)
    if isinstance(value, annotations.Unknown):
        return ""
    if isinstance(value, np.ndarray):
        return _of_array(value)
    if isinstance(value, Mapping):
        return "{" + ",".join(sorted(f"{_text(k)}:{_text(v)}" for k, v in value.items())) + "}"
    if isinstance(value, list | tuple):
        return f"({','.join(map(_text, value))})"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return f"{type(value).__name__}({','.join(_given_fields(value))})"
    if isinstance(value, bytes | float | int | range | slice | str | type(None) | type(...)):
        return ascii(value)
    return value.__name__ if isinstance(value, type) else type(value).__name__


def _given_fields(value: Any) -> Iterator[str]:
    for field in dataclasses.fields(value):
        factory = field.default_factory
        default = field.default if factory is dataclasses.MISSING else factory()
        text = _text(getattr(value, field.name))
        if text != _text(default) and not (default is None and text in ("{}", "()")):
            yield f"{field.name}={text}"


def _shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 15]}...{_hashed(text)}"


def _hashed(*parts: str | bytes) -> str:
    return graphs.digest(*parts)[:12]
