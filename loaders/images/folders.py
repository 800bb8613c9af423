"""Open splits that have one subfolder for each class, or Tiny ImageNet's variant of that."""

import codecs
import os
import unicodedata
import warnings
from collections.abc import Iterator
from pathlib import Path

from crossfeed.errors import DataError, DataWarning, listing
from crossfeed.loaders.core.ordering.order import SampleIds
from crossfeed.loaders.files.finding.packed import is_packed
from crossfeed.loaders.files.local import LocalFile, OpenFiles
from crossfeed.loaders.files.names import is_hidden, is_wanted
from crossfeed.loaders.images.collection import Collection, Encoded, Split
from crossfeed.loaders.images.duplicates import Labelled, each_image_once
from crossfeed.loaders.images.pixels import SUFFIXES
from crossfeed.loaders.images.store import digest
from crossfeed.loaders.limits import Limits

_TRAIN, _HELD_OUT = ("train", "training"), ("test", "testing", "val", "valid", "validation")
_ANNOTATIONS = "val_annotations.txt"


def has_train_folder(root: Path) -> bool:
    return bool(_named(root, _TRAIN))


def open_folder(root: Path, limits: Limits, upright: bool) -> Collection:
    candidates = _named(root, _TRAIN)
    if len(candidates) != 1:
        raise DataError(
            f"{str(root)!r} must hold one train/ folder with a subfolder per class, but holds "
            f"{listing([repr(name) for name in sorted(os.listdir(root))]) or 'nothing'}."
        )
    classes = _classes(candidates[0])
    names = tuple(sorted(classes))
    found = {"train": _flattened(candidates[0], classes)}
    if empty := [repr(name) for name in names if not classes[name]]:
        message = f"In {str(candidates[0])!r}, these classes have no images: {listing(empty)}."
        warnings.warn(f"{message} They keep their numbers.", DataWarning, stacklevel=4)
    if held_out := _held_out(root, set(names)):
        found["test"] = held_out
    used = {Path(images[0][0]).relative_to(root).parts[0] for images in found.values()}
    archives = [path for name in sorted(used) for path in _archives_under(root / name)]
    found = each_image_once(found, archives)
    splits = {name: _split(root, images, names, limits) for name, images in found.items()}
    return Collection(splits, names, upright=upright)


def _named(root: Path, names: tuple[str, ...]) -> list[Path]:
    children = [child for child in root.iterdir() if child.name.lower() in names]
    children = [child for child in children if _is_folder(child)]
    return sorted(children, key=lambda child: (names.index(child.name.lower()), child.name))


def _is_folder(entry: Path | os.DirEntry[str]) -> bool:
    """Tell whether this is a folder. Refuse a broken link, which may have been a whole class."""
    if entry.is_symlink() and not os.path.exists(entry):
        raise DataError(f"{os.fspath(entry)!r} is a broken link. Restore its target, or remove it.")
    return entry.is_dir()


def _held_out(root: Path, known: set[str]) -> Labelled:
    """List the first held-out split that has labels, which published test folders often lack."""
    candidates = _named(root, _HELD_OUT)
    for folder in candidates:
        classes = _classes(folder)
        filled = {name for name, paths in classes.items() if paths}
        if not filled & known and (folder / _ANNOTATIONS).is_file():
            images = _annotated(folder)
        elif filled & known or len(filled) > 1:
            images = _flattened(folder, classes)
        else:
            continue
        if unknown := sorted({name for _, name in images} - known):
            raise DataError(
                f"{str(folder)!r} has classes that the training split lacks: "
                f"{listing([repr(name) for name in unknown])}. Rename or remove them."
            )
        if images:
            return images
    if candidates:
        shown = listing([repr(str(folder)) for folder in candidates])
        message = f"There is no test split: no subfolder of {shown} has images of a training class."
        warnings.warn(message, DataWarning, stacklevel=5)
    return []


def _classes(folder: Path) -> dict[str, list[str]]:
    classes: dict[str, list[str]] = {}
    for child in sorted(folder.iterdir()):
        if not is_hidden(child.name) and _is_folder(child):
            classes.setdefault(_composed(child.name), []).extend(_images_under(str(child), ()))
    return classes


def _flattened(folder: Path, classes: dict[str, list[str]]) -> Labelled:
    images = [(path, name) for name in sorted(classes) for path in classes[name]]
    if not images:
        raise DataError(
            f"{str(folder)!r} has no images in subfolders. Put each class in a folder of its own, "
            f"as files ending in {', '.join(SUFFIXES)}."
        )
    loose = [c.name for c in folder.iterdir() if is_wanted(c.name, SUFFIXES) and not c.is_dir()]
    if loose:
        shown = listing([repr(name) for name in sorted(loose)])
        message = f"Images directly in {str(folder)!r} have no class, and are left out: {shown}."
        warnings.warn(message, DataWarning, stacklevel=2)
    return images


def _images_under(folder: str, parents: tuple[str, ...]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in parents:  # A link back to a folder above.
        return
    with os.scandir(folder) as scan:
        entries = sorted(scan, key=lambda entry: entry.name)
    for entry in entries:
        if is_hidden(entry.name):
            continue
        if _is_folder(entry):
            yield from _images_under(entry.path, (*parents, real))
        elif is_wanted(entry.name, SUFFIXES):
            if not entry.is_file():
                raise DataError(f"{entry.path!r} is no regular file. Remove it.")
            yield entry.path


def _archives_under(folder: Path) -> Iterator[str]:
    for top, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not is_hidden(name)]
        yield from (os.path.join(top, n) for n in names if is_packed(n) and not is_hidden(n))


def _annotated(folder: Path) -> Labelled:
    table = folder / _ANNOTATIONS
    data = table.read_bytes()
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    labels: dict[str, str] = {}
    for number, line in enumerate(
        data.decode("utf-16" if wide else "utf-8-sig", "replace").splitlines()
    ):
        cells = [
            _composed(cell.strip().strip('"'))
            for cell in line.split("\t" if "\t" in line else None)
        ]
        if any(cells) and (len(cells) < 2 or labels.setdefault(cells[0], cells[1]) != cells[1]):
            raise DataError(
                f"Line {number + 1} of {str(table)!r} must give an image's name, a tab and its one "
                f"class, but is {line[:200]!r}."
            )
    images = [(path, _composed(os.path.basename(path))) for path in _images_under(str(folder), ())]
    present = {name for _, name in images}
    for names, fault in (
        (present - set(labels), "gives no class for"),
        (set(labels) - present, "lists images that are missing:"),
    ):
        if names:
            shown = listing([repr(name) for name in sorted(names)])
            raise DataError(f"{str(table)!r} {fault} {shown}. Mend it, or unpack the data again.")
    return [(path, labels[name]) for path, name in images]


def _composed(name: str) -> str:
    """Spell each accented letter as one character, since macOS spells it as two."""
    return unicodedata.normalize("NFC", name)


def _split(root: Path, images: Labelled, names: tuple[str, ...], limits: Limits) -> Split:
    numbers = {name: number for number, name in enumerate(names)}
    labels = [numbers[name] for _, name in images]
    open_files = OpenFiles(limits.open_files)

    def read(ids: SampleIds) -> list[Encoded]:
        paths = [(images[each][0], labels[each]) for each in ids.tolist()]
        return [Encoded(_content(path, limits), label, repr(path)) for path, label in paths]

    start = len(str(root))
    selection = digest([path[start:] for path, _ in images], labels)
    return Split(len(images), [LocalFile(path, open_files) for path, _ in images], read, selection)


def _content(path: str, limits: Limits) -> bytes:
    try:
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size > limits.item_bytes:
                raise DataError(f"{path!r} is larger than item_bytes={limits.item_bytes} allows.")
            return file.read()
    except OSError as error:
        raise DataError(
            f"{path!r} cannot be read: {error.strerror}. Restore it or its permissions."
        ) from error
