"""Check that sets of files named like `train-00001-of-00003` are complete, and not doubled."""

import collections
import itertools
import os
import re
from collections.abc import Collection, Iterator, Sequence

from crossfeed.errors import listing

MAX_SHARDS = 99_999

_SHARD = re.compile(r"(.*[-_./])([0-9]{1,9})([-_]of[-_]([0-9]{1,9})(?:\.[^/]*)?)", re.DOTALL)


def missing_shards(
    names: Sequence[str], searched: Collection[str], whole: bool
) -> Iterator[tuple[str, list[str]]]:
    """Yields a message and the missing names for each set. Part of one may be chosen on purpose.

    Raises:
        FileNotFoundError: If sets must be `whole`, and a local search finds one that is not.
    """
    sets = collections.defaultdict(list)
    for shard in filter(None, map(_shard, names)):
        sets[shard[1], shard[3], int(shard[4])].append((shard[2], shard[0]))
    for (stem, ending, count), shards in sets.items():
        numbers = {int(digits) for digits, _ in shards}
        width = min(len(digits) for digits, _ in shards)
        first = int(count in numbers or os.path.exists(f"{stem}{count:0{width}d}{ending}"))
        others = (n for n in range(first, first + count) if n not in numbers)
        absent = (f"{stem}{number:0{width}d}{ending}" for number in others)
        missing = list(itertools.islice((n for n in absent if not os.path.exists(n)), MAX_SHARDS))
        if not missing:
            continue
        is_local = os.path.isabs(stem)  # Behind a URL, a shard may exist though it was not chosen.
        is_strict = whole and stem.endswith("-") and ending.startswith("-of-")
        state = "missing" if is_local else "missing or not chosen"
        message = (
            f"Shards of a set of {count} are {state}: {listing([*map(repr, missing)])}. "
            "Restore them, or list the files to read by name."
        )
        was_searched = any(name in searched for _, name in shards)
        if was_searched and is_local and is_strict:
            raise FileNotFoundError(message)
        if was_searched or (is_strict and len(numbers) > 1):
            yield message, missing


def conflicting_sets(names: Sequence[str], whole: bool) -> Iterator[str]:
    """Yields a message for files left from writing with another number of shards."""
    versions: dict[str, dict[int, str]] = collections.defaultdict(dict)
    for name in names:
        if shard := _shard(name):
            stem = shard[1][:-1] + name[shard.end(4) :]
            versions[stem].setdefault(int(shard[4]), name)
        elif whole:  # In other formats, the file without a number may be the master of the set.
            versions[name].setdefault(0, name)
    for counts in versions.values():
        if len(counts) > 1:
            yield (
                f"{listing([*map(repr, counts.values())], ' and ')} look like one dataset, written "
                "with different numbers of shards. All are read. Choose one set "
                + ("as name@N." if whole else "with a glob.")
            )


def _shard(name: str) -> re.Match[str] | None:
    return _SHARD.fullmatch(name) if "-of-" in name or "_of_" in name else None
