"""`BackupLoader`: the Keras callback that brings a loader back to the batch after the backup's."""

import json
import os
import uuid
from typing import Any

import keras
import tensorflow as tf

from crossfeed.adapters.loader import Loader
from crossfeed.errors import DataError
from crossfeed.loaders.tfdata.analysis import history

FORMAT_VERSION = 1
_PREFIX = "crossfeed-loader-"


class BackupLoader(keras.callbacks.Callback):
    """Resumes `fit` with the next batch, beside a `BackupAndRestore` on the same folder.

    It saves the loader's place and the optimizer's step at the start of each epoch. The restored
    optimizer then tells how many steps were trained since, so the two cannot disagree, wherever the
    process was killed and however far Keras had read ahead. The model's own random state, as in
    dropout, is Keras's to restore.

    Each Keras epoch must be a whole pass of a known length, or the loader must be endless, with
    `steps_per_epoch`. Anything else raises an error, and so does a `tf.distribute` strategy, which
    bypasses the loader.

        backup = keras.callbacks.BackupAndRestore("backup/", save_freq=100)
        model.fit(loader, epochs=10, callbacks=[backup, BackupLoader(loader, "backup/")])
    """

    def __init__(self, loader: Loader, backup_dir: str | os.PathLike[str]) -> None:
        super().__init__()
        if not isinstance(loader, Loader):
            raise TypeError(f"loader must be a crossfeed.Loader, got {type(loader).__name__}")
        self._loader, self._folder = loader, os.fspath(backup_dir)

    def on_train_begin(self, logs: Any = None) -> None:
        planner = self._loader._planner
        self._endless = history.is_endless(self._loader.dataset)
        self._steps = self.params.get("steps")
        if not self._endless and self._steps != planner.length:
            raise ValueError(
                "BackupLoader needs epochs that are whole passes, or an endless loader. Leave out "
                "steps_per_epoch, or give fit and the callback loader.repeat()."
            )
        self._marks: list[dict[str, Any]] = []
        self._done = 0
        """Steps of the coming epoch that were trained before the restart."""
        self._checked = False
        planner.forget_latest()
        if marks := self._stored_marks():
            self._restore(marks)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch, self._trained, self._marked = epoch, 0, False
        if not self._endless:
            self._loader._planner.forget_latest()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if not self._marked:  # Not before, since another callback may call `set_epoch`.
            if not self._endless or not self._marks:
                self._state = self._loader._states.save(self._loader._planner.place(at_start=True))
            self._mark()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._trained = batch + 1
        if isinstance(self.model.optimizer, keras.optimizers.LossScaleOptimizer):
            if self._counter() != self._marks[-1]["counter"] + self._since_mark():
                self._mark()  # It has left out a step whose gradients overflowed.
        elif not self._checked:
            self._check_counting()
        if self._endless and self._done and self._done + self._trained >= self._steps:
            self.model.stop_training = self.model.stop_training or _TrueOnce()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._endless:
            self._state = _advanced(self._state, self._trained)
        self._done = 0

    def _counter(self) -> int:
        """Returns the optimizer's steps. `iterations` omits any that only accumulate gradients."""
        optimizer = getattr(self.model.optimizer, "inner_optimizer", self.model.optimizer)
        return int(keras.ops.convert_to_numpy(optimizer.variables[0]))

    def _since_mark(self) -> int:
        return int(self._done + self._trained - self._marks[-1]["step"])

    def _check_counting(self) -> None:
        self._checked = True
        if not self._loader._planner.has_begun():
            raise ValueError(
                "fit does not iterate the loader that BackupLoader was given. Pass both the same "
                "one. A tf.distribute strategy bypasses loaders, and is not supported."
            )
        if not 0 < self._counter() - self._marks[-1]["counter"] <= self._trained:
            raise ValueError("BackupLoader needs a train_step that steps model.optimizer once.")

    def _mark(self) -> None:
        self._marked = True
        state = _advanced(self._state, self._trained)
        step = self._done + self._trained
        mark = {"counter": self._counter(), "epoch": self._epoch, "step": step, "state": state}
        self._marks.append(mark)
        text = json.dumps({"version": FORMAT_VERSION, "marks": self._marks})
        tf.io.gfile.makedirs(self._folder)
        partial = tf.io.gfile.join(self._folder, f".{uuid.uuid4().hex}")
        with tf.io.gfile.GFile(partial, "w") as file:
            file.write(text)
        tf.io.gfile.rename(partial, self._path(state), overwrite=True)

    def _path(self, state: dict[str, Any]) -> str:
        """Returns this shard's own file, since ranks may share the folder."""
        shard = "".join(filter(str.isalnum, state["pipeline"].get("shard_index", "0")))
        return str(tf.io.gfile.join(self._folder, f"{_PREFIX}{shard}.json"))

    def _stored_marks(self) -> list[list[dict[str, Any]]]:
        """Reads the marks that each rank has stored, with this rank's first."""
        names = tf.io.gfile.listdir(self._folder) if tf.io.gfile.isdir(self._folder) else []
        paths = [tf.io.gfile.join(self._folder, n) for n in names if n.startswith(_PREFIX)]
        own = self._path(self._loader._states.save(self._loader._planner.place(at_start=True)))
        return [_read(path) for path in sorted(paths, key=lambda path: (path != own, path))]

    def _restore(self, of_ranks: list[list[dict[str, Any]]]) -> None:
        self._backup(self._folder).on_train_begin()  # The user's may come after this callback.
        counter = self._counter()
        earlier = [[mark for mark in marks if mark["counter"] <= counter] for marks in of_ranks]
        if not any(earlier):  # Killed before the first backup of a model that was trained already.
            return
        self._marks = max(filter(None, earlier), key=lambda marks: marks[-1]["counter"])
        mark = self._marks[-1]
        since, epoch = counter - mark["counter"], mark["epoch"]
        state, self._done = _advanced(mark["state"], since), mark["step"] + since
        self._loader.load_state_dict(state)
        if self._done >= self._steps if self._endless else self._done and self._nothing_is_left():
            epoch, self._done = epoch + 1, 0
            if not self._endless:
                ended = {"batches": 0, "handovers": [], "first_batch": None}
                self._loader.load_state_dict({**state, **ended, "epoch": state["next_epoch"]})
        self._state = self._loader._states.save(self._loader._planner.place(at_start=True))
        self._start_keras_at(epoch)

    def _nothing_is_left(self) -> bool:
        length = self._loader._planner.preview().length
        if length is not None:
            return length == 0
        feed, passes = self._loader._tensor_feed, self._loader._passes
        probe = feed.iterator(passes, counts=False)
        try:
            return next(probe, None) is None
        finally:
            probe.close()

    def _start_keras_at(self, epoch: int) -> None:
        """Correct the backup's epoch, which lags after an epoch's last step and after a restart."""
        staging = tf.io.gfile.join(self._folder, f".{uuid.uuid4().hex}")
        self._backup(staging).on_epoch_end(epoch - 1)
        for name in tf.io.gfile.listdir(staging):
            source, target = (tf.io.gfile.join(folder, name) for folder in (staging, self._folder))
            tf.io.gfile.rename(source, target, overwrite=True)
        tf.io.gfile.rmtree(staging)
        self._backup(self._folder).on_train_begin()

    def _backup(self, folder: str) -> Any:
        backup = keras.callbacks.BackupAndRestore(folder)
        backup.set_model(self.model)
        return backup


class _TrueOnce:
    """Ends the epoch but not `fit` when set as `stop_training`. Other callbacks can still stop."""

    def __init__(self) -> None:
        self._answers = iter([True])

    def __bool__(self) -> bool:
        return next(self._answers, False)


def _advanced(state: Any, batches: int) -> dict[str, Any]:
    later = max(state["next_epoch"], state["epoch"] + 1)
    return {**state, "batches": state["batches"] + batches, "next_epoch": later}


def _read(path: str) -> list[dict[str, Any]]:
    try:
        with tf.io.gfile.GFile(path) as file:
            stored = json.load(file)
        version, marks = stored["version"], stored["marks"]
    except (KeyError, TypeError, ValueError):
        raise DataError(f"{path!r} is damaged. Delete the backup to start afresh.") from None
    if version != FORMAT_VERSION:
        raise DataError(f"{path!r} has version {version!r}, which needs a newer crossfeed.")
    return list(marks)
