"""`BackupLoader` beside Keras's `BackupAndRestore` ends with the weights of an unbroken run."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import keras
import pytest

import crossfeed as cf
from tests.adapters.iteration.common import state_after
from tests.adapters.iteration.training import Interrupted, pairs, train
from tests.support import KERAS_BACKEND, ROOT, assert_same, trains

pytestmark = trains


def assert_unbroken(folder, stops, options=dict):
    expected = train(folder, **options())
    for steps in stops:
        with pytest.raises(Interrupted):
            train(folder, steps, **options())
    assert_same(train(folder, **options()), expected)


def test_a_process_killed_with_sigkill(tmp_path):
    expected = train(tmp_path)
    command = [sys.executable, "-m", "tests.adapters.iteration.training", tmp_path, "9"]
    killed = subprocess.run(command, cwd=ROOT, capture_output=True, timeout=200)
    assert killed.returncode == -signal.SIGKILL, killed.stderr[-2000:]
    with pytest.raises(Interrupted):  # A run from the start would need 18 steps.
        train(tmp_path, 3)
    assert_same(train(tmp_path, 11), expected)


@pytest.mark.parametrize(
    ("stops", "options"),
    [
        ([1, 7, 3], {}),  # Before any backup; after an epoch's last step; in the middle.
        ([9], {"save_freq": "epoch", "backup_first": False}),
        ([9, 3], {"class_weight": {0: 1.0, 1: 2.0}, "backup_first": False}),
    ],
)
def test_stops(tmp_path, stops, options):
    assert_unbroken(tmp_path, stops, lambda: options)


def test_an_endless_loader(tmp_path):
    def options():
        return {"loader": cf.Loader(pairs(tmp_path)).repeat(), "steps_per_epoch": 4}

    assert_unbroken(tmp_path, [5, 3], options)


@pytest.mark.parametrize(
    "compiling",
    [
        lambda: {"optimizer": keras.optimizers.SGD(gradient_accumulation_steps=3)},
        lambda: {"optimizer": keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD())},
        lambda: {"steps_per_execution": 2},
    ],
)
def test_steps_that_are_counted_in_other_ways(tmp_path, compiling):
    if KERAS_BACKEND == "torch" and "steps_per_execution" in compiling():
        pytest.skip("Keras has no steps_per_execution under torch")
    assert_unbroken(tmp_path, [5], lambda: {"compiling": compiling(), "save_freq": 4})


def test_what_keras_would_get_wrong_is_refused(tmp_path):
    with pytest.raises(ValueError, match="Leave out steps_per_epoch"):
        train(tmp_path, steps_per_epoch=2)

    def of_unknown_length():
        return cf.Loader(pairs(tmp_path).filter(lambda x, y: True))

    loader = of_unknown_length()
    loader.load_state_dict(state_after(of_unknown_length(), 2))
    with pytest.raises(ValueError, match="cut every later epoch"):
        train(tmp_path, loader=loader)


def test_a_version_1_backup_still_loads(tmp_path):
    fixtures = Path(__file__).parent / "version_1"
    shutil.copy(fixtures / "pairs.h5", tmp_path)
    expected = train(tmp_path)
    with pytest.raises(Interrupted):
        train(tmp_path, 9)
    shutil.copy(fixtures / "crossfeed-loader-0.json", tmp_path / "backup")
    assert_same(train(tmp_path, 11), expected)
