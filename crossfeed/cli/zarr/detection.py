"""Find Zarr stores, and recognise them by name or by content."""

import contextlib
import os
import re
import warnings
from collections.abc import Sequence
from typing import Any

from crossfeed.cli.arrays.patterns import MIN_ALIKE
from crossfeed.errors import DataError, DataWarning
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.files.finding.find import Found, is_remote, local_path
from crossfeed.loaders.files.local import OpenFiles
from crossfeed.loaders.files.names import without_numbers
from crossfeed.loaders.files.zips import SIGNATURE
from crossfeed.loaders.zarr.finding import find_stores
from crossfeed.loaders.zarr.stores import MARKERS, LocalFolder, ZipStore, is_store
from crossfeed.loaders.zarr.tree import ZarrTree

_NAME = re.compile(r"(?:\.zarr(?:\.zip)?|/zarr\.json)\Z", re.IGNORECASE)
_CHUNK = re.compile(r"/(?:c|(?:c\.)?[0-9]+(?:\.[0-9]+)*)\Z")


def has_name(name: str) -> bool:
    return bool(_NAME.search(name))


def has_content(file: SourceFile) -> bool:
    head = file.read_bytes(0, min(len(SIGNATURE), file.identity().size))
    return head == SIGNATURE and ZipStore(file).has_documents


def is_one(path: str) -> bool:
    """Says whether a path is a store, without listing anything."""
    if is_remote(path):
        return has_name(path.partition("?")[0].rstrip("/"))
    path = local_path(path)
    return is_store(os.path.dirname(path) if path.endswith(MARKERS) else path)


def may_be_part(name: str) -> bool:
    return bool(_CHUNK.search(name))


def finds_any(path: str, open_files: OpenFiles) -> bool:
    """Searches as the loader does, since a listing hides the documents of version 2."""
    try:
        with warnings.catch_warnings(action="ignore", category=DataWarning):
            return bool(find_stores(path, open_files))
    except (OSError, DataError):  # One that lost its documents is best explained by `find`.
        return path.rstrip("/").lower().endswith(".zarr") and os.path.isdir(path)


def find(paths: Sequence[str], open_files: OpenFiles) -> Found:
    found = Found()
    found += find_stores(paths, open_files, lost=found.unreadable)
    if len(paths) == 1 and _are_one_group(found, folder := local_path(paths[0])):
        found[:] = [LocalFolder(folder)]
    return found


def _are_one_group(stores: Sequence[Any], folder: str) -> bool:
    """Tells a few different arrays, such as images.zarr and labels.zarr, from the parts of one."""
    names = {without_numbers(store.name) for store in stores}
    if not (1 < len(names) == len(stores) < MIN_ALIKE and os.path.isdir(folder)):
        return False
    with contextlib.suppress(DataError):  # Whoever reads the store reports it.
        return all(isinstance(s, LocalFolder) and ZarrTree(s).is_array("") for s in stores)
    return False
