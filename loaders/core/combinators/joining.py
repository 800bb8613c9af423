"""What all ways to join several sources share: one spec, one reading, and one batch of many."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import optree

from crossfeed.errors import DataError, printable
from crossfeed.loaders.core.buffers import BufferPool
from crossfeed.loaders.core.collate import Collator
from crossfeed.loaders.core.ordering.sequences import SampleIds
from crossfeed.loaders.core.plan import Reading
from crossfeed.loaders.core.reader import FillingReader, Leaf, LeafValues, SampleReader, joint_leaf
from crossfeed.loaders.core.source import Source

Request = tuple[int, SampleIds, SampleIds, SampleIds | None]
"""The number of a reading, the rows of the batch that it fills, and their ids and salts in it."""


def joint_reading(reader: SampleReader, parts: Sequence[Reading]) -> Reading:
    """Returns the reading of a reader that gets its leaves from all these parts."""
    varying = [part for part in parts if any(leaf.varies for leaf in part.collator.leaves)]
    pads = {part.collator.pad for part in varying}
    if len(pads) > 1:
        raise ValueError(
            "One source has shapes='pad' and another has ragged batches. Open them alike."
        )
    return Reading(
        reader,
        Collator(reader.structure, any(pads)),
        max(part.threads for part in parts),
        next(filter(None, (part.salt for part in parts)), None),
        min(filter(None, (part.max_group for part in parts)), default=None),
        draws_once=any(part.draws_once for part in parts),
        parts=(sum if isinstance(reader, Interleaver) else max)(part.parts for part in parts),
        has_gaps=lambda: any(part.has_gaps() for part in parts),
    )


def check_alike(what: str, sources: Sequence[Source]) -> None:
    """Raises unless the samples of all sources can stand in one batch, and mean the same."""
    first = sources[0]
    for number, source in enumerate(sources[1:], 2):
        if source.spec != first.spec or _leaves(source) != _leaves(first):
            padding = " They differ in pad_value." * (source.spec == first.spec)
            raise ValueError(
                f"{what} needs sources with one spec, but source 1 has {printable(first.spec)} and "
                f"source {number} has {printable(source.spec)}.{padding} Make them alike with "
                "dtype=, rescale or map."
            )
    for leaves in zip(*(each._of_arrays().collator.leaves for each in sources), strict=True):
        terms = joint_leaf(*leaves).terms
        for kind in dict.fromkeys(map(type, terms)):
            own, *others = (each for each in terms if type(each) is kind)
            if others and (conflict := own.conflict(others)):
                raise DataError(
                    f"{what} would join numbers that mean different things: "
                    f"{printable(conflict)}. {own.remedy}"
                )


def _leaves(source: Source) -> tuple[Any, list[str]]:
    collator = source._of_arrays().collator
    leaves = (x if x.varies else dataclasses.replace(x, pad_value=0) for x in collator.leaves)
    return optree.tree_paths(source.spec), [repr(leaf.pad_value + 0.0) for leaf in leaves]


class Interleaver:
    """Makes one batch of samples that come from several readings with the same leaves."""

    def __init__(self, readings: Sequence[Reading]) -> None:
        self._readings, readers = readings, [each.reader for each in readings]
        self._leaves: list[Leaf] = readings[0].collator.leaves
        self._pools = [BufferPool(readings[0].threads + 4) for _ in self._leaves]
        joint = map(joint_leaf, *(each.collator.leaves for each in readings))
        self.structure = optree.tree_structure(readers[0].structure).unflatten(joint)
        self.sample_bytes = max(reader.sample_bytes for reader in readers)
        self.may_skip = any(reader.may_skip for reader in readers)

    def read_all(self, requests: Iterable[Request], count: int) -> Sequence[LeafValues]:
        requests = list(requests)
        if not requests:
            return self._readings[0].read(np.empty(0, np.int64), None)
        if len(requests) == 1:
            number, _, ids, salts = requests[0]
            return self._readings[number].read(ids, salts)
        outputs: list[Any] = [
            np.empty(count, object) if leaf.varies else pool.empty((count, *leaf.shape), leaf.dtype)  # type: ignore[arg-type]
            for leaf, pool in zip(self._leaves, self._pools, strict=True)
        ]
        is_read = np.zeros(count, bool)
        for number, rows, ids, salts in requests:
            reading = self._readings[number]
            if not fill(reading, ids, outputs, rows):
                values, kept = read_sound(reading, ids, salts)
                rows = rows[kept]
                for out, each in zip(outputs, values, strict=True):
                    out[rows] = np.fromiter(each, object) if isinstance(each, list) else each
            is_read[rows] = True
        if not is_read.all():
            outputs = [out[is_read] for out in outputs]
        return [
            list(out) if x.varies else out for x, out in zip(self._leaves, outputs, strict=True)
        ]


def fill(reading: Reading, ids: SampleIds, outputs: Sequence[Any], rows: SampleIds) -> bool:
    """Reads straight into these rows, if the reader can. That saves a copy of every value."""
    reader = reading.reader
    return (
        not reading.salt and isinstance(reader, FillingReader) and reader.fill(ids, outputs, rows)
    )


def read_sound(
    reading: Reading, ids: SampleIds, salts: SampleIds | None
) -> tuple[Sequence[LeafValues], SampleIds]:
    """Reads samples, and says which of them those are that were not skipped as damaged."""
    values, rows = reading.read(ids, salts), np.arange(len(ids))
    if len(values[0]) < len(ids):
        singly = (reading.read(ids[[row]], None if salts is None else salts[[row]]) for row in rows)
        rows = rows[[bool(len(alone[0])) for alone in singly]]
    return values, rows
