"""Works out in which order a pipeline has its samples, and which share of them."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import tensorflow as tf

from crossfeed.loaders.core.fingerprint import text_of
from crossfeed.loaders.core.plan import Plan
from crossfeed.loaders.tfdata import annotations, lineage
from crossfeed.loaders.tfdata.analysis import history
from crossfeed.loaders.tfdata.analysis.determinism import users_inputs
from crossfeed.loaders.tfdata.analysis.operations import Property, has
from crossfeed.loaders.tfdata.epoch_variable import EpochVariable, find_epoch_variables


@dataclass(frozen=True)
class Move:
    """A stage that reorders samples or leaves some out. Equal ones do the same to equal data."""

    kind: Literal["shuffle", "shard", "selection"]
    key: tuple[object, ...]
    """All that decides the result. It holds the stage's own `id` if no other can equal it."""
    text: str = field(compare=False)
    """Completes "It is ...", as in "shuffled with seed 3"."""
    per_pass: bool = field(default=False, compare=False)
    """The result differs between passes."""
    per_run: bool = field(default=False, compare=False)
    """The result differs between processes, and so between ranks."""
    per_reader: bool = field(default=False, compare=False)
    """The result differs even between two branches of one pass."""
    scatters: bool = field(default=True, compare=False)
    """Elements that follow each other afterwards were not stored so."""
    shard_index: int = field(default=0, compare=False)


@dataclass(frozen=True)
class Arrangement:
    """Says what has become of the stored order, by the end of a pipeline."""

    moves: tuple[Move, ...] = ()
    samples: int | None = None
    """How many are stored, over all shards. None if unknown, or if the pipeline has cut them."""
    batch_sizes: tuple[int, ...] = ()
    """Each batching that is in effect, from the innermost."""
    repeats: float = 1
    is_data: bool = True
    """False for a counter, a constant or random numbers, which go with any order."""
    is_frozen: bool = False
    """A `Dataset.cache` has fixed a shuffled order, and nothing shuffles again."""
    has_gaps: Callable[[], bool] = field(default=bool, compare=False)
    """Says whether the source itself leaves out samples here and there, as a random split does."""

    @property
    def per_element(self) -> int:
        return math.prod(self.batch_sizes)

    @property
    def varies(self) -> bool:
        """Whether one pass has other samples in some places than the next."""
        return any(move.per_pass for move in self.moves)

    @property
    def shard_index(self) -> int:
        return next((move.shard_index for move in self.moves if move.kind == "shard"), 0)

    def then(self, *moves: Move) -> "Arrangement":
        is_frozen = self.is_frozen and not any(move.per_pass for move in moves)
        is_data = self.is_data or bool(moves)
        return self.but(moves=self.moves + moves, is_frozen=is_frozen, is_data=is_data)

    def but(self, **changes: Any) -> "Arrangement":
        return dataclasses.replace(self, **changes)

    def with_each_move(self, **changes: Any) -> "Arrangement":
        return self.but(moves=tuple(dataclasses.replace(move, **changes) for move in self.moves))


def arrangement(dataset: tf.data.Dataset) -> Arrangement:
    """Returns a pipeline's arrangement. Each stage keeps its own, so it is worked out once."""
    pending = [dataset]  # A pipeline can be deeper than Python's stack.
    while pending:
        node = pending.pop()
        if lineage.annotation(node, Arrangement):
            continue
        inputs = users_inputs(node)[::-1]
        known = [lineage.annotation(each, Arrangement) for each in inputs]
        if all(known):
            lineage.annotate(node, _after(node, list(filter(None, known))))
        else:
            pending += [node, *inputs]
    return lineage.annotation(dataset, Arrangement) or Arrangement()


def _after(node: tf.data.Dataset, inputs: list[Arrangement]) -> Arrangement:
    if planned := lineage.annotation(node, annotations.Planned):
        return _of_plan(planned)
    if not inputs:
        return _of_start(node)
    if shuffling := lineage.annotation(node, annotations.Shuffling):
        return inputs[0].then(_buffered(node, shuffling, inputs[0]))
    if lineage.annotation(node, annotations.Frozen):
        return _cached(inputs[0]).with_each_move(per_pass=False, per_reader=False)
    if users_inputs(node)[::-1] != lineage.inputs(node):  # It stands for its source.
        return inputs[0]
    before = _joined(node, inputs)
    return _regrouped(node, before).then(*_moves(node, before))


def _of_start(node: tf.data.Dataset) -> Arrangement:
    operation = lineage.operation(node)
    if operation == "TensorSlice":
        return Arrangement(samples=int(node.cardinality()))
    if lineage.redraws(node):
        return Arrangement((_unseeded((id(node),), "drawn at random"),), is_data=False)
    is_made_up = operation in ("Range", "Random", "Tensor") or (
        lineage.annotation(node, annotations.ByPosition) is not None
    )
    # `enumerate` hides its range in a bare variant.
    return Arrangement(is_data=not (is_made_up or operation == "Variant"))


def _of_plan(planned: annotations.Planned) -> Arrangement:
    plan, order = planned.plan, planned.plan.order
    samples = plan.reading.reader.size if plan.reading else plan.total
    moves = []
    if order.num_shards > 1:
        # A stream's shard is a run of neighbours, unless its records were not counted.
        shard = _shard(order.num_shards, order.shard_index, 1)
        if plan.reading is None:
            key, text = (*shard.key, "stream", samples), f"{shard.text} of a stream"
            shard = dataclasses.replace(shard, key=key, text=text, scatters=samples is None)
        moves.append(shard)
    if order.shuffle:
        how, where = _way_of_shuffling(plan)
        moves.append(_seeded(planned.variables[-1], (how, samples), where))
    if plan.reading and plan.reading.reader.may_skip:
        text = "without its damaged samples"
        moves.append(Move("selection", (id(plan),), text, scatters=False))
    batch_sizes = () if order.batch_size is None else (plan.batch_size,)
    repeats = math.inf if plan.repeats < 0 else plan.repeats
    has_gaps = plan.reading.has_gaps if plan.reading else bool
    return Arrangement(tuple(moves), samples, batch_sizes, repeats, has_gaps=has_gaps)


def _way_of_shuffling(plan: Plan) -> tuple[object, str]:
    """Returns what decides a plan's shuffle besides its seed and size, and words for that."""
    if plan.reading is None:
        # The files' lengths and the records' bytes count too, so only the same files agree.
        calls = [{**call.arguments, "features": None} for call in plan.fingerprint.calls]
        return text_of(([file.name for file in plan.fingerprint.files], calls)), " as a stream"
    if plan.reading.is_drawn:
        draws = (call for call in plan.fingerprint.calls if "weights" in call.arguments)
        return text_of([{**call.arguments, "sources": None} for call in draws]), " with weights"
    if plan.order.shuffle != "blocks":
        return plan.order.shuffle, "" if plan.order.shuffle is True else f" ({plan.order.shuffle})"
    if (blocks := plan.reading.reader.blocks()) is None:
        return True, ""
    count = len(blocks.starts)
    stored = None if blocks.stored_order is None else np.asarray(blocks.stored_order)
    key = text_of((blocks.starts, count > 1 and blocks.window, stored))
    return key, f" in {count:,} blocks, {blocks.window} at a time,"


def _seeded(variable: EpochVariable, key: tuple[object, ...], where: str) -> Move:
    if (seed := variable.given) is None:
        return _unseeded((*key, id(variable)), f"shuffled{where} without a seed", per_reader=False)
    return Move("shuffle", (*key, seed), f"shuffled{where} by seed {seed}", per_pass=True)


def _unseeded(key: tuple[object, ...], text: str, per_reader: bool = True) -> Move:
    return Move("shuffle", key, text, per_pass=True, per_run=True, per_reader=per_reader)


def _buffered(node: tf.data.Dataset, shuffling: annotations.Shuffling, before: Arrangement) -> Move:
    (variable,) = find_epoch_variables(lineage.inputs(node)[0])
    source = users_inputs(node)[0]
    key = "prepare", shuffling.buffer_size, before.per_element, history.draw_stream(source)
    where = f" by prepare in a buffer of {shuffling.buffer_size:,}"
    return _seeded(variable, (*key, int(source.cardinality())), where)


def _shard(count: int, index: int, per_element: int) -> Move:
    return Move(
        "shard", (count, index, per_element), f"shard {index} of {count}", shard_index=index
    )


def _cached(before: Arrangement) -> Arrangement:
    fixed = Move("selection", ("cache",), "cached", scatters=False)
    return before.then(fixed) if before.varies else before


def _joined(node: tf.data.Dataset, inputs: list[Arrangement]) -> Arrangement:
    if len(inputs) == 1:
        return inputs[0]
    data = [each for each in inputs if each.is_data]
    joined = (data or inputs)[0].but(is_frozen=any(each.is_frozen for each in inputs))
    if lineage.operation(node) == "Zip":
        return joined.but(moves=tuple(dict.fromkeys(move for each in data for move in each.moves)))
    counts = [each.samples for each in inputs if each.samples is not None and each.repeats == 1]
    moves = tuple(move for each in inputs for move in each.moves)
    return joined.but(moves=moves, samples=sum(counts) if len(counts) == len(inputs) else None)


def _regrouped(node: tf.data.Dataset, before: Arrangement) -> Arrangement:
    """Follows what an operation does to the number of samples, and to their batching."""
    operation, sizes = lineage.operation(node), before.batch_sizes
    if has(node, Property.SETS_BATCH_SIZE) and (size := lineage.batch_size(node)):
        return before.but(batch_sizes=(*(sizes[:-1] if operation == "Rebatch" else sizes), size))
    if operation == "Unbatch" and sizes:
        return before.but(batch_sizes=sizes[:-1])
    if operation == "Unbatch" or has(node, Property.FLATTENS):
        # The parts of a sample, such as the records of a file, still follow each other.
        parts = before if sizes else before.with_each_move(scatters=False).but(has_gaps=bool)
        return parts.but(samples=None, batch_sizes=(), is_data=True)
    if operation == "Repeat":
        count = lineage.argument(node, "count")
        return before.but(repeats=before.repeats * (math.inf if count < 0 else count))
    if operation == "Cache":
        return _cached(before).but(is_frozen=before.varies)
    if operation in ("Concatenate", "Shard") or has(node, Property.KEEPS_COUNT):
        return before
    return before.but(samples=None)


def _moves(node: tf.data.Dataset, before: Arrangement) -> Iterator[Move]:
    """Yields the moves of one of TensorFlow's operations, or of a step that groups."""
    operation, own = lineage.operation(node), (id(node),)
    grouping = lineage.annotation(node, annotations.Grouping)
    if operation == "Shard" and (count := lineage.argument(node, "num_shards")) > 1:
        yield _shard(count, lineage.argument(node, "index"), before.per_element)
    elif operation == "Shuffle" and lineage.argument(node, "buffer_size") != 1:
        yield _of_tf_shuffle(node, before)
    elif grouping and grouping.batch_size is not None:
        scatters = operation == "GroupByWindow"
        yield Move("selection", own, f"grouped by {grouping.step}", scatters=scatters)
    elif operation == "Filter" and "values" in history.own_variations(node):
        yield dataclasses.replace(_unseeded(own, "filtered at random"), scatters=False)
    elif operation in ("Filter", "IgnoreErrors"):
        # Whether two filters keep the same samples cannot be told, so they get the benefit.
        yield Move("selection", (operation,), "filtered", scatters=False)
    elif lineage.races(node):
        yield _unseeded(own, "reordered by deterministic=False")
    elif has(node, Property.FLATTENS) and history.function_reorders(node):
        yield _unseeded(own, "shuffled in a flat_map or interleave")


def _of_tf_shuffle(node: tf.data.Dataset, before: Arrangement) -> Move:
    seeds = lineage.argument(node, "seed"), lineage.argument(node, "seed2")
    size, length = lineage.argument(node, "buffer_size"), int(node.cardinality())
    size = length if length >= 0 and not 0 <= size < length else size
    anew, unseeded = bool(lineage.argument(node, "reshuffle_each_iteration")), not any(seeds)
    key = size, length, before.per_element, anew, id(node) if unseeded else seeds
    seed = "without a seed" if unseeded else f"by seed {seeds[1]}"
    text = f"shuffled in a buffer of {size:,} {seed}"
    return Move("shuffle", key, text, per_pass=anew, per_run=unseeded, per_reader=anew)
