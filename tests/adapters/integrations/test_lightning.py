"""Lightning's `Trainer` goes on from any checkpoint with the batches of the unbroken run."""

import numpy as np
import pytest

import crossfeed as cf
from tests.support import write_h5

lightning = pytest.importorskip("lightning")
torch = pytest.importorskip("torch")
DataLoader = torch.utils.data.DataLoader

pytestmark = pytest.mark.filterwarnings("ignore", "error::crossfeed.DataWarning")

ORDER = {"batch_size": 3, "shuffle": True, "seed": 0, "num_shards": 2}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_h5(tmp_path_factory.mktemp("numbers") / "a.h5", {"n": np.arange(22)})


def shard(path, sized=True, **order):
    """Four batches, of which the last is short."""
    source = cf.open_hdf5(path, "n", skip_damaged=not sized)
    return cf.Batches(source, "torch", **{**ORDER, **order})


def by_hand(path, epochs, most=None):
    loader, seen = shard(path), []
    for epoch in epochs:
        loader.set_epoch(epoch)
        seen += [batch.tolist() for batch in loader][:most]
    return seen


def stateful(loader):
    module = pytest.importorskip("torchdata.stateful_dataloader")
    return module.StatefulDataLoader(loader, batch_size=None)


def with_worker(loader, **options):
    return DataLoader(loader, num_workers=1, multiprocessing_context="fork", **options)


WAYS = {
    "itself": shard,
    "a Loader": lambda path: cf.Loader(cf.load_hdf5(path, "n", **ORDER), "torch"),
    "unsized": lambda path: shard(path, sized=False),
    "batched by torch": lambda path: DataLoader(shard(path, batch_size=None), batch_size=3),
    "a worker": lambda path: with_worker(shard(path), batch_size=None),
    "a persistent worker": lambda path: with_worker(
        shard(path, batch_size=None), batch_size=3, persistent_workers=True
    ),
    "stateful and unsized": lambda path: stateful(shard(path, sized=False)),
    "unseeded": lambda path: shard(path, seed=None),
    "beside a shorter one": lambda path: [shard(path, sized=False), shard(path, batch_size=6)],
}


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

    def training_step(self, batch):
        self.seen.append([part.tolist() for part in batch])
        return self.weight * 0

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


class Scheduled(Recorder):
    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches  # This opens the loaders early.
        return super().configure_optimizers()


class Saver(lightning.Callback):
    """Saves at each kind of moment of the second epoch."""

    def __init__(self, folder):
        self.folder, self.saved = folder, []

    def on_train_batch_end(self, trainer, model, outputs, batch, index):
        if index % 2:
            self.on_validation_end(trainer, model)

    def on_validation_end(self, trainer, model):
        if trainer.current_epoch == 1:
            self.saved.append((self.folder / f"{len(self.saved)}.ckpt", len(model.seen)))
            trainer.save_checkpoint(self.saved[-1][0])

    on_train_epoch_end = on_validation_end


def fit(data, restored=None, held_out=None, kind=Recorder, **options):
    quiet = ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing")
    model = kind()
    trainer = lightning.Trainer(accelerator="cpu", **dict.fromkeys(quiet, False), **options)
    trainer.fit(model, data, held_out, ckpt_path=restored)
    return model


@pytest.mark.parametrize(
    ("way", "validates", "options"),
    [
        *((way, False, {"max_epochs": 3}) for way in WAYS if "persistent" not in way),
        ("itself", True, {"max_epochs": 3, "limit_train_batches": 2}),
        ("batched by torch", True, {"max_epochs": 3, "limit_train_batches": 2}),
        ("a persistent worker", True, {"max_steps": 12}),
        ("unsized", False, {"max_steps": 12, "kind": Scheduled}),
    ],
)
def test_any_checkpoint_goes_on_like_the_unbroken_run(path, tmp_path, way, validates, options):
    def run(restored=None, **more):
        held_out = shard(path) if validates else None
        return fit(WAYS[way](path), restored, held_out, **options, **more).seen

    saver = Saver(tmp_path)
    unbroken = run(callbacks=[saver])
    if way not in ("unseeded", "beside a shorter one"):
        assert unbroken == by_hand(path, range(3), options.get("limit_train_batches"))
    assert len(saver.saved) >= 3
    for checkpoint, steps in saver.saved:
        assert run(checkpoint) == unbroken[steps:]


@pytest.mark.parametrize("way", ["unsized", "batched by torch", "stateful and unsized"])
def test_runs_that_max_steps_ends_add_up(path, tmp_path, way):
    seen, checkpoint = [], None
    for steps in (2, 4, 7, 10):
        model = fit(WAYS[way](path), checkpoint, max_steps=steps)
        seen, checkpoint = seen + model.seen, tmp_path / "last.ckpt"
        model.trainer.save_checkpoint(checkpoint)
    assert seen == by_hand(path, range(3))[:10]


def test_a_loader_that_is_built_anew_or_looked_at_keeps_to_the_epochs(path):
    class Reloading(Recorder):
        def train_dataloader(self):
            return shard(path)

    class Looking(Recorder):
        def on_train_batch_end(self, *_):
            list(self.trainer.train_dataloader)
            assert self.trainer.train_dataloader.state_dict()["batches"] == len(self.seen) % 4

    reloaded = fit(None, kind=Reloading, max_epochs=2, reload_dataloaders_every_n_epochs=1)
    assert reloaded.seen == by_hand(path, range(2))
    assert fit(shard(path), kind=Looking, max_epochs=2).seen == by_hand(path, range(2))


def test_the_users_own_epochs_stay_in_force(path):
    class Setting(Recorder):
        def on_train_epoch_start(self):
            self.trainer.train_dataloader.set_epoch(10 * self.current_epoch)

    assert fit(shard(path), kind=Setting, max_epochs=2).seen == by_hand(path, (0, 10))
    loader = shard(path)
    loader.set_epoch(5)
    assert fit(loader, max_epochs=2).seen == by_hand(path, (5, 6))


def test_a_second_trainer_goes_on_with_the_loaders_epochs(path):
    loader, plain = (shard(path, num_shards=1) for _ in range(2))
    seen = fit(loader, max_epochs=1).seen + fit(loader, max_epochs=1).seen
    assert seen == [batch.tolist() for _ in range(2) for batch in plain]


def test_a_new_epoch_may_be_on_other_data(path, tmp_path):
    fit(shard(path, seed=1), max_epochs=1).trainer.save_checkpoint(tmp_path / "a.ckpt")
    assert fit(shard(path), tmp_path / "a.ckpt", max_epochs=2).seen == by_hand(path, [1])


def test_a_place_that_only_a_state_could_give_is_reported(path, tmp_path):
    def data():
        return DataLoader(shard(path, seed=None), batch_size=None)

    fit(data(), max_steps=2).trainer.save_checkpoint(tmp_path / "a.ckpt")
    with pytest.warns(cf.DataWarning, match="Give the Trainer the loader itself"):
        fit(data(), tmp_path / "a.ckpt", max_steps=4)


def test_samples_that_lightning_leaves_out_on_more_ranks_are_reported(path, tmp_path):
    fit(shard(path, num_shards=1), max_steps=2).trainer.save_checkpoint(tmp_path / "a.ckpt")
    with pytest.warns(cf.DataWarning, match="left samples out"):
        fit(shard(path), tmp_path / "a.ckpt", max_steps=6)


def test_a_loop_after_the_fit_counts_for_itself(path):
    loader = shard(path, sized=False)
    fit(loader, max_steps=3)
    list(loader)
    assert (loader.state_dict()["epoch"], loader.state_dict()["batches"]) == (2, 0)
