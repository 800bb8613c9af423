"""Where one pass begins, and how far the loop that it feeds has come."""

import itertools
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from crossfeed.errors import DataWarning, callers_level
from crossfeed.loaders.core.ordering.order import Resharding, Start

PEEK_BATCHES = 3
"""A first pass that is dropped after at most this many batches was only a peek."""

_ticks = itertools.count()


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

    @property
    def is_empty(self) -> bool:
        return not self.place.reshardings and 0 <= self.pipeline.cardinality <= self.place.batches


class Progress(NamedTuple):
    """Says what the user's loop has had of one pass."""

    batches: int
    finished: bool
    live: bool
    """Whether the loop can still ask for more."""


class Consumer(Protocol):
    """Whatever stands between a pass and the user's loop, and may hold batches back."""

    batches_per_step: int | None
    """How many of the loader's batches make one of the loop's, if that is known."""
    is_training: bool
    """Whether it is a trainer's training loop, and so never a look at the data."""
    doubt: str | None
    """Why its count cannot be trusted."""

    def progress(self, delivered: Progress) -> Progress:
        """Returns the loop's progress, given that of the loader."""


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
    closed: bool = False
    abandoned: bool = False
    """Whether it was dropped or closed before its end."""
    read_ahead: int = 0
    """How many of those received a worker process may be holding back from the user."""
    stops_at_length: bool = False
    """The caller takes `length` batches, and never asks for the end."""
    saw_end: bool = False
    read_in_graph: bool = False
    """Whether a `tf.function` reads it, so that `received` is unknown."""
    consumer: Consumer | None = None
    read_at: int = field(default_factory=_ticks.__next__)
    """Orders passes by when they were last read."""
    _consumed: int = 0
    _is_outdated: bool = False

    def delivered(self) -> Progress:
        """Returns the progress of the loader's direct caller."""
        finished = self.saw_end or (self.stops_at_length and self.received == self.length)
        return Progress(self.received, finished, not (self.closed or finished))

    def progress(self) -> Progress:
        """Returns the progress of the user's loop, which is less if a framework reads ahead."""
        return self.consumer.progress(self.delivered()) if self.consumer else self.delivered()

    @property
    def finished(self) -> bool:
        return self.progress().finished

    @property
    def is_live(self) -> bool:
        return self.progress().live

    @property
    def is_training(self) -> bool:
        return self.consumer is not None and self.consumer.is_training

    @property
    def is_unused(self) -> bool:
        """Whether a framework has only read ahead in it."""
        return bool(self.received) and not self.progress().batches

    def following(self) -> EpochProgress:
        """Returns the start of a trainer's next epoch, which extra passes do not move."""
        return EpochProgress(self.deal + 1, self.epoch + (not self.is_unused))

    @property
    def peek_batches(self) -> int:
        """The most that a look takes, which is more through a `DataLoader` that batches."""
        return PEEK_BATCHES * ((self.consumer and self.consumer.batches_per_step) or 1)

    @property
    def was_a_peek(self) -> bool:
        if self.is_training:
            return self.abandoned and self.is_unused
        if self.resume and self.consumer:  # However much a look reads, it keeps a restored place.
            batches, finished, live = self.progress()
            if not (finished or live or batches == self.length) and batches <= self.peek_batches:
                return True
        return self.abandoned and self.received <= PEEK_BATCHES + self.read_ahead

    def count_batch(self) -> None:
        self.received += 1
        if self.read_ahead:  # A worker also fetches while the user's loop stands still.
            before, self._consumed = self._consumed, self.progress().batches
            if self._consumed == before:
                return
        self.read_at = next(_ticks)
        if self._is_outdated:
            self._is_outdated = False
            warnings.warn(
                "This iterator began before load_state_dict, so it goes on from its old place, and "
                "state_dict does not count it. Make a new iterator after loading a state.",
                DataWarning,
                stacklevel=callers_level(),
            )

    def outdate(self) -> None:
        """Notes that a state was loaded, which this pass does not follow."""
        self._is_outdated, self._consumed = True, self.progress().batches
