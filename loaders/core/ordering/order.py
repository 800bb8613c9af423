"""Which samples a shard holds and in which order it meets them, for every file format.

The order is a pure function of a `PassKey`, so any process can recompute it.
"""

import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from crossfeed.loaders import arguments
from crossfeed.loaders.core.ordering.blocks import Blocks as Blocks
from crossfeed.loaders.core.ordering.blocks import DealtBlocks
from crossfeed.loaders.core.ordering.hashing import hashed, permuted
from crossfeed.loaders.core.ordering.sequences import IdSequence
from crossfeed.loaders.core.ordering.sequences import SampleIds as SampleIds

T = TypeVar("T")

Shuffle = bool | Literal["blocks", "lazy"]
ENDLESS = -1
"""As a number of repeats or a length, as in tf.data."""
UNKNOWN_LENGTH = -2
MAX_TABLE_SAMPLES = 2**31 - 1
"""The most samples that an order with a table takes."""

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
        arguments.choice("shuffle", self.shuffle, (False, True, "blocks", "lazy"))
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

    def sample_ids(self, total: int, key: PassKey, blocks: Blocks | None = None) -> IdSequence:
        """Returns this shard's sample numbers, in the order of one pass."""
        return self._dealer(total, key, blocks)(self)

    def every_shard(self, total: int, key: PassKey, blocks: Blocks | None) -> list[IdSequence]:
        """Returns `sample_ids` for each shard, at about the cost of one call."""
        orders = (replace(self, shard_index=index) for index in range(self.num_shards))
        return list(map(self._dealer(total, key, blocks), orders))

    def takes_runs(self, blocks: Blocks | None) -> bool:
        """Says whether a shard is a run of neighbours, and not every `num_shards`-th sample."""
        return self.shuffle == "blocks" and blocks is not None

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
            frozen_generator(key.seed, _DEAL, key.deal).shuffle(dealt)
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
        generator = frozen_generator(key.seed, _BUFFER, key.epoch, key.repeat, self.shard_index)
        while True:
            yield from generator.random_sample(1024).tolist()

    @property
    def _deals_at_random(self) -> bool:
        # Without a seed each rank draws its own, so a random deal would overlap.
        return bool(self.shuffle) and self.seed is not None and self.num_shards > 1

    def _dealer(
        self, total: int, key: PassKey, blocks: Blocks | None
    ) -> Callable[["Order"], IdSequence]:
        """Deals the samples once, and returns the function that orders a shard of them."""
        if self.shuffle == "lazy" or not self.shuffle:
            return lambda shard: shard._without_a_table(total, key)
        by_blocks = blocks if self.takes_runs(blocks) else None
        dealt = None
        if self._deals_at_random or by_blocks:
            dealt = np.arange(len(by_blocks.starts) if by_blocks else total, dtype=np.int32)
            if self._deals_at_random:
                frozen_generator(key.seed, _DEAL, key.deal).shuffle(dealt)
        if by_blocks and dealt is not None:
            scattered = DealtBlocks(by_blocks, total, dealt.astype(np.int64)).scattered
            return lambda shard: scattered(
                range(*shard.shard_span(total)), shard._epoch_generator(key)
            )

        def shuffled(shard: "Order") -> IdSequence:
            first, step = shard.shard_index, self.num_shards
            if dealt is None:
                ids = np.arange(first, total, step, dtype=np.int32)
            else:
                ids = dealt[first::step].copy()
            shard._epoch_generator(key).shuffle(ids)
            return IdSequence.of(ids)

        return shuffled

    def _without_a_table(self, total: int, key: PassKey) -> IdSequence:
        held = IdSequence(range(self.shard_index, total, self.num_shards))
        if not self.shuffle:
            return held
        of_epoch = hashed(key.seed, _EPOCH, key.epoch, key.repeat, self.shard_index)
        of_deal = hashed(key.seed, _DEAL, key.deal)

        def lookup(positions: SampleIds) -> SampleIds:
            ids = held.take(permuted(positions, len(held), of_epoch))
            return permuted(ids, total, of_deal) if self._deals_at_random else ids

        return IdSequence(range(len(held)), lookup)

    def _epoch_generator(self, key: PassKey) -> np.random.RandomState:
        return frozen_generator(key.seed, _EPOCH, key.epoch, key.repeat, self.shard_index)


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


def frozen_generator(*numbers: int) -> np.random.RandomState:
    """Seeds a `RandomState`, whose streams NumPy keeps from release to release."""
    words = np.array(numbers, dtype="<u8").view("<u4").tolist()
    return np.random.RandomState(np.random.MT19937(np.random.SeedSequence(words)))
