"""Finds the samples that are left of an epoch, also after the number of shards has changed."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from crossfeed.loaders.core.order import Blocks, Order, PassKey, Resharding, SampleIds, Start


def resumed_ids(
    order: Order, total: int, key: PassKey, blocks: Blocks | None, start: Start, restarts: int
) -> SampleIds:
    """Returns `Order.sample_ids` less the samples before `start`, `restarts` repeats later."""
    skipped = max(start.position - restarts * order.shard_size(total), 0)
    is_over = start.repeats_left is not None and restarts >= start.repeats_left
    if is_over or skipped >= order.shard_size(total):
        return np.empty(0, np.int64)
    if start.reshardings and not restarts:
        return _after_reshardings(order, total, key, blocks, start.reshardings)[skipped:]
    return order.sample_ids(total, key, blocks)[skipped:]


def samples_left(total: int, reshardings: Sequence[Resharding]) -> int:
    """Counts the samples that all shards together have yet to deliver in this epoch."""
    return max(total - sum(stage.num_shards * stage.done for stage in reshardings), 0)


def _after_reshardings(
    order: Order, total: int, key: PassKey, blocks: Blocks | None, reshardings: Sequence[Resharding]
) -> SampleIds:
    in_runs = order.shuffle == "blocks" and blocks is not None
    first = dataclasses.replace(order, num_shards=reshardings[0].num_shards, shard_index=0)
    shards = first.every_shard(total, key, blocks)
    later_counts = [*(stage.num_shards for stage in reshardings[1:]), order.num_shards]
    for stage, count in zip(reshardings, later_counts, strict=True):
        rests = [ids[stage.done :] for ids in shards]
        if in_runs:  # Neighbours stay together, so that blocks are still read once.
            shards = np.array_split(np.concatenate(rests), count)
        else:
            left = _taking_turns(rests)
            shards = [left[index::count] for index in range(count)]
    return np.ascontiguousarray(shards[order.shard_index])


def _taking_turns(shards: list[SampleIds]) -> SampleIds:
    merged = np.empty(sum(map(len, shards)), np.int64)
    for index, ids in enumerate(shards):
        merged[index :: len(shards)] = ids
    return merged
