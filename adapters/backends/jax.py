"""Place host arrays on JAX devices. Needs no TensorFlow."""

import math
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding
from numpy.typing import NDArray

from crossfeed.adapters.backends.narrowing import narrowed
from crossfeed.adapters.backends.placement import Slot
from crossfeed.errors import DataWarning


class JaxPlacement:
    """Places each leaf of a batch on its own device or sharding, or by default if it has None."""

    writable = False
    wrap = None

    def __init__(self, targets: Sequence[Any], num_shards: int = 1) -> None:
        for target in targets:
            if not (target is None or isinstance(target, jax.Device | Sharding)):
                raise TypeError(
                    "device must be a jax.Device, a jax.sharding.Sharding, or a tree of them "
                    f"shaped like a batch; got {target!r}"
                )
        self._targets, self._num_shards = list(targets), num_shards

    @property
    def is_global(self) -> bool:
        return any(map(_spans_processes, self._resolved()))

    def batch_divisor(self) -> int:
        return math.lcm(*(_batch_shards(t) // self._parts(t, warn=False) for t in self._resolved()))

    def converter(self, slots: Sequence[Slot], single_batch: bool) -> "_Converter":
        targets = self._resolved()
        parts = {target: self._parts(target, warn=True) for target in targets}
        return _Converter(slots, [targets[slot.leaf] for slot in slots], parts, single_batch)

    def _parts(self, target: Any, warn: bool) -> int:
        """Returns how many processes' batches make one global batch."""
        if not _spans_processes(target):
            return 1
        parts, _ = process_part(target)
        if self._num_shards == 1 and (parts == 1 or keras_shards_datasets()):
            return 1
        if self._num_shards == 1 and warn:
            warnings.warn(
                f"Each global batch joins the batches of {parts} processes, but this pipeline has "
                "no shards. Unless each process has other files, build it with **cf.auto_shard().",
                DataWarning,
                stacklevel=2,
            )
        if self._num_shards not in (1, parts):
            raise ValueError(
                f"The pipeline has {self._num_shards} shards, but the sharding divides a batch "
                f"into {parts} across processes. Build it with **cf.auto_shard(sharding)."
            )
        return parts

    def _resolved(self) -> list[Any]:
        default = keras_data_sharding()
        if default is None and self._num_shards > 1 and self._num_shards == jax.process_count():
            spec = PartitionSpec("data")  # type: ignore[no-untyped-call]
            default = NamedSharding(Mesh(jax.devices(), "data"), spec)
        return [default if target is None else target for target in self._targets]


class _Converter:
    def __init__(
        self, slots: Sequence[Slot], targets: list[Any], parts: dict[Any, int], single_batch: bool
    ) -> None:
        self._parts = parts
        self._is_global = any(map(_spans_processes, targets))
        self._slots = slots
        self._targets = targets
        self._may_be_last = single_batch
        # Both settings are per thread, so the prefetch thread must be told the consumer's.
        self._x64 = bool(jax.enable_x64.value)
        self._default_device = jax.default_device.value

    def stage(self, arrays: list[NDArray[Any]]) -> list[jax.Array]:
        slots = self._slots
        if not self._x64:
            arrays = [narrowed(a, slot.name, "JAX") for a, slot in zip(arrays, slots, strict=True)]
        if self._is_global:
            with jax.enable_x64(self._x64):
                return list(map(self._as_global, self._targets, arrays, slots))
        targets = None
        if any(target is not None for target in self._targets):
            targets = list(map(self._fit, self._targets, [a.shape for a in arrays], slots))
        with jax.enable_x64(self._x64), jax.default_device(self._default_device):
            placed: list[jax.Array] = jax.device_put(arrays, targets)  # One call is much cheaper.
        self._may_be_last = True
        return placed

    def deliver(self, staged: list[jax.Array]) -> list[jax.Array]:
        return staged

    def _as_global(self, target: Any, array: NDArray[Any], slot: Slot) -> Any:
        """Builds a global array without waiting for other processes, as prefetching requires."""
        if not _spans_processes(target):
            return jax.device_put(array, self._fit(target, array.shape, slot))
        if slot.is_component or not array.ndim:  # These differ between processes, and have no rows.
            return jax.device_put(array)
        parts = self._parts[target]
        if len(array) % (devices := _batch_shards(target) // parts):
            raise ValueError(
                f"{slot.name} has {len(array)} rows, which {devices} devices cannot share. Use a "
                f"batch size that is a multiple of {devices}, and last_batch='drop' or 'pad'."
            )
        shape = (len(array) * parts, *array.shape[1:])
        target = self._fit(target, shape, slot)
        return jax.make_array_from_callback(shape, target, _rows_of(array))

    def _fit(self, target: Any, shape: tuple[int, ...], slot: Slot) -> Any:
        """Returns the target, replicated along any axis on which this array cannot be split."""
        if not isinstance(target, NamedSharding):
            return target
        axes = () if slot.is_component else tuple(target.spec)[: len(shape)]
        shards = _batch_shards(target)
        if axes and shape[0] % shards:
            if not self._may_be_last:
                raise ValueError(
                    f"{slot.name} has {shape[0]} rows, which {shards} devices cannot share. "
                    f"Use a batch size that is a multiple of {shards}, or last_batch='pad'."
                )
            axes = (None, *axes[1:])
        if axes == tuple(target.spec):
            return target
        spec = PartitionSpec(*axes)  # type: ignore[no-untyped-call]
        return NamedSharding(target.mesh, spec, memory_kind=target.memory_kind)


def _batch_shards(target: Any) -> int:
    if not isinstance(target, NamedSharding) or not target.spec or target.spec[0] is None:
        return 1
    names = target.spec[0]
    return math.prod(target.mesh.shape[n] for n in (names if isinstance(names, tuple) else [names]))


def _spans_processes(target: Any) -> bool:
    return isinstance(target, NamedSharding) and not target.is_fully_addressable


def process_part(sharding: NamedSharding) -> tuple[int, int]:
    """Returns the number of parts of a batch across processes, and this process's part."""
    shards = _batch_shards(sharding)
    spec = PartitionSpec(*tuple(sharding.spec)[:1])  # type: ignore[no-untyped-call]
    indices = NamedSharding(sharding.mesh, spec).addressable_devices_indices_map((shards,))
    rows = sorted({index[0].start or 0 for index in indices.values() if index})
    if not rows or shards % len(rows) or rows[0] % len(rows) or rows[-1] - rows[0] >= len(rows):
        raise ValueError(
            f"This process holds the slices {rows} of {shards} along the batch axis. Order the "
            "mesh so that each process holds an equal run of neighbouring slices."
        )
    return shards // len(rows), rows[0] // len(rows)


def _rows_of(array: NDArray[Any]) -> Callable[[Any], NDArray[Any]]:
    """Returns a function that looks up a slice of the global batch in this process's part."""

    def piece(index: Any) -> NDArray[Any]:
        start, stop = index[0].start or 0, index[0].stop or len(array)
        first = start % len(array)
        return array[(slice(first, first + stop - start), *index[1:])]

    return piece


def keras_data_sharding() -> Any:
    distribution = _keras_distribution()
    return None if distribution is None else distribution.get_data_layout((None,)).backend_layout


def keras_shards_datasets() -> bool:
    """Says whether Keras wants the whole of each global batch in every process."""
    distribution = _keras_distribution()
    return distribution is not None and bool(distribution.auto_shard_dataset)


def _keras_distribution() -> Any:
    keras = sys.modules.get("keras")  # If it is not imported, no distribution can have been set.
    if keras is None or keras.config.backend() != "jax":
        return None
    return keras.distribution.distribution()
