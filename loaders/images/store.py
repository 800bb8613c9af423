"""Cache the results of `load_images`, in folders named after all that decides their content."""

import contextlib
import hashlib
import json
import shutil
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from crossfeed.errors import DataError, DataWarning
from crossfeed.loaders.files.atomic_write import locked_draft, publish_folder

T = TypeVar("T")

FOLDER = "images-v1"
_DAMAGED = (DataError, EOFError, KeyError, OSError, TypeError, ValueError, zipfile.BadZipFile)


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


class Store:
    """Keeps the entries for one state of one source. With no folder, it keeps nothing."""

    def __init__(self, folder: Path | None, check_source: Callable[[], None]) -> None:
        self._folder, self._check_source = folder, check_source

    def get(
        self,
        name: str,
        make: Callable[[], T],
        write: Callable[[Path, T], object],
        read: Callable[[Path], T],
    ) -> T:
        """Read an entry, or make and write it if it is missing or damaged."""
        if self._folder is None:
            return make()
        entry = self._folder / name
        with contextlib.suppress(*_DAMAGED):
            return read(entry)
        value = None
        with contextlib.ExitStack() as stack:
            try:
                draft = stack.enter_context(locked_draft(entry))
                # Another process may have made it meanwhile, and another node may at any moment.
                if entry.exists():
                    with contextlib.suppress(*_DAMAGED):
                        return read(entry)
                    shutil.rmtree(entry, ignore_errors=True)
                value = make()
                write(draft, value)
                self._check_source()
                publish_folder(draft, entry)
            except OSError as error:
                self._folder = None
                warnings.warn(
                    f"Processed images cannot be cached ({error}), so loading is slower. Set "
                    "CROSSFEED_CACHE_DIR to a writable folder with enough room.",
                    DataWarning,
                    stacklevel=2,
                )
        return make() if value is None else value

    def kept(self, name: str) -> Path | None:
        return None if self._folder is None else self._folder / name
