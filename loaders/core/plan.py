"""The plan: which samples make each batch of each epoch."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np

from crossfeed.errors import DataError
from crossfeed.loaders.core.collate import Collator
from crossfeed.loaders.core.fingerprint import Fingerprint
from crossfeed.loaders.core.ordering.hashing import hashed
from crossfeed.loaders.core.ordering.order import (
    ENDLESS,
    MAX_TABLE_SAMPLES,
    Blocks,
    Order,
    PassKey,
    SampleIds,
    Start,
)
from crossfeed.loaders.core.ordering.resuming import resumed_ids
from crossfeed.loaders.core.ordering.sequences import IdSequence
from crossfeed.loaders.core.reader import LeafValues, RandomReader, SampleReader
from crossfeed.loaders.empty_epochs import warn_of_empty_epochs

# Each read has a fixed cost, so small batches are read several at a time. The cap on samples keeps
# the first batch quick.
_GROUP_BYTES = 2**23
_GROUP_SAMPLES = 4096
_MAX_PARTS = 4  # Joined sources each pay that cost, so their group grows, up to this factor.

_PIECE_SAMPLES = 2**16  # This many sample numbers of a pass are worked out at once.

Group = SampleIds
"""Sample numbers. For a reader that draws at random, rows of a number and its salt."""

Draw = Callable[[SampleIds, SampleIds], tuple[SampleIds, SampleIds]]
"""Turns the numbers of draws, and their salts, into what is to be read and its salts."""

UNCOUNTED = "a loader that may skip samples, or has not counted them"
"""Names a plan with no `total` in a message."""


class Reading(NamedTuple):
    """Says how the samples of a source are read and batched."""

    reader: SampleReader
    collator: Collator
    threads: int
    salt: Callable[[PassKey], int] | None = None
    """For a `RandomReader`: returns the salt that the samples of a pass begin with."""
    max_group: int | None = None
    """For a reader that is slow for each sample: how many to read at once, at most."""
    draw: Draw | None = None
    """For random draws, which are made in order whatever `shuffle` says. `read` takes its results.

    It is apart from `read` so that the plan can make many draws in one call.
    """
    draws_once: bool = False
    """The draws are without replacement, so all shards must make the same ones."""
    parts: int = 1
    """Among how many readers the samples of one call are divided."""
    has_gaps: Callable[[], bool] = bool
    """Says whether samples that follow each other were chosen from unevenly distant places."""

    @property
    def is_drawn(self) -> bool:
        return self.draw is not None

    def read(self, ids: SampleIds, salts: SampleIds | None) -> Sequence[LeafValues]:
        """Reads samples. With no `salts`, they are what epoch 0 gives with seed 0."""
        if self.salt is None:
            return self.reader.read(ids)
        if salts is None:
            ids, salts = self.in_first_pass(ids)
        return cast(RandomReader, self.reader).read(ids, salts)

    def in_first_pass(self, ids: SampleIds) -> tuple[SampleIds, SampleIds]:
        """Returns what these numbers stand for in epoch 0 with seed 0, and its salts."""
        salts = np.full_like(ids, (self.salt or salt_of_pass)(PassKey(0, 0, 0, 0)))
        return self.draw(ids, salts) if self.draw else (ids, salts)

    def read_group(self, group: Group) -> Sequence[LeafValues]:
        return self.read(group, None) if group.ndim == 1 else self.read(*group.T)


def samples_at_once(reading: Reading) -> int:
    """Says how many samples are worth reading in one call."""
    each = min(_GROUP_SAMPLES, _GROUP_BYTES // max(reading.reader.sample_bytes, 1))
    wanted = max(1, each * min(reading.parts, _MAX_PARTS))
    return min(wanted, reading.max_group or wanted)


def salt_of_pass(key: PassKey) -> int:
    return int(hashed(key.seed, key.epoch, key.repeat)[0])


@dataclass(frozen=True, eq=False)
class Plan:
    """Says which samples make each batch of each epoch.

    A plan holds no position: given a `PassKey` and a `Start`, it yields the sample numbers of that
    pass. `core.execution` runs it on threads and `tfdata.dataset` in tf.data, with the same bytes.
    """

    fingerprint: Fingerprint
    order: Order
    total: int | None
    """The samples of all shards together. None if some may be skipped, or none were counted."""
    repeats: int = 1
    """How often the shard is read before batching, in a new order each time; or `ENDLESS`."""
    reading: Reading | None = None
    """None for a stream, which has no random access and runs in tf.data only."""

    def __post_init__(self) -> None:
        size = self.reading.reader.size if self.reading else 0
        if self.order.shuffle in (True, "blocks") and size > MAX_TABLE_SAMPLES:
            raise DataError(
                f"There are {size:,} samples, past the limit of {MAX_TABLE_SAMPLES:,} for "
                f"shuffle={self.order.shuffle!r}, which needs a table. Pass shuffle='lazy'."
            )

    def warn_if_empty(self) -> None:
        if self.order.drop_remainder:
            held = self.order.shard_size(
                self.reading.reader.size if self.reading else self.total or 0
            )
            warn_of_empty_epochs(held * self.repeats, self.batch_size)

    @property
    def batch_size(self) -> int:
        """The samples in a full element, which is 1 without batching."""
        return int(self.order.batch_size or 1)

    @property
    def is_endless(self) -> bool:
        size = self.reading.reader.size if self.reading else self.total or 0
        return self.repeats == ENDLESS and self.order.shard_size(size) > 0

    def rows(self, shard_index: int | None = None) -> int | None:
        """Counts the samples in a pass of this shard or another. None if unknown or endless."""
        if self.total is None or self.is_endless:
            return None
        index = self.order.shard_index if shard_index is None else shard_index
        held = dataclasses.replace(self.order, shard_index=index).shard_size(self.total)
        rows = held * max(self.repeats, 0)
        return rows - rows % self.batch_size if self.order.drop_remainder else rows

    @property
    def can_seek(self) -> bool:
        """Whether a pass can begin at any batch without reading those before it."""
        if self.reading is None or self.total is None:
            return False
        # In tf.data, repeats that fit into a dropped batch count only if the pass is read through.
        tiny = self.order.drop_remainder and self.order.shard_size(self.total) < self.batch_size
        return not (tiny and self.repeats > 1)

    @property
    def is_random(self) -> bool:
        """Whether the seed and the epoch change the order, or what a reader draws."""
        return bool(self.order.shuffle or (self.reading and self.reading.salt))

    @property
    def random_access(self) -> Reading:
        if self.reading is None:
            raise TypeError("A stream has no sample numbers.")
        return self.reading

    @property
    def group_size(self) -> int:
        """How many samples are read at once: a whole number of batches."""
        reader = self.random_access.reader
        wanted = samples_at_once(self.random_access)
        if self.repeats != 1:  # A small source is not read many times over for its first batch.
            wanted = min(wanted, max(reader.size, _GROUP_SAMPLES // 32))
        if self.order.shuffle == "blocks":
            wanted //= 8  # Reading far ahead would push unfinished blocks out of a cache.
        return self.batch_size * max(1, wanted // self.batch_size)

    @property
    def has_one_piece(self) -> bool:
        return self.order.shard_size(self.random_access.reader.size) <= _PIECE_SAMPLES

    def pieces(self, key: PassKey, start: Start, restarts: int) -> "Pieces":
        """Returns the sample numbers of one repeat, which is `restarts` repeats after `start`."""
        reading, order = self.random_access, self.order
        if reading.draws_once and order.seed is None and order.num_shards > 1:
            key = key._replace(seed=0)  # Each rank has drawn a seed of its own.
        size = reading.reader.size
        ids = resumed_ids(order, size, key, self._blocks, start, restarts, reading.is_drawn)
        return Pieces(ids, reading.salt(key) if reading.salt else None, reading.draw)

    def groups(self, key: PassKey, start: Start) -> Iterator[Group]:
        """Yields the sample numbers of a pass in groups of `group_size`. The last may be short."""
        held, size = self.order.shard_size(self.random_access.reader.size), self.group_size
        if not held:
            return
        first = start.position // held
        waiting: list[Group] = []
        missing = size
        for restarts in itertools.count(first) if self.is_endless else range(first, self.repeats):
            for ids in self.pieces(key._replace(repeat=key.repeat + restarts), start, restarts):
                while len(ids) >= missing:
                    yield np.concatenate([*waiting, ids[:missing]])
                    ids, waiting, missing = ids[missing:], [], size
                waiting.append(ids)
                missing -= len(ids)
        if missing < size:
            yield np.concatenate(waiting)

    @functools.cached_property
    def _blocks(self) -> Blocks | None:
        return self.random_access.reader.blocks() if self.order.shuffle == "blocks" else None


class Pieces:
    """Divides the sample numbers of one repeat into pieces, which are worked out one by one."""

    def __init__(self, ids: IdSequence, salt: int | None, draw: Draw | None) -> None:
        self._ids, self._salt, self._draw = ids, salt, draw

    def __len__(self) -> int:
        return -(-len(self._ids) // _PIECE_SAMPLES)

    def __iter__(self) -> Iterator[Group]:
        return map(self.piece, range(len(self)))

    def piece(self, number: int) -> Group:
        ids = np.asarray(self._ids[number * _PIECE_SAMPLES : (number + 1) * _PIECE_SAMPLES])
        if self._salt is None:
            return ids
        salted = ids, np.full_like(ids, self._salt)
        return np.stack(self._draw(*salted) if self._draw else salted, 1)
