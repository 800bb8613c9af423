"""One of two ranks: `python -m ... ENGINE RANK PORT FOLDER` prints what it saw, as JSON."""

import json
import os
import sys
import warnings
from pathlib import Path

import crossfeed as cf

ORDER = {"batch_size": 4, "shuffle": True, "seed": 0}


def numbers(folder, **options):
    """17 samples, so that one rank has a batch more than the other unless they are evened."""
    return cf.load_hdf5(folder / "n.h5", "n", **{**ORDER, **options})


def on_torch(rank, port, folder):
    import torch
    import torch.distributed as distributed

    store = f"file://{folder}/store"
    distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    loader, epochs = cf.Loader(numbers(folder, **cf.auto_shard()), "torch"), []
    for epoch in range(2):
        loader.set_epoch(epoch)
        epochs.append([])
        for batch in loader:
            optimizer.zero_grad()
            model(batch[:, None]).square().mean().backward()
            optimizer.step()
            epochs[-1] += batch.tolist()

    totals = torch.zeros(2)
    shard = cf.auto_shard(distributed.group.WORLD)
    for batch, mask in cf.Loader(numbers(folder, **shard), "torch", last_batch="pad"):
        step = torch.stack([mask.sum(), (batch * mask).sum()])
        distributed.all_reduce(step)
        totals += step
    distributed.destroy_process_group()
    return {"epochs": epochs, "weight": model.module.weight.item(), "totals": totals.tolist()}


def shard_of(folder, **options):
    return cf.Batches(cf.open_hdf5(folder / "n.h5", "n"), "torch", **{**ORDER, **options})


def on_trainers(rank, port, folder):
    """Runs accelerate and then Lightning, which share one start of torch."""
    import torch.distributed as distributed

    too_early = shard_of(folder, **cf.auto_shard())
    launched = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    launched |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "HF_HUB_OFFLINE": 1}
    os.environ.update({name: str(value) for name, value in launched.items()})
    store = f"file://{folder}/store"
    distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    warnings.simplefilter("error", cf.DataWarning)
    seen = {"too early": error_of(too_early), **with_accelerate(folder), **with_lightning(folder)}
    distributed.destroy_process_group()
    return seen


def error_of(loader):
    try:
        return [batch.tolist() for batch in loader]
    except (RuntimeError, ValueError, cf.DataWarning) as error:
        return str(error)


def with_accelerate(folder):
    import accelerate
    from torch.utils.data import DataLoader

    def prepared(dispatches, **order):
        loader = shard_of(folder, batch_size=None, **order)
        config = accelerate.DataLoaderConfiguration(dispatch_batches=dispatches)
        accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
        return loader, accelerator.prepare(DataLoader(loader, batch_size=2, drop_last=True))

    seen = {"unseeded": error_of(prepared(False, seed=None)[1])}
    for dispatches in (True, False):
        loader, data = prepared(dispatches)
        list(data)
        steps = [(batch.tolist(), loader.state_dict()) for batch in data]
        unbroken = [batch for batch, _ in steps] + [batch.tolist() for batch in data]
        (state,) = accelerate.utils.broadcast_object_list([steps[0][1]])
        loader, data = prepared(dispatches)
        loader.load_state_dict(state)
        seen[f"dispatches {dispatches}"] = {
            "unbroken": unbroken,
            "resumed": [batch.tolist() for _ in range(2) for batch in data],
            "twice": error_of(prepared(dispatches, **cf.auto_shard())[1]),
        }
    return seen


def with_lightning(folder):
    import lightning
    import torch

    class Recorder(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

        def train_dataloader(self):
            return shard_of(folder, **cf.auto_shard())

        def training_step(self, batch):
            self.seen.append(batch.tolist())
            return self.weight * 0

        def on_train_batch_end(self, *_):
            if self.global_step == 3:
                self.trainer.save_checkpoint(folder / "a.ckpt")

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    def fit(restored=None):
        model = Recorder()
        options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "barebones": True}
        lightning.Trainer(max_epochs=3, **options).fit(model, ckpt_path=restored)
        return model.seen

    return {"lightning": fit(), "lightning resumed": fit(folder / "a.ckpt")}


def on_jax(rank, port, folder):
    import jax

    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    import keras
    from jax.experimental.multihost_utils import process_allgather

    seen = {"local": [], "global": [], "totals": [0, 0]}
    for batch in cf.Loader(numbers(folder, **cf.auto_shard()), "jax"):
        seen["local"] += [n for part in batch.addressable_shards for n in part.data.tolist()]
        seen["global"].append(process_allgather(batch, tiled=True).tolist())
    sums = jax.jit(lambda batch, mask: (mask.sum(), (batch * mask).sum()))
    for batch, mask in cf.Loader(numbers(folder, **cf.auto_shard("jax")), "jax", last_batch="pad"):
        seen["totals"] = [
            a + b.item() for a, b in zip(seen["totals"], sums(batch, mask), strict=True)
        ]

    def mean_by_keras(dataset):
        model = keras.Sequential([keras.Input([1]), keras.layers.Identity()])
        model.compile(loss="mae")
        try:
            return model.evaluate(cf.Loader(dataset.map(lambda n: (n[:, None], 0 * n))), verbose=0)
        except ValueError as error:
            return str(error)

    whole = {"shuffle": False, "drop_remainder": True}
    for automatic in (False, True):
        keras.distribution.set_distribution(
            keras.distribution.DataParallel(auto_shard_dataset=automatic)
        )
        shard = cf.auto_shard()
        seen[f"keras {automatic}"] = (
            shard["num_shards"],
            mean_by_keras(numbers(folder, **whole, **shard)),
        )
    seen["twice"] = mean_by_keras(numbers(folder, **whole, num_shards=2, shard_index=rank))
    seen["unseeded"] = mean_by_keras(numbers(folder, drop_remainder=True, seed=None))
    return seen


if __name__ == "__main__":
    engine, rank, port, folder = sys.argv[1:]
    program = {"torch": on_torch, "trainers": on_trainers, "jax": on_jax}[engine]
    print("\n" + json.dumps(program(int(rank), int(port), Path(folder))))
