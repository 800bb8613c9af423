"""Joins the frameworks between a loader and the user's loop: `DataLoader`, accelerate, Lightning.

Each may hold batches back, so the outermost one says how many were consumed. A trainer also says
which epoch it is.
"""

import itertools
import os
import sys
import threading
import warnings
import weakref
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

from crossfeed.adapters.integrations.accelerate_loader import Prepared, unwrapped
from crossfeed.adapters.integrations.call_stack import module_of
from crossfeed.adapters.integrations.lightning_fit import Fit
from crossfeed.adapters.integrations.torch_iterator import TorchIterator
from crossfeed.adapters.iteration.pass_record import PassRecord, Progress
from crossfeed.adapters.iteration.resume_planner import ResumePlanner
from crossfeed.errors import DataWarning, callers_level

_PREFETCH_FACTOR = 2  # torch's default, which the free look has always gone by.


@dataclass(eq=False)
class Callers:
    """The frameworks that are asking for a pass."""

    torch: TorchIterator | None = None
    accelerate: Prepared | None = None
    lightning: Fit | None = None

    @classmethod
    def of(cls, frame: FrameType) -> "Callers":
        return cls(TorchIterator.calling(frame), Prepared.calling(frame), Fit.calling(frame))

    def __bool__(self) -> bool:
        return bool(self.torch or self.accelerate or self.lightning)

    @property
    def read_ahead(self) -> int:
        return _PREFETCH_FACTOR * self.torch.workers if self.torch else 0


class FrameworkConsumer:
    """The `Consumer` of one pass through these frameworks."""

    def __init__(self, callers: Callers, loader: object) -> None:
        torch, self._prepared, fit = callers.torch, callers.accelerate, callers.lightning
        self._torch = torch.begin_pass() if torch else None
        self._has_workers = bool(torch and torch.workers)
        self._is_stateful = bool(torch and torch.is_stateful)
        self.batches_per_step = _batches_per_step(callers, loader)
        self.is_training = fit is not None
        self._fit = fit if fit and fit.counts_batches else None
        self._opened_at = self._first_step = fit.steps if fit else 0
        if fit and fit.reads_ahead and not fit.starts_epoch and len(fit.loader_ids) > 1:
            self._first_step += 1  # Lightning starts the shorter loader again a step early.

        self.doubt: str | None = None
        if self._has_workers or self._prepared or (self._fit and self._fit.reads_ahead):
            if self.batches_per_step is None:
                self.doubt = (
                    "The loader is read ahead through a wrapper, so the state may count batches "
                    "that you have not had. Pass on the loader itself, or save a "
                    "StatefulDataLoader around the wrapper."
                )
            elif torch and self._has_workers and not (torch.counts_from_zero or self._fit):
                self.batches_per_step = None
                self.doubt = "Workers read ahead. Call state_dict on the StatefulDataLoader."

    def progress(self, delivered: Progress) -> Progress:
        if self.batches_per_step is None:
            return delivered
        found = self._in_steps(delivered, self.batches_per_step)
        if found is None:
            return delivered
        return found._replace(batches=min(found.batches * self.batches_per_step, delivered.batches))

    def _in_steps(self, delivered: Progress, per_step: int) -> Progress | None:
        torch, found = self._torch, None
        if torch and self._has_workers:
            finished = torch.is_replaced or torch.has_told_of_the_end
            found = Progress(torch.steps, finished, torch.is_alive and not finished)
        elif torch and not self._is_stateful:
            # To fill a short last batch, a DataLoader reads the end before the loop is told of it.
            is_short = delivered.batches % per_step
            waits = bool(delivered.finished and is_short and torch.is_alive)
            found = Progress(torch.steps, delivered.finished and not waits, delivered.live or waits)
        elif torch and self._prepared:  # A restored StatefulDataLoader does not count from zero.
            found = delivered._replace(batches=-(-delivered.batches // per_step))
        if self._prepared and torch and found:
            live = torch.is_alive and not torch.is_replaced
            return self._prepared.progress(found._replace(live=live))
        if self._fit:
            steps = max(self._fit.steps - self._first_step, 0)
            inner = found or delivered
            has_more = steps * per_step < delivered.batches
            finished = self._fit.has_finished_epoch(self._opened_at)
            live = self._fit.is_running and not finished and (inner.live or has_more)
            return Progress(steps, finished, live)
        return found


def allows_for_read_ahead(caller: FrameType) -> bool:
    """Tells whether this is accelerate's StatefulDataLoader, which saves before it reads ahead."""
    return module_of(caller).startswith("torchdata.") and Prepared.calling(caller) is not None


def _batches_per_step(callers: Callers, loader: object) -> int | None:
    """Returns None if an object of the user's own stands in between, which could do anything."""
    torch, fit = callers.torch, callers.lightning
    if torch is None:
        return 1 if fit and id(loader) in fit.loader_ids else None
    dataset, processes = unwrapped(torch.dataset)
    if dataset is not loader or (fit and id(loader) not in fit.dataset_ids):
        return None
    return torch.batch_size * processes


class _Led(NamedTuple):
    trainer: object
    epoch: int
    """As the trainer counts."""
    record: PassRecord


class TrainerEpochs:
    """Moves a loader on by one deal and epoch for each epoch of a trainer.

    It adds to what the loader had, so a loaded state and the user's `set_epoch` stay in force.
    """

    def __init__(self) -> None:
        self._latest: _Led | None = None

    def note(self, callers: Callers, record: PassRecord) -> None:
        if callers.lightning:
            self._latest = _Led(callers.lightning.batch_progress, callers.lightning.epoch, record)
        elif callers.accelerate:
            self._latest = _Led(None, callers.accelerate.epoch, record)
            if callers.accelerate.skips and record.resume:
                warnings.warn(
                    "The loaded state has skipped batches already, and skip_first_batches skips "
                    "more. Use only one of the two.",
                    DataWarning,
                    stacklevel=callers_level(),
                )

    def follow_accelerate(self, prepared: Prepared, planner: ResumePlanner) -> None:
        clock, latest = planner.clock, self._latest
        if clock.choice and prepared.is_reader:
            epoch = clock.next_epoch
            if clock.resume and not clock.resume.is_empty:
                epoch = clock.resume.place.epoch
            clock.go_to(epoch, epoch, clock.choice)
            return
        epoch = prepared.epoch
        if latest and latest.trainer is None:
            epoch = max(epoch + latest.record.epoch - latest.epoch, 0)
        clock.go_to(epoch, epoch)

    def follow_lightning(
        self, fit: Fit, loader: Any, planner: ResumePlanner, batches_per_step: int | None
    ) -> bool:
        """Chooses the next pass, and returns whether the trainer must get an empty one first."""
        latest, is_idle = self._latest, fit.is_idle
        was_missed = not planner.clock.choice and fit.load_missed_state(
            loader, loader.load_state_dict
        )
        if planner.clock.choice:
            if planner.clock.choice == "state":
                fit.settle_restored_place(planner, batches_per_step, was_missed)
        elif latest and latest.trainer is fit.batch_progress and fit.epoch >= latest.epoch:
            if fit.epoch > latest.epoch:
                fit.check_resharded_epoch(latest.record, planner, batches_per_step)
                planner.clock.go_to(*latest.record.following()[:2])
            elif fit.starts_epoch and latest.record.is_unused:
                planner.clock.go_to(latest.record.deal, latest.record.epoch)
        elif not is_idle:
            fit.go_to_own_place(planner, loader, batches_per_step)
        fit.reuse()
        return is_idle


# Workers ask for their passes from another process, so their callers are noted as they start.
_numbers = itertools.count(1)
_of_workers: dict[int, Callers] = {}
_forking = threading.local()


def note_workers_callers() -> int:
    """Returns the number by which the worker that is being started names its callers."""
    callers = Callers.of(sys._getframe())
    if callers.torch is None:
        return 0
    number = next(_numbers)
    _of_workers[number] = callers
    weakref.finalize(callers.torch.iterator, _of_workers.pop, number, None)
    return number


def workers_callers(number: int) -> Callers:
    return _of_workers.get(number) or Callers()


def number_at_fork() -> int:
    """Returns, in a forked worker, what `note_workers_callers` gave in its parent."""
    return getattr(_forking, "number", 0)


def _before_fork() -> None:
    _forking.number = note_workers_callers()


os.register_at_fork(before=_before_fork)
