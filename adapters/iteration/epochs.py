"""Tracks a loader's deal and epoch, which passes count, and where a restored one goes on."""

import threading
from collections.abc import Container, Iterable, Mapping
from typing import Any, Literal

from crossfeed.adapters.iteration.current_pass import Current, RecentPasses
from crossfeed.adapters.iteration.pass_record import EpochProgress, PassRecord, Resume

Choice = Literal["set_epoch", "state"]


class EpochClock:
    """Hands out one epoch per pass. A loader shares its clock with those chained from it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._recent = RecentPasses()
        self._set(0, 0, {}, None, None)

    def _set(
        self,
        deal: int,
        epoch: int,
        seeds: Mapping[Any, int],
        resume: Resume | None,
        choice: Choice | None,
    ) -> None:
        with self._lock:
            self.deal, self._epoch, self.seeds, self._resume = deal, epoch, seeds, resume
            self._choice, self._peek_is_free = choice, True
            self._first: PassRecord | None = None

    def restore(
        self, deal: int, epoch: int, seeds: Mapping[Any, int], resume: Resume | None
    ) -> None:
        """`epoch` is that of the pass after the resumed one, if there is such a one."""
        with self._lock:
            self._set(deal, epoch, seeds, resume, "state")
            self._recent.outdate()

    def set_epoch(self, epoch: int) -> None:
        with self._lock:
            self.go_to(epoch, epoch, "set_epoch")
            self._recent.pause()

    def go_to(self, deal: int, epoch: int, choice: Choice | None = None) -> None:
        """A loop that sets each epoch must not lose the restored place in its first one."""
        resume = self.resume
        if resume is not None and resume.place.epoch == epoch:
            self._set(deal, epoch + 1, self.seeds, resume, choice)
        else:
            self._set(deal, epoch, self.seeds, None, choice)

    def enter(self, pipeline: Any, place: EpochProgress) -> None:
        """Lets the next pass begin at a place that a trainer has counted."""
        self._set(place.deal, place.epoch + 1, self.seeds, Resume(pipeline, place), None)

    @property
    def choice(self) -> Choice | None:
        """How the user has chosen the next pass, if at all."""
        is_unused = self._peek_is_free or (self._first is not None and self._first.was_a_peek)
        return self._choice if is_unused else None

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
            self._recent.add(record, links)
            return True

    def current(self, stage: Any) -> Current:
        with self._lock:
            return self._recent.current(stage)

    def pause(self, stages: Iterable[Any], iterator: object) -> None:
        with self._lock:
            self._recent.pause(stages, iterator)

    def copy(self) -> "EpochClock":
        twin = EpochClock()
        twin._set(self.deal, self.next_epoch, self.seeds, self.resume, self.choice)
        twin._peek_is_free = self._peek_is_free
        return twin
