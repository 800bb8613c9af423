"""Which samples a shard holds and in which order it meets them, for every file format.

The order is a pure function of a `PassKey`, so any process can recompute it.
"""

import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from crossfeed.loaders import arguments

T = TypeVar("T")

SampleIds = NDArray[np.int64]
Shuffle = bool | Literal["blocks"]
ENDLESS = -1
"""As a number of repeats or a length, as in tf.data."""
UNKNOWN_LENGTH = -2

# Separate random streams for the uses of one seed.
_DEAL, _EPOCH, _BUFFER = 0, 1, 2


class PassKey(NamedTuple):
    """Everything that varies between passes over one dataset."""

    seed: int
    deal: int
    epoch: int
    repeat: int
    """How many times `Dataset.repeat` has restarted the dataset within this pass."""


class Seed:
    """The seed of one plan or random step. If none is given, it draws one that states carry."""

    def __init__(self, given: int | None, *, random: bool = True) -> None:
        self.value = secrets.randbits(63) if given is None else int(given)
        self.given = given
        self.random = random
        """Whether the seed and the epoch change anything."""


class Resharding(NamedTuple):
    """A stage of an epoch, after which the remaining samples were divided anew."""

    num_shards: int
    done: int
    """How many samples each of those shards had delivered."""


class Start(NamedTuple):
    """Where a resumed pass enters the stream of one source or random step."""

    position: int = 0
    """How many samples or draws to leave out."""
    repeat: int = 0
    """The `PassKey.repeat` to count on from."""
    repeats_left: int | None = None
    """Later repeats are empty, because a finite `Dataset.repeat` does not know of the start."""
    reshardings: tuple[Resharding, ...] = ()
    samples_left: int = -1
    """Over all shards, after the `reshardings`, if there are any."""


class EngineShards(int):
    """A `num_shards` that came from a distributed engine, whose ranks must keep in step."""


class Blocks(NamedTuple):
    """Runs of samples that are cheap to read close together."""

    starts: SampleIds
    """The first sample of each block, ascending from 0."""
    window: int
    """How many blocks may be in use at once."""


class Stretch(NamedTuple):
    """Neighbouring samples of a file that can only be read from its start."""

    file: int
    start: int
    stop: int | None


@dataclass(frozen=True)
class Order:
    """The ordering keywords that every loader takes, checked."""

    batch_size: int | None = None
    drop_remainder: bool = False
    shuffle: Shuffle = False
    seed: int | None = None
    num_shards: int = 1
    shard_index: int = 0

    def __post_init__(self) -> None:
        arguments.optional_integer("batch_size", self.batch_size, 1)
        arguments.flag("drop_remainder", self.drop_remainder)
        arguments.choice("shuffle", self.shuffle, (False, True, "blocks"))
        arguments.seed(self.seed)
        arguments.integer("num_shards", self.num_shards, 1)
        if arguments.integer("shard_index", self.shard_index, 0) >= self.num_shards:
            raise ValueError(
                f"shard_index must be below num_shards={self.num_shards}, got {self.shard_index}"
            )

    def shard_size(self, total: int) -> int:
        """Counts this shard's part of `total` samples. Shards differ by at most one."""
        return len(range(self.shard_index, total, self.num_shards))

    def count_batches(self, samples: int) -> int:
        """Counts the batches that this many samples make."""
        size = self.batch_size or 1
        return samples // size if self.drop_remainder else -(-samples // size)

    def sample_ids(self, total: int, key: PassKey, blocks: Blocks | None = None) -> SampleIds:
        """Returns this shard's sample numbers, in the order of one pass."""
        if self.shuffle == "blocks" and blocks is not None:
            return self._ids_by_blocks(total, key, blocks)
        return self._ids_from(self._deal(total, key), total, key)

    def every_shard(self, total: int, key: PassKey, blocks: Blocks | None) -> list[SampleIds]:
        """Returns `sample_ids` for each shard, at about the cost of one call."""
        orders = [replace(self, shard_index=index) for index in range(self.num_shards)]
        if self.shuffle == "blocks" and blocks is not None:
            return [order._ids_by_blocks(total, key, blocks) for order in orders]
        dealt = self._deal(total, key)
        return [order._ids_from(dealt, total, key) for order in orders]

    def shard_span(self, total: int) -> tuple[int, int]:
        """Returns this shard's start and stop, if shards take consecutive runs of samples."""
        share, extra = divmod(total, self.num_shards)
        first = self.shard_index * share + min(self.shard_index, extra)
        return first, first + self.shard_size(total)

    def stretches(self, files: Sequence[int] | int, key: PassKey) -> list[Stretch]:
        """Lists the parts of streamed files that this shard reads, given their sample counts.

        Given only the number of files, all shards get all of them in one order that depends on
        the deal alone. Each must then keep every `num_shards`-th sample.
        """
        dealt = np.arange(files if isinstance(files, int) else len(files))
        if self._deals_at_random:
            _generator(key.seed, _DEAL, key.deal).shuffle(dealt)
        if isinstance(files, int):
            held = [Stretch(file, 0, None) for file in dealt.tolist()]
            if self.num_shards > 1:
                return held
        else:
            held = []
            start, stop = self.shard_span(sum(files))
            for file in dealt.tolist():
                if max(start, 0) < min(stop, files[file]):
                    held.append(Stretch(file, max(start, 0), min(stop, files[file])))
                start, stop = start - files[file], stop - files[file]
        if self.shuffle:
            return [held[turn] for turn in self._epoch_generator(key).permutation(len(held))]
        return held

    def buffer_draws(self, key: PassKey) -> Iterator[float]:
        """Yields endless random numbers in [0, 1), for `shuffled_in_buffer`."""
        generator = _generator(key.seed, _BUFFER, key.epoch, key.repeat, self.shard_index)
        while True:
            yield from generator.random_sample(1024).tolist()

    @property
    def _deals_at_random(self) -> bool:
        # Without a seed each rank draws its own, so a random deal would overlap.
        return bool(self.shuffle) and self.seed is not None and self.num_shards > 1

    def _deal(self, total: int, key: PassKey) -> SampleIds | None:
        if not self._deals_at_random:
            return None
        return _generator(key.seed, _DEAL, key.deal).permutation(total)

    def _ids_from(self, dealt: SampleIds | None, total: int, key: PassKey) -> SampleIds:
        if dealt is None:
            ids = np.arange(self.shard_index, total, self.num_shards, dtype=np.int64)
        else:
            ids = dealt[self.shard_index :: self.num_shards].astype(np.int64)
        if self.shuffle:
            self._epoch_generator(key).shuffle(ids)
        return ids

    def _epoch_generator(self, key: PassKey) -> np.random.RandomState:
        return _generator(key.seed, _EPOCH, key.epoch, key.repeat, self.shard_index)

    def _ids_by_blocks(self, total: int, key: PassKey, blocks: Blocks) -> SampleIds:
        """Deal whole blocks, then scatter each block's samples over a sliding window."""
        count = len(blocks.starts)
        dealt = np.arange(count)
        if self._deals_at_random:
            _generator(key.seed, _DEAL, key.deal).shuffle(dealt)
        sizes = np.diff(blocks.starts, append=total)[dealt]
        ends = np.cumsum(sizes)

        places = np.arange(*self.shard_span(total))
        block = np.searchsorted(ends, places, side="right")
        ids: SampleIds = blocks.starts[dealt[block]] + places - (ends - sizes)[block]
        if not len(ids):
            return ids

        generator = self._epoch_generator(key)
        block -= block[0]
        turn = generator.permutation(block[-1] + 1)[block]
        return ids[np.argsort(turn + blocks.window * generator.random_sample(len(ids)))]


def shuffled_in_buffer(
    samples: Iterable[T],
    draws: Iterator[float],
    size_of: Callable[[T], int],
    most_samples: int,
    most_bytes: int,
) -> Iterator[T]:
    """Hold samples back until either limit is reached, and let a random one go to make room."""
    held: list[T] = []
    held_bytes = 0

    def draw() -> T:
        slot = int(next(draws) * len(held))
        held[slot], held[-1] = held[-1], held[slot]
        return held.pop()

    for sample in samples:
        held.append(sample)
        held_bytes += size_of(sample)
        while len(held) >= most_samples or held_bytes > most_bytes:
            drawn = draw()
            held_bytes -= size_of(drawn)
            yield drawn
    while held:
        yield draw()


def _generator(*numbers: int) -> np.random.RandomState:
    # NumPy freezes RandomState's streams but not Generator's, and orders must outlive upgrades.
    words = np.array(numbers, dtype="<u8").view("<u4").tolist()
    return np.random.RandomState(np.random.MT19937(np.random.SeedSequence(words)))
