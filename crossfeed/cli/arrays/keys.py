"""Describe the datasets that one key matches in all files, and how well they would load."""

import contextlib
import itertools
import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from crossfeed.cli.arrays.reading import PIECE_BYTES, PieceReader
from crossfeed.cli.images import IMAGES_PROBED, ImageInfo, probe_images
from crossfeed.cli.terminal import short_path
from crossfeed.errors import DataError
from crossfeed.loaders.arrays import dtypes, geometry, locality
from crossfeed.loaders.arrays.conventions.convention import Convention
from crossfeed.loaders.arrays.fields import Field, is_number
from crossfeed.loaders.arrays.reading.encoded_images import has_palette
from crossfeed.loaders.arrays.sparse.budgets import as_dense
from crossfeed.loaders.arrays.sparse.cells import is_sparse, is_transposed
from crossfeed.loaders.arrays.sparse.composites import PARTS
from crossfeed.loaders.arrays.sparse.matrix import TransposedRows, parts_of
from crossfeed.loaders.arrays.storage.layouts import DatasetLayout
from crossfeed.loaders.core.ordering.order import Order
from crossfeed.loaders.limits import MAX_SAMPLES, Limits

ROOT = "/"  # The key of a file that is one array.

Shape = tuple[int | None, ...]


class Member(NamedTuple):
    """One dataset of one file."""

    file: str
    name: str
    stored: DatasetLayout
    layout: str  # How it is stored, in the format's own word.
    filters: tuple[str, ...]
    open: Callable[[], PieceReader]
    is_alias: bool = False
    min_cache: int = 0  # The `cache_bytes` below which the loader refuses to cut it into samples.
    part: str = ""  # The file that holds it, if `file` is a folder whose files are its datasets.

    @property
    def holder(self) -> str:
        return self.part or self.file

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that the format's own library shows."""
        return self.stored.shape[:: -1 if self.stored.reversed_axes else 1]


@dataclass(frozen=True)
class Key:
    name: str
    members: list[Member]
    axis: int | None

    @cached_property
    def files(self) -> list[str]:
        return list(dict.fromkeys(member.file for member in self.members))

    @property
    def holders(self) -> list[str]:
        """The files to name, for a loader to read just this key's datasets."""
        return list(dict.fromkeys(member.holder for member in self.members))

    @cached_property
    def lengths(self) -> tuple[int, ...]:
        """The number of samples in each dataset."""
        return tuple(math.prod(cut.counts) for cut in self._cuts)

    @cached_property
    def sample_shape(self) -> Shape | None:
        """The shape of a sample. A size that varies is None, as is the whole if ranks vary."""
        shapes = {cut.cell_shape for cut, n in zip(self._cuts, self.lengths, strict=True) if n}
        shapes = shapes or {self._cuts[0].cell_shape}
        if len(set(map(len, shapes))) > 1:
            return None
        return tuple(n[0] if len(set(n)) == 1 else None for n in zip(*shapes, strict=True))

    @cached_property
    def dtype(self) -> np.dtype[Any] | None:
        return dtypes.common(*(member.stored.dtype for member in self.members))

    @cached_property
    def size(self) -> int:
        """The bytes without compression. A sparse matrix has those of its three arrays."""
        return sum(_size(part) for member in self.members for part in _arrays(member.stored))

    @property
    def is_text(self) -> bool:
        return self.dtype is not None and dtypes.is_text(self.dtype)

    @property
    def is_sparse(self) -> bool:
        return any(is_sparse(member.stored) for member in self.members)

    @property
    def is_categorical(self) -> bool:
        return any(each.categories for each in self._conventions)

    @property
    def stored_names(self) -> set[str]:
        """The names of its datasets, and those of the arrays that a sparse matrix is made of."""
        matrices = (member.name.rstrip("/") for member in self.members if member.stored.composite)
        parts = {f"{name}/{part}".lstrip("/") for name in matrices for part in PARTS}
        return {*self.dataset_names, *parts}

    @property
    def min_cache(self) -> int:
        """The `cache_bytes` below which the loader refuses to cut it into samples."""
        transposed = [
            TransposedRows.bytes_for(member.stored)
            for member, cut in zip(self.members, self._cuts, strict=True)
            if is_transposed(member.stored, cut)
        ]
        return sum(transposed) + max(each.min_cache for each in self.members) * self.is_framed

    @cached_property
    def convention(self) -> str | None:
        """The name of the convention, if `conventions=True` may change what is loaded."""
        found = self._conventions
        changes = any(each.changes_values or each.may_have_gaps for each in found)
        return found[0].name if changes or len(set(map(self._shared_facts, found))) > 1 else None

    @cached_property
    def refusal(self) -> str:
        """Why its convention says that the values are not data, or ""."""
        return next((each.refusal for each in self._conventions if each.refusal), "")

    @property
    def sample_axis(self) -> int | None:
        """The axis along which its convention has samples. None if it has none."""
        return self._conventions[0].sample_axis if self._conventions else 0

    @property
    def axis_name(self) -> str:
        """What its convention calls `axis`, or ""."""
        axes = self._conventions[0].axes if self._conventions else ()
        return axes[self.axis].name if axes and self.is_framed and self.axis is not None else ""

    @property
    def is_main_matrix(self) -> bool:
        """Whether it is the matrix of cells by genes that a single-cell file is about."""
        is_x = self.name.split("/")[-1] == "X" and self.name.split("/")[-2:-1] != ["raw"]
        return self.axis_name == "obs" and (is_x or self._conventions[0].name == "10x")

    @property
    def dataset_names(self) -> list[str]:
        return [member.name for member in self.members]

    @property
    def is_framed(self) -> bool:
        return all(cut.varying for cut in self._cuts)

    @property
    def suits_float32(self) -> bool:
        """Whether it is delivered as float64, and is no time, which needs all of those digits."""
        decoded = {each.dtype for each in self._conventions if self.convention} - {""}
        is_time = "time" in self.name.rpartition("/")[2].lower()
        is_time |= any(" since " in each.units for each in self._conventions)
        stored = "" if self.dtype is None else self.dtype.name
        return "float64" in (decoded or {stored}) and not is_time

    @property
    def is_fast(self) -> bool:
        """Whether it is read in parallel, and not through the format's library."""
        held = filter(_size, (part for member in self.members for part in _arrays(member.stored)))
        return all(stored.access in ("contiguous", "chunked") for stored in held)

    @property
    def usual(self) -> Member:
        """A dataset with the key's most common layout, chunks and filters."""
        storages = [(each.stored.chunks, each.layout, each.filters) for each in self.members]
        return self.members[storages.index(statistics.mode(storages))]

    @cached_property
    def obstacle(self) -> str:
        """The reason why the key cannot be loaded, or "" if it can."""
        if self.refusal:  # A library's own bookkeeping is no problem to report.
            return "" if self.sample_axis is None else f"it {self.refusal}"
        if self.axis is not None and any(m.stored.shape for m in self.members) > self.is_framed:
            return f"some of its datasets have no axis {self.axis}"
        if self.sample_shape is None:
            return "its samples differ in rank"
        if self.dtype is None:
            return "no one type holds the values of all its datasets"
        if not _fits_tensors(self.dtype):
            return f"no tensor holds {type_text(self.dtype)}"
        empty = sum(each.is_empty for each in self._conventions) == len(self.members)
        if empty or not self.size:
            return "it is empty"
        if sum(self.lengths) > MAX_SAMPLES:
            return f"it has more than {MAX_SAMPLES} samples"
        largest = max(cut.cell_size for cut in self._cuts) * self.dtype.itemsize
        return "a sample is over 2 GiB" if largest > Limits().item_bytes else ""

    def over_read(self, cache_bytes: int) -> float:
        """Returns the most bytes that a uniform shuffle decodes for each byte it delivers."""
        miss_rate = max(0.0, 1 - cache_bytes / max(self.size, 1))
        budget = cache_bytes or math.inf  # Nothing is too large for a cache that always misses.
        itemsize = self.members[0].stored.dtype.itemsize
        unlike = {
            (id(cut), _arrays(member.stored)[0].chunks): as_dense(member.stored, cut)
            for member, cut in zip(self.members, self._cuts, strict=True)
            if _size(member.stored) and cut.cell_size * itemsize <= Limits().item_bytes
        }
        order = Order(shuffle=True)
        ratios = [
            locality.over_read(*pair, 1, miss_rate, budget, order) for pair in unlike.values()
        ]
        return max(ratios, default=1.0)

    @cached_property
    def images(self) -> ImageInfo | None:
        """The format and size of the first few samples, if they are JPEG or PNG files."""
        with contextlib.suppress(DataError):
            return probe_images(self._first_strings())
        return None

    @cached_property
    def has_palettes(self) -> bool:
        """Whether those samples are all PNG files with a palette, as masks usually are."""
        firsts = itertools.islice(self._first_strings(), IMAGES_PROBED)
        return self.images is not None and all(map(has_palette, firsts))

    def differences(self, files: list[str]) -> list[str]:
        """Returns a line for each way in which a file or a dataset differs from most."""
        holding = set(self.files)
        found = []
        if 2 * len(holding) >= len(files):
            found += [f"{short_path(f)}: has no {self.name}" for f in files if f not in holding]
        elif len(files) > 1:
            found += [f"{short_path(file)}: has {self.name}, unlike most" for file in self.files]
        traits = {
            "samples of shape ": [str(cut.cell_shape) for cut in self._cuts],
            "type ": [type_text(member.stored.dtype) for member in self.members],
            # Chunks that a library chooses follow each dataset's length, which tells nothing.
            "storage ": [", ".join([each.layout, *each.filters]) for each in self.members],
        }
        for trait, values in traits.items():
            usual = statistics.mode(values)
            found += [
                f"{short_path(member.file)}: {member.name} has {trait}{value}, not {usual}"
                for member, value in zip(self.members, values, strict=True)
                if value != usual
            ]
        return found

    @cached_property
    def _conventions(self) -> list[Convention]:
        return [each.stored.convention for each in self.members if each.stored.convention]

    def _shared_facts(self, convention: Convention) -> tuple[Any, ...]:
        """Returns what files must agree on. What lies along the axis of samples may differ."""
        axes = [
            axis.name if self.axis in (n, n - len(convention.axes)) else axis
            for n, axis in enumerate(convention.axes)
        ]
        units = convention.units, convention.calendar
        return *units, convention.categories, convention.members, *axes

    @cached_property
    def _cuts(self) -> list[geometry.Geometry]:
        cuts = {}
        kinds = [(member.shape, member.stored.reversed_axes) for member in self.members]
        for shape, reversed_axes in set(kinds):
            has_axis = self.axis is not None and -len(shape) <= self.axis < len(shape)
            field = Field(self.name, axis=self.axis if has_axis else None)
            cuts[shape, reversed_axes] = geometry.cut(field, shape, reversed_axes)
        return [cuts[kind] for kind in kinds]

    def _first_strings(self) -> Iterator[bytes]:
        dtype, shape = self.dtype, self.sample_shape
        if dtype is None or shape is None or self.obstacle or self.refusal or self.is_sparse:
            return
        is_bytes = dtypes.is_text(dtype) and dtype.kind not in "TU"
        one_string = is_bytes or dtypes.row_dtype(dtype) == np.uint8
        if not (one_string if shape == () else dtype == np.uint8 and len(shape) == 1):
            return
        for member, cut, length in zip(self.members, self._cuts, self.lengths, strict=True):
            if max(cut.cell_size, math.prod(member.stored.chunks or ())) > PIECE_BYTES:
                return
            values = member.open()
            for sample in range(length):
                box: Any = cut.hyperslab([range(sample, sample + 1)] * len(cut.varying))
                value = values.read(box).ravel()
                yield bytes(value[0] if one_string else value)


def type_text(dtype: np.dtype[Any]) -> str:
    if dtype.names:
        return "{" + ", ".join(f"{name}: {type_text(dtype[name])}" for name in dtype.names) + "}"
    if dtype.subdtype:
        return f"{type_text(dtype.base)}{list(dtype.shape)}"
    if dtypes.is_text(dtype):
        return "bytes"
    if (row := dtypes.row_dtype(dtype)) is not None:
        return f"rows of {type_text(row)}"
    return "references" if dtype.hasobject else dtype.name


def _fits_tensors(dtype: np.dtype[Any]) -> bool:
    if dtype.names:
        return all(_fits_tensors(dtype[name].base) for name in dtype.names)
    row = dtypes.row_dtype(dtype)
    return dtypes.is_text(dtype) or is_number(dtype if row is None else row)


def _arrays(stored: DatasetLayout) -> tuple[DatasetLayout, ...]:
    return parts_of(stored) or (stored,)


def _size(stored: DatasetLayout) -> int:
    return math.prod(stored.shape) * stored.dtype.itemsize
