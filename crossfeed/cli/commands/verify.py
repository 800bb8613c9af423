"""`crossfeed verify`: read every byte of data, and trust no cache."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import h5py

from crossfeed.cli.formats import Data
from crossfeed.cli.hdf5 import walk
from crossfeed.cli.hdf5.contents import filter_names, read_contents
from crossfeed.cli.hdf5.patterns import matcher
from crossfeed.cli.hdf5.reading import Values, pieces
from crossfeed.cli.hdf5.selection import find_key
from crossfeed.cli.terminal import RefusalError, counted, say, section, short_path
from crossfeed.errors import DataError, printable
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.hdf5 import layout
from crossfeed.loaders.hdf5.opening import H5PY_ERRORS, opened
from crossfeed.loaders.limits import Limits
from crossfeed.loaders.progress import progress_bar
from crossfeed.loaders.tfrecord.scan import scan_file

_CHECKSUMS = {"fletcher32", "gzip", "bzip2"}
_MAX_PROBLEMS_OF_A_FILE = 10

Advance = Callable[[float], None]
"""Takes how many bytes of the file are done."""


def verify(data: Data, wanted: Sequence[str]) -> bool:
    """Whether every file is sound."""
    if wanted and data.format != "hdf5":
        raise RefusalError("A record is checked as a whole, so --key applies only to HDF5.")
    checker = _Hdf5Checker(data, wanted) if data.format == "hdf5" else _RecordChecker()
    bad: dict[str, list[str]] = {}
    with progress_bar("Verifying", data.size, "B", at_once=True) as bar:
        for source in data.files:
            start, size = bar.n, source.identity().size
            advance = _advancing(bar, size)
            try:
                problems = list(checker.problems(source, advance))
            except (DataError, OSError) as error:
                problems = [str(error)]
            if problems:
                bad[source.name] = problems
            bar.update(start + size - bar.n)
    say(f"{data}: {checker}", bold=True)
    for name, problems in bad.items():
        section(short_path(name), problems, _MAX_PROBLEMS_OF_A_FILE)
    if bad:
        say()
        say(f"Damaged or unreadable: {len(bad):,} of {counted(len(data.files), 'file')}.")
    else:
        say(f"No damage found.{checker.caveat}")
    return not bad


def _advancing(bar: Any, size: int) -> Advance:
    start = bar.n
    return lambda done: bar.update(max(0, start + min(int(done), size) - bar.n))


class _RecordChecker:
    caveat = ""

    def __init__(self) -> None:
        self._records = 0

    def __str__(self) -> str:
        return counted(self._records, "sound record")

    def problems(self, source: SourceFile, advance: Advance) -> Iterator[str]:
        scan = scan_file(
            source,
            source.identity().size,
            most_bytes=Limits().item_bytes,
            with_survey=False,
            skip_damaged=True,
            on_read=advance,
        )
        self._records += scan.count
        if scan.losses.examples:
            lost = [counted(scan.losses.records, "record")] * bool(scan.losses.records)
            lost += ["the rest of the file"] * scan.losses.file_ends
            yield f"Lost: {' and '.join(lost)}. Still readable: {counted(scan.count, 'record')}."
        for damage in scan.losses.examples:
            yield f"Record {damage.place.number} at offset {damage.place.offset}: {damage.reason}."


class _Hdf5Checker:
    def __init__(self, data: Data, wanted: Sequence[str]) -> None:
        self._datasets = self._unguarded = 0
        self._wanted = []
        if wanted:
            contents = read_contents(data.files)
            self._wanted = [matcher(find_key(contents, name).name) for name in wanted]

    def __str__(self) -> str:
        return f"{counted(self._datasets, 'dataset')} read"

    @property
    def caveat(self) -> str:
        if not self._unguarded:
            return ""
        which = f"{self._unguarded:,} of them" if self._unguarded < self._datasets else "them"
        return f" No checksum covers {which}, so a changed value there would go unnoticed."

    def problems(self, source: SourceFile, advance: Advance) -> Iterator[str]:
        done = 0.0
        with opened(source) as file:
            for entry in walk.walk(file, source):
                if not self._is_wanted(entry):
                    continue
                if entry.problem:
                    yield entry.problem
                    continue
                try:
                    _read_attributes(entry.item)
                    if isinstance(entry.item, h5py.Dataset) and entry.item.shape is not None:
                        for size in self._read(entry):
                            advance(done := done + size)
                except DataError as error:
                    yield str(error)
                except H5PY_ERRORS as error:
                    yield f"{entry.name or '/'!r} is damaged: {printable(error)}"

    def _is_wanted(self, entry: walk.FoundDataset) -> bool:
        if not self._wanted:
            return not entry.is_alias
        # What cannot be opened may be a group that holds the key.
        return bool(entry.problem) or any(each.fullmatch(entry.name) for each in self._wanted)

    def _read(self, entry: walk.FoundDataset) -> Iterator[float]:
        """Yields about how many stored bytes each piece stands for."""
        dataset = entry.item
        stored = layout.describe(dataset, entry.name_in_holder, entry.holder, False)
        values, size = Values(stored, entry.holder), dataset.id.get_storage_size()
        for piece in pieces(dataset, stored, stored.chunks):
            yield values.read(piece).size / math.prod(stored.shape) * size
        self._datasets += 1
        self._unguarded += stored.dtype.hasobject or _CHECKSUMS.isdisjoint(filter_names(dataset))


def _read_attributes(item: Any) -> None:
    for name in item.attrs:
        try:
            item.attrs[name]
        except (TypeError, OSError) as error:
            # A type that NumPy lacks is no damage.
            if isinstance(error, OSError) and "conversion path" not in str(error):
                raise
