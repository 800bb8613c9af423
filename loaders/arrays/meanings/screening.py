"""Look for rare gaps in what was read, at little cost to the variables that have none."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crossfeed.loaders.arrays.compiled.loop import Kernel
from crossfeed.loaders.arrays.compiled.samples import CompiledSamples
from crossfeed.loaders.arrays.storage.layouts import RareGaps
from crossfeed.loaders.core.conversion import Cast, Conversion, RangeCheck, Rescale, Standardize
from crossfeed.loaders.core.ordering.order import SampleIds
from crossfeed.loaders.core.rescaling import FLOAT

_UNSPOKEN = RangeCheck("", "", "")  # The loop only gives up, and words no error.


class GapScreen:
    """Screens one field, whose values are read as `dtype`. `gaps` has an entry for each segment."""

    def __init__(self, gaps: Sequence[RareGaps | None], dtype: np.dtype[Any]) -> None:
        self._gaps, self._dtype = gaps, dtype
        self.is_needed = any(gaps)
        self._low = max((each.low for each in gaps if each), default=-math.inf)
        self._high = min((each.high for each in gaps if each), default=math.inf)
        self._checked: dict[Conversion | None, Conversion | None] = {}
        self.loop_gave_up = False
        """Where it does so once, if only at a NaN, it would read most batches twice."""

    def kernels(self, compiled: CompiledSamples, conversion: Conversion | None) -> list[Kernel]:
        """Returns kernels that convert, and give up at a gap. Without any, `decode` must look."""
        if not self.is_needed:
            return compiled.kernels_for(conversion)
        if conversion not in self._checked:
            self._checked[conversion] = self._with_check(conversion)
        checked = self._checked[conversion]
        return compiled.kernels_for(checked) if checked and not self.loop_gave_up else []

    def decode(self, samples: NDArray[Any], segments: SampleIds) -> None:
        """Deals in place with the gaps in samples that no kernel has screened."""
        if not self.is_needed:
            return
        is_low = self._low > -math.inf and np.fmin.reduce(samples, None) < self._low
        if is_low or (self._high < math.inf and np.fmax.reduce(samples, None) > self._high):
            for segment in set(segments.tolist()):
                if gaps := self._gaps[segment]:
                    rows = segments == segment
                    samples[rows] = gaps.decode(samples[rows])

    def _with_check(self, conversion: Conversion | None) -> Conversion | None:
        """Returns a conversion that does the same and refuses all gaps, if there is one."""
        low, high = float(self._low), float(self._high)
        is_exact = np.can_cast(self._dtype, FLOAT)
        if not is_exact:  # The loop checks after rounding, which may move a gap onto a bound.
            low, high = (
                bound + inward * (abs(bound) * 2**-22 + 2**-126) if math.isfinite(bound) else bound
                for bound, inward in ((low, 1), (high, -1))
            )
        if conversion == Cast(FLOAT) or (conversion is None and self._dtype == FLOAT):
            return Rescale(FLOAT, (low, high), check=_UNSPOKEN)
        if isinstance(conversion, Standardize) and (conversion.earlier or is_exact):
            earlier: Any = self._with_check(conversion.earlier or Cast(FLOAT))
            return dataclasses.replace(conversion, earlier=earlier) if earlier else None
        if isinstance(conversion, Rescale) and conversion.check and not conversion.clip:
            is_within = low <= conversion.source[0] and conversion.source[1] <= high
            return conversion if is_within else None
        return None
