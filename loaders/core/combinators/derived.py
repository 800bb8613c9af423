"""The base of every source that is made of others."""

import abc
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

from crossfeed.loaders.core.fingerprint import Call, Fingerprint
from crossfeed.loaders.core.ordering.order import Order
from crossfeed.loaders.core.plan import Plan, Reading
from crossfeed.loaders.core.rescaling import Rescaling
from crossfeed.loaders.core.source import Source


class Derived(Source):
    """Combines the readings of its `sources`. Built again from those and `arguments`, it is equal.

    By default it leaves values as they are, so a conversion or a choice of leaves is handed down
    to the sources, where it can happen while the files are read.
    """

    _keeps_collator = False
    """Whether it only renumbers one source, and so needs no arrays for its leaves."""

    def __init__(self, sources: Sequence[Source], *arguments: Any) -> None:
        self._sources, self._arguments = [source._here() for source in sources], arguments
        recipe = partial(type(self), self._sources, *arguments)
        whole = self._keeps_collator
        readings = [each._reading if whole else each._of_arrays() for each in self._sources]
        super().__init__(self._combined(readings), recipe)

    @abc.abstractmethod
    def _combined(self, readings: list[Reading]) -> Reading: ...

    @abc.abstractmethod
    def _call(self) -> Call:
        """Names what is done to the sources, with all that decides its result."""

    def _with(self, sources: Sequence[Source]) -> Self:
        return type(self)(sources, *self._arguments)

    def _fingerprint(self, order: Order) -> Fingerprint:
        parts, call = [source._fingerprint(order) for source in self._sources], self._call()
        if len(parts) == 1:
            return parts[0].then(call)
        each = [(len(part.files), part.calls) for part in parts]
        files = [file for part in parts for file in part.files]
        return Fingerprint(files, (Call(call.name, {**call.arguments, "sources": each}),))

    def _check_order(self, order: Order) -> None:
        for source in self._sources:
            source._check_order(order)

    def _rescaled(self, rescaling: Rescaling) -> Source:
        return self._with([source._rescaled(rescaling) for source in self._sources])

    def _of_arrays(self) -> Reading:
        if not self._keeps_collator:
            return self._reading
        return self._combined([source._of_arrays() for source in self._sources])

    def _only(self, leaves: list[int]) -> Reading:
        return self._combined([source._only(leaves) for source in self._sources])

    def _as_dataset(self, plan: Plan) -> Any:
        if self._keeps_collator:
            return self._sources[0]._as_dataset(plan)
        return super()._as_dataset(plan)


def checked_sources(what: str, sources: Any) -> list[Source]:
    if not isinstance(sources, list | tuple) or not sources:
        raise TypeError(f"{what} takes a list of one or more sources, got {sources!r}")
    for source in sources:
        if not isinstance(source, Source):
            raise TypeError(
                f"{what} takes sources that can be indexed, got {type(source).__name__}. Wrap "
                "other data with as_source, and draw samples last."
            )
    return list(sources)
