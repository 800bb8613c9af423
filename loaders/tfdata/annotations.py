"""What a loader or a step can tell about its dataset, through `lineage.annotate`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from crossfeed.loaders.core.order import Order
from crossfeed.loaders.files.base import SourceFile


@dataclass(frozen=True)
class Batching:
    """How the elements are made of samples."""

    batch_size: int | None
    """None if each element is one sample."""
    samples: int | None
    """In one pass, if known and finite."""


@dataclass(frozen=True)
class FreshBuffers:
    """Every element lies in memory of its own, so its consumer may write to it."""


@dataclass(frozen=True)
class SourceIdentity:
    """Stands for this dataset and everything upstream of it, which the steps then do not look at.

    `steps.cache` names a cache after it, so it must cover all that decides the elements.
    """

    files: Sequence[SourceFile]
    """Each file that is read, in order. Their identities are taken when a name is needed."""
    order: Order
    settings: object
    """The loader's name and every other argument that selects or converts samples, but no threads
    or budgets. Made of containers, dataclasses, slices, arrays, dtypes, scalars and `Unknown`."""
    random: bool = False
    """The values differ between passes."""


@dataclass(frozen=True)
class StepIdentity:
    """Stands for a step whose graph does not tell what it does."""

    source: Any
    """The dataset that the step was given, or None if the description covers it."""
    describe: Callable[[], object]
    """Gives what `SourceIdentity.settings` holds."""


@dataclass(frozen=True)
class Captured:
    """An input that this dataset's function holds, where `lineage.inputs` does not see it."""

    source: Any


@dataclass(frozen=True)
class Unknown:
    """In a description: something that could change unnoticed, so that a cache needs a key."""

    reason: str
    """Completes "The pipeline ...", as in "reads a virtual dataset"."""


@dataclass(frozen=True)
class Shuffling:
    """This dataset reorders its `Captured` input in each pass, and keeps the values."""

    buffer_size: int
    wanted_size: int
    """Before it was cut down to the length, which differs between shards."""


@dataclass(frozen=True)
class RandomStep:
    """The result of a random step. Later ones count these, so that equal seeds draw apart."""


@dataclass(frozen=True)
class Frozen:
    """Every pass replays the same elements, whatever varies upstream."""


@dataclass(frozen=True)
class Shard:
    """One of several parts of the data. Random steps draw differently for each."""

    index: int
    num_shards: int


@dataclass(frozen=True)
class Extent:
    """What a loader's dataset holds, on this shard and on the others."""

    order: Order
    total: int | None
    """The samples of all shards together, if known."""
    repeats: int


@dataclass(frozen=True)
class RandomAccess:
    """A loader's dataset that can begin at any sample, given a `Start` for its root."""

    root: Any
    extent: Extent


@dataclass(frozen=True)
class ByPosition:
    """Values that follow from their position, and begin at that of the root's `Start`."""

    root: Any


@dataclass(frozen=True)
class EqualBatches:
    """`source`, cut or filled up so that all shards have the same number of batches."""

    source: Any
    filled: bool


@dataclass(frozen=True)
class FullBatches:
    """`source` without its short batches."""

    source: Any


@dataclass(frozen=True)
class Grouping:
    """The arguments by which a step has grouped elements, which only its functions hold."""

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
    """How workers that cannot call Python can share the reading of this dataset's samples."""

    seed: int | None
    parts: Callable[[Any], Any]
    """From a root's element to a dataset of known length that lists the parts of that pass."""
    read: Callable[[Any, Any], Any]
    """From a dataset of some of those parts, and the root's element, to a dataset like this one."""


@dataclass(frozen=True)
class Indivisible:
    """Why this dataset is not `Divisible`."""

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
