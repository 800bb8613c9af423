"""Find .npy and .npz files, and recognise them by name or by content."""

import pkgutil
from collections.abc import Sequence
from typing import Any

from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.files.finding.find import Found, find_files
from crossfeed.loaders.files.local import OpenFiles


def _trees() -> Any:
    """Imports the loader's module, which takes too long for a look at another format's folder."""
    return pkgutil.resolve_name("crossfeed.loaders.npy.trees")


def has_name(name: str) -> bool:
    return name.lower().endswith((".npy", ".npz"))


def has_content(file: SourceFile) -> bool:
    return bool(_trees().is_npz(file))


def find(paths: Sequence[str], open_files: OpenFiles) -> Found:
    return find_files(paths, _trees().NUMPY, open_files)
