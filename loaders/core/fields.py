"""Finds, reads and replaces the parts of a nested sample that `field` and `fields` name."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, cast

import optree

from crossfeed.errors import listing, printable

Field = str | int | tuple[str | int, ...]
"""A dict's key, a named tuple's name or a tuple's index; or a tuple of them, for a nested part."""
Fields = str | int | Sequence[Field]
Path = tuple[Any, ...]


def path_of(spec: Any, field: Field) -> Path:
    """Returns the keys and indices that lead to a field. Raises `ValueError` if there is none."""
    path = []
    for name in field if isinstance(field, tuple) else (field,):
        names = getattr(spec, "_fields", ())
        if isinstance(spec, Mapping) and isinstance(name, str | int) and name in spec:
            path.append(name)
        elif name in names:
            path.append(names.index(name))
        elif isinstance(spec, tuple) and type(name) is int and -len(spec) <= name < len(spec):
            path.append(name % len(spec))
        else:
            keys = spec if isinstance(spec, Mapping) else optree.tree_structure(spec).entries()
            known = listing([repr(key) for key in names or keys])
            there = f"The fields there are {known}." if known else "There is a single tensor there."
            there += " Name one at a time." * isinstance(name, list)
            raise ValueError(f"The elements have no field {field!r}. {there}")
        spec = spec[path[-1]]
    return tuple(path)


def chosen_paths(spec: Any, fields: Fields | None) -> list[Path]:
    """Returns the paths of `fields`: by default the whole element, or the first part of a tuple."""
    if fields is None:
        return [(0,) if isinstance(spec, tuple) else ()]
    listed: list[Any] = list(fields) if isinstance(fields, list | tuple) else [fields]
    paths = [path_of(spec, field) for field in listed]
    if not paths or len(set(paths)) < len(paths):
        raise ValueError(f"fields must name one or more fields, each once, got {fields!r}")
    return paths


def leaf_paths(spec: Any) -> list[Path]:
    """Lists the path of each leaf, also inside the kinds of mapping that optree does not know."""
    paths, leaves, _ = optree.tree_flatten_with_path(spec)
    below = (leaf_paths(dict(leaf)) if isinstance(leaf, Mapping) else [()] for leaf in leaves)
    return [path + rest for path, rests in zip(paths, below, strict=True) for rest in rests]


def leaves_under(spec: Any, path: Path) -> list[int]:
    """Lists the numbers of the leaves that belong to a field."""
    return [leaf for leaf, own in enumerate(leaf_paths(spec)) if own[: len(path)] == path]


def real_leaves(spec: Any, fields: Fields | None, name: str = "fields") -> list[int]:
    """Returns the number of each field's leaf. Each must be one array of real numbers."""
    paths = chosen_paths(spec, fields)
    for path in paths:
        dtype = getattr(part := get(spec, path), "dtype", None)
        if not optree.tree_is_leaf(part) or not (dtype.kind in "iuf" or dtype.name == "bfloat16"):  # type: ignore[union-attr]
            several = "" if optree.tree_is_leaf(part) else "has several fields, and "
            raise ValueError(
                f"Choose arrays of real numbers with {name}=. {label(path)} {several}is "
                f"{printable(part)}."
            )
    return sorted(map(leaf_paths(spec).index, paths))


def get(element: Any, path: Path) -> Any:
    return functools.reduce(operator.getitem, path, element)


def replaced(element: Any, path: Path, value: Any) -> Any:
    """Returns a copy of the element with `value` at `path`."""
    if not path:
        return value
    part = replaced(element[path[0]], path[1:], value)
    if type(element) is not dict and isinstance(element, Mapping):
        return type(element)({**element, path[0]: part})  # type: ignore[call-arg]
    level = optree.tree_flatten_one_level(cast(Any, element))
    parts = dict(zip(level.entries, level.children, strict=True)) | {path[0]: part}
    return level.unflatten_func(level.metadata, parts.values())


def label(path: Path) -> str:
    """Names a field at the start of a sentence."""
    return f"Field {path[0] if len(path) == 1 else path!r}" if path else "The element"
