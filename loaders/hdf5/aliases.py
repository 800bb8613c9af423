"""Tell where the values of a match are stored, and drop matches that links repeat in one file."""

import collections
import os
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import h5py

from crossfeed.loaders.arrays.storage.layouts import Match
from crossfeed.loaders.hdf5 import linked

Address = tuple[str, Any]
"""The real path of a file, or "" for the one being indexed, and an object's number in it."""
Extents = dict[Address, Hashable]
"""The stored datasets that a dataset draws on, each with the part that it uses: None for all."""
Group = tuple[str, ...]


class Located(NamedTuple):
    """A match, with what identifies it whatever links lead there."""

    match: Match
    anchor: Address | None
    """The object that the key's last wildcard matched."""
    is_linked: bool
    """Whether a soft or external link lies on the way."""
    extents: Extents


def address(item: Any, home: h5py.File) -> Address:
    path = "" if item.id.fileno == home.id.fileno else os.path.realpath(item.file.filename)
    return path, h5py.h5g.get_objinfo(item.id).objno


def extents_of(dataset: h5py.Dataset, home: h5py.File) -> Extents:
    """Follows a virtual dataset to its sources, which `layout.describe` must have checked."""
    if not dataset.is_virtual:
        return {address(dataset, home): None}
    by_source = collections.defaultdict(list)
    for mapping in linked.mappings(dataset):
        by_source[mapping.file_name, mapping.dataset_name].append(mapping)
    found: Extents = {}
    for mappings in by_source.values():
        with linked.holding(dataset, mappings[:1], repr(dataset.name)) as (inner,):
            sizes = {mapping.needs: mapping.size or inner.size for mapping in mappings}
            part = None if sum(sizes.values()) >= inner.size else tuple(sizes)
            found |= {stored: part or own for stored, own in extents_of(inner, home).items()}
    return found


def rows(found: Sequence[Sequence[Located]]) -> dict[Group, list[Located | None]]:
    """Pairs the matches of all lookups by group, as the table of samples will."""
    by_group = [{each.match.group: each for each in matches} for matches in found]
    groups = dict.fromkeys(group for matches in by_group for group in matches)
    above = {group[:n] for group in groups for n in range(len(group))}
    return {
        group: [
            next((own[group[:n]] for n in range(len(group), -1, -1) if group[:n] in own), None)
            for own in by_group
        ]
        for group in groups
        if group not in above
    }


def without_aliases(found: list[list[Located]]) -> list[list[Located]]:
    """Drops each group in which every wildcard matched just what it matched in another group."""
    table = rows(found)
    by_links = sorted(table, key=lambda group: any(e and e.is_linked for e in table[group]))
    firsts: dict[Hashable, Group] = {}
    for group in by_links:
        firsts.setdefault(tuple(each and each.anchor for each in table[group]), group)
    kept = {group[:n] for group in firsts.values() for n in range(len(group) + 1)}
    return [[each for each in matches if each.match.group in kept] for matches in found]


def may_repeat(found: Sequence[Sequence[Located]]) -> bool:
    """Tells whether a file draws on other datasets, or has groups that share all of theirs."""
    datasets = [each.match for matches in found for each in matches if each.extents]
    if any(match.elsewhere or match.found.access == "linked" for match in datasets):
        return True
    table = rows(found).values()
    distinct = {tuple(stored for each in row if each for stored in each.extents) for row in table}
    return len(distinct) < len(table)
