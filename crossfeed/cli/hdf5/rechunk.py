"""Copy an HDF5 file, with datasets chunked by sample and everything else as it was."""

import functools
import os
import posixpath
import warnings
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py

from crossfeed.cli.arrays.contents import compressors
from crossfeed.cli.commands.convert import Plan, Request
from crossfeed.cli.data import Data
from crossfeed.cli.digests import digest_of
from crossfeed.cli.hdf5 import writing
from crossfeed.cli.hdf5.contents import filter_names, read_contents
from crossfeed.cli.hdf5.linked_files import relinked
from crossfeed.cli.hdf5.metadata import MetadataCopier, holds_references, is_variable
from crossfeed.cli.hdf5.mirror import Mirror
from crossfeed.cli.hdf5.reading import open_pieces, pieces, unwritten_rows
from crossfeed.cli.hdf5.walk import address, decoded, encoded, index_bytes
from crossfeed.cli.isolation import each_file
from crossfeed.cli.terminal import counted
from crossfeed.cli.watchdog import working_on
from crossfeed.errors import DamageError, DataError, DataWarning, printable, report_all
from crossfeed.loaders.arrays.storage.layouts import DatasetLayout
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.hdf5 import layout, linked
from crossfeed.loaders.hdf5.opening import H5PY_ERRORS, opened
from crossfeed.loaders.progress import progress_bar

COMPRESSIONS = tuple(writing.CODECS)


@dataclass(frozen=True)
class Rechunking:
    names: Collection[str] | None  # The datasets to rechunk. None means all that gain from it.
    axis: int | None
    compression: str | None  # None keeps each dataset's own.
    relink: Callable[[str], str]  # Gives the new file name for an external link.
    is_copied: Callable[[str], bool]  # Says whether a file is among those that are converted.
    advance: Callable[[float], None]  # Takes the stored bytes that were copied or read back.


def plan(data: Data, request: Request) -> Plan:
    mirror = Mirror(data, request)
    copies = {os.path.realpath(name): final for name, final in mirror.finals.items()}
    chosen = data.guarded(_chosen_names) if data.wanted else None
    drafts = {file.name: str(number) for number, file in enumerate(data.files)}

    def is_copied(path: str) -> bool:
        return os.path.realpath(path) in copies

    def write(folder: Path) -> list[str]:
        def copy(file: SourceFile) -> tuple[int, float]:
            relink = functools.partial(relinked, file, mirror.finals[file.name], copies)
            options = Rechunking(
                chosen, data.axis, request.compression, relink, is_copied, bar.update
            )
            draft = folder / drafts[file.name]
            draft.unlink(missing_ok=True)  # That of a child that crashed.
            return _rechunk(file, draft, mirror.origins[file.name], options), bar.n

        count, problems = 0, []
        with progress_bar("Converting", 2 * data.size, "B", at_once=True) as bar:
            for _, result in each_file(copy, data.files):
                if isinstance(result, DataError):
                    problems.append(str(result))
                else:
                    count, bar.n = count + result[0], result[1]
        if problems:
            raise report_all(problems)
        return [f"Rechunked {counted(count, 'dataset')}, and kept everything else as it was."]

    finals = {draft: mirror.finals[name] for name, draft in drafts.items()}
    return Plan(finals, write, mirror.stale_copies() if request.overwrite else ())


def _chosen_names(data: Data) -> set[str]:
    # As a plain list, since masters and parts are all copied.
    keys = read_contents(list(data.files), data.axis).find(data.wanted)
    return {name for key in keys for name in key.stored_names}


def _rechunk(source: SourceFile, draft: Path, origin: str, options: Rechunking) -> int:
    """Writes and verifies the draft, and returns how many datasets were rechunked."""
    with opened(source) as old:
        writing.check_mark(old, source.name)
        try:
            block, is_ordered = old.userblock_size, _tracks_order(old["/"])
        except H5PY_ERRORS as error:
            raise _not_copied("", source, error) from error
        with writing.created(draft, userblock_size=block or None, track_order=is_ordered) as new:
            copy = _Copy(source, old, new, options)
            copy.run()
            writing.mark(new, "hdf5", origin=origin)
    with draft.open("r+b") as file:  # MATLAB knows its files by their user block.
        file.write(source.read_bytes(0, block))
    for name in writing.read_back(draft, copy.written, source.name):
        options.advance(copy.piece_bytes[name])
    return copy.rechunked


class _Copy:
    def __init__(self, source: SourceFile, old: Any, new: Any, options: Rechunking) -> None:
        self._source, self._old, self._new, self._options = source, old, new, options
        self._names = {address(old["/"]): ""}
        self.written: writing.Written = {}
        self.piece_bytes: dict[str, float] = {}  # The stored bytes in a piece of each dataset.
        self._with_references: set[str] = set()
        self._current = ""
        self.rechunked = 0

    def run(self) -> None:
        try:
            pending = [""]
            while pending:
                pending += self._copy_children(pending.pop())
            # Last, since a reference may point to any object.
            copier = MetadataCopier(self._old, self._new, self._names)
            for name in self._names.values():
                self._current, path = name, encoded(f"/{name}")
                old, new = self._old[path], self._new[path]
                copier.attributes(old, new)
                if name in self._with_references:
                    whole = tuple(map(range, old.shape))
                    writing.write(new, whole, copier.remap_references(old[...]))
        except H5PY_ERRORS as error:
            raise _not_copied(self._current, self._source, error) from error

    def _copy_children(self, group: str) -> Iterator[str]:
        """Copies a group's children, and yields the names of those that are groups."""
        old, new = self._old[encoded(f"/{group}")], self._new[encoded(f"/{group}")]
        for child in map(decoded, old):
            self._current = name = posixpath.join(group, child)
            link, kind = encoded(child), old.id.links.get_info(encoded(child)).type
            if kind == h5py.h5l.TYPE_SOFT:
                new.id.links.create_soft(link, old.id.links.get_val(link))
            elif kind == h5py.h5l.TYPE_EXTERNAL:
                file, path = old.id.links.get_val(link)
                target = os.fsencode(self._options.relink(os.fsdecode(file)))
                new.id.links.create_external(link, target, path)
            elif (first := self._names.setdefault(address(item := old[link]), name)) != name:
                new.id.links.create_hard(link, self._new.id, encoded(f"/{first}"))
            elif isinstance(item, h5py.Group):
                new.create_group(link, track_order=_tracks_order(item))
                yield name
            elif isinstance(item, h5py.Dataset):
                with working_on(key=name, size=index_bytes(item)):
                    if not self._rewrote(item, name):
                        with working_on(size=self._most_bytes(item)):
                            _copy_as_it_is(old, new, link)
            else:
                _copy_as_it_is(old, new, link)

    def _most_bytes(self, dataset: h5py.Dataset) -> int:
        """Returns a bound on what a dataset stores. Variable-length values lie apart from it."""
        whole = int(self._old.id.get_filesize())
        is_scattered = is_variable(dataset.id.get_type())
        return whole if is_scattered else min(dataset.id.get_storage_size(), whole)

    def _rewrote(self, dataset: h5py.Dataset, name: str) -> bool:
        """Records digests of the values, rewrites them if that helps, and says if it did."""
        if not dataset.size:
            return False
        if holds_references(dataset.id.get_type()):
            self._with_references.add(name)
            return False
        chosen = self._options.names is None or name in self._options.names
        try:
            stored = layout.describe(dataset, name, self._source, False)
        except DataError:
            if dataset.is_virtual or dataset.external or (chosen and self._options.names):
                raise
            return False  # HDF5 copies even a type that h5py lacks, or chunks of an unknown filter.
        # Values in other files are copied in, since their names would lead nowhere from here.
        rewrite = stored.access == "linked" or (chosen and self._gains(dataset, stored))
        new = self._create(dataset, name) if rewrite else None
        unit = stored.chunks if new is None else new.chunks and new.chunks + dataset.dtype.shape
        boxes, size = list(pieces(dataset, stored, unit)), dataset.id.get_storage_size()
        values, self.written[name] = open_pieces(stored, self._source), {}
        self.piece_bytes[name] = size / max(len(boxes), 1)
        for piece in boxes:
            self.written[name][piece] = digest_of(some := values.read(piece))
            if new is not None:
                writing.write(new, piece, some)
            self._options.advance(self.piece_bytes[name])
        if unwritten := unwritten_rows(dataset, self._source.name, name, self._options.axis):
            warnings.warn(str(unwritten), DataWarning, stacklevel=2)
        self._warn_if_doubled(dataset, name)
        self.rechunked += rewrite
        return rewrite

    def _warn_if_doubled(self, dataset: h5py.Dataset, name: str) -> None:
        holder = self._source.name
        parts = {each.file_name for each in linked.mappings(dataset)} - {"."}
        if any(self._options.is_copied(linked.locate(part, holder)) for part in parts):
            warnings.warn(
                f"{name!r} in {holder!r} is virtual over other files of SRC. Its copy holds their "
                "values again, so loading all of DST gives them twice. Convert either the master "
                "or its parts.",
                DataWarning,
                stacklevel=2,
            )

    def _gains(self, dataset: h5py.Dataset, stored: DatasetLayout) -> bool:
        axis, compression = self._options.axis, self._options.compression
        if dataset.dtype.hasobject or not dataset.ndim or not _has_axis(dataset, axis):
            return False
        is_ideal = stored.access == "contiguous" and (axis is None or axis % dataset.ndim == 0)
        return not is_ideal or compression not in (None, "none")

    def _create(self, dataset: h5py.Dataset, name: str) -> h5py.Dataset:
        options: dict[str, Any] = {"track_order": _tracks_order(dataset)}
        if dataset.ndim:
            axis = self._options.axis if _has_axis(dataset, self._options.axis) else None
            options["chunks"] = writing.chunks_for(dataset.shape, dataset.dtype.itemsize, axis)
            options["maxshape"] = dataset.maxshape
        if dataset.ndim and not dataset.dtype.hasobject:
            options |= self._filters(dataset)
            creation = dataset.id.get_create_plist()
            if creation.fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED:
                options["fillvalue"] = dataset.fillvalue
        return self._new.create_dataset(encoded(name), dataset.shape, dataset.dtype, **options)

    def _filters(self, dataset: h5py.Dataset) -> dict[str, Any]:
        used = filter_names(dataset)
        own = compressors(used) or ["none"]
        # gzip stands in for those that only h5py decodes, and for the lossy ones among them.
        kept = own[-1] if own[-1] in writing.CODECS else "gzip"
        codec = self._options.compression or kept
        options = dict(writing.CODECS[codec])
        if codec == "gzip" and dataset.compression == "gzip":
            options["compression_opts"] = dataset.compression_opts
        return options | {
            "shuffle": "shuffle" in used and codec != "none",
            "fletcher32": "fletcher32" in used,
        }


def _not_copied(name: str, source: SourceFile, error: Exception) -> DamageError:
    return DamageError(
        f"{name or '/'!r} in {source.name!r} cannot be copied: {printable(error)}. "
        "Check the file with `crossfeed verify`."
    )


def _copy_as_it_is(old: h5py.Group, new: h5py.Group, link: bytes) -> None:
    bare = h5py.h5p.create(h5py.h5p.OBJECT_COPY)
    bare.set_copy_object(h5py.h5o.COPY_WITHOUT_ATTR_FLAG)
    h5py.h5o.copy(old.id, link, new.id, link, bare)


def _has_axis(dataset: h5py.Dataset, axis: int | None) -> bool:
    return axis is None or bool(-dataset.ndim <= axis < dataset.ndim)


def _tracks_order(item: Any) -> bool:
    creation = item.id.get_create_plist()
    links = creation.get_link_creation_order() if isinstance(item, h5py.Group) else 0
    return bool(links or creation.get_attr_creation_order())
