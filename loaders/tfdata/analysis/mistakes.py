"""Warns of chained operations that lose, leak or mispair samples, by their `Arrangement`.

Each of these pipelines may be meant, so it runs as it is written.
"""

import itertools
import math
import sys
import traceback
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass

import tensorflow as tf

from crossfeed.errors import DataWarning
from crossfeed.loaders.empty_epochs import warn_of_empty_epochs
from crossfeed.loaders.tfdata import lineage
from crossfeed.loaders.tfdata.analysis import history, zips
from crossfeed.loaders.tfdata.analysis.arrangement import arrangement
from crossfeed.loaders.tfdata.analysis.determinism import users_inputs
from crossfeed.loaders.tfdata.analysis.operations import Property, has

_LIBRARIES = "crossfeed.", "tensorflow."
_SPLIT = "Split before shuffling: train, validation = source.split([0.9, 0.1])."
_SHARD_ONCE = "Give num_shards and shard_index to the loader alone"


@dataclass(frozen=True)
class _Checked:
    """This dataset and all before it have had their warnings."""


@dataclass(frozen=True)
class _Reported:
    """The user has been told that this cache freezes, or that this batching drops everything."""


@dataclass(frozen=True)
class _Taken:
    """Some other dataset takes the first elements of this one."""


@dataclass(frozen=True)
class _Zipped:
    """The zip of this dataset with these others has been checked."""

    others: tuple["weakref.ref[tf.data.Dataset]", ...]


def check(dataset: tf.data.Dataset) -> None:
    """Warns once of each mistake in a pipeline's stages."""
    for node in reversed(_mark_checked(dataset)):
        if rule := _RULES.get(lineage.operation(node)):
            rule(node)


def trust(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Exempts the stages that this package has added since the last `check`."""
    _mark_checked(dataset)
    return dataset


def check_before_reading(dataset: tf.data.Dataset) -> None:
    """Runs `check`, and also looks for the mistakes that a later stage could have mended."""
    check(dataset)
    if not tf.executing_eagerly():
        return
    _check_dropping(dataset)
    caches = [node for node in lineage.ancestors(dataset) if lineage.operation(node) == "Cache"]
    is_new = caches and not any(lineage.annotation(cache, _Reported) for cache in caches)
    if is_new and arrangement(dataset).is_frozen:
        lineage.annotate(caches[0], _Reported())
        warn(
            "cache() follows a shuffle, so every epoch gets the order of the first. Cache before "
            "shuffling, as steps.prepare(cache=True) does. To keep one order, use "
            "steps.cache(freeze=True)."
        )


def check_zip(sides: list[tf.data.Dataset], name: str | None) -> None:
    """Warns if zipping would mispair samples. Epochs are only known once passes are read."""
    for side in sides:
        check(side)
    others = _Zipped(tuple(map(weakref.ref, sides[1:])))
    if name == zips.UNPAIRED or len(sides) < 2 or others in lineage.annotations_of(sides[0]):
        return
    lineage.annotate(sides[0], others)
    if problem := zips.mismatch(sides):
        warn(f"This zips datasets whose samples do not belong together: {problem}. {zips.REMEDY}")
    else:
        zips.watch_epochs(sides)


def check_neighbours(dataset: tf.data.Dataset) -> None:
    """Warns if windows over this dataset would join samples that were not stored together."""
    if not tf.executing_eagerly():
        return
    before = arrangement(dataset)
    if scattered := next((move for move in before.moves if move.scatters), None):
        warn(
            f"The dataset is {scattered.text}, so a window would join samples that are not "
            "neighbours. Make the windows first, and shuffle and shard them with steps.prepare; "
            "or let the loader cut them, as with load_hdf5(frames=)."
        )
    elif before.has_gaps():
        warn(
            "The source is a subset with gaps, so a window would join samples that are not "
            "neighbours. Split with by='time' or by='file'; or let the loader cut the windows, "
            "as with open_hdf5(frames=), and choose among those."
        )


def warn(message: str) -> None:
    """Points a warning at the user's line, which may lie beyond a call of TensorFlow's."""
    frames = traceback.walk_stack(sys._getframe())
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in frames)
    inner = itertools.takewhile(lambda name: name.startswith(_LIBRARIES), modules)
    warnings.warn(message, DataWarning, stacklevel=len(list(inner)) + 1)


def _mark_checked(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    """Marks the user's stages, and returns those that were new. A trace has no values to check."""

    def new_inputs(node: tf.data.Dataset) -> list[tf.data.Dataset]:
        if lineage.annotation(node, _Checked):
            return []
        lineage.annotate(node, _Checked())
        inputs = users_inputs(node)
        if inputs[::-1] == lineage.inputs(node):
            found.append(node)
        return inputs

    found: list[tf.data.Dataset] = []
    if tf.executing_eagerly():
        list(lineage.ancestors(dataset, new_inputs))
    return found


def _check_dropping(dataset: tf.data.Dataset) -> None:
    node = dataset
    while int(node.cardinality()) == 0 and (inputs := users_inputs(node)):
        size = lineage.batch_size(node) if has(node, Property.BATCHES) else None
        if size and not lineage.annotation(node, _Reported):
            lineage.annotate(node, _Reported())
            warn_of_empty_epochs(int(inputs[0].cardinality()), size)
        node = inputs[0]


def _of_take(node: tf.data.Dataset) -> None:
    (source,) = lineage.inputs(node)
    if not lineage.annotation(source, _Taken):
        lineage.annotate(source, _Taken())


def _of_skip(node: tf.data.Dataset) -> None:
    (source,) = lineage.inputs(node)
    before = arrangement(source)
    varying = next((move for move in before.moves if move.per_pass), None)
    # Skipping into an endless pipeline, with nothing taken from it, only resumes a run.
    resumes = math.isinf(before.repeats) and not lineage.annotation(source, _Taken)
    if varying and lineage.argument(node, "count") > 0 and not resumes:
        warn(
            f"This skips elements of a dataset that is {varying.text}, so each pass skips others. "
            f"Samples held out with take() would leak into training. {_SPLIT}"
        )


def _of_filter(node: tf.data.Dataset) -> None:
    """Finds a split by position, which is written `enumerate().filter(...)`."""
    (source,), (function,) = lineage.inputs(node), lineage.functions(node)
    if lineage.operation(source) != "Zip" or not function.graph.inputs[0].consumers():
        return
    counter = arrangement(lineage.inputs(source)[0])
    varying = next((move for move in arrangement(source).moves if move.per_pass), None)
    if varying and not counter.is_data:
        warn(
            f"This filters by position a dataset that is {varying.text}, so each pass keeps other "
            f"samples, and held-out ones would leak into training. {_SPLIT}"
        )


def _of_shard(node: tf.data.Dataset) -> None:
    if lineage.argument(node, "num_shards") == 1:
        return
    before = arrangement(lineage.inputs(node)[0])
    if shard := next((move for move in before.moves if move.kind == "shard"), None):
        warn(
            f"This shards a dataset that is {shard.text} already. Unless every pair of indices "
            f"has a rank, some samples are never read. {_SHARD_ONCE}, counting all ranks."
        )
    elif varying := next((move for move in before.moves if move.per_run), None):
        warn(
            f"This shards a dataset that is {varying.text}, so each rank cuts its share from "
            f"another order: some samples come twice, and others never. {_SHARD_ONCE}."
        )


def _of_cache(node: tf.data.Dataset) -> None:
    if "values" in history.variations(lineage.inputs(node)[0]):
        lineage.annotate(node, _Reported())
        warn(
            "cache() follows a random step, so every epoch gets the draws of the first. Augment "
            "after the cache, as steps.prepare does. To keep one draw, use "
            "steps.cache(freeze=True)."
        )


def _of_window(node: tf.data.Dataset) -> None:
    """Windows that do not overlap are left alone, since they may be meant as batches."""
    if lineage.argument(node, "shift") < lineage.argument(node, "size"):
        check_neighbours(lineage.inputs(node)[0])


def _of_zip(node: tf.data.Dataset) -> None:
    check_zip(lineage.inputs(node), lineage.name(node))


_RULES: dict[str, Callable[[tf.data.Dataset], None]] = {
    "Cache": _of_cache,
    "Filter": _of_filter,
    "Shard": _of_shard,
    "Skip": _of_skip,
    "Take": _of_take,
    "Window": _of_window,
    "Zip": _of_zip,
}
