"""Read numbered samples from indexed files, whichever array format they have."""

import copy
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import optree

from crossfeed.errors import DamageError, DataError, DataWarning
from crossfeed.loaders.arrays.compiled.identities import Identities
from crossfeed.loaders.arrays.cutting.corners import Corners
from crossfeed.loaders.arrays.cutting.table import Places, SampleTable
from crossfeed.loaders.arrays.indexing.indexed_file import IndexedFile
from crossfeed.loaders.arrays.locality import chunk_blocks, warn_of_waste
from crossfeed.loaders.arrays.provenance import Provenance
from crossfeed.loaders.arrays.reading.columns import Column, FieldColumn, ImageColumn
from crossfeed.loaders.arrays.storage.cells import Resources
from crossfeed.loaders.core.conversion import Scaling
from crossfeed.loaders.core.fingerprint import Call, Fingerprint, Unknown
from crossfeed.loaders.core.ordering.order import Blocks, Order, SampleIds
from crossfeed.loaders.core.reader import ColumnReader, FillingReader, LeafValues
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.files.io_pool import Overlap

_READS_OF_A_CHANGING_FILE = 5


class ArrayReader(ColumnReader, FillingReader):
    """A `SampleReader` over `columns`, a tree of `Column` that is structured like a sample."""

    def __init__(
        self,
        table: SampleTable,
        columns: Any,
        resources: Resources,
        *,
        max_samples: int | None = None,
        may_skip: bool = False,
        corners: Corners | None = None,
    ) -> None:
        self._corners, self.draws = corners, bool(corners and corners.draws)
        self._table, self.resources, self.may_skip = table, resources, may_skip
        self._refreshing = Overlap(resources.io_pool)
        files = table.files
        numbers = {file: number for number, file in enumerate(files)}
        self._files, self._identities = list(files), Identities.of(list(files))
        self._file_of = np.array([numbers[segment.file] for segment in table.segments])
        self.size = min(table.size, max_samples or table.size)
        self.provenance = Provenance(table)
        self._set_columns(columns)

    def _set_columns(self, columns: Any) -> None:
        self.columns: Sequence[Column]
        self.columns, self._tree = optree.tree_flatten(columns)
        self.structure = optree.tree_map(lambda column: column.structure, columns)
        self.sample_bytes = sum(column.sample_bytes for column in self.columns)
        self.owners = [each for each in self.columns for _ in optree.tree_leaves(each.structure)]
        """The column of each leaf."""

    def _with_columns(self, columns: Any) -> "ArrayReader":
        other = copy.copy(self)
        other._set_columns(columns)
        return other

    @property
    def files(self) -> list[SourceFile]:
        """The files that decide the samples, as given, but not those that links lead to."""
        return [file.source for file in self._table.given_files]

    @property
    def counts(self) -> list[int]:
        """The number of samples in each file or group."""
        return list(map(int, self._table.counts))

    def fingerprint(self, order: Order, call: Call, version_1: object = None) -> Fingerprint:
        """Completes the `call` that built this reader with all else that decides the samples."""
        files = self._files
        sources = [s for f in files for s in (f.source, *(h for h, _ in f.holders.values()))]
        more: dict[str, object] = {}
        if not all(file.covers_its_values() for file in files):
            more["values"] = Unknown("reads values that lie in other files")
        if order.shuffle == "blocks":
            more["cache_bytes"] = self.resources.limits.cache_bytes
        for value in more.values():
            version_1 = version_1 and (version_1, value)
        return Fingerprint(sources, (Call(call.name, {**call.arguments, **more}),), version_1)

    def check_order(self, order: Order) -> None:
        warn_of_waste(self._table, order, self.resources.tiles.budget)

    def locate(self, sample: int, leaf: int) -> str:
        """Says where a sample's leaf is stored, to start a message."""
        places = self._table.locate(np.array([sample]))
        if isinstance(column := self.owners[leaf], FieldColumn | ImageColumn):
            return column.frames.locate(places, 0)
        file = self._table.segments[places.segments[0]].file
        return f"Sample {sample}, from {file.source.name!r},"

    def only(self, leaves: list[int]) -> tuple["ArrayReader", list[int]]:
        columns = list(dict.fromkeys(self.owners[leaf] for leaf in leaves))
        kept = [leaf for leaf, column in enumerate(self.owners) if column in columns]
        return self._with_columns(columns), list(map(kept.index, leaves))

    def rescaled(self, conversion: Scaling, leaves: list[int]) -> tuple["ArrayReader", list[int]]:
        left, columns = list(leaves), list(self.columns)
        for leaf in leaves:
            column = self.owners[leaf]
            if isinstance(column, FieldColumn) and (converting := column.rescaled(conversion)):
                columns[self.columns.index(column)] = converting
                left.remove(leaf)
        return self._with_columns(self._tree.unflatten(columns)), left

    def fill(self, ids: SampleIds, outputs: Sequence[Any], rows: SampleIds) -> bool:
        if self.may_skip or any(leaf.varies for leaf in optree.tree_leaves(self.structure)):
            return False

        def filled(column: Column, places: Places) -> list[LeafValues]:
            own = [out for out, owner in zip(outputs, self.owners, strict=True) if owner is column]
            if not (isinstance(column, FieldColumn) and column.fill(places, own[0], rows)):
                for out, values in zip(own, column.read(places), strict=True):
                    out[rows] = values
            return []

        self.read_with(ids, [functools.partial(filled, column) for column in self.columns])
        return True

    def blocks(self) -> Blocks | None:
        blocks = chunk_blocks(self._table, self.resources.limits.cache_bytes)
        return blocks and blocks._replace(starts=blocks.starts[blocks.starts < self.size])

    def read(self, ids: SampleIds, salts: SampleIds | None = None) -> list[LeafValues]:
        reads = [column.read for column in self.columns]

        def read_rows(rows: Any) -> list[LeafValues]:
            return self.read_with(ids[rows], reads, None if salts is None else salts[rows])

        def is_sound(row: int) -> bool:
            try:
                read_rows([row])
            except DamageError as error:
                warnings.warn(f"Skipped sample {ids[row]}. {error}", DataWarning, stacklevel=2)
                return False
            return True

        try:
            return self.read_with(ids, reads, salts)
        except DamageError:
            if not self.may_skip:
                raise
        return read_rows(list(filter(is_sound, range(len(ids)))))

    def read_with(
        self,
        ids: SampleIds,
        reads: Sequence[Callable[[Places], list[LeafValues]]],
        salts: SampleIds | None = None,
    ) -> list[LeafValues]:
        """Calls each of `reads`, and starts again if a file turns out to have changed meanwhile."""
        places, is_read = self._table.locate(ids), np.zeros(len(self._files), bool)
        is_read[self._file_of[self._table.touched(places)]] = True
        (files,) = is_read.nonzero()
        for _ in range(_READS_OF_A_CHANGING_FILE):
            changes = IndexedFile.changes
            try:
                places = self._corners.add(places, ids, salts) if self._corners else places
                values = [leaf for read in reads for leaf in read(places)]
            except DataError:
                if not self._changed(files, changes):
                    raise
            else:
                if not self._changed(files, changes):
                    return values
        busy = max((self._files[file] for file in files), key=lambda file: file.version)
        raise DataError(f"{busy.source.name!r} keeps changing. Load it once it is written.")

    def _changed(self, files: SampleIds, changes: int) -> bool:
        if self._identities.changes != IndexedFile.changes:
            self._identities = Identities.of(self._files)

        def refresh(some: slice) -> None:
            if not self._identities.hold(files[some]):
                for file in files[some].tolist():
                    self._files[file].refresh()

        self._refreshing.run(refresh, len(files), len(files))
        if IndexedFile.changes == changes:
            return False
        return any(self._files[file].version > changes for file in files)
