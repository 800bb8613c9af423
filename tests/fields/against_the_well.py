"""Trajectories beside the Well's `WellDataset`."""

import numpy as np
import pytest

import crossfeed as cf
from benchmarks.fields import simulations
from tests.fields.common import assert_same_samples

TRAJECTORIES, STEPS = (3, 1, 2), 14


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("simulations")
    for number, count in enumerate(TRAJECTORIES):
        simulations.write(folder / f"{number}.hdf5", (count, STEPS, 5, 6), number, True)
    return folder


@pytest.mark.parametrize(
    ("inputs", "outputs", "stride"), [(1, 1, 1), (4, 1, 1), (2, 3, 2), (3, 2, 3), (1, 1, 13)]
)
def test_windows_with_their_constants(folder, inputs, outputs, stride):
    key = simulations.key(inputs, outputs, stride)
    key["constant_fields"] = cf.Field("t0_fields/depth", axis=None, iterate=[0])
    source = cf.open_hdf5(folder, key, shift=1).map(simulations.as_channels)
    assert len(source) == sum(TRAJECTORIES) * (STEPS - stride * (inputs + outputs - 1))

    peer = simulations.theirs(folder, inputs, outputs, stride)
    theirs = [peer[number] for number in range(len(peer))]
    for sample in theirs:
        sample["constant_fields"] = sample["constant_fields"][..., 0]
    # The Well numbers a file's windows by trajectory first, and crossfeed by time.
    origins = cf.open_hdf5(folder, (key, cf.Origin(position=True)), shift=1)
    _, where = origins.read(range(len(origins)))
    trajectory, step = where["position"][:, :2].T
    assert_same_samples(source.subset(np.lexsort((step, trajectory, where["file"]))), theirs)
