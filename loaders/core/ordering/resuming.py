"""Finds the samples that are left of an epoch, also after the number of shards has changed."""

import dataclasses
from collections.abc import Sequence

from crossfeed.loaders.core.ordering.order import Blocks, Order, PassKey, Resharding, Start
from crossfeed.loaders.core.ordering.sequences import IdSequence, end_to_end, taking_turns


def resumed_ids(
    order: Order,
    total: int,
    key: PassKey,
    blocks: Blocks | None,
    start: Start,
    restarts: int,
    is_drawn: bool = False,
) -> IdSequence:
    """Returns `Order.sample_ids` less the samples before `start`, `restarts` repeats later.

    Numbers that stand for draws are in a random order already, so a shard takes a run of them.
    """
    skipped = max(start.position - restarts * order.shard_size(total), 0)
    is_over = start.repeats_left is not None and restarts >= start.repeats_left
    if is_over or skipped >= order.shard_size(total):
        return IdSequence(range(0))
    draws = IdSequence(range(total))
    if restarts or not start.reshardings:
        if is_drawn:
            return draws[slice(*order.shard_span(total))][skipped:]
        return order.sample_ids(total, key, blocks)[skipped:]

    first = dataclasses.replace(order, num_shards=start.reshardings[0].num_shards, shard_index=0)
    shards = _runs(draws, first.num_shards) if is_drawn else first.every_shard(total, key, blocks)
    later_counts = [*(stage.num_shards for stage in start.reshardings[1:]), order.num_shards]
    for stage, count in zip(start.reshardings, later_counts, strict=True):
        rests = [ids[stage.done :] for ids in shards]
        if is_drawn or order.takes_runs(blocks):  # Neighbours stay together.
            shards = _runs(end_to_end(rests), count)
        else:
            left = taking_turns(rests)
            shards = [left[index::count] for index in range(count)]
    return shards[order.shard_index][skipped:]


def samples_left(total: int, reshardings: Sequence[Resharding]) -> int:
    """Counts the samples that all shards together have yet to deliver in this epoch."""
    return max(total - sum(stage.num_shards * stage.done for stage in reshardings), 0)


def _runs(ids: IdSequence, count: int) -> list[IdSequence]:
    shards = (Order(num_shards=count, shard_index=index) for index in range(count))
    return [ids[slice(*shard.shard_span(len(ids)))] for shard in shards]
