"""Find keys, key patterns and attributes in a tree of groups and arrays that has no links."""

import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from crossfeed.errors import DataError, DataWarning, callers_level, listing
from crossfeed.loaders.arrays.fields import is_number
from crossfeed.loaders.arrays.storage.layouts import DatasetLayout, FileRecord, Lookup, Match
from crossfeed.loaders.files.names import natural_key

_MAX_KEYS_SEARCHED = 200


class Tree(Protocol):
    """The groups and arrays of one file. A path joins names with "/", and the root's is ""."""

    def exists(self, path: str) -> bool: ...

    def children(self, path: str) -> Iterable[str]:
        """Lists the names in a group. An array has none."""

    def is_array(self, path: str) -> bool: ...

    def stands_for_array(self, path: str) -> bool:
        """Says whether a group has a `layout` too, as a sparse matrix or a categorical does."""

    def layout(self, path: str) -> DatasetLayout: ...

    def attributes(self, path: str) -> Any:
        """Returns a mapping from names to values."""


class FlatTree:
    """Most of a `Tree`, made from the paths of its arrays. A subclass adds `layout`."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.paths = dict.fromkeys(paths).keys()
        self._groups: dict[str, dict[str, None]] = {"": {}}
        for path in self.paths:
            while path:
                path, _, name = path.rpartition("/")
                self._groups.setdefault(path, {})[name] = None

    def exists(self, path: str) -> bool:
        return path in self.paths or path in self._groups

    def children(self, path: str) -> Iterable[str]:
        return self._groups.get(path, ())

    def is_array(self, path: str) -> bool:
        return path in self.paths

    def stands_for_array(self, path: str) -> bool:
        return False

    def attributes(self, path: str) -> Any:
        return {}


def find_all(tree: Tree, file_name: str, lookups: Sequence[Lookup]) -> FileRecord:
    """Runs the lookups on one file."""
    return [_matches(tree, file_name, lookup) for lookup in lookups]


def array_paths(tree: Tree, path: str = "", as_keys: bool = False) -> Iterator[str]:
    """Yields the path of every array at or below `path`, in natural order.

    With `as_keys`, a group that stands for an array takes the place of those within it.
    """
    if tree.is_array(path) or (as_keys and tree.stands_for_array(path)):
        yield path
        return
    for name in sorted(tree.children(path), key=natural_key):
        yield from array_paths(tree, _joined(path, name), as_keys)


def matching(part: str, names: Iterable[str], file_name: str) -> list[tuple[str, tuple[str, ...]]]:
    """Returns the names that one part of a pattern matches, each with its wildcards' text."""
    if "**" in part:
        raise DataError(
            f"{file_name!r} has no {part!r}, and '**' is not a pattern in a key. "
            "Write one '*' for each level of groups."
        )
    if "*" not in part and "?" not in part:
        return []
    regex = re.escape(part).replace(r"\*", "(.*)").replace(r"\?", "(.)")
    matches = (re.fullmatch(regex, name, re.DOTALL) for name in sorted(names, key=natural_key))
    return [(match[0], match.groups()) for match in matches if match]


def attribute_value(attributes: Any, name: str, where: str) -> NDArray[Any]:
    """Returns an attribute as numbers, or as an object array of bytes."""
    if name not in attributes:
        present = listing([repr(each) for each in attributes]) or "none"
        raise DataError(f"{where} has no attribute {name!r}. It has: {present}.")
    value = np.asarray(attributes[name])
    if is_number(value.dtype):
        return value.astype(value.dtype.name)
    texts = value.ravel().tolist()
    if not all(isinstance(text, str | bytes) for text in texts):
        raise DataError(f"Attribute {name!r} of {where} is neither numbers nor text.")
    encoded = [t.encode(errors="surrogateescape") if isinstance(t, str) else t for t in texts]
    return np.array(encoded, object).reshape(value.shape)


def missing_key(file_name: str, lookup: Lookup, datasets: Iterable[str]) -> DataError:
    """Returns the error for a key that leads nowhere. `datasets` are all that the file has."""
    what = "dataset" if lookup.kind == "dataset" else "group or dataset"
    return DataError(
        f"{file_name!r} has no {what} {lookup.paths[0]!r}. "
        f"Its datasets are: {_listed(datasets)}. Pass one of those as the key."
    )


def group_as_key(file_name: str, key: str, inside: Iterable[str]) -> DataError:
    """Returns the error for a key that names a group. `inside` are the paths within that."""
    keys = _listed(f"{key.rstrip('/')}/{name}".lstrip("/") for name in inside)
    return DataError(
        f"{key!r} in {file_name!r} is a group, not a dataset. Its datasets are: {keys}. Pass one "
        "of those as the key, or a dict of them."
    )


def warn_of_passed_over(records: Iterable[tuple[str, FileRecord]]) -> None:
    """Warns once if a pattern in any of these files leaves out matrices beside its datasets."""
    for file_name, record in records:
        if paths := [
            path for matches in record for each in matches[:1] for path in each.passed_over
        ]:
            warnings.warn(
                f"A pattern matches datasets in {file_name!r}, so it passes over "
                f"{listing(list(map(repr, paths)))}, which are sparse or categorical. Name each "
                "key in full.",
                DataWarning,
                stacklevel=callers_level(),
            )
            return


def _listed(paths: Iterable[str]) -> str:
    some = [path for path, _ in zip(paths, range(_MAX_KEYS_SEARCHED), strict=False)]
    return listing([repr(path) for path in sorted(some, key=natural_key)], most=30) or "none"


def _matches(tree: Tree, file_name: str, lookup: Lookup) -> list[Match]:
    key = lookup.paths[0]
    found = list(_expand(tree, file_name, "", (), [part for part in key.split("/") if part]))
    if found and lookup.kind == "attribute":
        return [
            Match(group, attribute_value(tree.attributes(path), lookup.attribute, where))
            for path, group in found
            for where in [f"{path or '/'!r} in {file_name!r}"]
        ]
    arrays = [(path, group) for path, group in found if tree.is_array(path)]
    whole = [(path, group) for path, group in found if tree.stands_for_array(path)]
    passed_over = tuple(path for path, _ in whole) if arrays else ()
    if chosen := arrays or whole:
        return [Match(group, tree.layout(path), passed_over=passed_over) for path, group in chosen]
    if found:
        first = found[0][0]
        inside = (path.removeprefix(first).lstrip("/") for path in array_paths(tree, first, True))
        raise group_as_key(file_name, key, inside)
    raise missing_key(file_name, lookup, array_paths(tree, as_keys=True))


def _expand(
    tree: Tree, file_name: str, path: str, group: tuple[str, ...], parts: list[str]
) -> Iterator[tuple[str, tuple[str, ...]]]:
    if not parts:
        yield path, group
    elif tree.exists(_joined(path, parts[0])):  # A name that exists is never read as a pattern.
        yield from _expand(tree, file_name, _joined(path, parts[0]), group, parts[1:])
    elif "*" in parts[0] or "?" in parts[0]:
        for name, texts in matching(parts[0], tree.children(path), file_name):
            yield from _expand(tree, file_name, _joined(path, name), group + texts, parts[1:])


def _joined(path: str, name: str) -> str:
    return f"{path}/{name}" if path else name
