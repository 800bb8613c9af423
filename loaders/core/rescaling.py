"""Maps the values of some of a reader's leaves onto another range, as they are read."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crossfeed.errors import DataError
from crossfeed.loaders import arguments
from crossfeed.loaders.core.buffers import BufferPool
from crossfeed.loaders.core.collate import Collator
from crossfeed.loaders.core.conversion import RangeCheck, Rescale, UnfitValueError
from crossfeed.loaders.core.fingerprint import Call
from crossfeed.loaders.core.order import SampleIds
from crossfeed.loaders.core.plan import Reading
from crossfeed.loaders.core.reader import LeafValues

FLOAT = np.dtype(np.float32)
_CHECK = RangeCheck(
    "from_range",
    remedy="Widen the range, or pass outside='clip' or outside='keep'.",
    nan_remedy="Repair the file, or pass outside='keep'.",
)


class Rescaling(NamedTuple):
    """The checked arguments of one call of `Source.rescale`."""

    conversion: Rescale
    leaves: list[int]
    """The numbers of the leaves to convert."""
    call: Call

    @classmethod
    def of(cls, from_range: Any, to_range: Any, outside: str, leaves: list[int]) -> "Rescaling":
        source = arguments.ascending_pair("from_range", from_range)
        target = arguments.number_pair("to_range", to_range)
        if not all(map(math.isfinite, source + target)):
            raise ValueError(f"Rescaling needs finite ranges, got {source} and {target}")
        arguments.choice("outside", outside, ("error", "clip", "keep"))
        check = _CHECK if outside == "error" else None
        call = Call("rescale", {"from": source, "to": target, "outside": outside, "leaves": leaves})
        return cls(Rescale(FLOAT, source, outside == "clip", check, target), leaves, call)


class RescaledReader:
    """A `SampleReader` that converts what another has read, before any padding is added."""

    def __init__(
        self, reading: Reading, rescaling: Rescaling, locate: Callable[[int, int], str]
    ) -> None:
        self._reader = reader = reading.reader
        self._conversion, self._locate = rescaling.conversion, locate
        self._pools = {leaf: BufferPool(reading.threads + 4) for leaf in rescaling.leaves}
        leaves, widest = list(reading.collator.leaves), 1
        for number in rescaling.leaves:
            widest = max(widest, FLOAT.itemsize // leaves[number].dtype.itemsize)
            leaves[number] = dataclasses.replace(leaves[number], dtype=FLOAT)
        self.structure = reading.collator.tree.unflatten(leaves)
        self.collator = Collator(self.structure, reading.collator.pad)
        self.size, self.may_skip, self.blocks = reader.size, reader.may_skip, reader.blocks
        self.sample_bytes = reader.sample_bytes * widest

    def read(self, ids: SampleIds) -> Sequence[LeafValues]:
        values = list(self._reader.read(ids))
        for leaf, pool in self._pools.items():
            try:
                values[leaf] = self._converted(values[leaf], pool)
            except UnfitValueError as error:
                for single in ids[:, None] if len(values[leaf]) < len(ids) else ():
                    self.read(single)  # Skipped samples have shifted the rows.
                raise DataError(f"{self._locate(int(ids[error.row]), leaf)} {error}") from None
        return values

    def _converted(self, values: LeafValues, pool: BufferPool) -> LeafValues:
        if isinstance(values, np.ndarray):
            out = values if values.dtype == FLOAT else pool.empty(values.shape, FLOAT)
            self._conversion(values, out)
            return out
        samples: list[NDArray[Any]] = []
        try:
            samples.extend(map(self._converted_sample, values))
        except UnfitValueError as error:
            raise UnfitValueError(len(samples), str(error)) from None
        return samples

    def _converted_sample(self, sample: NDArray[Any]) -> NDArray[Any]:
        out = np.empty(sample.shape, object if sample.dtype == object else FLOAT)
        if sample.dtype == object:  # It holds rows of varying length.
            for index, row in np.ndenumerate(sample):
                out[index] = self._converted_sample(row)
        else:
            self._conversion(sample, out)
        return out
