"""Says where each plan and random step must start, for a pass to begin at a later batch."""

from dataclasses import dataclass, field
from typing import NamedTuple

from crossfeed.loaders.core.ordering.order import Resharding, Seed, Start
from crossfeed.loaders.core.ordering.resuming import samples_left
from crossfeed.loaders.core.plan import Plan


class Link(NamedTuple):
    """Says how the elements of a pipeline follow those of one of its earlier stages."""

    factor: int = 1
    """How many of the earlier ones go into each."""
    whole: bool = True
    """False after a `take`, which may end before the earlier stage does."""


@dataclass
class Seek:
    """Collects the starts that make a pass begin at a position, without reading up to it."""

    starts: dict[Seed, Start] = field(default_factory=dict)
    sizes: set[tuple[int, int, int]] = field(default_factory=set)
    """For each plan: its samples, its shards, and its samples in one element of the pipeline."""
    repeats: bool = False

    def add(self, seed: Seed, start: Start) -> bool:
        """Returns False if another branch of the pipeline needs another start."""
        return self.starts.setdefault(seed, start) == start

    def add_plan(self, plan: Plan, seed: Seed, start: Start, per: int = 1) -> bool:
        """`start` counts the plan's elements, of which `per` make one element of the pipeline."""
        size, repeats = plan.batch_size, max(plan.repeats, 1)
        left = None if start.repeats_left is None else start.repeats_left * repeats
        self.sizes.add((plan.total or 0, int(plan.order.num_shards), per * size))
        self.repeats |= plan.repeats != 1
        return self.add(seed, Start(start.position * size, start.repeat * repeats, left))

    @property
    def ends_early(self) -> bool:
        """Whether the starts cut off repeats, which a further `repeat` would then lack."""
        return any(start.repeats_left is not None for start in self.starts.values())

    def resharding(self, position: int) -> Resharding | None:
        """Returns what other shards need to go on from `position`, if the pipeline allows that."""
        if self.repeats or len(self.sizes) != 1:
            return None
        ((_, num_shards, per),) = self.sizes
        return Resharding(num_shards, position * per)

    def after(self, reshardings: tuple[Resharding, ...]) -> "Seek | None":
        """Makes the positions count from the last of `reshardings`. None if that is impossible."""
        if reshardings:
            if self.resharding(0) is None:
                return None
            left = samples_left(next(iter(self.sizes))[0], reshardings)
            for seed, start in self.starts.items():
                self.starts[seed] = start._replace(reshardings=reshardings, samples_left=left)
        return self
