"""The facts that loaders and steps attach to their datasets, through `lineage.annotate`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from crossfeed.loaders.core.plan import Plan


@dataclass(frozen=True)
class Planned:
    """This dataset runs a plan. That says all there is to know, so nothing looks inside it."""

    plan: Plan
    variables: tuple[Any, ...]
    """Its `EpochVariable`s: any that draw for a stage in the graph, and then the order's."""
    only_reads: bool
    """The graph adds no stage of its own, so threads can run the plan in its place."""
    division: "Divisible | Indivisible"
    draws_per_element: int = 1

    @property
    def draws(self) -> bool:
        """Says whether the values of a sample differ between passes."""
        reading = self.plan.reading
        return len(self.variables) > 1 or bool(reading and reading.salt)


@dataclass(frozen=True)
class Batching:
    """Says how a step has made its elements of samples."""

    batch_size: int | None
    """None if each element is one sample."""
    samples: int | None
    """The samples in one pass, if known and finite."""


@dataclass(frozen=True)
class FreshBuffers:
    """Every element lies in memory of its own, so its consumer may write to it."""


@dataclass(frozen=True)
class StepIdentity:
    """Stands for a step whose graph does not tell what it does."""

    source: Any
    """The dataset that the step was given, or None if the description covers it."""
    describe: Callable[[], object]
    """Returns what decides the step's results, in values such as a `Fingerprint` holds."""


@dataclass(frozen=True)
class Captured:
    """This dataset's function holds an input, where `lineage.inputs` does not see it."""

    source: Any


@dataclass(frozen=True)
class Shuffling:
    """This dataset reorders its `Captured` input in each pass, and keeps the values."""

    buffer_size: int
    wanted_size: int
    """The buffer size before it was cut down to the length, which differs between shards."""


@dataclass(frozen=True)
class RandomStep:
    """This dataset is a random step. Later ones count these, so that equal seeds draw apart."""


@dataclass(frozen=True)
class Frozen:
    """Every pass replays the same elements, whatever varies upstream."""


@dataclass(frozen=True)
class Shard:
    """This dataset is one of several shards. Random steps draw differently for each."""

    index: int
    num_shards: int


@dataclass(frozen=True)
class ByPosition:
    """Each value follows from its position, and a pass begins at the variable's `Start`."""

    variable: Any


@dataclass(frozen=True)
class EqualBatches:
    """This dataset is `source`, cut or filled up so that all shards have as many batches."""

    source: Any
    filled: bool


@dataclass(frozen=True)
class FullBatches:
    """This dataset is `source` without its short batches."""

    source: Any


@dataclass(frozen=True)
class Grouping:
    """Records the arguments by which a step groups elements, which only its functions hold."""

    step: str
    numbers: tuple[object, ...]
    batch_size: object = None


@dataclass(frozen=True)
class Unrepeatable:
    """No second run gives the same elements in the same order, so a position in it is useless."""

    reason: str
    """Completes "The pipeline ...", as in "runs on tf.data service"."""


@dataclass(frozen=True)
class Divisible:
    """Says how workers that cannot call Python can share the reading of a plan's samples."""

    seed: int | None
    parts: Callable[[Any], Any]
    """Takes a pass's key, and returns a dataset of known length that lists the pass's parts."""
    read: Callable[[Any, Any], Any]
    """Takes a dataset of some of those parts and the key, and returns the plan's elements."""


@dataclass(frozen=True)
class Indivisible:
    """Says why a plan's reading is not `Divisible`."""

    reason: str
    """Completes "The pipeline ...", and goes on to give a remedy."""


@dataclass(frozen=True)
class StatedLength:
    """This dataset is `source` with a length. The way back to it is along first inputs."""

    source: Any
    checked: bool = True
    """A pass of another length raises, so none can begin in the middle."""


@dataclass(frozen=True)
class Regrouped:
    """This dataset batches `source`, and would do so rightly for any part of it."""

    source: Any
