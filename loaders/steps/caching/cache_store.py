"""Keep caches in a folder. Each appears whole or not at all, whatever kills or races its writer.

A cache is a subfolder with a manifest and the two files that `Dataset.cache` writes. It is filled
under another name, and renamed when complete. The next writer sweeps away the drafts of those
that have died.
"""

import contextlib
import datetime
import json
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import filelock

from crossfeed.loaders.files.atomic_write import claim, publish_folder, sync

FORMAT_VERSION = 1
Directory = str | os.PathLike[str]

_MANIFEST, _PREFIX, _INDEX = "manifest.json", "elements", "elements.index"
_NAME = re.compile(r"crossfeed-[0-9a-f]{32}")
_LEFTOVER = re.compile(rf"({_NAME.pattern}\.(?:now|pass|gone))\.(?:lock|partial[-0-9a-f]*)")
_MAX_LISTED_FILES = 20


@dataclass(frozen=True)
class CacheInfo:
    """Describes one complete cache on disk."""

    name: str
    path: Path
    size_bytes: int
    created: datetime.datetime
    key: str | None
    elements: str
    """The `element_spec`, as text."""
    files: tuple[str, ...]
    """The first few files that it was filled from."""


def list_caches(directory: Directory) -> list[CacheInfo]:
    """Lists the complete caches in a folder, oldest first."""
    folder = checked_folder(directory)
    found = (
        CacheFolder(folder, name).info() for name in _names_in(folder) if _NAME.fullmatch(name)
    )
    return sorted(filter(None, found), key=lambda info: info.created)


def clear_caches(directory: Directory, name: str | None = None) -> int:
    """Deletes the named cache or all of them, and returns how many.

    What killed runs left goes too. Other files, and caches that are being filled, stay.
    """
    folder = checked_folder(directory)
    names = [each for each in _names_in(folder) if _NAME.fullmatch(each)]
    if name is not None:
        if name not in names:
            raise ValueError(f"There is no cache named {name!r} in {str(folder)!r}.")
        names = [name]
    for each in names:
        CacheFolder(folder, each).remove()
    _sweep(folder)
    return len(names)


def checked_folder(directory: Any) -> Path:
    if not isinstance(directory, str | os.PathLike):
        raise TypeError(f"directory must be a path, got {directory!r}")
    text = os.fsdecode(directory)
    if not text or "://" in text:
        raise ValueError(f"directory must be a local folder, got {directory!r}")
    folder = Path(text).expanduser().absolute()
    if os.path.exists(folder) and not os.path.isdir(folder):
        raise ValueError(f"directory must be a folder, but {text!r} is a file")
    return folder


def prefix_in(folder: Path) -> bytes:
    """Return the file name to give to `Dataset.cache` for a cache in this folder."""
    return os.fsencode(folder / _PREFIX)


class CacheFolder:
    """Checks, fills and removes the folder of one cache, which need not exist yet."""

    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.name, self.path = folder, name, folder / name

    def info(self) -> CacheInfo | None:
        """Describe the cache, or return None unless it is there as it was written."""
        try:
            manifest = json.loads((self.path / _MANIFEST).read_bytes())
            if manifest["version"] != FORMAT_VERSION or manifest["seal"] != _seal(self.path):
                return None
            return CacheInfo(
                self.name,
                self.path,
                sum(manifest["seal"]["sizes"].values()),
                datetime.datetime.fromisoformat(manifest["created"]),
                manifest["key"],
                manifest["elements"],
                tuple(manifest["files"]),
            )
        except (OSError, ValueError, KeyError, TypeError):
            return None

    @contextlib.contextmanager
    def staging(self, when: Literal["now", "pass"]) -> Iterator[Path | None]:
        """Yield an empty folder to fill, or None if a pass is already filling one.

        Those who fill "now" wait for each other. Nobody waits for a "pass", since its consumer
        may be waiting for them.
        """
        _sweep(self.folder)
        stem = self.folder / f"{self.name}.{when}"
        with contextlib.ExitStack() as stack:
            partial = None
            with contextlib.suppress(filelock.Timeout):
                partial = stack.enter_context(claim(stem, wait=when == "now", keep_lock=False))
                partial.mkdir()
            yield partial

    def publish(self, partial: Path, key: str | None, elements: str, files: Sequence[str]) -> None:
        """Make a staging folder the cache, once TensorFlow has written all of it."""
        manifest = {
            "version": FORMAT_VERSION,
            "created": datetime.datetime.now(datetime.UTC).isoformat(),
            "key": key,
            "elements": elements,
            "files": list(files[:_MAX_LISTED_FILES]),
            "seal": _seal(partial),
        }
        (partial / _MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")
        sync(partial.iterdir())
        if self.path.exists() and self.info() is None:
            self.remove()
        publish_folder(partial, self.path)

    def remove(self) -> None:
        gone = claim(self.folder / f"{self.name}.gone", keep_lock=False)
        with gone as partial, contextlib.suppress(FileNotFoundError):
            self.path.rename(partial)


def _seal(folder: Path) -> dict[str, Any]:
    """Record sizes and the index's checksum, as TensorFlow takes a damaged index for the end."""
    sizes = {path.name: path.stat().st_size for path in folder.glob(f"{_PREFIX}.*")}
    checksum = 0
    with (folder / _INDEX).open("rb") as file:
        while block := file.read(2**20):
            checksum = zlib.crc32(block, checksum)
    return {"sizes": sizes, "index_crc32": checksum}


def _sweep(folder: Path) -> None:
    """Remove the locks and drafts that no live writer holds."""
    for stem in {match[1] for match in map(_LEFTOVER.fullmatch, _names_in(folder)) if match}:
        abandoned = claim(folder / stem, wait=False, keep_lock=False)
        with contextlib.suppress(filelock.Timeout), abandoned:
            pass


def _names_in(folder: Path) -> list[str]:
    return sorted(os.listdir(folder)) if folder.is_dir() else []
