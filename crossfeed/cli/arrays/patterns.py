"""Fold the names of repeated groups and datasets into keys with wildcards."""

import collections
import re
from collections.abc import Collection, Iterable, Iterator, Sequence

_NUMBER = re.compile("[0-9]+")
# Fewer than this are more likely different things: `label0` and `label1`, or `train` and `test`.
MIN_ALIKE = 8

Parts = Sequence[str]


def matcher(key: str) -> re.Pattern[str]:
    """Returns a regular expression with a group for each of the key's wildcards."""
    return re.compile(re.escape(key).replace(r"\*", "([^/]*)").replace(r"\?", "([^/])"))


def numbered(name: str) -> str:
    """Returns a dataset's name with a wildcard for each number in its last part."""
    group, slash, last = name.rpartition("/")
    return group + slash + _NUMBER.sub("*", last)


def fold(names: Iterable[str], min_alike: int = MIN_ALIKE) -> dict[str, str]:
    """Maps each dataset's name to a key, which matches just the names that map to it.

    Numbered datasets fold if there are `min_alike` of them.
    """
    keys = {name: name for name in names}
    by_ending = collections.defaultdict(list)
    for name in keys:
        by_ending[name.rpartition("/")[2]].append(name)
    # A name that has a wildcard of its own would be read as a pattern wherever it is absent.
    plain = [name.split("/") for name in keys if "*" not in name and "?" not in name]
    for key, members in _families(plain, (), min_alike):
        ending = key.rpartition("/")[2]
        candidates: Collection[str] = keys if "*" in ending else by_ending[ending]
        if "*" in key and len([*filter(matcher(key).fullmatch, candidates)]) == len(members):
            keys.update(dict.fromkeys(members, key))
    return keys


def _families(
    paths: list[list[str]], start: Parts, min_alike: int
) -> Iterator[tuple[str, list[str]]]:
    """Yields each key below the group `start`, with the names in `paths` that it covers."""
    depth = len(start)
    below: dict[str, set[str]] = collections.defaultdict(set)
    for path in paths:
        below[path[depth]].update(path[depth + 1 : depth + 2])
    patterns = _patterns(below, min_alike)
    ended: dict[str, list[list[str]]] = collections.defaultdict(list)
    deeper: dict[str, list[list[str]]] = collections.defaultdict(list)
    for path in paths:
        (deeper if len(path) > depth + 1 else ended)[patterns[path[depth]]].append(path)
    for part, members in ended.items():
        yield "/".join([*start, part]), ["/".join(path) for path in members]
    for part, members in deeper.items():
        yield from _families(members, [*start, part], min_alike)


def _patterns(below: dict[str, set[str]], min_alike: int) -> dict[str, str]:
    """Maps each child of a group to its name or a pattern. `below` has their own children."""
    numbered = {child: (_NUMBER.sub("*", child), bool(inside)) for child, inside in below.items()}
    same_name = collections.Counter(numbered.values())
    same_content = collections.Counter(map(frozenset, below.values()))
    patterns = {}
    for child, inside in below.items():
        is_repeated = same_name[numbered[child]] >= (2 if inside else min_alike)
        patterns[child] = numbered[child][0] if is_repeated else child
    for content, count in same_content.items():
        if content and count >= MIN_ALIKE:
            alike = [child for child, inside in below.items() if inside == content]
            if len({patterns[child] for child in alike}) >= MIN_ALIKE:
                patterns.update(dict.fromkeys(alike, "*"))
    return patterns
