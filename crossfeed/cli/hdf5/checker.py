"""HDF5's part of `verify`: read every link, attribute and written value of a file."""

import math
from collections.abc import Iterator
from typing import Any

import h5py

from crossfeed.cli.arrays import patterns
from crossfeed.cli.arrays.checker import CHECKSUMS
from crossfeed.cli.arrays.keys import ROOT
from crossfeed.cli.arrays.matrices import check_matrix
from crossfeed.cli.commands import verify
from crossfeed.cli.data import Data
from crossfeed.cli.hdf5 import walk
from crossfeed.cli.hdf5.contents import filter_names, read_contents
from crossfeed.cli.hdf5.reading import open_pieces, pieces, unwritten_rows
from crossfeed.cli.terminal import counted
from crossfeed.errors import DataError, printable
from crossfeed.loaders.arrays.sparse import composites
from crossfeed.loaders.arrays.storage.layouts import DatasetLayout
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.hdf5 import layout
from crossfeed.loaders.hdf5.opening import H5PY_ERRORS, opened


class Checker(verify.Checker):
    """With `only_through_h5py`, it passes over values that are read without libhdf5."""

    def __init__(self, data: Data, only_through_h5py: bool = False) -> None:
        super().__init__(data)
        self._only_through_h5py = only_through_h5py
        names = data.guarded(_wanted_names) if data.wanted and not only_through_h5py else []
        self._wanted = [*map(patterns.matcher, names)]

    def __str__(self) -> str:
        return f"{counted(self.count, 'dataset')} read"

    def problems(self, source: SourceFile, advance: verify.Advance) -> Iterator[str]:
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
                        for size in self._read(entry, source):
                            advance(done := done + size)
                    elif composites.is_matrix(entry.item):
                        _check_matrix(file, entry, source)
                except DataError as error:
                    yield str(error)
                except H5PY_ERRORS as error:
                    yield f"{entry.name or '/'!r} is damaged: {printable(error)}"

    def _is_wanted(self, entry: walk.FoundDataset) -> bool:
        if not self._wanted:
            return not entry.is_alias
        # What cannot be opened may be a group that holds the key.
        return bool(entry.problem) or any(
            each.fullmatch(entry.name or ROOT) for each in self._wanted
        )

    def _read(self, entry: walk.FoundDataset, source: SourceFile) -> Iterator[float]:
        """Yields about how many stored bytes each piece stands for."""
        dataset = entry.item
        stored = layout.describe(dataset, entry.name_in_holder, entry.holder, False)
        if self._only_through_h5py and stored.access in ("contiguous", "chunked"):
            return
        values, size = open_pieces(stored, entry.holder), dataset.id.get_storage_size()
        for piece in pieces(dataset, stored, stored.chunks):
            yield values.read(piece).size / math.prod(stored.shape) * size
        self.count += 1
        self.unchecked += stored.dtype.hasobject or CHECKSUMS.isdisjoint(filter_names(dataset))
        is_data = not (stored.convention and stored.convention.refusal)
        if is_data and (unwritten := unwritten_rows(dataset, source.name, entry.name)):
            self.unwritten.append(str(unwritten))


def _wanted_names(data: Data) -> list[str]:
    keys = read_contents(data.files).find(data.wanted)
    return [name for key in keys for name in (key.stored_names if key.is_sparse else [key.name])]


def _check_matrix(file: h5py.File, entry: walk.FoundDataset, source: SourceFile) -> None:
    holders: dict[str, SourceFile] = {}

    def layout_of(child: str) -> DatasetLayout:
        part = walk.found_at(file, f"{entry.name}/{child}".lstrip("/"), source)
        holders[part.name_in_holder] = part.holder
        return layout.describe(part.item, part.name_in_holder, part.holder, False)

    stored = composites.group_layout(file, entry.name, source.name, layout_of)
    check_matrix(stored, source, lambda part: open_pieces(part, holders[part.name]))


def _read_attributes(item: Any) -> None:
    for name in item.attrs:
        try:
            item.attrs[name]
        except (TypeError, OSError) as error:
            # A type that NumPy lacks is no damage.
            if isinstance(error, OSError) and "conversion path" not in str(error):
                raise
