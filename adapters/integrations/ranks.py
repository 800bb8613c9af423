"""`auto_shard`: this process's shard, as its distributed engine knows it."""

import json
import os
import sys
from typing import Any, TypedDict

from crossfeed.loaders.core.ordering.order import EngineShards

ENGINES = ("torch", "jax")

# SLURM_NTASKS is left out: a batch script has it too, though only `srun` starts that many.
_SIZES: tuple[str, ...] = (
    *("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"),
    *("MV2_COMM_WORLD_SIZE", "HOROVOD_SIZE"),
)
_RANKS = (
    *("SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "PALS_RANKID"),
    *("MV2_COMM_WORLD_RANK", "HOROVOD_RANK"),
)


class _Alone(EngineShards):
    """The single shard of a process that had no engine when it asked."""


class Shard(TypedDict):
    num_shards: int
    shard_index: int


def auto_shard(source: Any = None) -> Shard:
    """Returns the `num_shards` and `shard_index` of this process, as keywords for any loader.

    A loader over such a shard gives every rank the same number of batches, and by default drops a
    few samples for that: see `even` in `Loader`. All ranks must pass the same `seed`: with
    `seed=rank`, the shards overlap.

    Call it once the engine has started. Before that, a launcher is recognised by `WORLD_SIZE`;
    `SLURM_STEP_NUM_TASKS` or `SLURM_PROCID` (a batch script without `srun` is one process);
    `OMPI_COMM_WORLD_SIZE`, `MV2_COMM_WORLD_SIZE`, `PMI_SIZE`, `HOROVOD_SIZE` or their ranks;
    `PMIX_RANK`; `PALS_RANKID`; or a `TF_CONFIG` with several chiefs or workers, except on an
    evaluator. Where nothing tells, as under `torch.multiprocessing.spawn`, a torch, JAX or NumPy
    loader raises when it is iterated after the engine has started.

        dataset = load_hdf5("train/", "x", batch_size=32, shuffle=True, seed=0, **auto_shard())

    Args:
        source: None asks whichever of `torch.distributed` and `jax.distributed` is running, and
            gives the only shard if neither is. "torch" or "jax" insists on that engine. Where
            some processes must get the same batches, pass torch's data-parallel `ProcessGroup`
            or the batches' JAX `NamedSharding`. For `tf.distribute`, pass the `InputContext`.

    Raises:
        RuntimeError: If the engine has not been started, though it is named, or though a
            launcher such as torchrun, srun or mpirun has started several processes.
    """
    if (shard := _running() if source is None else _of(source)) is not None:
        return Shard(num_shards=EngineShards(shard[0]), shard_index=int(shard[1]))
    if sign := _sign_of_other_ranks():
        raise RuntimeError(
            f"{sign}, but no engine is running, so every rank would read all the data. Call "
            "torch.distributed.init_process_group or jax.distributed.initialize first; under "
            "Lightning, build the loader in train_dataloader. For tf.distribute, pass the "
            "InputContext. With Horovod or plain MPI, pass num_shards, shard_index and even=True "
            "yourself. If the processes are independent, leave auto_shard out."
        )
    return Shard(num_shards=_Alone(1), shard_index=0)


def check_still_alone(num_shards: int) -> None:
    """Raises if `auto_shard` was called too early, where no launcher gave that away."""
    if isinstance(num_shards, _Alone) and any((_of_engine(n) or (1, 0))[0] > 1 for n in ENGINES):
        raise RuntimeError(
            "auto_shard() was called before the distributed engine started, so every rank would "
            "read all the data. Build the loader afterwards."
        )


def _sign_of_other_ranks() -> str | None:
    """Returns what in the environment says that this process is one of several."""
    sizes = _SIZES
    if "SLURM_STEP_ID" in os.environ and "SLURM_STEP_NUM_TASKS" not in os.environ:
        sizes += ("SLURM_NTASKS",)
    for names, alone in ((sizes, ("", "0", "1")), (_RANKS, ("", "0"))):
        for name in names:
            if (value := os.environ.get(name, "")) not in alone:
                return f"{name} is {value!r}"
    try:
        config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        jobs = [job for job in ("chief", "master", "worker") if job in config.get("cluster", {})]
        workers = sum(len(config["cluster"][job]) for job in jobs)
        is_worker = config.get("task", {}).get("type", "worker") != "evaluator"
    except (AttributeError, TypeError, ValueError):
        raise RuntimeError("TF_CONFIG is no JSON description of a cluster. Unset it.") from None
    return f"TF_CONFIG has {workers} workers" if is_worker and workers > 1 else None


def _running() -> tuple[int, int] | None:
    found = {name: shard for name in ENGINES if (shard := _of_engine(name))}
    if len(set(found.values())) > 1:
        raise RuntimeError(f"The engines disagree: {found}. Name one, as in auto_shard('jax').")
    return next(iter(found.values()), None)


def _of(source: Any) -> tuple[int, int]:
    if isinstance(source, str):
        if source not in ENGINES:
            raise ValueError(f"source must be 'torch' or 'jax', got {source!r}")
        if (shard := _of_engine(source)) is None:
            raise RuntimeError(f"{source}.distributed is not running. Initialise it first.")
        return shard
    if _is(source, "tensorflow", "distribute.InputContext"):
        return source.num_input_pipelines, source.input_pipeline_id
    if _is(source, "torch", "distributed.ProcessGroup"):
        return source.size(), source.rank()
    if _is(source, "jax", "sharding.NamedSharding"):
        from crossfeed.adapters.backends.jax import process_part

        return process_part(source)
    raise TypeError(
        "source must be 'torch', 'jax', a ProcessGroup, a NamedSharding or an InputContext, "
        f"got {source!r}"
    )


def _of_engine(name: str) -> tuple[int, int] | None:
    """Returns the engine's shard count and index, or None unless it is imported and running."""
    distributed = sys.modules.get(f"{name}.distributed")
    if distributed is None or not getattr(distributed, "is_initialized", bool)():
        return None
    if name == "torch":
        return distributed.get_world_size(), distributed.get_rank()
    import jax

    from crossfeed.adapters.backends import jax as jax_backend

    if jax_backend.keras_shards_datasets():
        return 1, 0
    if (sharding := jax_backend.keras_data_sharding()) is not None:
        return jax_backend.process_part(sharding)
    return jax.process_count(), jax.process_index()


def _is(value: Any, package: str, path: str) -> bool:
    module, _, name = path.partition(".")
    kind = getattr(getattr(sys.modules.get(package), module, None), name, None)
    return kind is not None and isinstance(value, kind)
