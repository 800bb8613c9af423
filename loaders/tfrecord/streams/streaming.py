"""Read files from their starts, several at once, in an order that threads cannot change."""

import collections
import itertools
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from crossfeed.loaders.core.ordering.order import Order, PassKey, Stretch, shuffled_in_buffer
from crossfeed.loaders.core.parallel import prefetched
from crossfeed.loaders.limits import Limits
from crossfeed.loaders.tfrecord.framing import Record, refuse
from crossfeed.loaders.tfrecord.index import RecordFile, warn_of
from crossfeed.loaders.tfrecord.parsing.survey import Survey
from crossfeed.loaders.tfrecord.scan import Losses

# These three are part of the order: a change gives every seed other batches.
INTERLEAVED_FILES = 16
_RUN_RECORDS = 256
_RUN_BYTES = 2**20

_AHEAD_BYTES = 2**23

Runs = Iterator[list[Record]]


@dataclass(frozen=True, kw_only=True)
class RecordStream:
    files: Sequence[RecordFile]
    counts: Sequence[int] | None
    """None if the files were not scanned."""
    order: Order
    limits: Limits
    shuffle_buffer: int
    skip_damaged: bool
    check: Callable[[Survey], None] | None
    """For files that were not scanned: raises if the records so far do not fit the features."""
    _checked: set[int] = field(default_factory=set, init=False)
    """Files that were read to their end, so that later passes need not check them again."""

    def records(self, key: PassKey) -> Generator[Record, None, None]:
        """Yields this shard's records for one pass. Closing the generator ends its threads."""
        order = self.order
        losses = [Losses() for _ in self.files]
        stretches = order.stretches(self.counts or len(self.files), key)
        streams = (_in_runs(self._read(each, losses[each.file])) for each in stretches)
        width = INTERLEAVED_FILES if order.shuffle else 1
        runs = _interleaved(streams, width, self.limits.thread_count)
        try:
            records: Iterator[Record] = itertools.chain.from_iterable(runs)
            if self.counts is None and order.num_shards > 1:
                records = itertools.islice(records, order.shard_index, None, order.num_shards)
            if order.shuffle:
                budget = self.shuffle_buffer, self.limits.cache_bytes
                records = shuffled_in_buffer(records, order.buffer_draws(key), _size, *budget)
            yield from records
        finally:
            runs.close()
            if self.counts is None:  # Otherwise the scan has reported them.
                warn_of(losses)

    def _read(self, stretch: Stretch, losses: Losses) -> Iterator[Record]:
        file = self.files[stretch.file]
        file.check_unchanged()
        records = file.records(self.limits.item_bytes, losses.add if self.skip_damaged else refuse)
        check = None if stretch.file in self._checked else self.check
        survey, count = Survey(), 0
        for record in itertools.islice(records, stretch.start, stretch.stop):
            if check is not None and survey.add(record):
                check(survey)
            count += 1
            yield record
        self._checked.add(stretch.file)
        file.check_unchanged()
        if stretch.stop is not None and count != stretch.stop - stretch.start:
            raise file.changed()


def _size(record: Record) -> int:
    return len(record[0])


def _in_runs(records: Iterable[Record]) -> Runs:
    """Groups neighbouring records into lists, each worth handing from one thread to another."""
    run: list[Record] = []
    size = 0
    for record in records:
        run.append(record)
        size += len(record[0])
        if size >= _RUN_BYTES or len(run) >= _RUN_RECORDS:
            yield run
            run, size = [], 0
    if run:
        yield run


def _interleaved(
    streams: Iterator[Runs], width: int, threads: int
) -> Generator[list[Record], None, None]:
    """Yields a run from each of `width` streams in turn. Each is read ahead on a thread."""
    depth = max(1, _AHEAD_BYTES // _RUN_BYTES // width)
    working = threading.Semaphore(threads)

    def in_turn(stream: Runs) -> Runs:
        while True:
            with working:
                run = next(stream, None)
            if run is None:
                return
            yield run
            # Empty runs stand for the further room that a very large record takes.
            yield from [[]] * min(_size(run[-1]) // _RUN_BYTES, depth)

    begun = (prefetched(in_turn(stream), depth) for stream in streams)
    turns = collections.deque(itertools.islice(begun, width))
    try:
        while turns:
            if run := next(filter(None, turns[0]), None):
                turns.rotate(-1)
                yield run
            elif turns.popleft().is_complete:
                turns.extend(itertools.islice(begun, 1))
            else:
                raise RuntimeError("The reading was stopped, as the interpreter is exiting.")
    finally:
        for reader in turns:
            reader.stop()
