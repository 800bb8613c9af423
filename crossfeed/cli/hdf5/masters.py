"""Count values once where a master file links to its parts, or is virtual over them."""

from collections.abc import Collection, Mapping, Sequence

from crossfeed.cli.arrays.keys import Member
from crossfeed.loaders.arrays.storage.layouts import Match
from crossfeed.loaders.hdf5 import masters
from crossfeed.loaders.hdf5.aliases import Extents, Located


def redundant_files(
    keys: Collection[Sequence[Member]],
    extents: Mapping[tuple[str, str], Extents],
    searches: Mapping[str, int],
) -> set[str]:
    """Returns the files that the loader would drop, given the members of each of its keys.

    `extents` tells where the values lie, by file and name.
    """
    stored = [_extents(each, extents) for members in keys for each in members]
    if not any(path for each in stored for path, _ in each):
        return set()
    order = {name: place for place, name in enumerate(searches)}
    files = {each.file for members in keys for each in members if each.file in order}
    found: dict[str, list[list[Located]]] = {
        file: [[] for _ in keys] for file in sorted(files, key=order.__getitem__)
    }
    for lookup, members in enumerate(keys):
        for each in (each for each in members if each.file in found):
            located = Located(Match((), each.stored), None, False, _extents(each, extents))
            found[each.file][lookup].append(located)
    return masters.redundant(found, searches)


def _extents(member: Member, extents: Mapping[tuple[str, str], Extents]) -> Extents:
    """A sparse matrix lies where its values do."""
    name = f"{member.name}/data".lstrip("/") if member.stored.composite else member.name
    return extents[member.file, name]
