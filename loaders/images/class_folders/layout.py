"""Check that subfolders are classes, number them, and tell of the files that are left out."""

import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from crossfeed.errors import DataError, DataWarning, callers_level, listing
from crossfeed.loaders.files.names import is_hidden, unescaped
from crossfeed.loaders.images.class_folders.walk import Contents, composed, is_image
from crossfeed.loaders.images.duplicates import Labelled
from crossfeed.loaders.images.pixels import SUFFIXES

TRAIN, HELD_OUT = ("train", "training"), ("test", "testing", "val", "valid", "validation")

_WORD = re.compile(r"([a-z]+?)(?:set|data|images)?(?![a-z])")
_SYSTEM_FILES = ("thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r")

Images = Mapping[str, Sequence[str]]
"""The paths of each class's images."""


def labelled(folder: str, images: Images, loose: Sequence[str]) -> Labelled:
    """Lists the images class by class, and warns of the `loose` ones, which have none."""
    found = [(path, name) for name in sorted(images) for path in images[name]]
    if not found:
        raise DataError(
            f"{folder!r} has no images in subfolders. Put each class in a folder of its own, "
            f"as files ending in {', '.join(SUFFIXES)}."
        )
    if names := [os.path.basename(path) for path in loose if is_image(path)]:
        _warn(f"Images directly in {folder!r} have no class, and are left out: {_quoted(names)}.")
    return found


def warn_of_empty_classes(folder: str, images: Images) -> None:
    if empty := [name for name in sorted(images) if not images[name]]:
        names = _quoted(empty)
        _warn(f"In {folder!r}, these classes have no images: {names}. They keep their numbers.")


def warn_of_strays(contents: Contents) -> None:
    """Names the files of classes that are no images by their suffix, as they may be by content."""
    others = (path for paths in contents.classes.values() for path in paths if not is_image(path))
    strays = [path for path in others if os.path.basename(path).lower() not in _SYSTEM_FILES]
    if strays:
        # One of each suffix comes first, or a few images would hide among many captions.
        firsts = {os.path.splitext(path)[1]: path for path in reversed(strays)}
        patterns = [f"*{suffix}" for suffix in sorted(firsts) if suffix][:3] or ["*/name"]
        shown = _quoted([*dict.fromkeys([*sorted(firsts.values()), *strays])])
        _warn(
            f"Left out files that have no image's suffix: {shown}. Rename or unpack those that "
            f"hold images, and name the others with ignore=, as in ignore={patterns}."
        )


def class_names(folder: str, images: Images, given: Sequence[str] | None) -> tuple[str, ...]:
    """Returns the classes in the order of their numbers."""
    filled = [name for name in sorted(images) if images[name]]
    unknown = sorted(set(filled) - set(given or ()))
    if unknown and _are_splits(folder, {name: images[name] for name in filled}):
        raise DataError(
            f"{folder!r} holds {_quoted(filled)}, which look like splits and not like classes. "
            f"Open each split, as in {folder.rstrip('/') + '/' + filled[0]!r}, and give the others "
            "classes=train.classes. If they are classes, list them in classes=."
        )
    if given is not None:
        if unknown:
            raise DataError(
                f"{folder!r} has classes that classes= lacks: {_quoted(unknown)}. Rename them, add "
                f"them to classes=, or leave them out with ignore={unknown[:3]}."
            )
        return tuple(given)
    warn_of_empty_classes(folder, images)
    if len(images) == 1 == len(filled) and len(_inner_folders(folder, images[filled[0]])) > 1:
        _warn(
            f"{folder!r} has the one class {filled[0]!r}, whose subfolders may be the classes that "
            f"you mean. Open that folder, or else pass classes={filled}."
        )
    _compare_with_training(Path(folder), sorted(images))
    return tuple(sorted(images))


def _are_splits(folder: str, images: Images) -> bool:
    """Tells splits from classes, among which may be "train", "bullet_train" and "test_tube"."""
    exact = [name for name in images if name.lower() in TRAIN + HELD_OUT]
    training, held_out = ({n for n in images if _says(n, words)} for words in (TRAIN, HELD_OUT))
    return (
        len(exact) >= min(2, len(images))
        or bool(training and held_out and 2 * len(training | held_out) > len(images))
        or any(len(_inner_folders(folder, images[n])) > 1 for n in training.intersection(exact))
    )


def _says(name: str, words: Sequence[str]) -> bool:
    return any(word in words for word in _WORD.findall(name.lower()))


def _inner_folders(folder: str, paths: Sequence[str]) -> set[str]:
    """Returns the subfolders of a class, if all its images lie in such."""
    start = len(unescaped(folder).rstrip("/")) + 1
    places = [unescaped(path)[start:].split("/") for path in paths]
    return {place[1] for place in places} if all(len(place) > 2 for place in places) else set()


def _compare_with_training(folder: Path, names: list[str]) -> None:
    """Warns if a held-out split numbers its classes unlike the training split beside it."""
    if not (folder.is_absolute() and _says(folder.name, HELD_OUT)):
        return
    for sibling in _subfolders(folder.parent):
        if _says(sibling.name, TRAIN):
            theirs = sorted({composed(child.name) for child in _subfolders(sibling)})
            if theirs != names and set(theirs) & set(names):
                _warn(
                    f"{str(folder)!r} and {str(sibling)!r} differ in the classes "
                    f"{_quoted(sorted(set(theirs) ^ set(names)))}, so their labels need not mean "
                    "the same. Pass classes=train.classes."
                )


def _subfolders(folder: Path) -> Iterator[Path]:
    children = sorted(folder.iterdir()) if os.access(folder, os.R_OK | os.X_OK) else []
    return (child for child in children if not is_hidden(child.name) and os.path.isdir(child))


def _quoted(names: Sequence[str]) -> str:
    return listing([repr(name) for name in names])


def _warn(message: str) -> None:
    warnings.warn(message, DataWarning, stacklevel=callers_level())
