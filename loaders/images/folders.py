"""Open splits that have one subfolder for each class, or Tiny ImageNet's variant of that."""

import codecs
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

from crossfeed.errors import DataError, DataWarning, listing
from crossfeed.loaders.core.ordering.order import SampleIds
from crossfeed.loaders.files.finding.packed import is_packed
from crossfeed.loaders.files.local import LocalFile, OpenFiles
from crossfeed.loaders.files.names import is_hidden
from crossfeed.loaders.images.class_folders.layout import (
    HELD_OUT,
    TRAIN,
    labelled,
    warn_of_empty_classes,
)
from crossfeed.loaders.images.class_folders.walk import (
    composed,
    files_under,
    is_folder,
    is_image,
    local_contents,
)
from crossfeed.loaders.images.collection import Collection, Encoded, Split
from crossfeed.loaders.images.duplicates import Labelled, each_image_once
from crossfeed.loaders.images.pixels import file_content
from crossfeed.loaders.images.store import digest
from crossfeed.loaders.limits import Limits

_ANNOTATIONS = "val_annotations.txt"


def has_train_folder(root: Path) -> bool:
    return bool(_named(root, TRAIN))


def open_folder(root: Path, limits: Limits, upright: bool) -> Collection:
    candidates = _named(root, TRAIN)
    if len(candidates) != 1:
        raise DataError(
            f"{str(root)!r} must hold one train/ folder with a subfolder per class, but holds "
            f"{listing([repr(name) for name in sorted(os.listdir(root))]) or 'nothing'}."
        )
    contents = local_contents(candidates[0])
    classes = contents.images()
    names = tuple(sorted(classes))
    found = {"train": labelled(str(candidates[0]), classes, contents.loose)}
    warn_of_empty_classes(str(candidates[0]), classes)
    if held_out := _held_out(root, set(names)):
        found["test"] = held_out
    used = {Path(images[0][0]).relative_to(root).parts[0] for images in found.values()}
    archives = [path for name in sorted(used) for path in _archives_under(root / name)]
    found = each_image_once(found, archives)
    splits = {name: _split(root, images, names, limits) for name, images in found.items()}
    return Collection(splits, names, upright=upright)


def _named(root: Path, names: tuple[str, ...]) -> list[Path]:
    children = [child for child in root.iterdir() if child.name.lower() in names]
    children = [child for child in children if is_folder(child)]
    return sorted(children, key=lambda child: (names.index(child.name.lower()), child.name))


def _held_out(root: Path, known: set[str]) -> Labelled:
    """List the first held-out split that has labels, which published test folders often lack."""
    candidates = _named(root, HELD_OUT)
    for folder in candidates:
        contents = local_contents(folder)
        classes = contents.images()
        filled = {name for name, paths in classes.items() if paths}
        if not filled & known and (folder / _ANNOTATIONS).is_file():
            images = _annotated(folder)
        elif filled & known or len(filled) > 1:
            images = labelled(str(folder), classes, contents.loose)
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
            composed(cell.strip().strip('"')) for cell in line.split("\t" if "\t" in line else None)
        ]
        if any(cells) and (len(cells) < 2 or labels.setdefault(cells[0], cells[1]) != cells[1]):
            raise DataError(
                f"Line {number + 1} of {str(table)!r} must give an image's name, a tab and its one "
                f"class, but is {line[:200]!r}."
            )
    paths = filter(is_image, files_under(str(folder)))
    images = [(path, composed(os.path.basename(path))) for path in paths]
    present = {name for _, name in images}
    for names, fault in (
        (present - set(labels), "gives no class for"),
        (set(labels) - present, "lists images that are missing:"),
    ):
        if names:
            shown = listing([repr(name) for name in sorted(names)])
            raise DataError(f"{str(table)!r} {fault} {shown}. Mend it, or unpack the data again.")
    return [(path, labels[name]) for path, name in images]


def _split(root: Path, images: Labelled, names: tuple[str, ...], limits: Limits) -> Split:
    numbers = {name: number for number, name in enumerate(names)}
    labels = [numbers[name] for _, name in images]
    open_files = OpenFiles(limits.open_files)

    def read(ids: SampleIds) -> list[Encoded]:
        paths = [(images[each][0], labels[each]) for each in ids.tolist()]
        return [Encoded(file_content(path, limits), label, repr(path)) for path, label in paths]

    start = len(str(root))
    selection = digest([path[start:] for path, _ in images], labels)
    return Split(len(images), [LocalFile(path, open_files) for path, _ in images], read, selection)
