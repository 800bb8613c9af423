"""Find the dataset in which a file lists its training groups, as robomimic's mask/train does."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from crossfeed.cli.arrays.keys import Key, Member
from crossfeed.cli.data import split_of
from crossfeed.errors import DataError
from crossfeed.loaders.arrays import dtypes
from crossfeed.loaders.files.names import natural_key

_MAX_NAMES, _MAX_NAMES_PRINTED = 2**20, 20


class Split(NamedTuple):
    key: str
    samples: int
    lacking: int  # The listed groups that the files do not have. The loader refuses those.
    groups: str | list[str] | None  # For `groups=`: the key, or else the others, if they are few.


def training_split(first: Key, keys: Iterable[Key]) -> Split | None:
    """Returns the list among `keys` that names groups of `first` in each of its files."""
    lists = [key for key in keys if split_of(key.name) == "train" and _may_list(key, first)]
    for key in sorted(lists, key=lambda key: len(key.name)):  # "train" before "20_percent_train".
        with contextlib.suppress(DataError):  # `verify` reports it.
            found = [_count(first, each) for each in key.members if each.file in first.files]
            counts, unknown, (present, *others) = zip(*found, strict=True)
            if samples := sum(counts):
                lacking, are_few = sum(unknown), not others and len(present) <= _MAX_NAMES_PRINTED
                groups = key.name if not lacking else present if are_few else None
                return Split(key.name, samples, lacking, groups)
    return None


def _may_list(key: Key, first: Key) -> bool:
    if key.obstacle or "*" in key.name or "*" not in first.name:
        return False
    are_short = all(len(m.shape) == 1 and m.shape[0] <= _MAX_NAMES for m in key.members)
    return key.is_text and are_short and set(first.files) <= set(key.files)


def _count(first: Key, listed: Member) -> tuple[int, int, list[str]]:
    """Counts a file's samples in the listed groups and those it lacks, and names the others."""
    texts = dtypes.as_bytes(listed.open().read((range(listed.shape[0]),)))
    wanted = {bytes(text).decode(errors="surrogateescape").strip("/") for text in texts}
    count, unknown = 0, set(wanted)
    for member, length in zip(first.members, first.lengths, strict=True):
        if member.file == listed.file:
            names = wanted.intersection(_group_names(first.name, member.name))
            count += length * bool(names)
            unknown -= names
    return count, len(unknown), sorted(wanted - unknown, key=natural_key)


def _group_names(key: str, name: str) -> Iterator[str]:
    parts = name.split("/")
    for depth, pattern in enumerate(key.split("/")):
        if "*" in pattern:
            yield from (parts[depth], "/".join(parts[: depth + 1]))
