"""Visit every object of an open HDF5 file, whatever links lead to it."""

import collections
import math
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import h5py

from crossfeed.cli.watchdog import working_on
from crossfeed.errors import printable
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.files.local import LocalFile, OpenFiles
from crossfeed.loaders.hdf5.opening import H5PY_ERRORS

_INDEX_BYTES_OF_A_CHUNK = 512


class FoundDataset(NamedTuple):
    name: str  # The key that leads to it. Empty for the root.
    item: Any  # A dataset, a group or a named type; None if it cannot be opened.
    holder: SourceFile
    is_alias: bool = False  # Whether it was already found under another name.
    problem: str = ""
    is_elsewhere: bool = False  # Whether an external link leads to it.

    @property
    def name_in_holder(self) -> str:
        return decoded(self.item.name).lstrip("/") if self.is_elsewhere else self.name


def encoded(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


def decoded(name: str | bytes) -> str:
    return name.decode(errors="surrogateescape") if isinstance(name, bytes) else name


def address(item: Any) -> Any:
    """Returns an identifier that all names of one object in a file share."""
    return h5py.h5g.get_objinfo(item.id).objno


def walk(file: h5py.File, source: SourceFile) -> Iterator[FoundDataset]:
    """Yields every object, by hard links first so that it gets its own name. Loops end."""
    seen: set[tuple[str, Any]] = set()
    # Names, not open objects: each external link would hold a file open.
    pending = collections.deque([""])
    while pending:
        name = pending.popleft()
        with working_on(source.name, name):
            try:
                item = file[encoded(f"/{name}")]
                holder = _holder(item, file, source)
                place = holder.name, address(item)
                is_alias = place in seen
                seen.add(place)
                if isinstance(item, h5py.Group) and not is_alias:
                    for child in reversed([*map(decoded, item)]):
                        is_hard = item.id.links.get_info(encoded(child)).type == h5py.h5l.TYPE_HARD
                        path = f"{name}/{child}" if name else child
                        (pending.appendleft if is_hard else pending.append)(path)
                size = index_bytes(item) if isinstance(item, h5py.Dataset) else 0
            except H5PY_ERRORS as error:
                where = f"{name or '/'!r} in {source.name!r}{_link_text(file, name)}"
                problem = f"{where} cannot be opened: {printable(error)}"
                yield FoundDataset(name, None, source, problem=problem)
            else:
                with working_on(size=size):
                    yield FoundDataset(name, item, holder, is_alias, "", holder is not source)


def found_at(file: h5py.File, name: str, source: SourceFile) -> FoundDataset:
    item = file[encoded(f"/{name}")]
    holder = _holder(item, file, source)
    return FoundDataset(name, item, holder, is_elsewhere=holder is not source)


def index_bytes(dataset: h5py.Dataset) -> int:
    """Returns a generous bound on the bytes that HDF5 reads to count a dataset's chunks."""
    sizes = zip(dataset.shape or (), dataset.chunks or (), strict=False)
    count = math.prod(-(-size // chunk) for size, chunk in sizes)
    size = count * _INDEX_BYTES_OF_A_CHUNK
    return int(size if count == 1 else min(size, dataset.file.id.get_filesize()))


def _holder(item: Any, file: h5py.File, source: SourceFile) -> SourceFile:
    if item.id.fileno == file.id.fileno:
        return source
    if source.local_path != source.name:
        raise ValueError("a link to another file cannot be followed from a URL")
    return LocalFile(os.path.realpath(item.file.filename), OpenFiles(1))


def _link_text(file: h5py.File, name: str) -> str:
    try:
        target = file.id.links.get_val(encoded(name))
    except H5PY_ERRORS:  # A hard link has no value.
        return ""
    parts = target if isinstance(target, tuple) else [target]
    return f", a link to {':'.join(map(decoded, parts))!r},"
