"""Tell what a field's codes and columns are called in its files."""

from typing import TYPE_CHECKING, Any

import optree

from crossfeed.loaders.core import fields
from crossfeed.loaders.core.reader import Leaf

if TYPE_CHECKING:
    from crossfeed.loaders.core.source import Source

_UNKNOWN = "Its files list none, or it comes from a map or from conventions=False."


def categories(source: "Source", field: fields.Field | None) -> dict[int, Any]:
    label, leaf = _leaf(source, field)
    found = [terms.categories() for terms in leaf.terms]
    if not found or None in found:
        raise ValueError(f"{label} has no known categories. {_UNKNOWN}")
    names = {code: name for each in found for code, name in (each or {}).items()}
    return {code: names[code] for code in sorted(names)}


def column_names(source: "Source", field: fields.Field | None) -> list[Any]:
    label, leaf = _leaf(source, field)
    first, *others = [terms.column_names() for terms in leaf.terms] or [None]
    if first is None:
        raise ValueError(f"{label} has no known names of columns. {_UNKNOWN}")
    if any(other != first for other in others) or len(first) not in (leaf.shape or (1,)):
        raise ValueError(f"{label} has other columns in some samples than in others.")
    return first


def _leaf(source: "Source", field: fields.Field | None) -> tuple[str, Leaf]:
    spec = source.spec
    path = fields.chosen_paths(spec, None)[0] if field is None else fields.path_of(spec, field)
    numbers = fields.leaves_under(spec, path)
    if len(numbers) != 1:
        raise ValueError(f"{fields.label(path)} has {len(numbers)} arrays. Name one with field=.")
    leaves = optree.tree_leaves(source._of_arrays().reader.structure)
    return fields.label(path), leaves[numbers[0]]
