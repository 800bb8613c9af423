"""Tells whether the sides of a `zip` have their samples in the same places."""

import collections
import itertools

import tensorflow as tf

from crossfeed.loaders.tfdata import annotations, lineage
from crossfeed.loaders.tfdata.analysis.arrangement import Arrangement, Move, arrangement
from crossfeed.loaders.tfdata.analysis.determinism import users_inputs
from crossfeed.loaders.tfdata.epoch_watch import EpochWatch, watch_together

UNPAIRED = "unpaired"
REMEDY = (
    "Pair the samples before they are ordered, with cf.Source.zip((a, b)) or several keys in one "
    f"loader. If they need not belong together, pass name={UNPAIRED!r} to zip."
)
_OUT_OF_STEP = (
    "Shuffled datasets are zipped and read without a Loader, and each side has counted its own "
    "epoch, so their samples do not belong together. Two branches of one dataset always do that. "
    f"Wrap the zip in cf.Loader, or use one map for both. {REMEDY}"
)


def mismatch(sides: list[tf.data.Dataset]) -> str | None:
    """Says how two of these datasets differ, or returns None if they agree as far as is known."""
    data = [side for side in sides if arrangement(side).is_data]
    for first, second in itertools.combinations(data, 2):
        one, other = arrangement(first), arrangement(second)
        if _is_cycled(one, other):
            continue
        if problem := _of_lengths(one, other) or _of_moves(one, other) or _of_shared(first, second):
            return problem
    return None


def watch_epochs(sides: list[tf.data.Dataset]) -> None:
    """Has the readers of shuffled sides warn if a pass reaches them in different epochs."""
    by_order: dict[tuple[Move, ...], collections.Counter[EpochWatch]] = {}
    for side in sides:
        if (found := arrangement(side)).varies:
            by_order.setdefault(found.moves, collections.Counter()).update(watches_of(side))
    for watches in by_order.values():
        if watches.total() > 1:
            watch_together(watches, _OUT_OF_STEP)


def watches_of(dataset: tf.data.Dataset) -> list[EpochWatch]:
    """Lists the watch of each plan in a pipeline, once for each branch that reads it."""
    plans = (lineage.annotation(node, annotations.Planned) for node in lineage.ancestors(dataset))
    return [planned.variables[-1].watch for planned in plans if planned and planned.variables]


def _is_cycled(one: Arrangement, other: Arrangement) -> bool:
    """Says whether sets of different sizes are repeated to fit, so that no pairs are meant."""
    if None in (one.samples, other.samples) or one.samples == other.samples:
        return False
    alike = (one.repeats, one.per_element) == (other.repeats, other.per_element)
    return max(one.repeats, other.repeats) > 1 and not alike


def _of_lengths(one: Arrangement, other: Arrangement) -> str | None:
    if one.samples is None or other.samples is None:
        return None
    sizes = one.per_element, other.per_element
    if one.samples == other.samples:
        if sizes[0] == sizes[1] or min(sizes) >= one.samples:
            return None
        return f"one has {sizes[0]} samples in an element, and another {sizes[1]}"
    # Batching may have made one sample of several, as of the frames of a clip.
    if sizes[0] != sizes[1] and one.samples // sizes[0] == other.samples // sizes[1]:
        return None
    return f"one has {one.samples:,} samples, and another {other.samples:,}"


def _of_moves(one: Arrangement, other: Arrangement) -> str | None:
    if one.moves == other.moves:
        return None
    first, second = (
        " and ".join(move.text for move in side.moves) or "in stored order" for side in (one, other)
    )
    if first == second:
        return f"each is {first}, but by itself, so they can differ"
    return f"one is {first}, and another is {second}"


def _of_shared(first: tf.data.Dataset, second: tf.data.Dataset) -> str | None:
    """Finds a stage that both sides read, and that gives each of them another order."""
    if not any(move.per_reader for move in arrangement(first).moves):
        return None
    of_first = set(lineage.ancestors(first, users_inputs))
    for node in lineage.ancestors(second, users_inputs):
        for move in arrangement(node).moves if node in of_first else ():
            if move.per_reader:
                return f"both come from one dataset that is {move.text}, anew for each branch"
    return None
