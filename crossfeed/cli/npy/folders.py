"""Tell whether .npy files are parts of one array, or different arrays that keys must name."""

import collections
import dataclasses
import posixpath
from collections.abc import Sequence

from crossfeed.cli.arrays import patterns
from crossfeed.cli.arrays.contents import Contents
from crossfeed.cli.arrays.keys import ROOT, Member
from crossfeed.cli.data import split_of, splits_among
from crossfeed.errors import DataError
from crossfeed.loaders.arrays.indexing.pairs import refuse_pairs, unlike_names
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.files.names import without_numbers
from crossfeed.loaders.npy.folders import stem_of


def with_files_as_keys(contents: Contents, files: Sequence[SourceFile]) -> Contents:
    """Lists the .npy files as the datasets of their folder, unless they are best joined."""
    plain = contents.keys[ROOT].members if ROOT in contents.keys else []
    sources = {file.name: file for file in files}
    stems = {each.file: stem_of(sources[each.file]) for each in plain}
    are_parts = len(plain) < 2 or _are_parts(plain, [sources[each.file] for each in plain])
    is_flat = len(set(map(posixpath.dirname, stems.values()))) == 1
    if are_parts and not (is_flat and unlike_names([*stems.values()])):  # Those need the key "*".
        return contents
    folder = posixpath.commonprefix([*stems.values()]).rpartition("/")[0] + "/"
    named = [
        each._replace(file=folder, name=stems[each.file].removeprefix(folder), part=each.file)
        for each in plain
    ]
    archived = [each for key in contents.keys.values() if key.name != ROOT for each in key.members]
    archives = [file for file in contents.files if file not in stems]
    # A file that does not open is now one dataset of the folder, which no call need skip.
    problems = [*contents.unopened, *contents.problems]
    whole = dataclasses.replace(
        contents, files=[folder, *archives], keys={}, unopened=[], problems=problems
    )
    names = [each.name for each in named]
    whole.add_keys([*named, *archived], dict.fromkeys(names, "*") if are_parts else _folded(names))
    return whole


def _are_parts(members: Sequence[Member], files: Sequence[SourceFile]) -> bool:
    names = [file.name for file in files]
    if len(set(map(without_numbers, names))) == 1:
        return True
    try:
        refuse_pairs(map(stem_of, files))
    except DataError:
        return False
    kinds = {(each.stored.dtype, len(each.stored.shape)) for each in members}
    are_many = len(set(map(posixpath.basename, names))) >= patterns.MIN_ALIKE
    return len(kinds) == 1 and are_many and len(splits_among(names)) < 2


def _folded(names: Sequence[str]) -> dict[str, str]:
    """Maps names to keys. Folders such as images/ and masks/ pair by the names of their files."""
    keys = patterns.fold(names, min_alike=2)
    inside = collections.defaultdict(set)
    for folder, _, last in (name.rpartition("/") for name in names):
        inside[folder].add(last)
    twins = collections.defaultdict(list)
    for folder, lasts in inside.items():
        twins[frozenset(lasts)].append(folder)
    for shared, folders in twins.items():
        # Numbered folders are episodes, and train/ and test/ are splits: their files differ.
        roles = {without_numbers(folder) for folder in folders if folder}
        if 1 < len(roles) == len(folders) <= len(shared) and len({*map(split_of, roles)}) == 1:
            keys |= {f"{folder}/{last}": f"{folder}/*" for folder in folders for last in shared}
    return keys
