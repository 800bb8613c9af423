"""States inside the checkpoints that people already write."""

import io

import numpy as np
import pytest

import crossfeed as cf
from tests.adapters.common import flat
from tests.adapters.iteration.common import hdf5, rest_of, state_after, take
from tests.support import batches, needs


@needs("torch")
def test_torch_save(tmp_path):
    import torch

    file = io.BytesIO()
    torch.save({"data": state_after(cf.Loader(hdf5(tmp_path), "torch"), 5)}, file)
    file.seek(0)
    state = torch.load(file, weights_only=True)["data"]
    assert flat(rest_of(hdf5(tmp_path), state)) == flat(batches(hdf5(tmp_path))[5:])


@needs("torchdata")
@pytest.mark.filterwarnings("ignore:.*(set_vital|fork|worker processes)")
@pytest.mark.parametrize(
    ("own", "options"),
    [
        (3, {"batch_size": None}),
        (None, {"batch_size": 3}),
        (3, {"batch_size": None, "num_workers": 2}),
        (None, {"batch_size": 3, "num_workers": 1, "persistent_workers": True}),
    ],
)
def test_stateful_data_loader(tmp_path, own, options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    unbroken, resumed = (
        StatefulDataLoader(cf.Loader(hdf5(tmp_path, batch_size=own, seed=None), "torch"), **options)
        for _ in range(2)
    )
    flat(unbroken)
    for stop in (3, 0, 8, 9):  # An epoch has 8 batches.
        iterator = iter(unbroken)
        take(iterator, stop)
        resumed.load_state_dict(unbroken.state_dict())
        if stop < 9:
            assert flat(resumed) == flat(iterator)
        assert flat(resumed) == flat(unbroken)


@needs("lightning")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("steps", [5, 8])
def test_lightning(tmp_path, steps):
    import lightning
    import torch

    class Recorder(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

        def training_step(self, batch, _):
            self.seen += batch.tolist()
            return self.weight * 0

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

        # These hooks are not needed, but must do no harm.
        def on_save_checkpoint(self, checkpoint):
            checkpoint["loader"] = self.loader.state_dict()

        def on_load_checkpoint(self, checkpoint):
            self.loader.load_state_dict(checkpoint["loader"])

    def run(restored=None, **limits):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        saver = lightning.pytorch.callbacks.ModelCheckpoint(
            tmp_path, "at", every_n_train_steps=steps if steps < 8 else None
        )
        model, trainer = Recorder(), lightning.Trainer(callbacks=[saver], **quiet, **limits)
        model.loader = cf.Loader(hdf5(tmp_path), "torch")
        trainer.fit(model, model.loader, ckpt_path=restored)
        return model.seen

    seen = run(max_steps=steps) + run(tmp_path / "at.ckpt", max_epochs=2)
    reference = cf.Loader(hdf5(tmp_path), "numpy")
    assert seen == flat(reference) + flat(reference)


@needs("orbax")
def test_orbax(tmp_path):
    import orbax.checkpoint as ocp

    unbroken = cf.Loader(hdf5(tmp_path, seed=None), "jax")
    iterator = iter(unbroken)
    take(iterator, 5)
    with ocp.CheckpointManager(tmp_path / "checkpoints") as manager:
        weights = ocp.args.StandardSave({"w": np.ones(2)})
        data = ocp.args.JsonSave(unbroken.state_dict())
        manager.save(5, args=ocp.args.Composite(weights=weights, data=data))
        manager.wait_until_finished()
        restored = manager.restore(5, args=ocp.args.Composite(data=ocp.args.JsonRestore()))
    assert flat(rest_of(hdf5(tmp_path, seed=None), restored["data"])) == flat(iterator)
