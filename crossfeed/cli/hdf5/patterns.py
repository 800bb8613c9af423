"""Fold the names of repeated groups and datasets into keys with wildcards."""

import collections
import re
from collections.abc import Collection, Iterable, Iterator, Sequence

_NUMBER = re.compile("[0-9]+")
# Fewer than this are more likely different things: `label0` and `label1`, or `train` and `test`.
_MIN_ALIKE = 8

Parts = Sequence[str]


def matcher(key: str) -> re.Pattern[str]:
    return re.compile(re.escape(key).replace(r"\*", "[^/]*").replace(r"\?", "[^/]"))


def fold(names: Iterable[str]) -> dict[str, str]:
    """The key of each dataset. A key matches exactly the names that it is given to."""
    keys = {name: name for name in names}
    by_ending = collections.defaultdict(list)
    for name in keys:
        by_ending[name.rpartition("/")[2]].append(name)
    # A name that has a wildcard of its own would be read as a pattern wherever it is absent.
    plain = [name.split("/") for name in keys if "*" not in name and "?" not in name]
    for key, members in _families(plain, ()):
        ending = key.rpartition("/")[2]
        rivals: Collection[str] = keys if "*" in ending else by_ending[ending]
        if "*" in key and len([*filter(matcher(key).fullmatch, rivals)]) == len(members):
            keys.update(dict.fromkeys(members, key))
    return keys


def _families(paths: list[list[str]], start: Parts) -> Iterator[tuple[str, list[str]]]:
    """`paths` all match the parts `start`. Yields each key below it, with its names."""
    depth = len(start)
    below: dict[str, set[str]] = collections.defaultdict(set)
    for path in paths:
        below[path[depth]].update(path[depth + 1 : depth + 2])
    stand_ins = _stand_ins(below)
    ended: dict[str, list[list[str]]] = collections.defaultdict(list)
    deeper: dict[str, list[list[str]]] = collections.defaultdict(list)
    for path in paths:
        (deeper if len(path) > depth + 1 else ended)[stand_ins[path[depth]]].append(path)
    for part, members in ended.items():
        yield "/".join([*start, part]), ["/".join(path) for path in members]
    for part, members in deeper.items():
        yield from _families(members, [*start, part])


def _stand_ins(below: dict[str, set[str]]) -> dict[str, str]:
    """What stands for each child of a group, given its own children. A dataset has none."""
    numbered = {child: (_NUMBER.sub("*", child), bool(inside)) for child, inside in below.items()}
    same_name = collections.Counter(numbered.values())
    same_content = collections.Counter(map(frozenset, below.values()))
    stand_ins = {}
    for child, inside in below.items():
        is_repeated = same_name[numbered[child]] >= (2 if inside else _MIN_ALIKE)
        stand_ins[child] = numbered[child][0] if is_repeated else child
    for content, count in same_content.items():
        if content and count >= _MIN_ALIKE:
            alike = [child for child, inside in below.items() if inside == content]
            if len({stand_ins[child] for child in alike}) >= _MIN_ALIKE:
                stand_ins.update(dict.fromkeys(alike, "*"))
    return stand_ins
