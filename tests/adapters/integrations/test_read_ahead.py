"""A state counts what the loop has had, however far torch's workers or accelerate have read."""

import itertools

import numpy as np
import pytest

import crossfeed as cf
from tests.adapters.common import flat
from tests.adapters.iteration.common import state_after
from tests.support import eventually, needs, write_h5

torch = pytest.importorskip("torch")
DataLoader = torch.utils.data.DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|set_vital|worker processes)")


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    path = write_h5(tmp_path_factory.mktemp("numbers") / "a.h5", {"n": np.arange(23)})

    def make(batch_size=3, kind=cf.Batches):
        order = {"batch_size": batch_size, "shuffle": True, "seed": 0}
        if kind is cf.Loader:
            return cf.Loader(cf.load_hdf5(path, "n", **order), "torch").map(lambda n: n)
        return cf.Batches(cf.open_hdf5(path, "n"), "torch", **order)

    return make


@pytest.fixture(scope="module")
def epochs(make):
    loader = make()
    return [flat(loader) for _ in range(4)]


def rest(loader, state):
    loader.load_state_dict(state)
    return flat(loader)


@pytest.mark.parametrize(
    ("kind", "own", "options"),
    [
        (cf.Batches, None, {"batch_size": 3}),
        (cf.Loader, 3, {"num_workers": 1}),
        (cf.Batches, None, {"num_workers": 2, "batch_size": 3, "prefetch_factor": 5}),
        (cf.Batches, 3, {"num_workers": 1, "persistent_workers": True}),
    ],
)
def test_each_step_of_a_data_loader(make, epochs, kind, own, options):
    loader, other = make(own, kind), make(own, kind)
    data = DataLoader(loader, **{"batch_size": None, **options})
    for epoch in range(2):
        for step, _ in enumerate(data, 1):
            assert rest(other, loader.state_dict()) == epochs[epoch][3 * step :]
        assert rest(other, loader.state_dict()) == epochs[epoch + 1]
    assert flat(itertools.islice(data, 5)) == epochs[2][:15]
    assert rest(other, loader.state_dict()) == epochs[2][15:]


def test_a_look_through_workers_in_mid_epoch(make, epochs):
    loader = make()
    data = DataLoader(loader, batch_size=None, num_workers=1)
    batches = iter(data)
    flat(itertools.islice(batches, 5))
    eventually(lambda: loader.stats.batches == 7)
    next(iter(data))
    assert rest(make(), loader.state_dict()) == epochs[0][15:]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_look_through_a_data_loader_keeps_a_restored_place(make, epochs, workers):
    loader = make(None)
    loader.load_state_dict(state_after(make(None), 15))
    next(iter(DataLoader(loader, batch_size=5, num_workers=workers)))
    assert flat(loader) == epochs[0][15:]


def test_a_wrapper_hides_the_count_only_where_something_reads_ahead(make):
    loader = make()
    chain = torch.utils.data.ChainDataset([loader])
    next(iter(DataLoader(chain, batch_size=None)))
    assert loader.state_dict()["batches"] == 1
    batches = iter(DataLoader(chain, batch_size=None, num_workers=1))
    next(batches)
    with pytest.warns(cf.DataWarning, match="through a wrapper"):
        loader.state_dict()


@pytest.fixture
def accelerator(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    accelerate = pytest.importorskip("accelerate")

    def accelerator(**options):
        config = accelerate.DataLoaderConfiguration(**options)
        return accelerate.Accelerator(cpu=True, dataloader_config=config)

    return accelerator


@pytest.mark.parametrize(
    ("own", "options", "config"),
    [
        (3, {"batch_size": None}, {}),
        (None, {"batch_size": 3}, {"dispatch_batches": False}),
        (None, {"batch_size": 3, "num_workers": 1}, {}),
        pytest.param(
            None, {"batch_size": 3}, {"use_stateful_dataloader": True}, marks=needs("torchdata")
        ),
    ],
)
def test_accelerate_saves_and_goes_on(make, epochs, accelerator, tmp_path, own, options, config):
    def start():
        loader, running = make(own), accelerator(**config)
        if "use_stateful_dataloader" not in config:
            running.register_for_checkpointing(loader)
        return running, running.prepare(DataLoader(loader, **options))

    running, data = start()
    assert flat(data) == epochs[0]
    for step, _ in enumerate(data, 1):
        running.save_state(tmp_path / str(step))
    for step in (1, 7, 8):
        running, data = start()
        running.load_state(tmp_path / str(step))
        expected = epochs[2:] if step == 8 else [epochs[1][3 * step :], epochs[2]]
        assert [flat(data), flat(data)] == expected


def test_accelerate_keeps_the_users_epoch(make, epochs, accelerator):
    loader = make()
    data = accelerator().prepare(DataLoader(loader, batch_size=None))
    loader.set_epoch(2)
    assert [flat(data), flat(data)] == epochs[2:]
    data.set_epoch(1)
    assert [flat(data), flat(data)] == epochs[1:3]


def test_skipping_twice_is_reported(make, accelerator):
    saved, loader, running = make(), make(), accelerator()
    next(iter(saved))
    loader.load_state_dict(saved.state_dict())
    data = running.skip_first_batches(running.prepare(DataLoader(loader, batch_size=None)), 1)
    with pytest.warns(cf.DataWarning, match="only one of the two"):
        flat(data)
