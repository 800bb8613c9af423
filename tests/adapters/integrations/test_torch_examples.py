"""The plain torch loop and Lightning's `Trainer`."""

import re
import runpy
import sys

import pytest

import crossfeed as cf
from tests.adapters.common import epochs_of, flat, numbers
from tests.support import ROOT, needs

pytestmark = [needs("torch"), needs("sklearn")]


@pytest.mark.parametrize(
    "name", ["torch_loop.py", pytest.param("lightning_trainer.py", marks=needs("lightning"))]
)
def test_the_example_learns_the_digits(name, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", [name, "--epochs=3"])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", capsys.readouterr().out)[1]) > 90


@needs("lightning")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("workers", [None, 2])
def test_lightning_trains_on_the_loaders_own_epochs(tmp_path, workers):
    import lightning
    import torch

    seen = []

    class Recorder(lightning.LightningModule):
        def training_step(self, batch):
            seen.append(batch)

        def configure_optimizers(self):
            return torch.optim.SGD([torch.zeros(1, requires_grad=True)])

    data = cf.Loader(numbers(tmp_path), "torch")
    if workers:
        data = torch.utils.data.DataLoader(
            data, batch_size=None, num_workers=workers, multiprocessing_context="fork"
        )
    trainer = lightning.Trainer(max_epochs=3, barebones=True, accelerator="cpu")
    trainer.fit(Recorder(), data)
    assert trainer.num_training_batches == 6
    assert flat(seen) == flat(epochs_of(numbers(tmp_path), 3))
