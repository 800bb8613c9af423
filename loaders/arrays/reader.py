"""Read numbered samples from indexed files, whichever array format they have."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import optree

from crossfeed.errors import DamageError, DataError, DataWarning
from crossfeed.loaders.arrays.columns import Column
from crossfeed.loaders.arrays.indexed_file import IndexedFile
from crossfeed.loaders.arrays.locality import chunk_blocks
from crossfeed.loaders.arrays.storage.cells import Resources
from crossfeed.loaders.arrays.table import Places, SampleTable
from crossfeed.loaders.core.order import Blocks, Order, SampleIds
from crossfeed.loaders.core.reader import LeafValues
from crossfeed.loaders.files.io_pool import Overlap
from crossfeed.loaders.tfdata import annotations

_READS_OF_A_CHANGING_FILE = 5


class ArrayReader:
    """A `SampleReader` over `columns`, a tree of `Column` that is structured like a sample."""

    def __init__(
        self,
        table: SampleTable,
        columns: Any,
        resources: Resources,
        *,
        max_samples: int | None = None,
        may_skip: bool = False,
    ) -> None:
        self._table, self._cache_bytes, self.may_skip = (
            table,
            resources.limits.cache_bytes,
            may_skip,
        )
        self.columns: Sequence[Column] = optree.tree_leaves(columns)
        self._refreshing = Overlap(resources.io_pool)
        self.structure = optree.tree_map(lambda column: column.structure, columns)
        self._files = [segment.file for segment in table.segments]
        self.size = min(table.size, max_samples or table.size)
        self.sample_bytes = sum(column.sample_bytes for column in self.columns)

    def identify(
        self, order: Order, settings: Any, random: bool = False
    ) -> annotations.SourceIdentity:
        """What decides the samples, given the `settings` that this reader was built from."""
        files = dict.fromkeys(self._files)
        sources = [s for f in files for s in (f.source, *(h for h, _ in f.holders.values()))]
        if not all(file.covers_its_values() for file in files):
            settings = settings, annotations.Unknown("reads HDF5 values that lie in other files")
        if order.shuffle == "blocks":
            settings = settings, self._cache_bytes
        return annotations.SourceIdentity(sources, order, settings, random=random)

    def blocks(self) -> Blocks | None:
        blocks = chunk_blocks(self._table, self._cache_bytes)
        return blocks and blocks._replace(starts=blocks.starts[blocks.starts < self.size])

    def read(self, ids: SampleIds) -> list[LeafValues]:
        try:
            return self._read_current(ids)
        except DamageError:
            if not self.may_skip:
                raise
        return self._read_current(ids[np.array([self._is_sound(id_) for id_ in ids])])

    def _is_sound(self, sample: int) -> bool:
        try:
            self._read_current(np.array([sample]))
        except DamageError as error:
            warnings.warn(f"Skipped sample {sample}. {error}", DataWarning, stacklevel=2)
            return False
        return True

    def _read_current(self, ids: SampleIds) -> list[LeafValues]:
        return self.read_with(ids, [column.read for column in self.columns])

    def read_with(
        self, ids: SampleIds, reads: Sequence[Callable[[Places], list[LeafValues]]]
    ) -> list[LeafValues]:
        """Calls each of `reads`, and starts again if a file turns out to have changed meanwhile."""
        places = self._table.locate(ids)
        files = list({self._files[segment] for segment in set(places.segments.tolist())})
        for _ in range(_READS_OF_A_CHANGING_FILE):
            changes = IndexedFile.changes
            try:
                values = [leaf for read in reads for leaf in read(places)]
            except DataError:
                if not self._changed(files, changes):
                    raise
            else:
                if not self._changed(files, changes):
                    return values
        busy = max(files, key=lambda file: file.version)
        raise DataError(f"{busy.source.name!r} keeps changing. Load it once it is written.")

    def _changed(self, files: list[IndexedFile], changes: int) -> bool:
        def refresh(some: slice) -> None:
            for file in files[some]:
                file.refresh()

        self._refreshing.run(refresh, len(files), len(files))
        return IndexedFile.changes != changes and any(file.version > changes for file in files)
