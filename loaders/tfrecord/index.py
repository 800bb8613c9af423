"""Scan a list of files, or fetch their scans from the cache, and report what is damaged."""

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from crossfeed.errors import DataError, DataWarning, listing, report_all
from crossfeed.loaders.files.base import Identity, SourceFile
from crossfeed.loaders.files.index_store import IndexStore
from crossfeed.loaders.limits import Limits
from crossfeed.loaders.progress import progress_bar
from crossfeed.loaders.tfrecord import index_cache
from crossfeed.loaders.tfrecord.compression import compression_of, content
from crossfeed.loaders.tfrecord.framing import Damage, Record, refuse, split_records
from crossfeed.loaders.tfrecord.parsing.survey import Survey
from crossfeed.loaders.tfrecord.scan import Losses, Scan, scan_file

_MAX_DAMAGE_SHOWN = 100


@dataclass(frozen=True)
class RecordFile:
    source: SourceFile
    identity: Identity

    def check_unchanged(self) -> None:
        """Raise if the size or origin changed. A `touch` passes, since checksums guard the data."""
        try:
            same = self.source.identity()[:2] == self.identity[:2]
        except OSError:
            same = False
        if not same:
            raise self.changed()

    def records(
        self, max_bytes: int, on_damage: Callable[[Damage], None] = refuse
    ) -> Iterator[Record]:
        source, size = self.source, self.identity.size
        pieces = content(source, size, compression_of(source, size))
        return split_records(pieces, source.name, max_bytes, on_damage)

    def changed(self) -> DataError:
        return DataError(
            f"{self.source.name!r} was replaced, rewritten or removed after the loader was built. "
            "Build the loader again."
        )


@dataclass(frozen=True)
class Index:
    """Holds the files that have any records, the scan of each, and the survey of them all."""

    files: list[RecordFile]
    scans: list[Scan]
    survey: Survey

    @property
    def counts(self) -> list[int]:
        return [scan.count for scan in self.scans]

    @property
    def record_bytes(self) -> int:
        """Returns the mean size of a record."""
        return sum(scan.total_bytes for scan in self.scans) // max(sum(self.counts), 1)


def build_index(
    files: Sequence[RecordFile], limits: Limits, *, with_survey: bool, skip_damaged: bool
) -> Index:
    interrupted = threading.Event()

    bar = progress_bar("Indexing", sum(file.identity.size for file in files), "B")
    bar_lock = threading.Lock()

    def progress_of_one_file() -> Callable[[int], None]:
        furthest = 0  # A damaged stream is read twice.

        def advance(position: int) -> None:
            nonlocal furthest
            if interrupted.is_set():
                raise CancelledError
            with bar_lock:
                bar.update(max(position - furthest, 0))
            furthest = max(position, furthest)

        return advance

    def if_usable(record: Any, tables: bytes) -> Scan | None:
        scan = index_cache.decoded(record, tables)
        allowed = scan.largest <= limits.item_bytes and (skip_damaged or not scan.losses.examples)
        return scan if allowed and (scan.survey is not None or not with_survey) else None

    def scan_of(file: RecordFile) -> Scan | DataError:
        advance = progress_of_one_file()
        scan = store.get(file.source.name, file.identity, if_usable)
        if scan is not None:
            advance(file.identity.size)
            return scan
        worth_keeping = file.identity.pins_content()  # The file may age during a long scan.
        try:
            scan = scan_file(
                file.source,
                file.identity.size,
                most_bytes=limits.item_bytes,
                with_survey=with_survey,
                skip_damaged=skip_damaged,
                on_read=advance,
            )
        except DataError as error:
            return error
        if worth_keeping:
            store.put(file.source.name, file.identity, *index_cache.encoded(scan))
        return scan

    index = Index([], [], Survey())
    problems: list[DataError] = []
    losses: list[Losses] = []
    store = IndexStore("tfrecord")
    pool = ThreadPoolExecutor(limits.thread_count, "crossfeed-scan")
    try:
        for file, scan in zip(files, pool.map(scan_of, files), strict=True):
            if isinstance(scan, DataError):
                problems.append(scan)
                continue
            losses.append(scan.losses)
            if with_survey and scan.survey is not None:
                index.survey.merge(scan.survey)
            scan.survey = None
            if scan.count:
                index.files.append(file)
                index.scans.append(scan)
    finally:
        interrupted.set()
        pool.shutdown(cancel_futures=True)
        store.close()
        bar.close()
    if problems:
        raise problems[0] if len(problems) == 1 else report_all([*map(str, problems)])
    warn_of(losses)
    return index


def warn_of(losses: Sequence[Losses]) -> None:
    examples = [str(damage) for each in losses for damage in each.examples]
    if examples:
        records = sum(each.records for each in losses)
        file_ends = sum(each.file_ends for each in losses)
        lost = [_counted(records, "damaged record")] if records else []
        if file_ends:
            lost.append(f"the unreadable rest of {_counted(file_ends, 'file')}")
        details = listing(examples, "\n  ", _MAX_DAMAGE_SHOWN)
        warnings.warn(f"Skipped {' and '.join(lost)}:\n  {details}", DataWarning, stacklevel=2)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
