"""Serve Keras, which converts and places batches itself, starting from TensorFlow's tensors.

Keras takes a `Loader` for a `tf.data.Dataset` and calls plain `iter` on it, so the call stack is
the only sign of it. A test fails if Keras stops matching the names here.
"""

import contextlib
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any

import numpy as np
import tensorflow as tf

from crossfeed.adapters.backends.narrowing import narrowed
from crossfeed.adapters.backends.tensorflow import structure_of
from crossfeed.adapters.batching.last_batch import Padded
from crossfeed.adapters.iteration.iterators import Passes, PassIterator, Peek
from crossfeed.adapters.iteration.tensor_feed import TensorFeed
from crossfeed.errors import DataWarning
from crossfeed.loaders.tfdata import lineage
from crossfeed.loaders.tfdata.analysis.shard_sizes import shard_counts
from crossfeed.loaders.tfdata.epoch_variable import random_variables

_TRAINERS = "keras.src.trainers."
_BUILDERS = ("_symbolic_build", "_maybe_symbolic_build")


def is_keras(frame: FrameType) -> bool:
    return _module(frame).startswith("keras.")


def open_pass(caller: FrameType, feed: TensorFeed, passes: Passes) -> Iterator[Any]:
    import keras

    if not _module(caller).startswith(_TRAINERS):  # A layer's `adapt`, say.
        return feed.iterator(passes)
    frames = list(_keras_frames(caller))
    peeking = any(frame.f_code.co_name in _BUILDERS for frame in frames)
    if padding := _padding(feed.dataset):
        if not padding.weighted:
            raise ValueError("Keras needs last_batch='pad_weighted'; it takes the mask for labels.")
        if not peeking:
            _warn_of_unweighted_metrics(frames)
    if not peeking:
        _check_resumed_length(feed, frames)
    if keras.config.backend() == "tensorflow":
        return _iterator(feed, passes)
    return _uncut(_peek(feed, passes) if peeking else _after_peek(feed, passes), feed.dataset)


def check_division(dataset: tf.data.Dataset) -> None:
    """Raises unless Keras's own distribution can give each process a part of every batch."""
    if max(shard_counts(dataset), default=1) > 1:
        raise ValueError(
            "This loader reads one shard already, and Keras would shard it again. Build the "
            "distribution with auto_shard_dataset=False."
        )
    if any(variable.given is None for variable in random_variables(dataset)):
        raise ValueError(
            "Keras shards a dataset by position, so every process needs the same batches. Give the "
            "loader and its steps a seed."
        )


def _iterator(feed: TensorFeed, passes: Passes, counts: bool = True) -> PassIterator:
    iterator = feed.iterator(passes, counts)
    iterator.stops_at_length = True
    return iterator


def _check_resumed_length(feed: TensorFeed, frames: list[FrameType]) -> None:
    if feed.planner.length is not None or feed.planner.clock.resume is None:
        return
    fits = (frame.f_locals for frame in frames if frame.f_code.co_name == "fit")
    if any(not arguments.get("steps_per_epoch") for arguments in fits):
        raise ValueError(
            "Keras would cut every later epoch to the length of the resumed one, since this "
            "loader's length is unknown. Declare it with tf.data.experimental.assert_cardinality."
        )


def _peek(feed: TensorFeed, passes: Passes) -> Iterator[Any]:
    """Yields the batch that Keras builds a model from, under JAX and torch.

    Its pass is kept for the first epoch to go on with. So peeking costs no epoch, no turn of
    tf.data's own `shuffle`, and no element of a generator.
    """
    peek = Peek(feed, _iterator(feed, passes, counts=False), [])
    for batch in peek.iterator:
        peek.seen.append(batch)
        passes.peek = peek
        yield batch


def _after_peek(feed: TensorFeed, passes: Passes) -> Iterator[Any]:
    peek = passes.peek
    if peek and peek.feed is feed and peek.iterator.start_counting():
        passes.peek, iterator = None, peek.iterator
        while peek.seen:
            yield peek.seen.pop(0)
    else:
        iterator = _iterator(feed, passes)
    # `yield from` would wait for the threads from inside the garbage collector.
    for batch in iterator:  # noqa: UP028
        yield batch


def _uncut(batches: Iterator[Any], dataset: tf.data.Dataset) -> Iterator[Any]:
    """Yields the batches, and raises at any integer that Keras would cut to 32 bits."""
    spec = dataset.element_spec
    wide, names = {}, structure_of(spec).names
    for index, leaf in enumerate(tf.nest.flatten(spec)):
        if isinstance(leaf, tf.TensorSpec) and leaf.dtype in (tf.int64, tf.uint64):
            wide[index] = names[index]
    framework = _who_cuts_integers() if wide else None
    for batch in batches:
        if framework:
            leaves = tf.nest.flatten(batch)
            for index, name in wide.items():
                narrowed(np.asarray(leaves[index]), name, framework)
        yield batch


def _who_cuts_integers() -> str | None:
    import keras

    if keras.config.backend() == "jax":
        import jax

        return None if jax.enable_x64.value else "JAX"
    if keras.config.backend() == "numpy":  # Its trainer hands arrays on as they are.
        return None
    converted = keras.ops.convert_to_tensor(np.zeros(1, np.int64))
    return None if keras.backend.standardize_dtype(converted.dtype) == "int64" else "Keras"


def _padding(dataset: tf.data.Dataset) -> Padded | None:
    """Finds padding that was added after the last `map`, which may have changed earlier padding."""
    for node in lineage.ancestors(dataset, lineage.inputs):
        if (padded := lineage.annotation(node, Padded)) or lineage.operation(node) == "Map":
            return padded
    return None


def _warn_of_unweighted_metrics(frames: list[FrameType]) -> None:
    unweighted = None
    for frame in frames:
        if frame.f_code.co_name in ("fit", "evaluate"):
            with contextlib.suppress(Exception):  # A user's loss need not be serialisable.
                unweighted = frame.f_locals["self"].get_compile_config()["metrics"]
            break
    if unweighted:
        warnings.warn(
            "Keras gives no sample weights to compile(metrics=...), so those metrics count the "
            "padding too. Pass them as weighted_metrics instead.",
            DataWarning,
            stacklevel=2,
        )


def _keras_frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        if is_keras(frame):
            yield frame
        frame = frame.f_back


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
