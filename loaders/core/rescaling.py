"""Maps the values of some of a reader's leaves onto another range, as they are read."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crossfeed.errors import DataError
from crossfeed.loaders import arguments
from crossfeed.loaders.core.buffers import BufferPool
from crossfeed.loaders.core.collate import ArraySpec, Collator
from crossfeed.loaders.core.conversion import (
    RangeCheck,
    Rescale,
    Scaling,
    Standardize,
    UnfitValueError,
)
from crossfeed.loaders.core.fingerprint import Call
from crossfeed.loaders.core.ordering.order import SampleIds
from crossfeed.loaders.core.plan import Reading
from crossfeed.loaders.core.reader import LeafValues

FLOAT = np.dtype(np.float32)
_SMALLEST, _LARGEST = float(np.finfo(FLOAT).tiny), float(np.finfo(FLOAT).max)
_CHECK = RangeCheck(
    "from_range",
    remedy="Widen the range, or pass outside='clip' or outside='keep'.",
    nan_remedy="Repair the file, or pass outside='keep'.",
)


class Rescaling(NamedTuple):
    """The checked arguments of one call of `Source.rescale` or `Source.standardize`."""

    conversion: Scaling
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

    @classmethod
    def standardizing(cls, mean: Any, std: Any, leaves: Mapping[int, ArraySpec]) -> "Rescaling":
        """A NaN in both `mean` and `std` stands for a channel that had no values."""
        mean, std = np.broadcast_arrays(np.array(mean, np.float64), np.array(std, np.float64))
        is_sound = (np.abs(mean) <= _LARGEST) & (std >= 0) & (std <= _LARGEST)
        if (unfit := ~is_sound & ~(np.isnan(mean) & np.isnan(std))).any():
            raise ValueError(
                f"A mean of {mean[unfit][0]} and a deviation of {std[unfit][0]} cannot standardize "
                "anything. Both must be finite, and the deviation not negative."
            )
        shape = tuple(itertools.dropwhile(lambda size: size == 1, mean.shape))
        for leaf in leaves.values():
            sizes = zip(reversed(shape), reversed(leaf.shape), strict=False)
            fits = len(shape) <= len(leaf.shape) and all(
                own in (1, size) or size is None for own, size in sizes
            )
            if not fits or (shape and not leaf.is_dense):
                raise ValueError(
                    f"A mean of shape {list(mean.shape)} does not fit samples of shape "
                    f"{list(leaf.shape)}. It must broadcast against their last axes: for channels "
                    "first, give it the shape (C, 1, 1)."
                )
        # A constant channel becomes 0.
        mean, std = mean.reshape(shape), np.where(std < _SMALLEST, 1, std).reshape(shape)
        call = Call("standardize", {"mean": mean, "std": std, "leaves": list(leaves)})
        return cls(Standardize(mean, std), list(leaves), call)


class RescaledReader:
    """A `SampleReader` that converts what another has read, before any padding is added."""

    def __init__(
        self,
        reading: Reading,
        conversion: Scaling,
        chosen: list[int],
        locate: Callable[[int, int], str],
    ) -> None:
        self._reading, reader = reading, reading.reader
        self._conversion, self._locate = conversion, locate
        self._pools = {leaf: BufferPool(reading.threads + 4) for leaf in chosen}
        leaves, widest = list(reading.collator.leaves), 1
        for number in chosen:
            widest = max(widest, FLOAT.itemsize // leaves[number].dtype.itemsize)
            terms = tuple(each.after(conversion) for each in leaves[number].terms)
            leaves[number] = dataclasses.replace(
                leaves[number], dtype=FLOAT, terms=terms, codes=frozenset()
            )
        self.structure = reading.collator.tree.unflatten(leaves)
        self.collator = Collator(self.structure, reading.collator.pad)
        self.size, self.may_skip, self.blocks = reader.size, reader.may_skip, reader.blocks
        self.sample_bytes = reader.sample_bytes * widest

    def read(self, ids: SampleIds, salts: SampleIds | None = None) -> Sequence[LeafValues]:
        values = list(self._reading.read(ids, salts))
        for leaf, pool in self._pools.items():
            try:
                values[leaf] = self._converted(values[leaf], pool)
            except UnfitValueError as error:
                # Skipped samples have shifted the rows.
                for row in np.arange(len(ids))[:, None] if len(values[leaf]) < len(ids) else ():
                    self.read(ids[row], None if salts is None else salts[row])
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
