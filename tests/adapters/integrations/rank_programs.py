"""One of two ranks: `python -m ... ENGINE RANK PORT FOLDER` prints what it saw, as JSON."""

import json
import sys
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
    program = {"torch": on_torch, "jax": on_jax}[engine]
    print("\n" + json.dumps(program(int(rank), int(port), Path(folder))))
