"""Opens the frames of `make_dataloader`'s files, of which `limit_n_samples` may need only some."""

import contextlib
import copy
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from crossfeed.errors import DataError, DataWarning
from crossfeed.loaders.arrays.cutting.table import SampleTable
from crossfeed.loaders.arrays.cutting.windows import Windows
from crossfeed.loaders.arrays.fields import Field
from crossfeed.loaders.arrays.indexing.indexed_file import IndexedFile
from crossfeed.loaders.arrays.reading.frames import FrameReader
from crossfeed.loaders.arrays.storage.cells import Resources
from crossfeed.loaders.files.finding.find import Found
from crossfeed.loaders.hdf5.index import index_files
from crossfeed.zea import conventions


class Frames(NamedTuple):
    table: SampleTable
    reader: FrameReader
    dtype: np.dtype[Any]
    """What the frames are delivered as, unless they are resized or normalised."""


@dataclass(frozen=True)
class FrameOpener:
    """Indexes files, and checks that their frames can be loaded together."""

    key: str
    field: Field
    windows: Windows
    resources: Resources
    validate: bool
    check_resize: Callable[[FrameReader], None] | None
    """Raises if resizing would not even out the shapes. None if nothing is resized."""

    def open(self, sources: Found, limit: int | None) -> tuple[Frames, SampleTable]:
        """Returns the frames, and the table whose files a saved state names.

        Files past `limit` samples are never read, so they can neither fail nor change the type.
        Where they do neither they stay in, since seeded orders and crops depend on them.
        """
        files, problems = self._index(sources)
        last = self._last_needed(files, limit) if limit else None
        if last is None or last.source is sources[-1]:
            frames = self._frames(files, problems)
            return frames, frames.table
        needed = files[: files.index(last) + 1]
        used = self._frames(needed, self._problems_up_to(last, sources) if problems else [])
        try:
            with _without_warnings():
                whole = self._frames(files, problems)
        except DataError:
            return used, used.table
        return whole if whole.dtype == used.dtype else used, whole.table

    def _index(self, sources: Found) -> tuple[list[IndexedFile], list[str]]:
        return index_files(sources, conventions.lookups(self.key), self.resources.open_files)

    def _table(self, files: Sequence[IndexedFile], problems: list[str]) -> SampleTable:
        problems = problems + (conventions.scan_problems(files) if self.validate else [])
        lookups = conventions.lookups(self.key)
        return SampleTable(files, lookups, [(self.field, 0)], self.windows, problems)

    def _frames(self, files: Sequence[IndexedFile], problems: list[str]) -> Frames:
        table = self._table(files, problems)
        remedy = None if self.check_resize else "Pass image_size to even them out."
        reader = FrameReader(table, 0, self.resources, remedy)
        dtype = conventions.delivered_dtype(reader, table)
        if self.check_resize:
            self.check_resize(reader)
        return Frames(table, reader, dtype)

    def _last_needed(self, files: Sequence[IndexedFile], samples: int) -> IndexedFile | None:
        """Finds the file that completes this many samples, if one does."""
        for file in files:
            with contextlib.suppress(DataError):  # It is raised again if the file is needed.
                samples -= self._table([file], []).size
            if samples <= 0:
                return file
        return None

    def _problems_up_to(self, last: IndexedFile, sources: Found) -> list[str]:
        earlier = copy.copy(sources)
        del earlier[sources.index(last.source) + 1 :]
        with _without_warnings():
            return self._index(earlier)[1]


def _without_warnings() -> contextlib.AbstractContextManager[None]:
    """Silences what has been said already, or concerns only files that are not read."""
    return warnings.catch_warnings(action="ignore", category=DataWarning)
