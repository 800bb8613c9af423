"""Serve each dataset once where a master file links to its parts, or is virtual over them."""

import collections
import math
import os
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from crossfeed.errors import listing
from crossfeed.loaders.hdf5.aliases import Address, Extents, Group, Located, rows

_MAX_COMPARED = 8  # Thousands of files may share one dataset, and each pair costs time.

Contents = Mapping[str, Sequence[Sequence[Located]]]
"""For each file's name, what each lookup found there."""


class _Use(NamedTuple):
    row: int
    part: Hashable


def parts_of(contents: Contents) -> dict[str, set[Any]]:
    """Returns the real paths of the files that these draw on, with their datasets' numbers."""
    parts = collections.defaultdict(set)
    for each in (each for found in contents.values() for matches in found for each in matches):
        for path, number in each.extents:
            if path:
                parts[path].add(number)
    return dict(parts)


def redundant(contents: Contents, searches: Mapping[str, int]) -> set[str]:
    """Returns the files whose datasets all come with other files from the same search."""
    needs = {name: list(_needs(name, found)) for name, found in contents.items()}
    holders = collections.defaultdict(set)
    for name, needed in needs.items():
        for lookup, stored, part in needed:
            holders[searches.get(name), lookup, stored, part].add(name)
    dropped: set[str] = set()
    # Among equals the last goes first, so that the first one stays.
    for name in sorted(contents, key=lambda name: _worth(contents[name]), reverse=True)[::-1]:
        if name not in searches:
            continue
        dropped.add(name)
        for lookup, stored, part in needs[name]:
            candidates = (holders[searches[name], lookup, stored, each] for each in (None, part))
            if all(names <= dropped for names in candidates):
                dropped.remove(name)
                break
    return dropped


def repeats(contents: Contents, framed: Collection[int]) -> str | None:
    """Returns a message if the bulk of some samples is stored in the same place as that of others.

    Smaller datasets, such as a time axis or a calibration, are shared on purpose.
    """
    uses: dict[tuple[int, Address], list[_Use]] = collections.defaultdict(list)
    pairs: dict[str, None] = {}
    labels: list[str] = []
    for name, found in contents.items():
        seen: set[tuple[int, Group]] = set()  # Keys with fewer wildcards are shared, not linked.
        for group, row in rows(found).items():
            own = {n: e for n, e in enumerate(row) if e and (n, e.match.group) not in seen}
            seen.update((n, each.match.group) for n, each in own.items())
            datasets = {n: each for n, each in own.items() if each.extents}
            cut = {n: each for n, each in datasets.items() if n in framed} or datasets
            largest = max(map(_size, cut.values()), default=0)
            earlier = []
            for lookup, each in cut.items():
                if not largest or _size(each) < largest:
                    continue
                extents = _resolved(name, each.extents).items()
                earlier.append(
                    {
                        use.row
                        for stored, part in extents
                        for use in uses[lookup, stored][-_MAX_COMPARED:]
                        if None in (part, use.part) or part == use.part
                    }
                )
                for stored, part in extents:
                    uses[lookup, stored].append(_Use(len(labels), part))
            labels.append(f"{'/'.join(group)!r} in " * bool(group) + repr(name))
            if earlier and (same := set.intersection(*earlier)):
                pairs[f"{labels[-1]} repeats {labels[min(same)]}"] = None
    if not pairs:
        return None
    return (
        f"Links or virtual datasets make some samples come more than once: {listing([*pairs])}. "
        "Give either a master file or its parts, or narrow the key. To repeat samples on purpose, "
        "load each apart and join the datasets with `concatenate`."
    )


def _needs(
    name: str, found: Sequence[Sequence[Located]]
) -> Iterator[tuple[int, Address, Hashable]]:
    for lookup, matches in enumerate(found):
        for each in matches:
            yield from ((lookup, *extent) for extent in _resolved(name, each.extents).items())


def _resolved(name: str, extents: Extents) -> Extents:
    return {
        (path or os.path.realpath(name), number): part for (path, number), part in extents.items()
    }


def _worth(found: Sequence[Sequence[Located]]) -> int:
    """Ranks a file against others with the same values. The lowest is dropped first."""
    matches = [each for lookup in found for each in lookup]
    if not any(path for each in matches for path, _ in each.extents):
        return 1
    # A virtual dataset may give its parts another shape, but only they have their attributes.
    is_virtual = any(each.extents and each.match.found.access == "linked" for each in matches)
    return 2 if is_virtual and all(each.extents for each in matches) else 0


def _size(each: Located) -> int:
    return int(math.prod(each.match.found.shape) * each.match.found.dtype.itemsize)
