"""`open_arrays`: arrays in memory, and anything else that slices, as a `Source`."""

import functools
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any, Unpack

from crossfeed.loaders.arrays.geometry import HyperslabReader
from crossfeed.loaders.arrays.indexing.indexed_file import IndexedFile
from crossfeed.loaders.arrays.indexing.lookups import FlatTree, find_all
from crossfeed.loaders.arrays.opening import Options, Query, open_source
from crossfeed.loaders.arrays.storage.layouts import DatasetLayout, FileRecord
from crossfeed.loaders.core.fingerprint import Call, Unknown, short_digest
from crossfeed.loaders.core.source import Source
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.files.memory import MemoryFile
from crossfeed.loaders.npy.sliceables import Pickled, Sliceable


def open_arrays(
    arrays: Any, key: Any = None, *, name: str | None = None, **options: Unpack[Options]
) -> Source:
    """Opens arrays that are in memory, or anything that slices, as a source of numbered samples.

    The arrays are not copied, so do not change them afterwards. Batches are always copies.

        source = open_arrays({"image": images, "label": labels})
        windows = open_arrays(signal, frames=256, shift=1)

    Args:
        arrays: A NumPy array, memmap, tensor, pandas column, or any object that gives arrays for
            slices; or tuples and dicts of them. A `DataFrame` is a dict of its columns.
        key: As in `open_hdf5`. It names arrays by their place, as "obs/image" or "0" do, and a
            lone array is "/". None gives all, structured like `arrays`.
        name: Stands for the data in messages and in the key of `steps.cache`. Change it when the
            data changes.
        options: Those of `open_hdf5`, such as `frames`, `select` and `dtype`.

    Raises:
        DataError: For unfit data, such as arrays of unequal lengths or with masked values.
    """
    if not (name is None or isinstance(name, str)):
        raise TypeError(f"name must be a string, got {name!r}")
    leaves: dict[str, Pickled] = {}
    everything = _collected(arrays, "", leaves)
    if not leaves:
        raise TypeError(f"This {type(arrays).__name__} holds no arrays.")
    return _open(_Arrays(leaves, name), everything if key is None else key, **options)


def _open(arrays: "_Arrays", key: Any, **options: Unpack[Options]) -> Source:
    return open_source(arrays, key, options)


def _collected(node: Any, path: str, leaves: dict[str, Pickled]) -> Any:
    """Adds each array to `leaves`, and returns their paths in the structure of `node`."""

    def child(name: Any, item: Any) -> Any:
        return _collected(item, "/".join(filter(None, f"{path}/{name}".split("/"))), leaves)

    pandas = sys.modules.get("pandas")
    if isinstance(node, Mapping) or (pandas and isinstance(node, pandas.DataFrame)):
        return {name: child(name, item) for name, item in node.items()}
    if isinstance(node, tuple):
        names = getattr(node, "_fields", range(len(node)))
        items = list(map(child, names, node))
        return type(node)(*items) if hasattr(node, "_fields") else tuple(items)
    what = f"arrays[{path!r}]" if path else "arrays"
    if isinstance(node, list) and any(len(getattr(item, "shape", ())) for item in node):
        raise TypeError(
            f"{what} is a list of arrays, which could mean several things. Pass a tuple to pair "
            "their rows, a tuple and key='*' to join them, or np.stack of it to make each a sample."
        )
    slices = hasattr(node, "__getitem__") and (hasattr(node, "shape") or hasattr(node, "__len__"))
    slices |= hasattr(node, "tocsr")  # Some of SciPy's formats slice only once they are converted.
    if not slices or isinstance(node, str | bytes | os.PathLike | Source):
        raise TypeError(
            f"{what} must be an array, or a tuple or dict of arrays; got {type(node).__name__}. "
            "For files use open_npy, and for a dataset of numbered samples as_source."
        )
    if path in leaves:
        raise ValueError(f"Two arrays have the name {path!r}. Rename one.")
    leaves[path] = Pickled(node)
    return path or "/"


class _Arrays(FlatTree):
    """The `ArrayFiles` that `open_arrays` is given, and their `Tree`."""

    def __init__(self, leaves: dict[str, Pickled], name: str | None, digest: str = "") -> None:
        super().__init__(leaves)
        self._leaves, self._name, self._digest = leaves, name, digest
        self._opened: dict[str, Sliceable] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        used = {path: self._leaves[path] for path in self._leaves if path in self._opened}
        return _Arrays, (used, self._name, self._digest)

    @property
    def call(self) -> Call:
        unknown = Unknown("reads arrays that open_arrays was given no name for")
        return Call("arrays", {"name": self._name or unknown, "values": self._digest})

    def layout(self, path: str) -> DatasetLayout:
        if path not in self._opened:
            where = f"The array {path!r}" if path else "The array"
            self._opened[path] = Sliceable(self._leaves[path].array, path, where)
        return self._opened[path].layout

    def index(self, query: Query) -> tuple[list[IndexedFile], list[str]]:
        record = find_all(self, self._name or "<arrays>", query.lookups)
        opened = list(self._opened.values())
        self._digest = self._digest or short_digest(*(each.digest() for each in opened))
        # Splits take sources of one name to share their frames, so other data needs another.
        return [_Index(f"<{self._name or 'arrays'} {self._digest}>", record, opened)], []

    def opener(self, files: list[SourceFile]) -> Callable[..., Source]:
        return functools.partial(_open, self)


class _Index(IndexedFile):
    """The index of all arrays of one source, as if they were the datasets of a file."""

    __slots__ = ("_arrays",)

    def __init__(self, name: str, record: FileRecord, arrays: list[Sliceable]) -> None:
        source = MemoryFile(name)
        super().__init__(source, source.identity(), (), record)
        self._arrays = {each.layout.name: (each, MemoryFile(name, each.memory)) for each in arrays}

    def reindex(self) -> FileRecord:
        return self.record

    def source_of(self, layout: DatasetLayout) -> SourceFile:
        return self._arrays[layout.name][1]

    def open_fallback(self, layout: DatasetLayout) -> HyperslabReader:
        return self._arrays[layout.name][0].read

    def covers_its_values(self) -> bool:
        return True  # The user's name for the data does, and the call says when there is none.
