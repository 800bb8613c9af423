"""The source behind `rescale` and `standardize`, which converts the values of another."""

from collections.abc import Sequence

from crossfeed.loaders.core.collate import Collator
from crossfeed.loaders.core.combinators.derived import Derived
from crossfeed.loaders.core.fingerprint import Call, text_of
from crossfeed.loaders.core.ordering.sequences import SampleIds
from crossfeed.loaders.core.plan import Reading
from crossfeed.loaders.core.provenance import Frames, Spans
from crossfeed.loaders.core.reader import ColumnReader
from crossfeed.loaders.core.rescaling import RescaledReader, Rescaling
from crossfeed.loaders.core.source import Source


class Rescaled(Derived):
    """Converts some leaves of one source: while it is read if its reader can, and else after."""

    def __init__(self, sources: Sequence[Source], rescaling: Rescaling) -> None:
        self._rescaling = rescaling
        super().__init__(sources, rescaling)

    def _combined(self, readings: list[Reading]) -> Reading:
        return self._converted(readings[0], range(len(readings[0].collator.leaves)))

    def _only(self, leaves: list[int]) -> Reading:
        return self._converted(self._sources[0]._only(leaves), leaves)

    def _converted(self, reading: Reading, leaves: Sequence[int]) -> Reading:
        """Converts a reading that has these leaves of the source."""
        conversion, wanted, _ = self._rescaling
        left = [place for place, leaf in enumerate(leaves) if leaf in wanted]
        if left and isinstance(reading.reader, ColumnReader):
            reader, left = reading.reader.rescaled(conversion, left)
            reading = reading._replace(
                reader=reader, collator=Collator(reader.structure, reading.collator.pad)
            )
        if left:
            locate = self._sources[0]._locate
            after = RescaledReader(
                reading, conversion, left, lambda sample, place: locate(sample, leaves[place])
            )
            reading = reading._replace(reader=after, collator=after.collator)
        return reading

    def _call(self) -> Call:
        return self._rescaling.call

    def _rescaled(self, rescaling: Rescaling) -> Source:
        return Rescaled([self], rescaling)

    def _locate(self, sample: int, leaf: int) -> str:
        return self._sources[0]._locate(sample, leaf)

    def _describe(self, sample: int, salt: int) -> str:
        return self._sources[0]._describe(sample, salt)

    def _spans(self, ids: SampleIds) -> list[Spans]:
        return self._sources[0]._spans(ids)

    def _frames(self, ids: SampleIds, leaf: int) -> list[Frames]:
        found, own = self._sources[0]._frames(ids, leaf), text_of(self._call())
        if leaf not in self._rescaling.leaves:
            return found
        return [each._replace(conversions=(*each.conversions, own)) for each in found]
