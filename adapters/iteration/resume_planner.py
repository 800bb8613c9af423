"""Where a loader's next pass begins, and how far its latest one has come."""

import functools

import tensorflow as tf

from crossfeed.adapters.iteration.epochs import EpochClock, EpochProgress, PassRecord, Resume
from crossfeed.loaders.tfdata.analysis import determinism, seeking

_ON_THE_LAST = "Call state_dict and load_state_dict on the loader that you iterate."
_ITSELF = seeking.Link()


class ResumePlanner:
    """One dataset's view of a clock. Loaders chained from each other count in different units."""

    def __init__(self, dataset: tf.data.Dataset, length: int | None, clock: EpochClock) -> None:
        self.dataset, self.length, self.clock = dataset, length, clock

    @functools.cached_property
    def _links(self) -> dict[tf.data.Dataset, seeking.Link | None]:
        return {**seeking.links(self.dataset), self.dataset: _ITSELF}

    @functools.cached_property
    def _is_opaque(self) -> bool:
        return determinism.is_opaque(self.dataset)

    def begin(self, counts: bool) -> PassRecord:
        while True:
            record = self.preview()
            if not counts or self.adopt(record):
                return record

    def preview(self) -> PassRecord:
        record = self.clock.preview_pass(self._links)
        record.length, record.checks_first_batch = self.length, self._is_opaque
        if record.resume is not None:
            self._plan_entry(record, record.resume)
        return record

    def adopt(self, record: PassRecord) -> bool:
        return self.clock.adopt(record, self._links)

    def forget_latest(self) -> None:
        """There is a new iterator, which has delivered nothing yet."""
        self.clock.forget_latest(self._links)

    def has_begun(self) -> bool:
        return self.dataset in self.clock.latest

    def place(self, *, at_start: bool = False) -> EpochProgress:
        """After what the latest iterator has delivered, or where it began."""
        record, link = self.clock.latest.get(self.dataset, (None, None))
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
        dataset, place = record.resume
        if dataset is self.dataset:
            return place
        if (batches := self._in_own_batches(record.resume)) is None:
            if (link := seeking.links(dataset).get(self.dataset)) is None:
                raise RuntimeError(f"Another loader of this chain was restored. {_ON_THE_LAST}")
            batches = place.batches * link.factor
        return place._replace(batches=batches, first_batch=None)

    def _in_own_batches(self, resume: Resume) -> int | None:
        link = self._links.get(resume.dataset)
        if link is None or not link.whole or resume.place.batches % link.factor:
            return None
        return resume.place.batches // link.factor

    def _plan_entry(self, record: PassRecord, resume: Resume) -> None:
        place, batches = resume.place, self._in_own_batches(resume)
        is_own = resume.dataset is self.dataset
        record.first_batch = place.first_batch if is_own else None
        record.checks_first_batch, record.length = False, None
        found = None
        if batches is not None:
            found = seeking.seek(self.dataset, batches, place.reshardings)
            if self.length is not None and not place.reshardings:
                record.length = max(self.length - batches, 0)
            if found is None and not place.reshardings:
                record.replay, record.checks_first_batch = batches, bool(record.first_batch)
                return
        if found is None:  # What is chained after the restored loader sees only its rest.
            found = seeking.seek(resume.dataset, place.batches, place.reshardings)
            if found is None or found.ends_early:
                raise RuntimeError(
                    f"This loader is chained from a restored one that cannot seek. {_ON_THE_LAST}"
                )
        record.starts = found.starts
