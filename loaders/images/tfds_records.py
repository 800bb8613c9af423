"""The records of one TFDS split, by number."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crossfeed.errors import DataError, printable
from crossfeed.loaders.core.ordering.order import Blocks, Order, SampleIds, Stretch
from crossfeed.loaders.files.finding.find import find_files
from crossfeed.loaders.files.local import OpenFiles
from crossfeed.loaders.limits import Limits
from crossfeed.loaders.tfrecord.index import Index, RecordFile, build_index
from crossfeed.loaders.tfrecord.parsing.survey import Survey
from crossfeed.loaders.tfrecord.random_access import RECORD, RecordReader, record_blocks
from crossfeed.loaders.tfrecord.streams.parts import RecordParts

_SHUFFLE_BUFFER = 10_000


class SplitRecords:
    """Reads serialized examples as a `SampleReader`, shard after shard. `split` may be a slice."""

    may_skip = False
    structure = RECORD

    def __init__(self, builder: Any, split: str, limits: Limits) -> None:
        try:
            parts = builder.info.splits[split].file_instructions
        except (AssertionError, KeyError, ValueError) as error:
            raise ValueError(
                f"split must be one of {list(builder.info.splits)}, or a slice such as "
                f"'train[:10%]'; got {split!r} ({printable(error)})"
            ) from error
        declared = {str(part.filename): int(part.examples_in_shard) for part in parts}
        open_files = OpenFiles(limits.open_files)
        self.files = [find_files(name, ("",), open_files, None)[0] for name in declared]
        self._firsts = np.cumsum([0, *declared.values()])
        first_of = dict(zip(declared, self._firsts.tolist(), strict=False))
        self.spans = [(first_of[str(p.filename)] + int(p.skip), int(p.take)) for p in parts]
        """Each run of selected records: its start, counted over all the files, and its length."""
        self._ends = np.cumsum([length for _, length in self.spans], dtype=np.int64)
        self._shifts = np.array([start + length for start, length in self.spans], np.int64)
        self._shifts -= self._ends
        self.size = sum(length for _, length in self.spans)
        stored = sum(file.identity().size for file in self.files)
        self.sample_bytes = stored // max(sum(declared.values()), 1)

        self._format = getattr(builder.info.file_format, "value", "tfrecord")
        if self._format not in ("tfrecord", "array_record"):
            raise DataError(
                f"{str(builder.data_dir)!r} is stored as {self._format}. Prepare it with "
                "file_format='tfrecord' or 'array_record'."
            )
        self._limits, self._lock = limits, threading.Lock()
        self._reader: Any = None
        self._index = Index([], [], Survey())

    def open(self) -> None:
        """Indexes the files, and checks their record counts against TFDS's description."""
        with self._lock:
            if self._reader is None and self.files:
                indexed = self._format == "tfrecord"
                self._reader = self._open_tfrecords() if indexed else self._open_array_records()

    def parts(self, order: Order) -> RecordParts | None:
        """Returns the records as parts for TensorFlow's own reader, if it knows their format."""
        if self._format != "tfrecord":
            return None
        self.open()
        firsts = np.cumsum([0, *self._index.counts])  # The index leaves out empty files.
        stretches = []
        for start, length in self.spans:
            file = int(firsts.searchsorted(start, side="right")) - 1
            first = start - int(firsts[file])
            stretches += [Stretch(file, first, first + length)] if length else []
        fitting = self._limits.cache_bytes // max(self.sample_bytes, 1)
        return RecordParts(
            files=self._index.files,
            index=self._index,
            order=order,
            shuffle_buffer=max(min(_SHUFFLE_BUFFER, fitting), 1),
            stretches=stretches,
        )

    def blocks(self) -> Blocks:
        return record_blocks(self.size, self.sample_bytes)

    def read(self, ids: SampleIds) -> Sequence[NDArray[Any]]:
        self.open()
        numbers = self._numbers(ids)
        if self._format == "tfrecord":
            return [self._reader.read(numbers)[0]]
        with self._lock:
            return [np.fromiter(self._reader.__getitems__(numbers.tolist()), object, len(ids))]

    def places(self, ids: SampleIds) -> list[str]:
        numbers = self._numbers(ids)
        files = self._firsts.searchsorted(numbers, side="right") - 1
        pairs = zip((numbers - self._firsts[files]).tolist(), files.tolist(), strict=True)
        return [f"Record {number} of {self.files[file].name!r}" for number, file in pairs]

    def _numbers(self, ids: SampleIds) -> SampleIds:
        return ids + self._shifts[self._ends.searchsorted(ids, side="right")]

    def _open_tfrecords(self) -> RecordReader:
        files = [RecordFile(file, file.identity()) for file in self.files]
        self._index = index = build_index(
            files, self._limits, with_survey=False, skip_damaged=False
        )
        counts = {f.source.name: n for f, n in zip(index.files, index.counts, strict=True)}
        self._check_counts([counts.get(file.name, 0) for file in self.files])
        for file, scan in zip(index.files, index.scans, strict=True):
            if scan.compression:
                raise DataError(f"{file.source.name!r} is compressed, unlike TFDS's. Unpack it.")
        return RecordReader(index, located=False)

    def _open_array_records(self) -> Any:
        from array_record.python.array_record_data_source import ArrayRecordDataSource

        names = [file.local_path or file.name for file in self.files]
        self._check_counts([len(ArrayRecordDataSource([name])) for name in names])
        return ArrayRecordDataSource(names)

    def _check_counts(self, counts: list[int]) -> None:
        for file, count, declared in zip(self.files, counts, np.diff(self._firsts), strict=True):
            if count != declared:
                raise DataError(
                    f"{file.name!r} holds {count} records, but dataset_info.json says {declared}. "
                    "Copy or prepare the dataset again."
                )
