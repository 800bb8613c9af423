"""The `Source` of every array format."""

from crossfeed.loaders.arrays.reader import ArrayReader
from crossfeed.loaders.core.collate import Collator
from crossfeed.loaders.core.fingerprint import Call, Fingerprint
from crossfeed.loaders.core.order import Order
from crossfeed.loaders.core.plan import Reading
from crossfeed.loaders.core.rescaling import Rescaling
from crossfeed.loaders.core.source import Recipe, Source


class ArraySource(Source):
    """Serves the samples of an `ArrayReader`. `call` and `version_1` go into its fingerprint."""

    def __init__(
        self, reader: ArrayReader, pad: bool, recipe: Recipe, call: Call, version_1: object = None
    ) -> None:
        threads = reader.resources.limits.thread_count
        super().__init__(Reading(reader, Collator(reader.structure, pad), threads), recipe)
        self._reader, self._call, self._version_1 = reader, call, version_1

    def _fingerprint(self, order: Order) -> Fingerprint:
        return self._reader.fingerprint(order, self._call, self._version_1)

    def _locate(self, sample: int, leaf: int) -> str:
        return self._reader.locate(sample, leaf)

    def _rescale_while_reading(self, rescaling: Rescaling) -> tuple[Reading, list[int]]:
        reader, left = self._reader.rescaled(rescaling)
        collator = Collator(reader.structure, self._reading.collator.pad)
        return self._reading._replace(reader=reader, collator=collator), left

    def _counts(self) -> list[int]:
        return self._reader.counts

    def _check_order(self, order: Order) -> None:
        self._reader.check_order(order)
