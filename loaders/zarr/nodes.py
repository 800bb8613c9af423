"""Present groups and arrays as conventions expect them, much as h5py does."""

import base64
import contextlib
import functools
import math
import struct
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from crossfeed.loaders.arrays.storage.layouts import DatasetLayout
from crossfeed.loaders.zarr.metadata import ArrayMetadata

if TYPE_CHECKING:
    from crossfeed.loaders.zarr.tree import ZarrTree

_DIMENSIONS = "_ARRAY_DIMENSIONS"  # Where xarray names the axes in version 2.


class Group:
    def __init__(self, tree: "ZarrTree", path: str) -> None:
        self._tree, self.name, self.attrs = tree, path, tree.attributes(path)

    def keys(self) -> Iterable[str]:
        return self._tree.children(self.name)

    def get(self, name: str) -> "Group | Array | None":
        return self._tree.node(f"{self.name}/{name}".strip("/"))

    def __contains__(self, name: str) -> bool:
        return self._tree.exists(f"{self.name}/{name}".strip("/"))

    def __getitem__(self, name: str) -> "Group | Array":
        if (found := self.get(name)) is None:
            raise KeyError(name)
        return found


class Array:
    """Reads whole, or by an integer or a slice of its first axis."""

    def __init__(self, tree: "ZarrTree", path: str, metadata: ArrayMetadata) -> None:
        self._tree, self.name, self.metadata = tree, path, metadata
        self.shape, self.chunks, self.dtype = metadata.shape, metadata.chunks, metadata.dtype
        self.attrs = dict(tree.attributes(path))
        named = metadata.document.get("dimension_names") or self.attrs.get(_DIMENSIONS)
        fits = isinstance(named, list) and len(named) == len(self.shape)
        self.dimensions = [n if isinstance(n, str) else "" for n in named or ()] if fits else []
        if self.dtype.kind in "iuf":
            self._find_gap_marker()

    def _find_gap_marker(self) -> None:
        """Puts xarray's marker of gaps where netCDF has it."""
        marker, metadata = self.attrs.get("_FillValue"), self.metadata
        if isinstance(marker, str):  # Version 3 has a float's bytes, as JSON lacks NaN.
            with contextlib.suppress(ValueError, struct.error):
                (self.attrs["_FillValue"],) = struct.unpack("<d", base64.b64decode(marker))
        is_xarrays_v2 = _DIMENSIONS in self.attrs and metadata.document["zarr_format"] == 2
        if is_xarrays_v2 and metadata.fill_value is not None:
            self.attrs["_FillValue"] = metadata.fill_value

    @functools.cached_property
    def _layout(self) -> DatasetLayout:
        # Lost names or coordinates would mislabel sound values. But a mask that marks nothing, or
        # a lone time of 0, is often all fill.
        is_telling = self.dtype.kind != "b" and math.prod(self.shape) > 1
        return self._tree.stored(self.name, self._tree.report if is_telling else None)

    def __getitem__(self, index: Any) -> Any:
        slab: list[Any] = list(map(range, self.shape))
        if index is not ... and index != ():
            chosen = slab[0][index]
            slab[0] = chosen if isinstance(chosen, range) else range(chosen, chosen + 1)
        out = np.empty(list(map(len, slab)), self.dtype)
        self._tree.reader(self._layout)([(slab, out)])
        return out[0] if isinstance(index, int | np.integer) else out
