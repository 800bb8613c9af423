"""`Source.subset`: some samples of a source, in a given order."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crossfeed.loaders.core.collate import Leaves
from crossfeed.loaders.core.combinators.derived import Derived
from crossfeed.loaders.core.combinators.joining import fill
from crossfeed.loaders.core.fingerprint import Call, digest
from crossfeed.loaders.core.ordering.hashing import hashed
from crossfeed.loaders.core.ordering.order import Blocks
from crossfeed.loaders.core.ordering.sequences import IdSequence, SampleIds
from crossfeed.loaders.core.plan import Reading
from crossfeed.loaders.core.provenance import Frames, Spans
from crossfeed.loaders.core.reader import FillingReader, LeafValues
from crossfeed.loaders.core.source import Source


def subset(source: Source, indices: Any) -> Source:
    if isinstance(indices, range) and indices and indices.step > 0 and indices.start >= 0:
        source._ids([indices[-1]])
        indices = slice(indices.start, indices.stop, indices.step)
    chosen: range | SampleIds
    if isinstance(indices, slice):
        chosen = range(len(source))[indices]
    elif _is_mask(mask := np.asarray(indices)):
        if len(mask) != len(source):
            raise ValueError(f"The mask has {len(mask)} entries for {len(source)} samples.")
        chosen = np.flatnonzero(mask)
    else:
        chosen = source._ids(mask)
    if not len(chosen):
        raise ValueError(f"This subset would have 0 of the {len(source)} samples.")
    return Subset([source], chosen)


def _is_mask(values: NDArray[Any]) -> bool:
    """Knows the booleans that pandas leaves as objects, as after `fillna`."""
    if values.dtype == object and values.ndim == 1:
        return all(isinstance(each, bool | np.bool_) for each in values)
    return values.dtype == bool and values.ndim == 1


class Subset(Derived):
    """Serves the samples of one source that `indices` lists."""

    _keeps_collator = True

    def __init__(self, sources: Sequence[Source], indices: range | SampleIds) -> None:
        self._indices = indices
        self._chosen = IdSequence(indices) if isinstance(indices, range) else IdSequence.of(indices)
        super().__init__(sources, indices)

    def _combined(self, readings: list[Reading]) -> Reading:
        (given,), (source,), indices = readings, self._sources, self._indices
        return given._replace(
            reader=_SubsetReader(given, self._chosen),
            has_gaps=lambda: given.has_gaps() or _leaves_gaps(source, indices),
        )

    def _call(self) -> Call:
        return Call("subset", {"indices": self._described})

    @functools.cached_property
    def _described(self) -> range | str:
        indices = self._indices
        return indices if isinstance(indices, range) else digest(indices.astype("<i8").tobytes())

    def _read(self, ids: SampleIds, batched: bool) -> list[Leaves]:
        if self._reading.salt:
            return super()._read(ids, batched)
        return self._sources[0]._read(self._chosen.take(ids), batched)

    def _locate(self, sample: int, leaf: int) -> str:
        return self._sources[0]._locate(self._chosen[sample:][:1].tolist()[0], leaf)

    def _describe(self, sample: int, salt: int) -> str:
        (own,) = self._chosen[sample:][:1]
        return f"{self._sources[0]._describe(own, salt)} (number {sample} of its subset)"

    def _spans(self, ids: SampleIds) -> list[Spans]:
        return self._sources[0]._spans(self._chosen.take(ids))

    def _frames(self, ids: SampleIds, leaf: int) -> list[Frames]:
        return self._sources[0]._frames(self._chosen.take(ids), leaf)


def _leaves_gaps(source: Source, indices: range | SampleIds) -> bool:
    """Says whether the indices jump unevenly within a file or group."""
    if isinstance(indices, range):
        return False
    for spans in source._spans(indices):
        stays = (np.diff(spans.which) == 0) & (np.diff(spans.lanes) == 0)
        if len(np.unique(np.diff(indices)[stays])) > 1:
            return True
    return False


class _SubsetReader(FillingReader):
    def __init__(self, reading: Reading, chosen: IdSequence) -> None:
        self._reading, self._chosen, reader = reading, chosen, reading.reader
        self.structure, self.size = reader.structure, len(chosen)
        self.sample_bytes, self.may_skip = reader.sample_bytes, reader.may_skip
        self._copies = (
            _copy_numbers(np.asarray(chosen)) if reading.salt and chosen.may_repeat else None
        )

    def blocks(self) -> Blocks | None:
        if (blocks := self._reading.reader.blocks()) is None:
            return None
        places, stored_order = np.asarray(self._chosen), None
        if blocks.stored_order is not None:
            places = np.asarray(blocks.stored_order).argsort()[places]
        if (places[1:] < places[:-1]).any():
            order = places.argsort(kind="stable")
            places, stored_order = places[order], IdSequence.of(order)
        starts = np.unique(places.searchsorted(blocks.starts))
        return Blocks(starts[starts < self.size], blocks.window, stored_order)

    def read(self, ids: SampleIds, salts: SampleIds | None = None) -> Sequence[LeafValues]:
        if salts is not None and self._copies is not None:
            salts = salted_apart(salts, self._copies[ids])
        return self._reading.read(self._chosen.take(ids), salts)

    def fill(self, ids: SampleIds, outputs: Sequence[Any], rows: SampleIds) -> bool:
        return fill(self._reading, self._chosen.take(ids), outputs, rows)


def salted_apart(salts: SampleIds, copies: SampleIds | int) -> SampleIds:
    """Gives each further copy of a sample draws of its own. Copy 0 keeps those that it had."""
    return np.where(np.equal(copies, 0), salts, hashed(salts, copies))


def _copy_numbers(ids: SampleIds) -> SampleIds | None:
    """Counts how often each number has come before, or returns None if none has."""
    order = ids.argsort(kind="stable")
    ascending, copies = ids[order], np.empty_like(ids)
    copies[order] = np.arange(len(ids)) - ascending.searchsorted(ascending)
    return copies if copies.any() else None
