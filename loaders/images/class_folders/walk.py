"""List the files of each class folder, on disk or behind a URL."""

import os
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from crossfeed.errors import DataError
from crossfeed.loaders.files.finding.walk import Listing
from crossfeed.loaders.files.names import is_hidden, is_wanted
from crossfeed.loaders.images.pixels import SUFFIXES


@dataclass
class Contents:
    """Holds the paths of all files in a folder of classes, but for the hidden ones."""

    classes: dict[str, list[str]] = field(default_factory=dict)
    """The files at any depth in each subfolder."""
    loose: list[str] = field(default_factory=list)
    """The files directly in the folder."""

    def images(self) -> dict[str, list[str]]:
        return {name: [*filter(is_image, paths)] for name, paths in self.classes.items()}


def is_image(path: str) -> bool:
    return is_wanted(os.path.basename(path), SUFFIXES)


def local_contents(folder: Path) -> Contents:
    contents = Contents()
    for child in sorted(folder.iterdir()):
        if is_hidden(child.name):
            continue
        if is_folder(child):
            contents.classes.setdefault(composed(child.name), []).extend(files_under(str(child)))
        else:
            contents.loose.append(str(child))
    return contents


def remote_contents(listing: Listing) -> Contents:
    """Sorts a remote folder's entries as `local_contents` sorts a copy of it on disk."""
    contents = Contents()
    for name, place in sorted(listing.places.items(), key=lambda item: item[1].split("/")):
        top, slash, _ = place.partition("/")
        paths = contents.classes.setdefault(composed(top), []) if slash else contents.loose
        if not place.endswith("/"):
            paths.append(name)
    return contents


def files_under(folder: str, parents: tuple[str, ...] = ()) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in parents:  # A link back to a folder above.
        return
    with os.scandir(folder) as scan:
        entries = sorted(scan, key=lambda entry: entry.name)
    for entry in entries:
        if is_hidden(entry.name):
            continue
        if is_folder(entry):
            yield from files_under(entry.path, (*parents, real))
        elif entry.is_file() or not is_image(entry.name):
            yield entry.path
        else:
            raise DataError(f"{entry.path!r} is no regular file. Remove it.")


def is_folder(entry: Path | os.DirEntry[str]) -> bool:
    """Tell whether this is a folder. Refuse a broken link, which may have been a whole class."""
    if entry.is_symlink() and not os.path.exists(entry):
        raise DataError(f"{os.fspath(entry)!r} is a broken link. Restore its target, or remove it.")
    return entry.is_dir()


def composed(name: str) -> str:
    """Spell each accented letter as one character, since macOS spells it as two."""
    return unicodedata.normalize("NFC", name)
