"""Serve each image of a class once, and tell of images that classes or splits share."""

import warnings
from collections.abc import Hashable, Mapping, Sequence

from crossfeed.errors import DataWarning, callers_level, listing
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.files.finding import aliases, copies, packed
from crossfeed.loaders.files.finding.kinds import ending_in
from crossfeed.loaders.files.local import LocalFile, OpenFiles
from crossfeed.loaders.images.pixels import SUFFIXES

Labelled = list[tuple[str, str]]
"""Each image's path and class."""


def each_image_once(
    splits: dict[str, Labelled],
    archives: Sequence[str],
    remote_files: Mapping[str, SourceFile] | None = None,
) -> dict[str, Labelled]:
    """Leaves out links and copies within a class, and gives one warning for all that is amiss."""
    open_files = OpenFiles()
    classes: dict[tuple[str, str], list[SourceFile]] = {}
    for split, images in splits.items():
        for path, label in images:
            file = remote_files[path] if remote_files else LocalFile(path, open_files)
            classes.setdefault((split, label), []).append(file)
    files = [file for members in classes.values() for file in members]
    ids = dict(zip((file.name for file in files), aliases.file_ids(files), strict=True))

    notes: list[str] = []
    links, leaked, relabelled = list[str](), list[str](), list[str]()
    kept: set[str] = set()
    firsts: dict[Hashable, tuple[str, str]] = {}
    for (split, _), members in classes.items():
        distinct = aliases.each_once(members, [ids[file.name] for file in members])
        links += sorted({repr(file.name) for file in set(members) - set(distinct)})
        for file in copies.without_copies(distinct, notes):
            kept.add(file.name)
            first_split, first = firsts.setdefault(ids[file.name], (split, file.name))
            if first != file.name:
                shared = relabelled if first_split == split else leaked
                shared.append(f"{file.name!r} is {first!r}")
    others = [LocalFile(path, open_files) for path in archives]
    lost = [*map(repr, packed.packed_data(others, files, ending_in(SUFFIXES), may_read=True))]
    for names, fault, remedy in (
        (links, "Left out links to other images of the same class", "Remove them"),
        (leaked, "Some test images are training images", "Remove them from one split"),
        (relabelled, "Some images are in several classes", "Copy them if that is meant"),
        (lost, "Passed over archives that may hold more images", "Unpack or move them"),
    ):
        if names:
            notes.append(f"{fault}: {listing(names)}. {remedy}.")
    if notes:
        warnings.warn(listing(notes, "\n"), DataWarning, stacklevel=callers_level())
    return {name: [each for each in images if each[0] in kept] for name, images in splits.items()}
