"""A small training run that can be stopped. As a program, it kills itself after some steps."""

import os
import signal
import sys
from pathlib import Path

import keras
import numpy as np

import crossfeed as cf
from tests.support import write_h5


class Interrupted(Exception):
    pass


class StopAfter(keras.callbacks.Callback):
    def __init__(self, steps, stop):
        super().__init__()
        self.left, self.stop = steps, stop

    def on_train_batch_end(self, batch, logs=None):
        self.left -= 1
        if self.left == 0:
            self.stop()


def interrupt():
    raise Interrupted


def pairs(folder, seed=0):
    """Six batches an epoch."""
    path = folder / "pairs.h5"
    if not path.exists():
        x = np.random.default_rng(0).normal(size=(24, 3)).astype("float32")
        write_h5(path, {"x": x, "y": (x.sum(1) > 0).astype("int32")})
    return cf.load_hdf5(path, ("x", "y"), batch_size=4, shuffle=True, seed=seed)


def train(
    folder,
    steps=-1,
    *,
    stop=interrupt,
    save_freq=2,
    loader=None,
    backup_first=True,
    compiling=None,
    **fitting,
):
    """The weights after three epochs. The step size follows the epoch, so its number matters."""
    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2, kernel_initializer="ones")])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(
        **{"optimizer": keras.optimizers.SGD(momentum=0.5), **(compiling or {})}, loss=loss
    )
    loader = cf.Loader(pairs(folder)) if loader is None else loader
    both = [
        keras.callbacks.BackupAndRestore(folder / "backup", save_freq),
        cf.BackupLoader(loader, folder / "backup"),
    ]
    schedule = keras.callbacks.LearningRateScheduler(lambda epoch: 0.3 / (1 + epoch))
    callbacks = [*(both if backup_first else reversed(both)), schedule, StopAfter(steps, stop)]
    model.fit(loader, epochs=3, shuffle=False, verbose=0, callbacks=callbacks, **fitting)
    return model.get_weights()


if __name__ == "__main__":
    train(Path(sys.argv[1]), int(sys.argv[2]), stop=lambda: os.kill(os.getpid(), signal.SIGKILL))
