"""Pair the datasets of a file by group. A segment is a file, or one group of it."""

import itertools
import math
import posixpath
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from crossfeed.errors import DataError, DataWarning, callers_level, listing
from crossfeed.loaders.arrays import geometry
from crossfeed.loaders.arrays.fields import Field
from crossfeed.loaders.arrays.geometry import Geometry
from crossfeed.loaders.arrays.indexing.indexed_file import IndexedFile
from crossfeed.loaders.arrays.storage.layouts import Lookup, Meaning

Group = tuple[str, ...]
"""The text that each wildcard of a key matched."""

ChooseGroups = Callable[[IndexedFile, list[Group]], list[Group]]


class Part(NamedTuple):
    """One field's dataset in one segment."""

    meaning: Meaning
    geometry: Geometry


class Segment(NamedTuple):
    file: IndexedFile
    group: Group
    matches: dict[int, int]
    """For each lookup, which of its matches in the file belongs to this segment."""
    parts: list[Part]
    frames: int | None = None
    """None if every field is whole."""
    inner: int = 1
    """The number of indices along all iterated axes together."""

    def found(self, lookup: int) -> Any:
        return self.file.record[lookup][self.matches[lookup]].found

    def describe(self, lookup: int) -> str:
        layout = self.found(lookup)
        where = f"{layout.name!r} in {self.file.source_of(layout).name!r}"
        return where + f" (linked from {self.file.source.name!r})" * bool(layout.holder)


class Pairing:
    """Finds the segments of each file. `fields` pairs each field with its lookup."""

    def __init__(
        self,
        lookups: Sequence[Lookup],
        fields: Sequence[tuple[Field, int]],
        choose: ChooseGroups | None = None,
    ) -> None:
        self._lookups, self._fields, self._choose = lookups, fields, choose
        self._geometries: dict[Any, Geometry] = {}

    def segments(self, file: IndexedFile) -> Iterator[Segment]:
        """Refuses groups that add no frames of their own, as each would repeat the shared ones."""
        seen: dict[tuple[int, ...], Segment] = {}
        for segment in self._segments(file):
            pairs = zip(self._fields, segment.parts, strict=True)
            framed = [lookup for (_, lookup), part in pairs if part.geometry.varying]
            first = seen.setdefault(tuple(segment.matches[lookup] for lookup in framed), segment)
            if framed and first is not segment:
                other = next(n for n, match in segment.matches.items() if match != first.matches[n])
                raise DataError(
                    f"Every frame of {segment.describe(framed[0])} would come once for each match "
                    f"of {self._lookups[other].paths[0]!r}: keys are paired by group, never by "
                    "position. Load them apart, or use Field(key, axis=None) for a shared value."
                )
            yield self._measured(segment)

    def _segments(self, file: IndexedFile) -> Iterator[Segment]:
        """Yields a segment for each match of the wildcards. A key without any is in them all."""
        shared, by_group = {}, {}
        for number, matches in enumerate(file.record):
            if matches and matches[0].group:
                by_group[number] = {match.group: index for index, match in enumerate(matches)}
            elif matches:
                shared[number] = 0
        matched = dict.fromkeys(group for found in by_group.values() for group in found)
        deepest = max(map(len, matched), default=0)
        above = {group[:n] for group in matched for n in range(len(group))}
        # A match with nothing below it comes up too, so that the key it lacks is reported.
        groups = [group for group in matched if group not in above] or [()]
        for group in self._choose(file, groups) if self._choose else groups:
            chosen = dict(shared)
            for number, found in by_group.items():
                # A key with fewer wildcards belongs to every group below its own match.
                own = next((group[:n] for n in range(deepest, 0, -1) if group[:n] in found), None)
                if own is None:
                    raise DataError(
                        f"{file.source.name!r} has no match for {self._lookups[number].paths[0]!r} "
                        f"with {', '.join(map(repr, group))}, though another key has. Every group "
                        "needs every key; narrow the patterns or complete the file."
                    )
                chosen[number] = found[own]
            segment = Segment(file, group, chosen, [])
            segment.parts.extend(self._part(segment, index) for index in range(len(self._fields)))
            yield segment

    def _part(self, segment: Segment, index: int) -> Part:
        field, lookup = self._fields[index]
        meaning = segment.file.meaning(segment.found(lookup))
        key = index, meaning.shape, meaning.reversed_axes
        if key not in self._geometries:
            try:
                self._geometries[key] = geometry.cut(field, meaning.shape, meaning.reversed_axes)
            except geometry.UnfitShapeError as error:
                hint = ""
                if field.iterate and len(meaning.shape) <= (field.axis or 0):
                    whole = f"Field({field.path!r}, axis=None, iterate={list(field.iterate)})"
                    hint = f" For a value of each trajectory, write {whole}."
                raise DataError(
                    f"{segment.describe(lookup)} has shape {meaning.shape}: {error}. "
                    f"Check the axes and the selection.{hint}"
                ) from None
        return Part(meaning, self._geometries[key])

    def _measured(self, segment: Segment) -> Segment:
        """Adds the frames and the iterated indices, on which all fields must agree."""
        frames, iterated = set[int](), set[tuple[int, ...]]()
        for (field, _), (_, cut) in zip(self._fields, segment.parts, strict=True):
            framed = field.axis is not None
            frames.update(cut.counts[:framed])
            iterated.update(filter(None, [cut.counts[framed:]]))
        if len(frames) > 1 or len(iterated) > 1:
            lengths = ", ".join(
                f"{segment.found(lookup).name!r} has {' x '.join(map(str, cut.counts))}"
                for (_, lookup), (_, cut) in zip(self._fields, segment.parts, strict=True)
                if cut.counts
            )
            own = ", with iterate= if each trajectory has its own" * bool(iterated)
            raise DataError(
                f"The keys have unequal lengths in {segment.file.source.name!r}: {lengths}. "
                "Load them apart, or use Field(key, axis=None) for a value that belongs to the "
                f"whole file{own}."
            )
        inner = math.prod(next(iter(iterated), ()))
        return Segment(*segment[:4], next(iter(frames), None), inner)


def warn_of_mixed_datasets(
    segments: Sequence[Segment], lookups: Sequence[Lookup], fields: Sequence[tuple[Field, int]]
) -> None:
    """Warns if a wildcard matches several datasets of each group, as it does different sensors.

    Datasets that are numbered, or that no other group has, are taken for samples of one kind.
    """
    for _, lookup in fields:
        *folders, last = lookups[lookup].paths[0].rstrip("/").split("/")
        outer, seen = sum(map("".join(folders).count, "*?")), set[tuple[str, ...]]()
        if "*" not in last and "?" not in last:
            continue
        for one, other in itertools.pairwise(segments):
            own, next_one = (s.file.record[lookup][s.matches[lookup]] for s in (one, other))
            are_siblings = one.file is other.file and own.group[:outer] == next_one.group[:outer]
            if own is next_one or not are_siblings:
                continue
            repeated = [
                one.found(number).name
                for (_, number), (_, cut) in zip(fields, one.parts, strict=True)
                if cut.varying and one.matches[number] == other.matches[number]
            ]
            names = tuple(posixpath.basename(each.found.name) for each in (own, next_one))
            are_named = len({re.sub(r"\d+", "", name) for name in names}) > 1
            if (repeated and (outer or are_named)) or (outer and are_named and names in seen):
                keys = listing([repr("/".join([*folders, name])) for name in names])
                again = f", and each frame of {repeated[0]!r} comes for each" if repeated else ""
                message = (
                    f"{lookups[lookup].paths[0]!r} matches both {names[0]!r} and {names[1]!r} in "
                    f"{one.file.source.name!r}. Each gives samples of its own in the same "
                    f"field{again}. For a field each, write a key for each: {keys}. For samples of "
                    "both, open each and join them with Source.concatenate."
                )
                warnings.warn(message, DataWarning, stacklevel=callers_level())
                return
            seen.add(names)
