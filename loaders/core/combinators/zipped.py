"""`Source.zip`: the samples of the same number from several sources, side by side."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import optree

from crossfeed.loaders.core.combinators.derived import Derived, checked_sources
from crossfeed.loaders.core.combinators.joining import joint_reading
from crossfeed.loaders.core.fingerprint import Call
from crossfeed.loaders.core.ordering.order import Blocks, SampleIds
from crossfeed.loaders.core.plan import Reading
from crossfeed.loaders.core.provenance import Frames, Spans
from crossfeed.loaders.core.reader import LeafValues
from crossfeed.loaders.core.rescaling import Rescaling
from crossfeed.loaders.core.source import Source


def zipped(nested: Any) -> Source:
    found, tree = optree.tree_flatten(nested, none_is_leaf=True)
    if not isinstance(nested, dict | list | tuple):
        raise TypeError(f"Source.zip takes a tuple or a dict of sources, got {nested!r}")
    sources = checked_sources("Source.zip", found)
    for source in sources:
        if len(source) != len(sources[0]):
            raise ValueError(
                f"Zipped sources must be equally long, but one has {len(sources[0])} samples and "
                f"another {len(source)}. Cut the longer one with subset, if they do pair up."
            )
        if source._reading.reader.may_skip and len(sources) > 1:
            raise ValueError(
                f"Source {sources.index(source) + 1} of {len(sources)} skips damaged samples, "
                "which would mispair the rest. Pass skip_damaged=False, or open all keys at once."
            )
    return Zipped(sources, _with_tuples(tree.unflatten(range(len(sources)))))


def _with_tuples(layout: Any) -> Any:
    if isinstance(layout, dict):
        return {name: _with_tuples(part) for name, part in layout.items()}
    if isinstance(layout, list | tuple):
        parts = map(_with_tuples, layout)
        return type(layout)(*parts) if hasattr(layout, "_fields") else tuple(parts)
    return layout


class Zipped(Derived):
    """Nests the samples of its sources as `layout` nests their numbers."""

    def __init__(self, sources: Sequence[Source], layout: Any) -> None:
        self._layout, self._tree = layout, optree.tree_structure(layout)
        self._firsts = np.cumsum([0, *(len(optree.tree_leaves(each.spec)) for each in sources)])
        super().__init__(sources, layout)

    def _combined(self, readings: list[Reading]) -> Reading:
        structure = self._tree.unflatten([each.reader.structure for each in readings])
        return joint_reading(_ZipReader(readings, structure), readings)

    def _call(self) -> Call:
        return Call("zip", {"layout": self._layout})

    def _divided(self, leaves: list[int]) -> Iterator[tuple[Source, list[int]]]:
        """Yields each source with those of the leaves that are its own, as it counts them."""
        for source, first, stop in zip(self._sources, self._firsts, self._firsts[1:], strict=False):
            yield source, [int(leaf - first) for leaf in leaves if first <= leaf < stop]

    def _owner(self, leaf: int) -> tuple[Source, int]:
        return next((source, own[0]) for source, own in self._divided([leaf]) if own)

    def _rescaled(self, rescaling: Rescaling) -> Source:
        parts = self._divided(rescaling.leaves)
        return self._with(
            [each._rescaled(rescaling._replace(leaves=own)) if own else each for each, own in parts]
        )

    def _only(self, leaves: list[int]) -> Reading:
        readings = [source._only(own) for source, own in self._divided(leaves) if own]
        structure = [leaf for each in readings for leaf in each.reader.structure]
        return joint_reading(_ZipReader(readings, structure), readings)

    def _locate(self, sample: int, leaf: int) -> str:
        source, own = self._owner(leaf)
        return source._locate(sample, own)

    def _spans(self, ids: SampleIds) -> list[Spans]:
        return [spans for source in self._sources for spans in source._spans(ids)]

    def _frames(self, ids: SampleIds, leaf: int) -> list[Frames]:
        source, own = self._owner(leaf)
        return source._frames(ids, own)


class _ZipReader:
    def __init__(self, readings: list[Reading], structure: Any) -> None:
        self._readings, self.structure = readings, structure
        self.size, self.may_skip = readings[0].reader.size, readings[0].reader.may_skip
        self.sample_bytes = sum(each.reader.sample_bytes for each in readings)

    def blocks(self) -> Blocks | None:
        """Returns the blocks of the heaviest part that has any."""
        readers = sorted((each.reader for each in self._readings), key=lambda r: -r.sample_bytes)
        return next(filter(None, (reader.blocks() for reader in readers)), None)

    def read(self, ids: SampleIds, salts: SampleIds | None = None) -> Sequence[LeafValues]:
        return [leaf for reading in self._readings for leaf in reading.read(ids, salts)]
