"""Works out where a loader's next pass begins, and how far its latest one has come."""

import functools
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

from crossfeed.adapters.iteration.epochs import EpochClock
from crossfeed.adapters.iteration.pass_record import EpochProgress, PassRecord, Resume
from crossfeed.errors import DataWarning, callers_level
from crossfeed.loaders.core.fingerprint import Fact
from crossfeed.loaders.core.ordering.order import Resharding, Seed
from crossfeed.loaders.core.ordering.seeking import Link, Seek

_ON_THE_LAST = "Call state_dict and load_state_dict on the loader that you iterate."
_RIVALS = (
    "The state is that of the pass that was read last, but another iterator of this loader is in "
    "the middle of its own. Close that one if you are done with it, or else make extra passes over "
    "copy.copy(loader)."
)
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
        self._warned: set[str] = set()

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

    def forget_latest(self, iterator: object = None) -> None:
        """Notes that there is a new iterator, which has delivered nothing yet."""
        self.clock.pause(self._links, iterator)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the next epoch, and warns if that throws a restored place away."""
        clock = self.clock
        if clock.resume is not None:
            place = clock.resume.place
            is_lost = epoch < place.epoch or (epoch > place.epoch and not clock.resume.is_empty)
        else:
            # Extra passes can put the count ahead of a loop that sets each epoch, but not the deal.
            place = EpochProgress(clock.deal, clock.next_epoch)
            is_lost = clock.choice == "state" and clock.deal + 1 != epoch < place.epoch
        if is_lost:
            warnings.warn(
                f"set_epoch({epoch}) drops the restored place, which is after {place.batches} "
                f"batches of epoch {place.epoch}. Start your loop at state['epoch']. If you end "
                "epochs early on purpose, call set_epoch for the next one before you save.",
                DataWarning,
                stacklevel=callers_level(),
            )
        clock.set_epoch(epoch)

    def has_begun(self) -> bool:
        return self.clock.current(self.pipeline.last_stage).record is not None

    def place(self, *, at_start: bool = False, as_delivered: bool = False) -> EpochProgress:
        """Returns how far the user's loop has come.

        Args:
            at_start: Return where its pass began.
            as_delivered: Count the batches that a framework holds back too, since it is the one
                that asks, and allows for them.
        """
        record, link, rival = self.clock.current(self.pipeline.last_stage)
        if record is None:
            return self._start_of(self.clock.preview_pass(self._links))
        if at_start:
            return self._start_of(record)
        progress = record.delivered() if as_delivered else record.progress()
        if rival is not None:
            self.warn_once(_RIVALS)
        if progress.finished and (link is None or link.whole):
            if record.is_training and not self.clock.choice:
                return record.following()
            return self._start_of(self.clock.preview_pass(self._links))
        if record.consumer and record.consumer.doubt and not as_delivered:
            self.warn_once(record.consumer.doubt)
        start = self._start_of(record)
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
            batches=start.batches + progress.batches * link.factor,
            first_batch=record.first_batch if link is _ITSELF else start.first_batch,
        )

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, DataWarning, stacklevel=callers_level())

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
