"""Find the dataset in which a file lists its training groups, as robomimic's mask/train does."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from crossfeed.cli.arrays.keys import Key, Member
from crossfeed.cli.data import split_of
from crossfeed.errors import DataError
from crossfeed.loaders.arrays import dtypes

_MAX_NAMES = 2**20


class Split(NamedTuple):
    key: str  # For `groups=`.
    samples: int
    lacking: int  # The listed groups that the files do not have. The loader refuses those.


def training_split(first: Key, keys: Iterable[Key]) -> Split | None:
    """Returns the list among `keys` that names groups of `first` in each of its files."""
    lists = [key for key in keys if split_of(key.name) == "train" and _may_list(key, first)]
    for key in sorted(lists, key=lambda key: len(key.name)):  # "train" before "20_percent_train".
        with contextlib.suppress(DataError):  # `verify` reports it.
            found = [_count(first, each) for each in key.members if each.file in first.files]
            samples, lacking = map(sum, zip(*found, strict=True))
            if samples:
                return Split(key.name, samples, lacking)
    return None


def _may_list(key: Key, first: Key) -> bool:
    if key.obstacle or "*" in key.name or "*" not in first.name:
        return False
    are_short = all(len(m.shape) == 1 and m.shape[0] <= _MAX_NAMES for m in key.members)
    return key.is_text and are_short and set(first.files) <= set(key.files)


def _count(first: Key, listed: Member) -> tuple[int, int]:
    """Counts the samples in the listed groups of one file, and the groups that it lacks."""
    texts = dtypes.as_bytes(listed.open().read((range(listed.shape[0]),)))
    wanted = {bytes(text).decode(errors="surrogateescape").strip("/") for text in texts}
    count, unknown = 0, set(wanted)
    for member, length in zip(first.members, first.lengths, strict=True):
        if member.file == listed.file:
            names = wanted.intersection(_group_names(first.name, member.name))
            count += length * bool(names)
            unknown -= names
    return count, len(unknown)


def _group_names(key: str, name: str) -> Iterator[str]:
    parts = name.split("/")
    for depth, pattern in enumerate(key.split("/")):
        if "*" in pattern:
            yield from (parts[depth], "/".join(parts[: depth + 1]))
