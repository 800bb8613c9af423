"""`auto_shard`: this process's shard, as its distributed engine knows it."""

import os
import sys
from typing import Any, TypedDict

from crossfeed.loaders.core.order import EngineShards

ENGINES = ("torch", "jax")


class Shard(TypedDict):
    num_shards: int
    shard_index: int


def auto_shard(source: Any = None) -> Shard:
    """Returns the `num_shards` and `shard_index` of this process, as keywords for any loader.

    A `Loader` over such a shard gives every rank the same number of batches.

        dataset = load_hdf5("train/", "x", batch_size=32, shuffle=True, seed=0, **auto_shard())

    Args:
        source: None asks whichever of `torch.distributed` and `jax.distributed` is running, and
            gives the only shard if neither is. "torch" or "jax" insists on that engine. Where
            some processes must get the same batches, pass torch's data-parallel `ProcessGroup`
            or the batches' JAX `NamedSharding`. For `tf.distribute`, pass the `InputContext`.

    Raises:
        RuntimeError: If the engine has not been started, though it is named or was launched.
    """
    count, index = _running() if source is None else _of(source)
    return Shard(num_shards=EngineShards(count), shard_index=int(index))


def _running() -> tuple[int, int]:
    found = {name: shard for name in ENGINES if (shard := _of_engine(name))}
    if len(set(found.values())) > 1:
        raise RuntimeError(f"The engines disagree: {found}. Name one, as in auto_shard('jax').")
    if not found and os.environ.get("WORLD_SIZE", "1") not in ("", "0", "1"):
        raise RuntimeError(
            f"WORLD_SIZE is {os.environ['WORLD_SIZE']!r}, but no engine is running. Call "
            "torch.distributed.init_process_group or jax.distributed.initialize first."
        )
    return next(iter(found.values()), (1, 0))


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
