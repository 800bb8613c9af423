"""Run a pipeline on the workers of tf.data service, and account for every part of each pass.

TensorFlow's client waits for a dead worker for ever, and says nothing of what a restarted one has
lost. So each worker ends its stream with the number of parts that it has read, and the pass is
over when those add up, or when nothing has come for too long.
"""

import math
import numbers
import re
import socket
import time
import warnings
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from crossfeed.adapters.integrations.service_graph import WorkerPipeline, one_for_each_worker
from crossfeed.errors import DataWarning
from crossfeed.loaders.tfdata import annotations, lineage
from crossfeed.loaders.tfdata.analysis import batching
from crossfeed.loaders.tfdata.epoch_variable import EpochVariable, plain_function
from crossfeed.loaders.tfdata.python_call import call_python

_ADDRESS = re.compile(r"(?:grpc://)?(\[[0-9A-Fa-f:.]+\]|[\w.\-]+):(\d{1,5})", re.ASCII)
_TICK_SECONDS = 0.25
_CONNECT_SECONDS = 10.0
# A message is a status and an element's tensors. A status from 0 up is a worker's count of parts.
_ELEMENT, _TICK, _ALL_ENDED = -1, -2, -3


@dataclass(frozen=True)
class Service:
    """Names a tf.data service, for `Loader(dataset, service=...)`.

    Args:
        address: The dispatcher's address, as "grpc://host:port".
        patience: How many seconds a pass waits while no worker sends anything.
    """

    address: str
    _: KW_ONLY
    patience: float = 60.0

    def __post_init__(self) -> None:
        wanted = f"service must be an address such as 'grpc://127.0.0.1:5050', got {self.address!r}"
        if not isinstance(self.address, str):
            raise TypeError(wanted)
        found = _ADDRESS.fullmatch(self.address)
        if not found or not 0 < int(found[2]) < 2**16:
            raise ValueError(wanted)
        if isinstance(self.patience, bool) or not isinstance(self.patience, numbers.Real):
            raise TypeError(f"patience must be a number of seconds, got {self.patience!r}")
        if not 0 < self.patience < 1e9:
            raise ValueError(f"patience must be positive and finite, got {self.patience!r}")


def through_service(
    dataset: tf.data.Dataset, service: str | Service, last_batch: str
) -> tf.data.Dataset:
    """Returns the dataset as the service's workers make it. Each pass is a job of its own."""
    service = service if isinstance(service, Service) else Service(service)
    if last_batch == "pad_weighted":
        raise ValueError(
            "last_batch='pad_weighted' must know the short batches beforehand, and with a service "
            "they differ between passes. Use 'pad', or batch after the service."
        )
    pipeline = WorkerPipeline(dataset)
    spec = dataset.element_spec

    @plain_function
    def one_pass(key: tf.Tensor) -> tf.data.Dataset:
        elements, parts = pipeline.of_pass(key, _counted)
        report = one_for_each_worker().map(plain_function(lambda _: _blank(spec, _count(0))))
        sent = elements.map(plain_function(lambda *element: _message(element))).concatenate(report)
        # The optimizer would drop a mere control dependency on the wait.
        (everything,) = call_python(lambda _: _once_reachable(service), [key], [tf.int64])
        messages = _remotely(sent.take(tf.ensure_shape(everything, [])), service)
        received = _accounted_for(_with_ticks(messages, spec), parts, service)
        return received.map(plain_function(lambda _, *tensors: _element(spec, tensors)))

    options = tf.data.Options()
    options.autotune.enabled = False  # As on a loader's own dataset, and for the same reasons.
    options.experimental_optimization.inject_prefetch = False
    # Each process has a job of its own, in its own order, so shards of them would overlap.
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    with tf.device("CPU:0"):
        served = EpochVariable(pipeline.seed).dataset().flat_map(one_pass).with_options(options)
    if sizes := batching.find_batch_sizes(dataset):
        lineage.annotate(served, annotations.Batching(sizes.size, None))
    elif batching.is_batched(dataset) is False:
        lineage.annotate(served, annotations.Batching(None, None))
    reason = "runs on tf.data service, whose workers deliver in no fixed order"
    return lineage.annotate(served, annotations.Unrepeatable(reason))


def _once_reachable(service: Service) -> np.int64:
    """Waits until the dispatcher answers. TensorFlow would try for an hour, uninterruptibly."""
    host, _, port = service.address.removeprefix("grpc://").rpartition(":")
    seconds = min(service.patience, _CONNECT_SECONDS)
    deadline = time.monotonic() + seconds
    while True:
        try:
            socket.create_connection((host.strip("[]"), int(port)), seconds).close()
        except OSError as error:
            if time.monotonic() > deadline:
                raise ConnectionError(
                    f"No dispatcher answers at {service.address!r} ({error}). Start it, or "
                    "correct the address."
                ) from None
            time.sleep(_TICK_SECONDS)
        else:
            return np.int64(-1)  # As the count of a `take`, this means all elements.


def _count(more: int) -> tf.Tensor:
    """Adds to this worker's count of parts, and returns it. Each job has a count of its own."""
    table = tf.raw_ops.MutableHashTableV2(
        key_dtype=tf.int64, value_dtype=tf.int64, shared_name="crossfeed_parts"
    )
    zero = tf.constant(0, tf.int64)
    count = tf.raw_ops.LookupTableFindV2(table_handle=table, keys=zero, default_value=zero) + more
    stored = tf.raw_ops.LookupTableInsertV2(table_handle=table, keys=zero, values=count)
    with tf.control_dependencies([stored]):
        return tf.ensure_shape(count, [])


def _counted(parts: tf.data.Dataset) -> tf.data.Dataset:
    return parts.filter(plain_function(lambda *_: _count(1) > 0))


def _message(element: Any) -> tuple[tf.Tensor, ...]:
    tensors = tf.nest.flatten(element, expand_composites=True)
    return tf.constant(_ELEMENT, tf.int64), *(tensor for tensor in tensors if tensor is not None)


def _blank(spec: Any, status: Any) -> tuple[tf.Tensor, ...]:
    leaves = tf.nest.flatten(spec, expand_composites=True)
    return tf.cast(status, tf.int64), *(tf.zeros([0], leaf.dtype) for leaf in leaves)


def _element(spec: Any, tensors: tuple[tf.Tensor, ...]) -> Any:
    leaves = tf.nest.flatten(spec, expand_composites=True)
    shaped = [tf.ensure_shape(t, leaf.shape) for t, leaf in zip(tensors, leaves, strict=True)]
    return tf.nest.pack_sequence_as(spec, shaped, expand_composites=True)


def _remotely(messages: tf.data.Dataset, service: Service) -> tf.data.Dataset:
    options = tf.data.Options()
    options.experimental_external_state_policy = tf.data.experimental.ExternalStatePolicy.IGNORE
    api = tf.data.experimental.service
    with warnings.catch_warnings():  # TensorFlow warns of its own reading of the options.
        warnings.filterwarnings("ignore", "To make it possible to preserve tf.data options")
        number = api.register_dataset(service.address, messages.with_options(options))
    return api.from_dataset_id(
        api.ShardingPolicy.DYNAMIC,
        service.address,
        number,
        messages.element_spec,
        target_workers="ANY",
    )


def _with_ticks(messages: tf.data.Dataset, spec: Any) -> tf.data.Dataset:
    """Merges the workers' messages with regular ticks, which come even if no message does."""
    ended = messages.concatenate(tf.data.Dataset.from_tensors(_blank(spec, _ALL_ENDED)))
    loose = ended.element_spec
    variant = tf.raw_ops.SleepDataset(
        input_dataset=tf.data.experimental.to_variant(
            tf.data.Dataset.from_tensors(_blank(spec, _TICK)).repeat()
        ),
        sleep_microseconds=int(_TICK_SECONDS * 1e6),
        output_types=[leaf.dtype for leaf in loose],
        output_shapes=[leaf.shape for leaf in loose],
    )
    both = [ended, tf.data.experimental.from_variant(variant, loose)]
    merged = tf.data.Dataset.from_tensor_slices(both).interleave(
        plain_function(lambda stream: stream), 2, num_parallel_calls=2, deterministic=False
    )
    # An interleave that is dropped in mid-pipeline waits for its reads, and so for a dead worker.
    # Only dropping a whole iterator cancels them.
    iterator = iter(merged)
    return tf.data.Dataset.range(2**62).map(plain_function(lambda _: iterator.get_next()))


def _accounted_for(
    messages: tf.data.Dataset, parts: tf.Tensor, service: Service
) -> tf.data.Dataset:
    """Keeps the messages that hold elements, until all parts are read or the rest is given up."""
    # Ticks are counted and not timed, so a pause of the consumer is no silence of the workers.
    max_ticks = math.ceil(service.patience / _TICK_SECONDS) + 2

    @plain_function
    def follow(state: Any, message: Any) -> Any:
        (read, reports, ticks), status = state, message[0]
        read += tf.maximum(status, 0)
        reports += tf.cast(status >= 0, tf.int64)
        ticks = tf.where(status == _TICK, ticks + 1, tf.zeros_like(ticks))
        complete = (reports > 0) & (read == parts)
        given_up = (status == _ALL_ENDED) | (ticks > max_ticks)
        return (read, reports, ticks), (complete, given_up, read, reports, message)

    def give_up(read: Any, reports: Any, total: Any) -> Any:
        _complain(service, int(read), int(reports), int(total))
        return np.False_

    @plain_function
    def goes_on(complete: Any, given_up: Any, read: Any, reports: Any, _: Any) -> tf.Tensor:
        return tf.cond(
            given_up,
            lambda: tf.ensure_shape(call_python(give_up, [read, reports, parts], [tf.bool])[0], []),
            lambda: ~complete,
        )

    followed = messages.scan((tf.constant(0, tf.int64),) * 3, follow).take_while(goes_on)
    taken = followed.map(plain_function(lambda *fields: fields[-1]))
    return taken.filter(plain_function(lambda status, *_: status == _ELEMENT))


def _complain(service: Service, read: int, reports: int, total: int) -> None:
    slow = "If the workers are only slow, pass service=cf.Service(address, patience=seconds)."
    if not reports:
        raise TimeoutError(
            f"No worker of {service.address!r} has sent anything for {service.patience:g} seconds. "
            f"Start some, with a worker_address that this process can reach. {slow}"
        )
    warnings.warn(
        f"This pass is incomplete: {total - read} of its {total} parts went to workers of "
        f"{service.address!r} that died or fell silent, and some of their samples never came. "
        f"{slow}",
        DataWarning,
        stacklevel=1,
    )
