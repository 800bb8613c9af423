"""Trace a position in a pipeline back to its sources, where its operations allow that."""

from dataclasses import dataclass, field
from typing import NamedTuple

import tensorflow as tf

from crossfeed.loaders.core.order import Resharding, Start
from crossfeed.loaders.core.resuming import samples_left
from crossfeed.loaders.tfdata import annotations, lineage
from crossfeed.loaders.tfdata.analysis import determinism
from crossfeed.loaders.tfdata.analysis.operations import (
    Property,
    has,
)
from crossfeed.loaders.tfdata.epoch_variable import EpochVariable


class Link(NamedTuple):
    """How the elements of a dataset follow those of an earlier one."""

    factor: int = 1
    """How many of the earlier ones go into each."""
    whole: bool = True
    """False after a `take`, which may end before the earlier dataset does."""


def links(dataset: tf.data.Dataset) -> dict[tf.data.Dataset, Link | None]:
    """The dataset and those before it, back to the loaders'. None where positions are unrelated."""
    found: dict[tf.data.Dataset, Link | None] = {}
    last: _Linked = dataset, Link()
    for node, link in lineage.ancestors(last, _linked_inputs):
        found[node] = link if found.get(node, link) == link else None
    return found


_Linked = tuple[tf.data.Dataset, Link | None]


def _linked_inputs(linked: _Linked) -> list[_Linked]:
    node, link = linked
    if lineage.annotation(node, annotations.SourceIdentity):
        return []
    if stated := lineage.annotation(node, annotations.StatedLength):
        return [(stated.source, link)]
    return [(earlier, link and _through(node, link)) for earlier in lineage.all_inputs(node)]


def _through(node: tf.data.Dataset, link: Link) -> Link | None:
    operation = lineage.operation(node)
    if has(node, Property.ONE_TO_ONE) or operation == "AssertCardinality":
        return link
    if operation == "Take":
        return link._replace(whole=False)
    size = lineage.batch_size(node) if has(node, Property.BATCHES) else None
    return link._replace(factor=link.factor * size) if size else None


@dataclass
class Seek:
    """The starts that make a pass begin at a position without reading what lies before it."""

    starts: dict[EpochVariable, Start] = field(default_factory=dict)
    sources: set[tuple[annotations.Extent, int]] = field(default_factory=set)
    """Each with the number of its samples in one element."""
    repeats: bool = False

    @property
    def ends_early(self) -> bool:
        """Whether the starts cut off repeats, which a further `repeat` would then lack."""
        return any(start.repeats_left is not None for start in self.starts.values())

    def resharding(self, position: int) -> Resharding | None:
        """What other shards need to go on from `position`, if this pipeline allows them to."""
        kinds = {(extent.total, extent.order.num_shards, per) for extent, per in self.sources}
        if self.repeats or len(kinds) != 1:
            return None
        ((_, num_shards, per),) = kinds
        return Resharding(int(num_shards), position * per)


def seek(
    dataset: tf.data.Dataset, position: int, reshardings: tuple[Resharding, ...] = ()
) -> Seek | None:
    """None if the pass must be replayed up to that element."""
    found = Seek()
    if not _seek(found, dataset, Start(position), 1, trusted=False):
        return None
    if reshardings:
        if found.resharding(0) is None:
            return None
        left = samples_left(next(iter(found.sources))[0].total or 0, reshardings)
        for root, start in found.starts.items():
            found.starts[root] = start._replace(reshardings=reshardings, samples_left=left)
    return found


def _seek(found: Seek, node: tf.data.Dataset, start: Start, per: int, trusted: bool) -> bool:
    """`start` counts this node's elements, and each element of the whole has `per` of them."""
    trusted = trusted or bool(lineage.annotation(node, annotations.SourceIdentity))
    if source := lineage.annotation(node, annotations.RandomAccess):
        return _seek_source(found, source, start, per)
    if values := lineage.annotation(node, annotations.ByPosition):
        return found.starts.setdefault(values.root, start) == start
    if (evened := lineage.annotation(node, annotations.EqualBatches)) and evened.filled:
        return False
    if stated := lineage.annotation(node, annotations.StatedLength):
        return not stated.checked and _seek(found, stated.source, start, per, trusted)

    operation, inputs = lineage.operation(node), lineage.inputs(node)
    if has(node, Property.BATCHES) and (size := lineage.batch_size(node)):
        start, per = start._replace(position=start.position * size), per * size
    elif operation == "Unbatch" and trusted:
        samples = _before_grouping(inputs[0])
        return samples is not None and _seek(found, samples, start, per, trusted)
    elif operation == "Repeat":
        length, count = int(inputs[0].cardinality()), lineage.argument(node, "count")
        if length <= 0 or "Repeat" in map(lineage.operation, links(inputs[0])):
            return False
        done, position = divmod(start.position, length)
        start = Start(position, done, None if count < 0 else max(count - done, 0))
        found.repeats = True
    elif operation == "AssertCardinality":
        if node.cardinality() != tf.data.INFINITE_CARDINALITY:
            return False
    elif not has(node, Property.ONE_TO_ONE) or not (trusted or determinism.is_stateless(node)):
        return False
    return all(_seek(found, earlier, start, per, trusted) for earlier in inputs)


def _seek_source(found: Seek, source: annotations.RandomAccess, start: Start, per: int) -> bool:
    extent = source.extent
    size, repeats = int(extent.order.batch_size or 1), max(extent.repeats, 1)
    left = None if start.repeats_left is None else start.repeats_left * repeats
    start = Start(start.position * size, start.repeat * repeats, left)
    found.sources.add((extent, per * size))
    found.repeats |= extent.repeats != 1
    return found.starts.setdefault(source.root, start) == start


def _before_grouping(node: tf.data.Dataset) -> tf.data.Dataset | None:
    """The samples that a parser has grouped. None if they were read in groups of any size."""
    while has(node, Property.ONE_TO_ONE) and lineage.operation(node) != "Zip":
        (node,) = lineage.inputs(node)
    return lineage.inputs(node)[0] if lineage.operation(node) == "Batch" else None
