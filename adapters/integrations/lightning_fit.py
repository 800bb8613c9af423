"""Follows the training loop of Lightning's `Trainer`. It imports no Lightning.

Lightning tells a loader neither its epoch nor how many batches were trained on, and it restores a
loader from only some checkpoints. All of that is read from its fit loop, in part from private
attributes. The tests run the real one, and fail if those change.
"""

import contextlib
import math
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from crossfeed.adapters.integrations.call_stack import methods_in
from crossfeed.adapters.iteration.pass_record import EpochProgress, PassRecord
from crossfeed.adapters.iteration.resume_planner import ResumePlanner

_PACKAGES = "lightning.pytorch", "pytorch_lightning"
_FETCHERS = [f"{package}.loops.fetchers" for package in _PACKAGES]
_FIT_LOOPS = [f"{package}.loops.fit_loop" for package in _PACKAGES]


class Fit:
    """Says where `Trainer.fit` stood when it asked for a pass, and counts its steps from there."""

    def __init__(self, loop: Any, starts_epoch: bool) -> None:
        fetcher = loop._data_fetcher
        self._fetcher = weakref.ref(fetcher)
        self.batch_progress = loop.epoch_loop.batch_progress
        self._epoch_progress = loop.epoch_progress
        self.starts_epoch = starts_epoch
        """False if a loader that has run out is started again within the epoch."""
        self.counts_batches = not hasattr(fetcher, "_batch_idx")
        """False if `training_step` takes the iterator, and as many batches as it likes."""
        loaders = fetcher.combined_loader.flattened
        self.loader_ids = [id(loader) for loader in loaders]
        self.dataset_ids = [id(getattr(loader, "dataset", None)) for loader in loaders]
        self._stateful_ids = [id(each) for each in loaders if hasattr(each, "load_state_dict")]
        limits = fetcher.combined_loader.limits
        self._length: float = limits[0] if len(limits) == 1 else math.inf
        self.reads_ahead = math.inf in limits

        loop = _restored(loop)
        batches, epochs = loop.epoch_loop.batch_progress, loop.epoch_progress.current
        self._steps, self._epoch = int(batches.total.processed), int(epochs.processed)
        is_resuming = starts_epoch and getattr(loop.epoch_loop, "is_resuming", False)
        self._unloaded_states = loop._combined_loader_states_to_load if is_resuming else []
        self._was_complete = _is_complete(batches)
        restarting = loop.epoch_loop.restarting
        self._done = batches.current.processed if restarting and not self._was_complete else 0
        self.is_idle = False
        """Whether it only closes an epoch whose batches were all trained on before the restart."""
        if restarting and self._was_complete:
            total = batches.total
            self.is_idle = not total.ready == total.processed == total.completed + 1
            self._epoch += not self.is_idle and epochs.ready > epochs.processed

    @classmethod
    def calling(cls, frame: FrameType) -> "Fit | None":
        """Returns the fit whose training batches this frame is fetching, if there is one."""
        fetching = list(methods_in(frame, *_FETCHERS))
        for loop, _ in methods_in(frame, *_FIT_LOOPS) if fetching else ():
            if any(fetcher is loop._data_fetcher for fetcher, _ in fetching):
                return cls(loop, fetching[-1][1].f_code.co_name == "__iter__")
        return None

    @property
    def is_running(self) -> bool:
        return self._fetcher() is not None

    @property
    def epoch(self) -> int:
        return max(self._epoch, int(self._epoch_progress.current.processed))

    @property
    def steps(self) -> int:
        """The batches that were trained on, in all epochs."""
        return max(self._steps, int(self.batch_progress.total.processed))

    def has_finished_epoch(self, step: int) -> bool:
        """Tells whether the epoch that holds this step is over, however many batches it had."""
        if self.steps - self.batch_progress.current.processed > step:
            return True
        # After a restart, the flag can be left over from the epoch before.
        return self.steps > step and _is_complete(self.batch_progress)

    def reuse(self) -> None:
        """Notes that a pass was opened, since persistent workers ask again for later ones."""
        self.is_idle = self.starts_epoch = False
        self._done, self._unloaded_states = 0, []

    def load_missed_state(self, loader: object, load: Callable[[Any], None]) -> bool:
        """Loads the checkpoint's state where Lightning has not, as at the end of an epoch."""
        for owner, state in zip(self._stateful_ids, self._unloaded_states, strict=False):
            if owner == id(loader):
                if self._done:
                    load(state)
                    return True
                with contextlib.suppress(ValueError):  # A new epoch may well be on other data.
                    load(state)
                    return True
        return False

    def settle_restored_place(
        self, planner: ResumePlanner, batches_per_step: int | None, was_missed: bool
    ) -> None:
        """Corrects a restored place that was saved without knowledge of the trainer's count."""
        clock = planner.clock
        if clock.resume is None:
            return
        pipeline, place = clock.resume
        if not self._done and (self._was_complete or was_missed):
            clock.go_to(place.deal + 1, place.epoch + 1)
        elif self._done and self.reads_ahead and batches_per_step and len(self.loader_ids) == 1:
            trained = self._done * batches_per_step
            if place.batches == trained + batches_per_step and not place.reshardings:
                clock.enter(pipeline, place._replace(batches=trained))

    def go_to_own_place(
        self, planner: ResumePlanner, loader: object, batches_per_step: int | None
    ) -> None:
        """Takes a loader that has no state to where the trainer's counts say that it was."""
        # Lightning's own number runs ahead once `max_steps` has ended a run within an epoch.
        before = self.steps - self._done
        epochs, rest = divmod(before, self._length or math.inf)
        epoch = self.epoch if rest else int(epochs)
        if not self._done:
            # Passes before the fit may count only if a state will bring them to the next run.
            own = planner.clock.next_epoch if id(loader) in self.loader_ids else 0
            planner.clock.go_to(epoch, max(epoch, own if not self.steps else 0))
            return
        pipeline = planner.pipeline
        if batches_per_step and self.counts_batches and len(self.loader_ids) == 1:
            place = EpochProgress(epoch, epoch, self._done * batches_per_step)
            planner.clock.enter(pipeline, place)
            is_seeded = all(seed.given is not None for seed in pipeline.seeds())
            if not rest and is_seeded and not pipeline.obstacles():
                return
        else:
            planner.clock.go_to(epoch, epoch)
        planner.warn_once(
            "Lightning resumes in the middle of an epoch, but its checkpoint has no state of this "
            "loader, so samples may be repeated or left out. Give the Trainer the loader itself."
        )

    def check_resharded_epoch(
        self, ended: PassRecord, planner: ResumePlanner, batches_per_step: int | None
    ) -> None:
        """Warns if Lightning's count of steps has cut the rest of an epoch short."""
        is_unlimited = self._length * (batches_per_step or 1) >= (planner.length or math.inf)
        if ended.resume and ended.resume.place.reshardings and not ended.saw_end and is_unlimited:
            planner.warn_once(
                "Lightning has ended the resumed epoch by its count of steps, which left samples "
                "out. Change the number of ranks or the batch size between epochs."
            )


def _is_complete(batches: Any) -> bool:
    return bool(batches.is_last_batch and batches.current.processed == batches.current.ready)


def _restored(loop: Any) -> Any:
    """Returns the loop as its checkpoint will leave it.

    `estimated_stepping_batches` makes Lightning open its loaders before it restores the loop.
    """
    pending = loop.trainer._checkpoint_connector._loaded_checkpoint.get("loops")
    if pending is None:
        return loop
    twin = type(loop)(loop.trainer)
    twin.epoch_loop.max_steps = loop.max_steps
    twin.load_state_dict(pending["fit_loop"])
    return twin
