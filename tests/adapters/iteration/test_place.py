"""Which pass a state describes, and what may take a restored place away."""

import copy
import shutil

import numpy as np
import pytest

import crossfeed as cf
from tests.adapters.common import flat
from tests.adapters.iteration.common import state_after, take
from tests.support import write_h5

ORDER = {"batch_size": 2, "shuffle": True, "seed": 0}


@pytest.fixture(scope="module", params=["Batches", "numpy", "tensorflow"])
def make(request, tmp_path_factory):
    """Builds a loader of 12 batches."""
    path = write_h5(tmp_path_factory.mktemp("numbers") / "a.h5", {"n": np.arange(24)})
    source = cf.open_hdf5(path, "n")
    if request.param == "Batches":
        return lambda: cf.Batches(source, "numpy", **ORDER)
    dataset = source.dataset(**ORDER)
    return lambda: cf.Loader(dataset, request.param)


def place(loader):
    state = loader.state_dict()
    return state["epoch"], state["batches"]


def restored(make, state):
    loader = make()
    loader.load_state_dict(state)
    return loader


LOOKS = {
    "one batch": lambda loader: next(iter(loader)),
    "twice": lambda loader: [take(iter(loader), 2) for _ in range(2)],
    "an unused iterator": iter,
    "chained": lambda loader: list(loader.take(1)) if isinstance(loader, cf.Loader) else None,
    "a copy": lambda loader: list(copy.copy(loader)),
}


@pytest.mark.parametrize("more", [0, 1])
@pytest.mark.parametrize("look", LOOKS)
def test_a_look_in_mid_epoch_leaves_the_place(make, look, more):
    loader = make()
    batches = iter(loader)
    take(batches, 7)
    LOOKS[look](loader)
    take(batches, more)
    assert place(loader) == (0, 7 + more)
    resumed = restored(make, loader.state_dict())
    assert [flat(resumed), flat(resumed)] == [flat(batches), flat(loader)]


@pytest.mark.parametrize("between", [list, lambda loader: loader.set_epoch(4)])
def test_a_pass_that_is_read_again_counts_again(make, between):
    loader = make()
    batches = iter(loader)
    take(batches, 7)
    between(loader)
    take(batches, 1)
    assert place(loader) == (0, 8)


def test_a_whole_pass_within_another_is_reported_once(make):
    loader = make()
    batches = iter(loader)
    take(batches, 7)
    list(loader)
    with pytest.warns(cf.DataWarning, match=r"copy\.copy\(loader\)") as caught:
        assert place(loader) == place(loader) == (2, 0)
    assert [warning.filename for warning in caught] == [__file__]


def test_an_iterator_left_over_from_a_look_plays_no_part(make):
    loader = make()
    left_over = iter(loader)
    next(left_over)
    for step, _ in enumerate(loader, 1):
        assert place(loader) == (1, step)
    assert place(loader) == (2, 0)
    take(iter(loader), 1)
    assert place(loader) == (2, 1)


@pytest.mark.parametrize(
    ("batches", "epoch", "is_lost"),
    [
        *((5, epoch, epoch != 3) for epoch in (0, 3, 4)),
        *((12, epoch, epoch == 0) for epoch in (0, 3, 4)),
        *((13, epoch, epoch < 4) for epoch in (0, 3, 4)),
    ],
)
def test_set_epoch_reports_a_restored_place_that_it_drops(make, recwarn, batches, epoch, is_lost):
    saved = make()
    saved.set_epoch(3)
    loader = restored(make, state_after(saved, batches))
    loader.set_epoch(epoch)
    assert sum("drops the restored place" in str(each.message) for each in recwarn) == is_lost


def test_an_iterator_that_outlives_a_load_is_reported_when_it_is_read(make):
    loader = make()
    expected, state = flat(make()), state_after(make(), 5)
    batches, unread = iter(loader), iter(loader)
    take(batches, 7)
    loader.load_state_dict(state)
    assert flat(unread) == expected[10:]
    with pytest.warns(cf.DataWarning, match="Make a new iterator") as caught:
        assert flat(batches) == expected[14:]
    assert len(caught) == 1


def test_files_of_one_name_are_told_apart_by_their_folders(tmp_path):
    def load(root, order):
        paths = [tmp_path / root / f"s{number:02}" / "data.h5" for number in order]
        return cf.Batches(cf.open_hdf5(paths, "n"), "numpy", batch_size=2)

    for number in range(32):  # The bytes of only 16 are compared, and not those of these two.
        write_h5(tmp_path / "old" / f"s{number:02}" / "data.h5", {"n": [number]})
    state = state_after(load("old", range(32)), 1)
    with pytest.raises(ValueError, match="checksum of the data"):
        load("old", [0, 3, 2, 1, *range(4, 32)]).load_state_dict(state)
    shutil.move(tmp_path / "old", tmp_path / "moved" / "new")
    assert flat(restored(lambda: load("moved/new", range(32)), state)) == list(range(2, 32))
