"""Find keys, key patterns and attributes in one open file."""

import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray

from crossfeed.errors import DamageError, DataError, printable
from crossfeed.loaders.arrays.conventions import anndata
from crossfeed.loaders.arrays.indexing import lookups as shared
from crossfeed.loaders.arrays.sparse import composites
from crossfeed.loaders.arrays.storage.layouts import DatasetLayout, FileRecord, Lookup, Match
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.files.local import LocalFile, OpenFiles
from crossfeed.loaders.hdf5.aliases import Address, Located, address, extents_of, without_aliases
from crossfeed.loaders.hdf5.conventions import implied_groups, stored_name
from crossfeed.loaders.hdf5.layout import describe
from crossfeed.loaders.hdf5.opening import H5PY_ERRORS, opened

_MAX_KEYS_SEARCHED = 200


def index_file(source: SourceFile, lookups: Sequence[Lookup], writing: set[str]) -> FileRecord:
    """Runs the lookups on a file. `writing` holds the origins of files open for writing here."""
    return record_of(locate(source, lookups, writing))


def record_of(found: list[list[Located]]) -> FileRecord:
    return [[each.match for each in matches] for matches in found]


def locate(source: SourceFile, lookups: Sequence[Lookup], writing: set[str]) -> list[list[Located]]:
    """Does the work of `index_file`, and tells where the values of each match are stored."""
    with opened(source) as file:
        try:
            finder = _Finder(file, source, writing)
            return without_aliases([finder.matches(lookup) for lookup in lookups])
        except H5PY_ERRORS as error:
            raise DamageError(
                f"{source.name!r} is damaged: looking up {lookups[0].paths[0]!r} failed. Restore "
                f"it from a copy. ({printable(error)})"
            ) from error


class _Way(NamedTuple):
    """An object, and how a key led to it."""

    item: Any
    name: str = ""
    group: tuple[str, ...] = ()
    anchor: Address | None = None
    is_linked: bool = False
    member: str = ""
    """The column that the key goes on to, if the object is a table."""


class _Finder:
    def __init__(self, file: h5py.File, source: SourceFile, writing: set[str]) -> None:
        self._file, self._source, self._writing = file, source, writing

    def matches(self, lookup: Lookup) -> list[Located]:
        first_group = None
        for pattern in self._patterns(lookup):
            parts = [part for part in pattern.split("/") if part]
            found, groups = [], []
            for way in self._expand(_Way(self._file), parts, lookup.by_convention):
                if (value := self._read(lookup, way)) is not None:
                    found.append(self._located(way, way.item, value))
                elif lookup.kind == "dataset" and isinstance(way.item, h5py.Group):
                    groups.append(way)
            whole = [way for way in groups if composites.stands_for_array(way.item)]
            if found and whole:
                match = found[0].match._replace(passed_over=tuple(way.name for way in whole))
                found[0] = found[0]._replace(match=match)
            found = found or list(map(self._composite, whole))
            if found:
                return found
            first_group = first_group or next(iter(groups), None)
        if lookup.kind == "optional scalar":
            return []
        name, implied = implied_groups(self._file, lookup.paths)
        if len(implied) > 1:
            raise DataError(
                f"{self._source.name!r} has {len(implied)} {name}, so {lookup.paths[0]!r} is "
                f"ambiguous. Put '{name}/*/' or a name such as {implied[0] + '/'!r} before the key."
            )
        if first_group is not None:
            inside = _key_names(first_group.item)
            raise shared.group_as_key(self._source.name, lookup.paths[0], inside)
        raise shared.missing_key(self._source.name, lookup, _key_names(self._file))

    def _patterns(self, lookup: Lookup) -> Iterator[str]:
        yield from lookup.paths
        yield from anndata.former_names(self._file, lookup.paths[0])
        if len(groups := implied_groups(self._file, lookup.paths)[1]) == 1:
            yield from (f"{groups[0]}/{path}" for path in lookup.paths)

    def _located(self, way: _Way, stored: Any, value: Any) -> Located:
        """`stored` is the object that holds the value: for a sparse matrix, its "data"."""
        match = Match(way.group, value, stored.id.fileno != self._file.id.fileno)
        extents = extents_of(stored, self._file) if isinstance(value, DatasetLayout) else {}
        return Located(match, way.anchor, way.is_linked, extents)

    def _composite(self, way: _Way) -> Located:
        stored = []

        def layout_of(child: str) -> DatasetLayout:
            path = f"{way.name}/{child}".lstrip("/")
            stored.append(self._follow(way.item, child, path)[0])
            return self._layout(stored[-1], path)

        layout = composites.group_layout(self._file, way.name, self._source.name, layout_of)
        return self._located(way, stored[0], layout)

    def _expand(self, way: _Way, parts: list[str], by_convention: bool) -> Iterator[_Way]:
        # Plain names on the way are followed in a loop, as groups may nest deeper than the stack.
        while len(parts) > 1 and isinstance(way.item, h5py.Group):
            if not way.item.id.links.exists(parts[0].encode(errors="surrogateescape")):
                break
            path = f"{way.name}/{parts[0]}".lstrip("/")
            target, is_linked = self._follow(way.item, parts[0], path)
            way = way._replace(item=target, name=path, is_linked=way.is_linked or is_linked)
            parts = parts[1:]
        item, name, group = way.item, way.name, way.group
        if not parts:
            yield way
            return
        if not isinstance(item, h5py.Group):
            is_column = isinstance(item, h5py.Dataset) and parts[0] in (item.dtype.names or ())
            if is_column and not parts[1:] and anndata.is_table_of_members(self._file, name):
                yield way._replace(member=parts[0])
            return
        part = parts[0]
        if item.id.links.exists(part.encode(errors="surrogateescape")):
            children = [(part, group)]  # A name that exists is never read as a pattern.
        else:
            names = filter(_is_listed, map(_as_text, item))
            matches = shared.matching(part, names, self._source.name)
            children = [(child, group + texts) for child, texts in matches]
        for given, child_group in children:
            child = stored_name(item, given) if by_convention and len(parts) == 1 else given
            path = f"{name}/{child}".lstrip("/")
            target, is_linked = self._follow(item, child, path)
            anchor = way.anchor if child_group == group else address(target, self._file)
            onward = _Way(target, path, child_group, anchor, way.is_linked or is_linked)
            yield from self._expand(onward, parts[1:], by_convention)

    def _follow(self, group: h5py.Group, child: str, path: str) -> tuple[Any, bool]:
        """Opens a group's child, and tells whether a soft or external link leads to it."""
        encoded = child.encode(errors="surrogateescape")
        kind = group.id.links.get_info(encoded).type
        if kind == h5py.h5l.TYPE_HARD:
            try:
                return group[encoded], False
            except KeyError as error:
                raise DamageError(
                    f"h5py cannot open {path!r} in {self._source.name!r}: {printable(error)}. "
                    f"It is damaged, or needs an HDF5 newer than {h5py.version.hdf5_version}. "
                    "Restore the file, or write it again in an older format."
                ) from error
        target = printable(group.id.links.get_val(encoded))
        where = f"{path!r} in {self._source.name!r} is a link to {target}"
        if kind == h5py.h5l.TYPE_EXTERNAL and self._source.local_path != self._source.name:
            raise DataError(f"{where}, which cannot be followed from a URL. Load that file.")
        try:
            return group[encoded], True
        except H5PY_ERRORS as error:
            raise DamageError(
                f"{where}, which cannot be opened. Restore the target, beside this file if it is "
                f"another file. ({printable(error)})"
            ) from error

    def _read(self, lookup: Lookup, way: _Way) -> DatasetLayout | NDArray[Any] | None:
        item, name = way.item, way.name
        if lookup.kind == "attribute":
            where = f"{name or '/'!r} in {self._source.name!r}"
            return shared.attribute_value(item.attrs, lookup.attribute, where)
        if not isinstance(item, h5py.Dataset):
            return None
        if lookup.kind == "optional scalar":
            return np.asarray(item[()]) if item.size == 1 and item.dtype.kind in "iuf" else None
        layout = self._layout(item, name)
        return composites.member_layout(self._file, layout, way.member) if way.member else layout

    def _layout(self, item: h5py.Dataset, name: str) -> DatasetLayout:
        if item.id.fileno == self._file.id.fileno:
            return self._describe(item, name, self._source)
        if self._source.local_path != self._source.name:
            raise DataError(f"{name!r} in {self._source.name!r} lies in another file. Load that.")
        holder = LocalFile(os.path.abspath(item.file.filename), OpenFiles(1))
        layout = self._describe(item, item.name.lstrip("/"), holder)
        layout.holder = holder.name
        return layout

    def _describe(self, dataset: h5py.Dataset, name: str, source: SourceFile) -> DatasetLayout:
        being_written = bool(self._writing) and source.identity().origin in self._writing
        return describe(dataset, name, source, being_written)


def _key_names(group: h5py.Group) -> list[str]:
    """Lists the datasets below a group. A matrix or a categorical counts as one."""
    names: list[str] = []

    def add(name: bytes, info: Any) -> bool | None:
        if info.type == h5py.h5o.TYPE_DATASET and _is_listed(_as_text(name)):
            names.append(_as_text(name))
        return len(names) >= _MAX_KEYS_SEARCHED or None

    h5py.h5o.visit(group.id, add, info=True)  # Opens nothing, so odd types do no harm.
    return composites.as_keys(names, lambda name: group[name.encode(errors="surrogateescape")])


def _as_text(name: str | bytes) -> str:
    return name.decode(errors="surrogateescape") if isinstance(name, bytes) else name


def _is_listed(name: str) -> bool:
    return not name.startswith(("#refs#", "#subsystem#"))  # MATLAB's own bookkeeping.
