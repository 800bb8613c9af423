"""Work out which keys hold the samples, along which axis, and how sure that is."""

import collections
import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import Any

from crossfeed.cli.arrays import patterns
from crossfeed.cli.arrays.contents import Contents
from crossfeed.cli.arrays.keys import ROOT, Key
from crossfeed.cli.data import split_of
from crossfeed.errors import listing

_SPARSE_PARTS = ("indptr", "jc")
_POSITIONAL = re.compile("arr_[0-9]+")  # What `np.savez` calls arrays that were given no name.


def along_samples(keys: Sequence[Key]) -> list[Key]:
    """Gives each key the axis that its convention, or else the other keys, point to."""
    keys = [_along(key, key.sample_axis or 0) for key in keys]
    matlab = [key for key in keys if key.convention == "MATLAB"]
    if not matlab:
        return keys
    # MATLAB's users keep samples in rows, or stack them along the last axis.
    first = min(matlab, key=likelihood)
    best = max((_along(first, 0), _along(first, -1)), key=lambda end: _support(end, matlab))
    return [_paired(key, best) or key if key.convention == "MATLAB" else key for key in keys]


def _along(key: Key, axis: int) -> Key:
    return key if axis == key.axis else dataclasses.replace(key, axis=axis)


def _paired(key: Key, first: Key) -> Key | None:
    """Returns the key along whichever end has the samples of `first`, if one has."""
    ends = (_along(key, axis) for axis in ((-1, 0) if first.axis else (0, -1)))
    return next((end for end in ends if end.lengths == first.lengths), None)


def _support(end: Key, keys: Sequence[Key]) -> tuple[bool, int, int]:
    """Rates an end of a key as its axis of samples. Between equals, a matrix's longer one wins."""
    pairs = sum(_paired(key, end) is not None for key in keys)
    is_matrix = end.sample_shape is not None and len(end.sample_shape) == 1
    return max(end.lengths) > 1, pairs, sum(end.lengths) * is_matrix


def with_buckets_joined(keys: Sequence[Key], contents: Contents) -> list[Key]:
    """Joins numbered datasets of one type and rank whose lengths differ, and so cannot pair."""
    families = collections.defaultdict(list)
    for key in keys:
        is_part = "*" not in key.name and not _POSITIONAL.fullmatch(key.name) and not key.is_sparse
        if key.is_framed and is_part and key.sample_axis is not None:
            families[patterns.numbered(key.name)].append(key)
    buckets = {
        pattern: family
        for pattern, family in families.items()
        if len({(len(key.sample_shape or ()), *_kind(key)[1:]) for key in family}) == 1
        and len({key.lengths for key in family}) > 1
        and _matches_only(pattern, family, contents)
    }
    # Keys pair by the text that their wildcards match, so all or none take a whole group.
    groups = {f"{pattern.rpartition('/')[0]}/*": family for pattern, family in buckets.items()}
    if len(groups) == len(buckets) and all(
        _matches_only(*each, contents) for each in groups.items()
    ):
        buckets = groups
    taken = {key.name for family in buckets.values() for key in family}
    joined = [_along(contents.find([name])[0], some[0].axis or 0) for name, some in buckets.items()]
    return [*joined, *(key for key in keys if key.name not in taken)]


def _kind(key: Key) -> tuple[Any, ...]:
    return key.sample_shape, key.dtype, key.axis, split_of(key.name)


def _matches_only(pattern: str, family: Sequence[Key], contents: Contents) -> bool:
    regex = patterns.matcher(pattern)
    names = (member.name for key in contents.keys.values() for member in key.members)
    return set(filter(regex.fullmatch, names)) == {key.name for key in family}


def likelihood(key: Key) -> tuple[Any, ...]:
    """Sorts the key that is likeliest to be trained on first."""
    is_held_out = split_of(key.name) not in ("", "train")
    is_coordinate = key.name.rpartition("/")[2] == key.axis_name
    is_aside = key.sample_axis is None or key.name.startswith("metadata/")
    is_unlikely = is_aside, not key.is_framed, not key.is_main_matrix, is_coordinate, is_held_out
    return *is_unlikely, not key.images, -key.size


def with_companions(first: Key, candidates: Sequence[Key]) -> list[Key]:
    """Returns a key, and those that have a value for each of its samples."""

    def outline(key: Key) -> tuple[Any, ...]:
        regex = patterns.matcher(key.name)
        groups = [match and match.groups() for match in map(regex.fullmatch, key.dataset_names)]
        return key.files, key.is_framed, split_of(key.name), key.sample_axis is None, groups

    wanted = outline(first)
    others = [
        key
        for key in candidates
        if key.name != first.name and key.lengths == first.lengths and outline(key) == wanted
        if not key.is_sparse  # Another layer, or a graph of cells, would multiply a sample's size.
    ]
    # As many latitudes as times, or genes as cells, is chance.
    return [first, *(key for key in others if len({key.axis_name, first.axis_name} - {""}) < 2)]


def doubts(chosen: Sequence[Key], others: Sequence[Key], contents: Contents) -> Iterator[str]:
    """Yields each reason why the samples may lie elsewhere. `others` are loadable, and left out."""
    first = chosen[0]
    if first.sample_axis is None:
        yield f"No dataset has a value for each sample, and {first.name!r} is only the largest."
    parents = (name.rpartition("/") for name in contents.keys)
    marked = (parent for parent, _, last in parents if last in _SPARSE_PARTS)
    if sparse := [repr(name) for name in marked if (name or ROOT) not in contents.keys]:
        yield f"Sparse matrices that cannot be loaded by row are left out: {listing(sparse)}."
    others = [key for key in others if key.sample_axis is not None and not key.is_sparse]
    alike = [key for key in others if _kind(key) == _kind(first) and first.sample_shape]
    alike += [
        key
        for key in chosen[1:]
        if _kind(key) == _kind(first) and _stem(key.name) == _stem(first.name)
    ]
    if alike:
        names = listing([repr(key.name) for key in alike])
        yield f"There may be more samples like those of {first.name!r} in {names}."


def axis_doubts(chosen: Sequence[Key], others: Sequence[Key]) -> Iterator[str]:
    """Yields a reason why another axis may hold the samples, if there is one."""
    first = chosen[0]
    shape, convention = first.members[0].shape, first.members[0].stored.convention
    if not first.is_framed or first.axis is None:
        return
    rest = [axis for axis in range(len(shape)) if axis != first.axis % len(shape)]
    if first.convention == "MATLAB":
        opposite = _along(first, -1 - first.axis)
        own, other = (_support(end, [*chosen, *others])[:2] for end in (first, opposite))
        likely = [-1 - first.axis] if rest and own <= other else []
    elif first.axis_name and convention:
        is_time = [axis.is_time or axis.name == "time" for axis in convention.axes]
        likely = [axis for axis in rest if is_time[axis]]
    else:
        lengths = {key.lengths[0] for key in others if key.is_framed and len(chosen) == 1} - {1}
        likely = [axis for axis in rest if shape[axis] in lengths - {first.lengths[0]}]
    if likely:
        count = f"{shape[likely[0]]:,}"
        yield f"{first.name!r} may instead hold {count} samples. If so, pass --axis={likely[0]}."


def _stem(name: str) -> str:
    return re.sub("[0-9]+", "", name)
