"""The `Source` of every array format."""

from crossfeed.loaders.arrays.reading.columns import FieldColumn, ImageColumn
from crossfeed.loaders.arrays.reading.metadata import AttributeColumn
from crossfeed.loaders.arrays.reading.reader import ArrayReader
from crossfeed.loaders.core.collate import Collator
from crossfeed.loaders.core.fingerprint import Call, Fingerprint
from crossfeed.loaders.core.ordering.order import Order, SampleIds
from crossfeed.loaders.core.plan import Reading, salt_of_pass
from crossfeed.loaders.core.provenance import Frames, Spans
from crossfeed.loaders.core.source import Recipe, Source


class ArraySource(Source):
    """Serves the samples of an `ArrayReader`. `call` and `version_1` go into its fingerprint."""

    def __init__(
        self, reader: ArrayReader, pad: bool, recipe: Recipe, call: Call, version_1: object = None
    ) -> None:
        threads = reader.resources.limits.thread_count
        salt = salt_of_pass if reader.draws else None
        super().__init__(Reading(reader, Collator(reader.structure, pad), threads, salt), recipe)
        self._reader, self._call, self._version_1 = reader, call, version_1

    def _fingerprint(self, order: Order) -> Fingerprint:
        return self._reader.fingerprint(order, self._call, self._version_1)

    def _locate(self, sample: int, leaf: int) -> str:
        return self._reader.locate(sample, leaf)

    def _spans(self, ids: SampleIds) -> list[Spans]:
        return [self._reader.provenance.spans(ids)]

    def _frames(self, ids: SampleIds, leaf: int) -> list[Frames]:
        column = self._reader.owners[leaf]
        if isinstance(column, FieldColumn | ImageColumn):
            return [self._reader.provenance.frames(ids, column.frames.index)]
        if isinstance(column, AttributeColumn):
            return [self._reader.provenance.frames(ids, None)]
        return super()._frames(ids, leaf)

    def _counts(self) -> list[int]:
        return self._reader.counts

    def _check_order(self, order: Order) -> None:
        self._reader.check_order(order)
