"""Tracks a loader's deal and epoch, which passes count, and where a restored one goes on."""

import threading
import weakref
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from crossfeed.loaders.core.order import Resharding, Start

PEEK_BATCHES = 3
"""A first pass that is dropped after at most this many batches was only a peek."""


class EpochProgress(NamedTuple):
    """Says how far a loader has come in which epoch."""

    deal: int
    epoch: int
    batches: int = 0
    """How many were delivered in this epoch, or since its last resharding."""
    reshardings: tuple[Resharding, ...] = ()
    first_batch: str | None = None
    """The checksum of the epoch's first batch, where a replay has nothing else to go by."""


class Resume(NamedTuple):
    """The rest of an epoch, for the next pass over a `Pipeline` or over one chained from it."""

    pipeline: Any
    place: EpochProgress


@dataclass(eq=False)
class PassRecord:
    """Says where one pass begins, and records how far it has come."""

    deal: int
    epoch: int
    seeds: Mapping[Any, int]
    """The restored value of each `Seed` that was not given."""
    resume: Resume | None = None
    starts: Mapping[Any, Start] = field(default_factory=dict)
    replay: int = 0
    """How many batches to read and throw away first."""
    first_batch: str | None = None
    checks_first_batch: bool = False
    length: int | None = None
    """How many batches the pass will deliver, if that is known."""
    received: int = 0
    """Batches that the caller has taken; prefetched ones are not among them."""
    abandoned: bool = False
    """Whether it was dropped or closed before its end."""
    read_ahead: int = 0
    """How many of those received the caller may be holding back from the user."""
    stops_at_length: bool = False
    """The caller takes `length` batches, and never asks for the end."""
    saw_end: bool = False
    read_in_graph: bool = False
    """Whether a `tf.function` reads it, so that `received` is unknown."""

    @property
    def was_a_peek(self) -> bool:
        return self.abandoned and self.received <= PEEK_BATCHES + self.read_ahead

    @property
    def finished(self) -> bool:
        return self.saw_end or (self.stops_at_length and self.received == self.length)


class EpochClock:
    """Hands out one epoch per pass. A loader shares its clock with those chained from it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.latest: weakref.WeakKeyDictionary[Any, tuple[PassRecord, Any]]
        """For each stage, the last pass that read it, and that pass's link to it."""
        self.restore(0, 0, {}, None)

    def restore(
        self, deal: int, epoch: int, seeds: Mapping[Any, int], resume: Resume | None
    ) -> None:
        """`epoch` is that of the pass after the resumed one, if there is such a one."""
        with self._lock:
            self.deal, self._epoch, self.seeds, self._resume = deal, epoch, seeds, resume
            self._peek_is_free = True
            self._first: PassRecord | None = None
            self.latest = weakref.WeakKeyDictionary()

    def set_epoch(self, epoch: int) -> None:
        """A loop that sets each epoch must not lose the restored place in its first one."""
        resume = self.resume
        if resume is not None and resume.place.epoch == epoch:
            self.restore(epoch, epoch + 1, self.seeds, resume)
        else:
            self.restore(epoch, epoch, self.seeds, None)

    @property
    def next_epoch(self) -> int:
        """The epoch of the next pass that is not a resumed one."""
        first = self._first
        if first is not None and first.resume is None and first.was_a_peek:
            return first.epoch
        return self._epoch

    @property
    def resume(self) -> Resume | None:
        first = self._first
        return self._resume or (first.resume if first and first.was_a_peek else None)

    def preview_pass(self, stages: Container[Any]) -> PassRecord:
        """Returns the pass that would come next over these stages, without counting it."""
        resume = self.resume
        if resume is None or resume.pipeline.last_stage not in stages:
            return PassRecord(self.deal, self.next_epoch, self.seeds)
        return PassRecord(resume.place.deal, resume.place.epoch, self.seeds, resume)

    def adopt(self, record: PassRecord, links: Mapping[Any, Any]) -> bool:
        """Count a previewed pass, unless the clock has moved since."""
        with self._lock:
            due = self.preview_pass(links)
            if (record.deal, record.epoch, record.seeds) != (due.deal, due.epoch, due.seeds):
                return False
            if record.resume is not due.resume:
                return False
            if record.resume is None:
                self._epoch, self._resume = record.epoch + 1, self.resume
            else:
                self._epoch, self._resume = self.next_epoch, None
            self._first = record if self._peek_is_free else None
            self._peek_is_free = False
            self.latest.update({stage: (record, link) for stage, link in links.items()})
            return True

    def forget_latest(self, stages: Iterable[Any]) -> None:
        with self._lock:
            for stage in stages:
                self.latest.pop(stage, None)

    def copy(self) -> "EpochClock":
        twin = EpochClock()
        twin.restore(self.deal, self.next_epoch, self.seeds, self.resume)
        twin._peek_is_free = self._peek_is_free
        return twin
