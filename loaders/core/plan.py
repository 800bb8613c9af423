"""The plan: which samples make each batch of each epoch."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from crossfeed.loaders.core.collate import Collator
from crossfeed.loaders.core.fingerprint import Fingerprint
from crossfeed.loaders.core.order import ENDLESS, Blocks, Order, PassKey, SampleIds, Start
from crossfeed.loaders.core.reader import SampleReader
from crossfeed.loaders.core.resuming import resumed_ids

# Each read has a fixed cost, so small batches are read several at a time. The cap on samples keeps
# the first batch quick.
_GROUP_BYTES = 2**23
_GROUP_SAMPLES = 4096

UNCOUNTED = "a loader that may skip samples, or has not counted them"
"""Names a plan with no `total` in a message."""


class Reading(NamedTuple):
    """Says how the samples of a source are read and batched."""

    reader: SampleReader
    collator: Collator
    threads: int
    renumber: Callable[[SampleIds, PassKey], SampleIds] | None = None
    """For a reader that draws at random: it learns of the pass through the numbers it is given."""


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
        return bool(self.order.shuffle or (self.reading and self.reading.renumber))

    @property
    def random_access(self) -> Reading:
        if self.reading is None:
            raise TypeError("A stream has no sample numbers.")
        return self.reading

    @property
    def group_size(self) -> int:
        """How many samples are read at once: a whole number of batches."""
        reader = self.random_access.reader
        wanted = min(_GROUP_SAMPLES, _GROUP_BYTES // max(reader.sample_bytes, 1))
        if self.repeats != 1:  # A small source is not read many times over for its first batch.
            wanted = min(wanted, max(reader.size, _GROUP_SAMPLES // 32))
        if self.order.shuffle == "blocks":
            wanted //= 8  # Reading far ahead would push unfinished blocks out of a cache.
        return self.batch_size * max(1, wanted // self.batch_size)

    def sample_ids(self, key: PassKey, start: Start, restarts: int) -> SampleIds:
        """Returns the sample numbers of one repeat, which is `restarts` repeats after `start`."""
        reader, _, _, renumber = self.random_access
        ids = resumed_ids(self.order, reader.size, key, self._blocks, start, restarts)
        return renumber(ids, key) if renumber else ids

    def groups(self, key: PassKey, start: Start) -> Iterator[SampleIds]:
        """Yields the sample numbers of a pass in groups of `group_size`. The last may be short."""
        held, size = self.order.shard_size(self.random_access.reader.size), self.group_size
        if not held:
            return
        first = start.position // held
        pieces: list[SampleIds] = []
        missing = size
        for restarts in itertools.count(first) if self.is_endless else range(first, self.repeats):
            ids = self.sample_ids(key._replace(repeat=key.repeat + restarts), start, restarts)
            while len(ids) >= missing:
                yield np.concatenate([*pieces, ids[:missing]])
                ids, pieces, missing = ids[missing:], [], size
            pieces.append(ids)
            missing -= len(ids)
        if missing < size:
            yield np.concatenate(pieces)

    @functools.cached_property
    def _blocks(self) -> Blocks | None:
        return self.random_access.reader.blocks() if self.order.shuffle == "blocks" else None
