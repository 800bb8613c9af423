"""Find keys, key patterns and attributes in one open file."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray

from crossfeed.errors import DamageError, DataError, listing, printable
from crossfeed.loaders.arrays.fields import is_number
from crossfeed.loaders.arrays.storage.layouts import DatasetLayout, FileRecord, Lookup, Match
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.files.local import LocalFile, OpenFiles
from crossfeed.loaders.files.names import natural_key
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


class _Finder:
    def __init__(self, file: h5py.File, source: SourceFile, writing: set[str]) -> None:
        self._file, self._source, self._writing = file, source, writing

    def matches(self, lookup: Lookup) -> list[Located]:
        for pattern in self._patterns(lookup):
            parts = [part for part in pattern.split("/") if part]
            found = [
                self._located(way, value)
                for way in self._expand(_Way(self._file), parts, lookup.by_convention)
                if (value := self._read(lookup, way.name, way.item)) is not None
            ]
            if found:
                return found
        if lookup.kind == "optional scalar":
            return []
        name, groups = implied_groups(self._file, lookup.paths)
        if len(groups) > 1:
            raise DataError(
                f"{self._source.name!r} has {len(groups)} {name}, so {lookup.paths[0]!r} is "
                f"ambiguous. Put '{name}/*/' or a name such as {groups[0] + '/'!r} before the key."
            )
        what = "dataset" if lookup.kind == "dataset" else "group or dataset"
        raise DataError(
            f"{self._source.name!r} has no {what} {lookup.paths[0]!r}. "
            f"Its datasets are: {self._dataset_names()}. Pass one of those as the key."
        )

    def _patterns(self, lookup: Lookup) -> Iterator[str]:
        yield from lookup.paths
        if len(groups := implied_groups(self._file, lookup.paths)[1]) == 1:
            yield from (f"{groups[0]}/{path}" for path in lookup.paths)

    def _located(self, way: _Way, value: Any) -> Located:
        match = Match(way.group, value, way.item.id.fileno != self._file.id.fileno)
        extents = extents_of(way.item, self._file) if isinstance(value, DatasetLayout) else {}
        return Located(match, way.anchor, way.is_linked, extents)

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
            return
        part = parts[0]
        if item.id.links.exists(part.encode(errors="surrogateescape")):
            children = [(part, group)]  # A name that exists is never read as a pattern.
        elif "**" in part:
            raise DataError(
                f"{self._source.name!r} has no {part!r}, and '**' is not a pattern in a key. "
                "Write one '*' for each level of groups."
            )
        elif "*" in part or "?" in part:
            regex = re.escape(part).replace(r"\*", "(.*)").replace(r"\?", "(.)")
            names = sorted(filter(_is_listed, map(_as_text, item)), key=natural_key)
            matches = (re.fullmatch(regex, child, re.DOTALL) for child in names)
            children = [(match[0], group + match.groups()) for match in matches if match]
        else:
            return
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

    def _read(self, lookup: Lookup, name: str, item: Any) -> DatasetLayout | NDArray[Any] | None:
        if lookup.kind == "attribute":
            return self._attribute(item, name, lookup.attribute)
        if not isinstance(item, h5py.Dataset):
            return None
        if lookup.kind == "optional scalar":
            return np.asarray(item[()]) if item.size == 1 and item.dtype.kind in "iuf" else None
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

    def _attribute(self, item: Any, name: str, attribute: str) -> NDArray[Any]:
        where = f"{name or '/'!r} in {self._source.name!r}"
        if attribute not in item.attrs:
            present = listing([repr(each) for each in item.attrs]) or "none"
            raise DataError(f"{where} has no attribute {attribute!r}. It has: {present}.")
        value = np.asarray(item.attrs[attribute])
        if is_number(value.dtype):
            return value.astype(value.dtype.name)
        texts = value.ravel().tolist()
        if not all(isinstance(text, str | bytes) for text in texts):
            raise DataError(f"Attribute {attribute!r} of {where} is neither numbers nor text.")
        encoded = [t.encode(errors="surrogateescape") if isinstance(t, str) else t for t in texts]
        return np.array(encoded, object).reshape(value.shape)

    def _dataset_names(self) -> str:
        names: list[str] = []

        def add(name: bytes, info: Any) -> bool | None:
            if info.type == h5py.h5o.TYPE_DATASET and _is_listed(_as_text(name)):
                names.append(_as_text(name))
            return len(names) >= _MAX_KEYS_SEARCHED or None

        h5py.h5o.visit(self._file.id, add, info=True)  # Opens nothing, so odd types do no harm.
        return listing([repr(name) for name in sorted(names, key=natural_key)], most=30) or "none"


def _as_text(name: str | bytes) -> str:
    return name.decode(errors="surrogateescape") if isinstance(name, bytes) else name


def _is_listed(name: str) -> bool:
    return not name.startswith(("#refs#", "#subsystem#"))  # MATLAB's own bookkeeping.
