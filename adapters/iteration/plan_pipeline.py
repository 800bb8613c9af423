"""A plan with its `BatchOptions`, run on threads and with no framework."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from crossfeed.adapters.backends.structure import components
from crossfeed.adapters.batching.on_host import HostBatching, count_rows
from crossfeed.adapters.batching.options import BatchOptions
from crossfeed.adapters.iteration.host_feed import Arrays
from crossfeed.adapters.iteration.pass_record import PassRecord
from crossfeed.loaders.core.collate import Leaves
from crossfeed.loaders.core.execution import execute
from crossfeed.loaders.core.fingerprint import Fact, Verbatim
from crossfeed.loaders.core.ordering.order import ENDLESS, UNKNOWN_LENGTH, PassKey, Seed, Start
from crossfeed.loaders.core.ordering.seeking import Link, Seek
from crossfeed.loaders.core.plan import Plan


class PlanPipeline:
    """The `Pipeline` of a plan. It answers as a dataset with the same batches would.

    That is what lets a state from `Batches` load in a `Loader`, and the other way round.
    """

    is_opaque = False

    def __init__(self, plan: Plan, options: BatchOptions, seed: Seed) -> None:
        self.last_stage, self._seed = plan, seed
        self.links = {plan: Link()}
        self._batching = batching = HostBatching(plan, options, self._count_rows)
        self.structure, self.warn_if_empty = batching.structure, batching.plan.warn_if_empty
        unknown = ENDLESS if plan.is_endless else UNKNOWN_LENGTH
        self.cardinality = unknown if batching.length is None else batching.length

    def obstacles(self) -> list[str]:
        return []

    def seeds(self) -> Sequence[Seed]:
        return [self._seed] if self._seed.random else []

    def facts(self, version: int) -> Iterator[Fact]:
        plan = self.last_stage
        yield from plan.fingerprint.facts(plan.order, plan.total, version)
        if plan.repeats != 1:
            yield "steps", Verbatim(f"Repeat({plan.repeats})")
        if self._batching.evens:
            yield "even", True
        elif self._batching.policy == "drop":
            yield "last_batch", "drop"

    def seek(self, position: int) -> Seek | None:
        found, batching = Seek(), self._batching
        # A dataset must replay these. `open` skips ahead all the same.
        replays = batching.fills or (batching.policy == "drop" and not batching.evens)
        if replays or not self.last_stage.can_seek:
            return None
        found.add_plan(self.last_stage, self._seed, Start(position))
        return found

    def open(self, record: PassRecord, prefetch: int) -> Arrays:
        """Starts a pass, whose batches are lists of one array for each slot of `structure`."""
        batching, plan = self._batching, self._batching.plan
        given = record.starts.get(self._seed, Start())
        seed = record.seeds.get(self._seed, self._seed.value)
        key, size = PassKey(seed, record.deal, record.epoch, given.repeat), plan.batch_size
        jump = 0 if plan.total is None else record.replay
        start = given._replace(position=given.position + jump * size)
        limit, is_dense = batching.row_limit(start), self.structure.is_dense

        def finish(leaves: Leaves, number: int, masked: bool = False) -> list[Any]:
            rows = None if limit is None else limit - number * size
            leaves = batching.finish(leaves, rows, masked)
            return leaves if is_dense else components(leaves)

        stop = None if limit is None else -(-limit // size)
        batches, readers = execute(plan, key, start, finish, prefetch=prefetch, stop=stop)
        if record.replay > jump:
            batches = itertools.islice(batches, record.replay, None)
        if batching.fills:
            done = max(plan.order.count_batches(plan.rows() or 0), jump)
            filler = partial(_first_batch, plan, key, given)
            more = (finish(filler(), 0, masked=True) for _ in range(done, self.cardinality))
            batches = itertools.chain(batches, more)
        return Arrays(batches, readers)

    def _count_rows(self) -> int:
        key = PassKey(self._seed.value, 0, 0, 0)
        counts, readers = execute(
            self.last_stage, key, Start(), lambda leaves, _: count_rows(leaves[0]), prefetch=0
        )
        with readers:
            return sum(counts)


def _first_batch(plan: Plan, key: PassKey, start: Start) -> Leaves:
    reading = plan.random_access
    ids = next(plan.groups(key, start), None)
    if ids is None:  # The pass was resumed at its very end.
        return _first_batch(plan, key, Start())
    return reading.collator.batch(reading.read_group(ids[: plan.batch_size]))
