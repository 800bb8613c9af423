"""Find the images of a folder of classes, and their labels, without opening them."""

import fnmatch
import functools
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.files.finding.find import Finder, is_remote, local_path
from crossfeed.loaders.files.finding.kinds import ending_in
from crossfeed.loaders.files.finding.packed import is_packed
from crossfeed.loaders.files.local import LocalFile, OpenFiles
from crossfeed.loaders.files.options import Remote
from crossfeed.loaders.files.remote_calls import without_secrets
from crossfeed.loaders.images.class_folders import layout, walk
from crossfeed.loaders.images.class_folders.walk import Contents
from crossfeed.loaders.images.duplicates import each_image_once
from crossfeed.loaders.images.pixels import SUFFIXES


@dataclass(frozen=True, eq=False)
class FoundImages:
    """Lists a folder's images in the order of their samples. For a local folder, it pickles."""

    folder: str
    paths: tuple[str, ...]
    labels: NDArray[np.int64]
    classes: tuple[str, ...]
    remote_files: Mapping[str, SourceFile]
    """The file behind each path that is a URL."""

    def file(self, path: str, open_files: OpenFiles) -> SourceFile:
        return self.remote_files.get(path) or LocalFile(path, open_files)


def find_images(
    path: str,
    open_files: OpenFiles,
    classes: Sequence[str] | None = None,
    ignore: Sequence[str] = (),
    remote: Remote | None = None,
) -> FoundImages:
    """Lists and checks a folder or URL. The arguments are those of `open_image_folder`."""
    finder, listed = Finder(ending_in(SUFFIXES), open_files, remote), dict[str, SourceFile]()
    if is_remote(path):
        listing = finder.list_all(path)
        if not listing.folder:
            raise NotADirectoryError(_no_folder(without_secrets(path)))
        folder, contents = listing.folder, walk.remote_contents(listing)
        listed, place = {file.name: file for file in listing.inside}, listing.places.__getitem__
    else:
        folder = local_path(path)
        if not os.path.isdir(folder):
            fault = NotADirectoryError if os.path.exists(folder) else FileNotFoundError
            raise fault(_no_folder(folder))
        contents = walk.local_contents(Path(folder))
        place = functools.partial(_below, os.path.join(folder, ""))
    if ignore:
        contents = _without(ignore, contents, place)

    images = contents.images()
    labelled = layout.labelled(folder, images, contents.loose)
    names = layout.class_names(folder, images, classes)
    layout.warn_of_strays(contents)
    if listed:
        fetched = finder.fetched_alike([listed[name] for name, _ in labelled])
        listed |= {file.name: file for file in fetched}
    archives = [name for name in contents.loose if is_packed(name) and not listed]
    kept = each_image_once({folder: labelled}, archives, listed)[folder]
    numbers = {name: number for number, name in enumerate(names)}
    labels = np.array([numbers[name] for _, name in kept], np.int64)
    return FoundImages(folder, tuple(name for name, _ in kept), labels, names, listed)


def _no_folder(path: str) -> str:
    return f"{path!r} is no folder. Give one folder, unpacked, that has a subfolder for each class."


def _below(folder: str, path: str) -> str:
    return path.removeprefix(folder)


def _without(patterns: Sequence[str], contents: Contents, place: Callable[[str], str]) -> Contents:
    """Leaves out what a pattern names, at any depth, with all that lies inside it."""
    # `translate` anchors each pattern at the end, so the second form is for what lies inside.
    forms = (walk.composed(each).strip("/") + tail for each in patterns for tail in ("", "/*"))
    matches = re.compile(f"(?:\\A|/)(?:{'|'.join(map(fnmatch.translate, forms))})").search

    def kept(paths: Iterable[str]) -> list[str]:
        return [path for path in paths if not matches(walk.composed(place(path)))]

    classes = {name: kept(paths) for name, paths in contents.classes.items() if not matches(name)}
    return Contents(classes, kept(contents.loose))
