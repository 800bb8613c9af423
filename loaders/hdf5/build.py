"""Build a reader of samples from HDF5 paths and keys, without TensorFlow."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import h5py

from crossfeed.errors import DataWarning
from crossfeed.loaders.arrays.indexed_file import IndexedFile
from crossfeed.loaders.arrays.keys import Keys
from crossfeed.loaders.arrays.locality import warn_of_waste
from crossfeed.loaders.arrays.reader import ArrayReader
from crossfeed.loaders.arrays.storage.cells import Resources
from crossfeed.loaders.arrays.table import SampleTable, Windows
from crossfeed.loaders.core.order import Order
from crossfeed.loaders.files.find import Paths, find_files
from crossfeed.loaders.files.options import Remote
from crossfeed.loaders.hdf5.conventions import EFFECTS, name_of
from crossfeed.loaders.hdf5.index import SUFFIXES, index_files
from crossfeed.loaders.limits import Limits


def open_reader(
    paths: Paths,
    keys: Keys,
    windows: Windows,
    order: Order,
    limits: Limits,
    *,
    shapes_vary: bool = False,
    conventions: bool | None = None,
    file_filter: Callable[[h5py.File], Any] | None = None,
    skip_damaged: bool | str = False,
    remote: Remote | None = None,
) -> ArrayReader:
    """Find, index and check the files. The options are those of `load_hdf5`."""
    resources = Resources(limits)
    sources = find_files(paths, SUFFIXES, resources.open_files, remote)
    files, problems = index_files(
        sources, keys.lookups, resources.open_files, file_filter, bool(skip_damaged), conventions
    )
    if conventions is None:
        _point_to_conventions(files, keys)
    table = SampleTable(files, keys.lookups, keys.fields, windows, problems)
    reader = keys.reader(table, resources, shapes_vary, may_skip=skip_damaged == "samples")
    warn_of_waste(table, order, resources.tiles.budget)
    return reader


def _point_to_conventions(files: Sequence[IndexedFile], keys: Keys) -> None:
    for file in files:
        for _, lookup in keys.fields:
            for layout in (match.found for match in file.record[lookup]):
                if layout.convention and (name := name_of(layout)):
                    warnings.warn(
                        f"{layout.name!r} in {file.source.name!r} follows the {name} convention, "
                        f"and loads as h5py reads it. Pass conventions=True to {EFFECTS[name]}, "
                        "or conventions=False to keep it so without this warning.",
                        DataWarning,
                        stacklevel=4,
                    )
                    return
