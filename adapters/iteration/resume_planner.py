"""Works out where a loader's next pass begins, and how far its latest one has come."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

from crossfeed.adapters.iteration.epochs import EpochClock, EpochProgress, PassRecord, Resume
from crossfeed.loaders.core.fingerprint import Fact
from crossfeed.loaders.core.order import Resharding, Seed
from crossfeed.loaders.core.seeking import Link, Seek

_ON_THE_LAST = "Call state_dict and load_state_dict on the loader that you iterate."
_ITSELF = Link()


class Pipeline(Protocol):
    """What epochs and states need to know of whatever makes the batches: a plan, or a dataset."""

    cardinality: int
    """The batches in a pass, `ENDLESS` or `UNKNOWN_LENGTH`."""

    @property
    def last_stage(self) -> Any: ...

    @property
    def links(self) -> Mapping[Any, Link | None]:
        """Each stage, with how the batches follow its elements."""

    @property
    def is_opaque(self) -> bool:
        """Whether batches depend on foreign data or code, which only reading them can check."""

    def obstacles(self) -> list[str]:
        """Lists why a second run would not give the same batches."""

    def seeds(self) -> Sequence[Seed]:
        """Lists the seeds that matter, in an order that is the same for equal pipelines."""

    def facts(self, version: int) -> Iterable[Fact]:
        """Yields what goes into that version of the fingerprint."""

    def seek(self, position: int) -> Seek | None:
        """Returns the starts for a pass to begin at a batch, or None if it must be replayed."""


def seek(pipeline: Pipeline, position: int, reshardings: tuple[Resharding, ...]) -> Seek | None:
    found = pipeline.seek(position)
    return found and found.after(reshardings)


class ResumePlanner:
    """Tracks how far a loader has come in its epoch, and where a restored one starts.

    Loaders that are chained from each other share a clock, but each counts its own batches.
    """

    def __init__(self, pipeline: Pipeline, clock: EpochClock) -> None:
        self.pipeline, self.clock = pipeline, clock
        self.length = pipeline.cardinality if pipeline.cardinality >= 0 else None

    @functools.cached_property
    def _links(self) -> dict[Any, Link | None]:
        return {**self.pipeline.links, self.pipeline.last_stage: _ITSELF}

    def begin(self, counts: bool) -> PassRecord:
        while True:
            record = self.preview()
            if not counts or self.adopt(record):
                return record

    def preview(self) -> PassRecord:
        record = self.clock.preview_pass(self._links)
        record.length, record.checks_first_batch = self.length, self.pipeline.is_opaque
        if record.resume is not None:
            self._plan_entry(record, record.resume)
        return record

    def adopt(self, record: PassRecord) -> bool:
        return self.clock.adopt(record, self._links)

    def forget_latest(self) -> None:
        """Notes that there is a new iterator, which has delivered nothing yet."""
        self.clock.forget_latest(self._links)

    def has_begun(self) -> bool:
        return self.pipeline.last_stage in self.clock.latest

    def place(self, *, at_start: bool = False) -> EpochProgress:
        """Returns the progress of the latest iterator, or with `at_start` where it began."""
        record, link = self.clock.latest.get(self.pipeline.last_stage, (None, None))
        if record is None or (record.finished and not at_start and (link is None or link.whole)):
            return self._start_of(self.clock.preview_pass(self._links))
        start = self._start_of(record)
        if at_start:
            return start
        if record.read_in_graph:
            raise RuntimeError(
                "The latest pass is read inside a tf.function, where the loader cannot count its "
                "batches. Call next outside the function, or under Keras use cf.BackupLoader."
            )
        if link is None:
            raise RuntimeError(
                f"The latest pass was of a chained loader with other batches. {_ON_THE_LAST}"
            )
        return start._replace(
            batches=start.batches + record.received * link.factor,
            first_batch=record.first_batch if link is _ITSELF else start.first_batch,
        )

    def _start_of(self, record: PassRecord) -> EpochProgress:
        if record.resume is None:
            return EpochProgress(record.deal, record.epoch)
        pipeline, place = record.resume
        if pipeline.last_stage is self.pipeline.last_stage:
            return place
        if (batches := self._in_own_batches(record.resume)) is None:
            if (link := pipeline.links.get(self.pipeline.last_stage)) is None:
                raise RuntimeError(f"Another loader of this chain was restored. {_ON_THE_LAST}")
            batches = place.batches * link.factor
        return place._replace(batches=batches, first_batch=None)

    def _in_own_batches(self, resume: Resume) -> int | None:
        link = self._links.get(resume.pipeline.last_stage)
        if link is None or not link.whole or resume.place.batches % link.factor:
            return None
        return resume.place.batches // link.factor

    def _plan_entry(self, record: PassRecord, resume: Resume) -> None:
        place, batches = resume.place, self._in_own_batches(resume)
        is_own = resume.pipeline.last_stage is self.pipeline.last_stage
        record.first_batch = place.first_batch if is_own else None
        record.checks_first_batch, record.length = False, None
        found = None
        if batches is not None:
            found = seek(self.pipeline, batches, place.reshardings)
            if self.length is not None and not place.reshardings:
                record.length = max(self.length - batches, 0)
            if found is None and not place.reshardings:
                record.replay, record.checks_first_batch = batches, bool(record.first_batch)
                return
        if found is None:  # What is chained after the restored loader sees only its rest.
            found = seek(resume.pipeline, place.batches, place.reshardings)
            if found is None or found.ends_early:
                raise RuntimeError(
                    f"This loader is chained from a restored one that cannot seek. {_ON_THE_LAST}"
                )
        record.starts = found.starts
