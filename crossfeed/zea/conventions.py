"""Follow zea in how `make_dataloader` selects and checks files, types values and gives `info`."""

import json
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from crossfeed.errors import DataError
from crossfeed.loaders.arrays.cutting.table import Places, SampleTable
from crossfeed.loaders.arrays.indexing.indexed_file import IndexedFile
from crossfeed.loaders.arrays.reading.columns import TEXT
from crossfeed.loaders.arrays.reading.frames import FrameReader
from crossfeed.loaders.arrays.storage.layouts import Lookup
from crossfeed.loaders.core.reader import Leaf, LeafValues
from crossfeed.loaders.files.finding.find import Finder, Found, Paths, as_list
from crossfeed.loaders.files.local import OpenFiles
from crossfeed.loaders.files.names import natural_key
from crossfeed.loaders.hdf5.finding import HDF5

# The axes of raw channel data. Every other kind of data shares only the first.
_SCAN_SIZES = ("n_frames", "n_tx", "n_ax", "n_el")
_DATA_KINDS = ("raw_data", "aligned_data", "beamformed_data", "envelope_data", "image", "image_sc")


def lookups(key: str) -> list[Lookup]:
    """Returns lookups for the key, wherever zea's releases put it, and for the sizes in `scan`."""
    names = (key, f"data/{key}", f"{key}/values", f"data/{key}/values")
    scan = [Lookup("optional scalar", (f"scan/{size}",)) for size in _SCAN_SIZES]
    return [Lookup("dataset", names), *scan]


def scan_problems(files: Sequence[IndexedFile]) -> list[str]:
    """Returns a message for each zea file whose data disagrees with its own `scan` group."""
    problems = []
    for file in files:
        layout = file.record[0][0].found
        group, _, kind = layout.name.removesuffix("/values").partition("/")
        if group != "data" or kind not in _DATA_KINDS:
            continue
        axes = {"raw_data": 4, "aligned_data": 2}.get(kind, 1)
        for name, size, stated in zip(
            _SCAN_SIZES, layout.shape[:axes], file.record[1:], strict=False
        ):
            if stated and stated[0].found.item() != size:
                problems.append(
                    f"{layout.name!r} in {file.source.name!r} has shape {layout.shape}, but "
                    f"scan/{name} is {stated[0].found.item()}. Repair it, or pass validate=False."
                )
                break
    return problems


def select_files(paths: Paths, splits: Any, sort: bool, open_files: OpenFiles) -> Found:
    """Finds the files, and keeps the leading fraction that `splits` gives for each listed path."""
    listed = as_list(paths)
    fractions = [1.0] * len(listed) if splits is None else np.ravel(splits).tolist()
    valid = all(isinstance(share, int | float) and 0 <= share <= 1 for share in fractions)
    if not valid or len(fractions) != len(listed):
        raise ValueError(
            f"directory_splits must hold a fraction from 0 to 1 for each of the {len(listed)} "
            f"paths, got {splits!r}"
        )
    finder = Finder(HDF5, open_files)
    for path, share in zip(listed, fractions, strict=True):
        finder.add(path, share)
    files = finder.finish()
    if not files:
        raise ValueError(f"directory_splits={splits!r} leaves no files. Use larger fractions.")
    if sort:
        files.sort(key=lambda file: natural_key(file.name))
    return files


def delivered_dtype(frames: FrameReader, table: SampleTable) -> np.dtype[Any]:
    """Returns float32 for floats, complex64 for complex numbers, and otherwise the stored type."""
    if frames.dtype.kind not in "biufc":
        raise DataError(f"{frames.describe(0)} holds {frames.dtype}, not numbers. Use load_hdf5.")
    dtype = np.dtype({"f": "float32", "c": "complex64"}.get(frames.dtype.kind, frames.dtype))
    found = [segment.parts[0].meaning.dtype for segment in table.segments]
    for segment, own in enumerate(found):
        if own.kind in "iu" and not np.can_cast(own, dtype):
            other = next(number for number, each in enumerate(found) if each.kind in "fc")
            raise DataError(
                f"{frames.describe(segment)} is {own}, but {frames.describe(other)} is "
                f"{found[other]}, and {dtype} would round the integers. Load them apart."
            )
    return dtype


class InfoColumn:
    """Gives each sample a JSON string with its file and its index along each stored axis."""

    structure = Leaf(TEXT, ())
    sample_bytes = 256

    def __init__(self, table: SampleTable) -> None:
        self._table = table

    def read(self, places: Places) -> list[LeafValues]:
        rows = zip(*(axis.tolist() for axis in places[:3]), strict=True)
        return [np.array([self._info(*row) for row in rows], object)]

    def _info(self, number: int, start: int, inner: int) -> bytes:
        segment, field = self._table.segments[number], self._table.fields[0][0]
        meaning, geometry = segment.parts[0]
        indices: list[Any] = [
            {"__type__": "slice", "start": None, "stop": size, "step": None}
            for size in meaning.shape
        ]
        frames = [start + frame * field.stride for frame in range(field.frame_count)]
        for axis, index in zip(
            geometry.varying, [frames, *geometry.coordinates(inner)[1:]], strict=True
        ):
            indices[axis] = index
        path = segment.file.source.name
        stem = os.path.splitext(os.path.basename(path))[0]
        return json.dumps({"fullpath": path, "filename": stem, "indices": indices}).encode()
