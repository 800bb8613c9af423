"""Keep only the groups that `groups=` names, in a list or in a dataset of each file."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from crossfeed.errors import DataError, listing
from crossfeed.loaders.arrays.cutting.segments import Group
from crossfeed.loaders.arrays.indexing.indexed_file import IndexedFile
from crossfeed.loaders.arrays.storage.cells import Resources
from crossfeed.loaders.arrays.storage.layouts import Lookup
from crossfeed.loaders.arrays.storage.whole import read_whole

_WILDCARD = re.compile(r"[*?]")


def checked_groups(groups: Any, lookups: Sequence[Lookup]) -> str | tuple[str, ...] | None:
    """Returns the path of a dataset of names, or the distinct names in sorted order."""
    if groups is None:
        return None
    if not any(_WILDCARD.search(lookup.paths[0]) for lookup in lookups):
        raise ValueError(
            "groups chooses among the matches of a wildcard, and the key has none. Write a '*' "
            "where the groups' names stand, as in 'data/*/actions'."
        )
    if isinstance(groups, str):
        if not groups or _WILDCARD.search(groups):
            raise ValueError(f"groups must be a list, or one dataset of names; got {groups!r}")
        return groups
    names: list[Any] = list(groups) if isinstance(groups, Iterable) else [None]
    if not all(isinstance(name, str | bytes) for name in names):
        raise TypeError(f"groups must be a list of names, or a dataset of them; got {groups!r}")
    if not names:
        raise ValueError("groups is empty, so there would be no samples.")
    return tuple(sorted(set(map(_as_name, names))))


class GroupChooser:
    """Is a `ChooseGroups`. `wanted` holds the names, or the lookup that finds them in each file."""

    def __init__(
        self, wanted: int | tuple[str, ...], lookups: Sequence[Lookup], resources: Resources
    ) -> None:
        self._wanted, self._resources = wanted, resources
        self._patterns = list(dict.fromkeys(lookup.paths[0] for lookup in lookups))

    def __call__(self, file: IndexedFile, groups: list[Group]) -> list[Group]:
        wanted = self._names_in(file)
        known = [[name for p in self._patterns for name in _names(p, group)] for group in groups]
        if lacking := wanted.difference(*known):
            present = listing([repr(names[0]) for names in known if names])
            raise DataError(
                f"{file.source.name!r} lacks the groups {listing(list(map(repr, sorted(lacking))))}"
                f", or they have none of the keys. It has {present}. Pass a list of names that it "
                "has as groups. If files differ in theirs, open each, and use Source.concatenate."
            )
        return [g for g, names in zip(groups, known, strict=True) if not wanted.isdisjoint(names)]

    def _names_in(self, file: IndexedFile) -> set[str]:
        if not isinstance(self._wanted, int):
            return set(self._wanted)
        layout = file.record[self._wanted][0].found
        names = read_whole(file, layout, self._resources).ravel().tolist()
        if not all(isinstance(name, str | bytes) for name in names):
            raise DataError(
                f"{layout.name!r} in {file.source.name!r} holds {layout.dtype}, and groups needs "
                "names. Pass another dataset, or a list of names."
            )
        return set(map(_as_name, names))


def _as_name(name: str | bytes) -> str:
    return (name.decode(errors="surrogateescape") if isinstance(name, bytes) else name).strip("/")


def _names(pattern: str, group: Group) -> Iterator[str]:
    """Yields what a group and those above it are called: "demo_0", "data/demo_0" and so on."""
    texts, path, matched = iter(group), list[str](), list[str]()
    for part in filter(None, pattern.split("/")):
        path.append(_WILDCARD.sub(lambda wildcard: next(texts, wildcard[0]), part))
        if path[-1] != part:
            matched.append(path[-1])
            yield from (path[-1], "/".join(path), "/".join(matched))
