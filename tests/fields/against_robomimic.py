"""Episodes beside robomimic's `SequenceDataset`."""

import itertools

import h5py
import pytest

import crossfeed as cf
from benchmarks.fields import demonstrations
from tests.fields.common import assert_same_samples
from tests.support import SAMPLES, needs_samples

OBSERVATIONS = {**demonstrations.ARM, "wrist_image": (6, 8, 3)}


def both(path, names, window, front=True, end=True, filter_key=None, cache=None, **options):
    key = demonstrations.key(names, *window)
    key["pad_mask"] = cf.FrameMask(key["actions"])
    edges = tuple("repeat" if is_padded else None for is_padded in (front, end))
    options = {"groups": filter_key and f"mask/{filter_key}", **options}
    peer = demonstrations.theirs(
        path,
        names,
        *window,
        pad_frame_stack=front,
        pad_seq_length=end,
        get_pad_mask=True,
        filter_by_attribute=filter_key,
        hdf5_cache_mode=cache,
    )
    theirs = [demonstrations.with_float32_actions(peer[number]) for number in range(len(peer))]
    for sample in theirs:  # Its mask is a column, which it repeats among the observations.
        sample["pad_mask"] = sample["pad_mask"][:, 0]
        del sample["obs"]["pad_mask"]
    return cf.open_hdf5(path, key, edges=edges, **options), theirs


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("episodes") / "demos.hdf5"
    demonstrations.write(path, [17, 30, 18, 21, 19, 25, 17, 40, 22, 18, 23, 20], OBSERVATIONS)
    return path


@pytest.mark.parametrize("window", [(1, 1), (1, 10), (2, 16), (5, 1), (4, 7)], ids=str)
@pytest.mark.parametrize(("front", "end"), list(itertools.product([True, False], repeat=2)))
def test_every_padding(path, window, front, end):
    assert_same_samples(*both(path, list(OBSERVATIONS), window, front, end))


@pytest.mark.parametrize("cache", [None, "low_dim", "all"])
@pytest.mark.parametrize("filter_key", ["train", "valid"])
def test_filter_keys(path, filter_key, cache):
    assert_same_samples(*both(path, list(OBSERVATIONS), (2, 16), True, True, filter_key, cache))


def test_a_list_of_names_is_a_filter_key(path):
    with h5py.File(path) as file:
        names = file["mask/train"].asstr()[()].tolist()
    assert_same_samples(*both(path, list(OBSERVATIONS), (2, 4), filter_key="train", groups=names))


def test_episodes_shorter_than_a_window(tmp_path):
    demonstrations.write(tmp_path / "short.hdf5", [1, 30, 2, 5], OBSERVATIONS)
    assert_same_samples(*both(tmp_path / "short.hdf5", list(OBSERVATIONS), (3, 16)))


@needs_samples
@pytest.mark.parametrize(
    ("front", "end", "count"),
    [(True, True, 117), (True, False, 87), (False, True, 115), (False, False, 85)],
)
def test_the_public_sample(front, end, count):
    path = SAMPLES / "hdf5/ml/robomimic_lift_low_dim.hdf5"
    source, theirs = both(path, list(demonstrations.STATES), (2, 16), front, end)
    assert len(source) == count
    assert_same_samples(source, theirs)
