"""Guard datasets whose values lie in other files: virtual datasets and external storage.

HDF5 fills in silently when such a source is missing, short, or cannot be opened.
"""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import h5py

from crossfeed.errors import DamageError, DataError, printable
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.hdf5.opening import H5PY_ERRORS, open_path

_MAX_NESTING = 8

Bounds = Sequence[tuple[int, int]]
"""The first and last index on each axis."""


class Mapping(NamedTuple):
    """One source of a virtual dataset."""

    file_name: str
    dataset_name: str
    bounds: Bounds | None
    """The part of the virtual dataset that it fills; None if it may be any part."""
    needs: Bounds | None
    """The part that is read from the source, where that is fixed and not all of it."""
    size: int
    """How many values it must supply, where that is fixed."""

    def source_runs(self, bounds: Bounds, shape: Sequence[int]) -> list[range] | None:
        """Returns where a part of the virtual dataset lies in a source of this shape.

        None unless the mapping only moves a hyperslab, with axes of length 1 added or dropped.
        """
        if self.bounds is None:
            return None
        taken = self.needs or [(0, size - 1) for size in shape]
        long = [
            (own, part) for own, part in zip(self.bounds, bounds, strict=False) if own[1] > own[0]
        ]
        if [b - a for (a, b), _ in long] != [b - a for a, b in taken if b > a]:
            return None
        runs = []
        for first, last in taken:
            (a, b), (c, d) = long.pop(0) if last > first else ((0, 0), (0, 0))
            runs.append(range(first + max(a, c) - a, first + min(b, d) - a + 1))
        return runs


def checked_sources(
    dataset: h5py.Dataset, source: SourceFile, where: str
) -> Iterator[tuple[Mapping, h5py.Dataset]]:
    """Checks and yields each source of a virtual dataset. External storage is only checked."""
    if source.local_path is None or source.local_path != source.name:
        raise DataError(
            f"{where} keeps its values in other files, which cannot be followed from a URL. "
            "Copy the files to a local folder."
        )
    if not dataset.is_virtual:
        storage_prefix(dataset, where)
    for mapping in mappings(dataset):
        with holding(dataset, [mapping], where) as (inner,):
            yield mapping, inner


def mappings(dataset: h5py.Dataset) -> list[Mapping]:
    if not dataset.is_virtual:
        return []
    creation = dataset.id.get_create_plist()
    found = []
    for index in range(creation.get_virtual_count()):
        names = creation.get_virtual_filename(index), creation.get_virtual_dsetname(index)
        target = creation.get_virtual_vspace(index)
        if target.get_select_type() == h5py.h5s.SEL_NONE:
            continue
        needs = _source_bounds(creation, index)
        size = 0 if _unlimited_slab(target) else target.get_select_npoints()
        for number, bounds in _blocks(target, dataset.shape, any(map(_is_numbered, names))):
            file_name, dataset_name = (_numbered(name, number) for name in names)
            found.append(Mapping(file_name, dataset_name, bounds, needs, size))
    return found


def described(mapping: Mapping, where: str) -> str:
    return f"{mapping.dataset_name!r} in {mapping.file_name!r}, a source of {where},"


def touching(candidates: Sequence[Mapping], bounds: Bounds) -> list[Mapping]:
    return [
        mapping
        for mapping in candidates
        if mapping.bounds is None
        or all(a <= d and c <= b for (a, b), (c, d) in zip(mapping.bounds, bounds, strict=False))
    ]


@contextlib.contextmanager
def holding(
    dataset: h5py.Dataset, needed: Sequence[Mapping], where: str, depth: int = 0
) -> Iterator[list[h5py.Dataset]]:
    """Keep these sources open, so that HDF5 cannot fail to find them during a read."""
    if depth > _MAX_NESTING:
        raise DataError(f"{where} is a virtual dataset whose sources lead in a circle.")
    held = []
    with contextlib.ExitStack() as stack:
        for mapping in needed:
            try:
                file = dataset.file
                if mapping.file_name != ".":
                    path = locate(mapping.file_name, file.filename)
                    file = stack.enter_context(open_path(path))
                    os.close(os.open(path, os.O_RDONLY))  # HDF5 will need one descriptor more.
                inner = file[mapping.dataset_name]
                sizes = zip(mapping.needs or (), inner.shape, strict=False)
                if inner.size < mapping.size or any(last >= size for (_, last), size in sizes):
                    raise ValueError(f"its shape {inner.shape} is smaller than the mapped part")
            except (*H5PY_ERRORS, AttributeError) as error:
                number = getattr(error, "errno", None)
                passing = number and not isinstance(error, FileNotFoundError)
                raise (DataError if passing else DamageError)(
                    f"{where} is a virtual dataset, and its source {mapping.dataset_name!r} in "
                    f"{mapping.file_name!r} cannot be read: "
                    f"{os.strerror(number) if number else printable(error)}. Put the source beside "
                    "the file, or raise `ulimit -n` if too many files are open."
                ) from error
            stack.enter_context(holding(inner, mappings(inner), where, depth + 1))
            if inner.external:
                storage_prefix(inner, described(mapping, where))
            held.append(inner)
        yield held


def storage_prefix(dataset: h5py.Dataset, where: str) -> str:
    """Checks a dataset's external storage, and returns the folder that its names start from."""
    pieces = dataset.external or []
    folder = os.path.dirname(dataset.file.filename)
    # HDF5 looks in the working folder only, but people keep such files side by side.
    prefix = os.environ.get("HDF5_EXTFILE_PREFIX", "").replace("${ORIGIN}", folder)
    if not prefix and all(os.path.exists(os.path.join(folder, name)) for name, _, _ in pieces):
        prefix = folder
    remaining = dataset.nbytes
    for name, offset, size in pieces:
        path, used = os.path.join(prefix, name), min(size, remaining)
        remaining -= used
        if used and not (os.path.isfile(path) and os.path.getsize(path) >= offset + used):
            raise DamageError(
                f"{where} keeps {used} bytes in {name!r}, which is missing or too short. "
                "Put the complete file beside it."
            )
    return prefix


def locate(name: str, holder: str, variable: str = "HDF5_VDS_PREFIX") -> str:
    """Returns the path of a file that `holder` names, searching where HDF5 does and in its order.

    `variable` lists further folders. For an external link it is "HDF5_EXT_PREFIX".
    """
    if os.path.isabs(name):
        if os.path.exists(name):
            return name
        name = os.path.basename(name)
    folder = os.path.dirname(holder)
    prefixes = os.environ.get(variable, "").replace("${ORIGIN}", folder).split(":")
    real_folder = os.path.dirname(os.path.realpath(holder))
    places = [os.path.join(p, name) for p in (*filter(None, prefixes), folder, "", real_folder)]
    return next(filter(os.path.exists, places), os.path.join(folder, name))


def _unlimited_slab(space: h5py.h5s.SpaceID) -> tuple[Sequence[int], ...] | None:
    if space.get_select_type() != h5py.h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
        return None
    slab: tuple[Sequence[int], ...] = space.get_regular_hyperslab()
    return slab if h5py.h5s.UNLIMITED in (*slab[2], *slab[3]) else None


def _source_bounds(creation: h5py.h5p.PropDCID, index: int) -> Bounds | None:
    with contextlib.suppress(*H5PY_ERRORS):  # A selection of everything may have no extent.
        space = creation.get_virtual_srcspace(index)
        if space.get_select_type() == h5py.h5s.SEL_HYPERSLABS and not _unlimited_slab(space):
            return tuple(zip(*space.get_select_bounds(), strict=True))
    return None


def _blocks(
    target: h5py.h5s.SpaceID, shape: Sequence[int], numbered: bool
) -> Iterator[tuple[int, Bounds | None]]:
    """Yields the number and bounds of each source. `%b` in a name stands for a series of them."""
    slab = _unlimited_slab(target)
    if slab is None:
        limits = target.get_select_bounds() if shape else None
        yield 0, limits and tuple(zip(*limits, strict=True))
    elif not numbered:
        yield 0, None
    else:
        start, stride, count, block = slab
        axis = list(count).index(h5py.h5s.UNLIMITED)
        for number, first in enumerate(range(start[axis], shape[axis], stride[axis])):
            bounds = [(0, size) for size in shape]
            bounds[axis] = first, first + block[axis] - 1
            yield number, tuple(bounds)


def _is_numbered(name: str) -> bool:
    return "%b" in name.replace("%%", "")


def _numbered(name: str, number: int) -> str:
    return "%".join(part.replace("%b", str(number)) for part in name.split("%%"))
