"""Caches in a folder: each appears whole or not at all, whatever kills or races its writer.

A cache is a subfolder with a manifest and the two files that `Dataset.cache` writes. It is filled
under another name, and renamed when complete. The kernel drops a dead writer's lock, which is how
the next one knows what it may sweep away.
"""

import contextlib
import datetime
import fcntl
import json
import os
import re
import shutil
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

FORMAT_VERSION = 1
Directory = str | os.PathLike[str]

_MANIFEST, _PREFIX, _INDEX = "manifest.json", "elements", "elements.index"
_NAME = re.compile(r"crossfeed-[0-9a-f]{32}")
_LEFTOVER = re.compile(rf"({_NAME.pattern}\.(?:now|pass|gone))\.(?:lock|partial)")
_MAX_LISTED_FILES = 20


@dataclass(frozen=True)
class CacheInfo:
    """One complete cache on disk."""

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
    """The complete caches in a folder, oldest first."""
    folder = checked_folder(directory)
    found = (
        CacheFolder(folder, name).info() for name in _names_in(folder) if _NAME.fullmatch(name)
    )
    return sorted(filter(None, found), key=lambda info: info.created)


def clear_caches(directory: Directory, name: str | None = None) -> int:
    """Delete the named cache or all of them, and return how many.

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
    """The name to give to `Dataset.cache`."""
    return os.fsencode(folder / _PREFIX)


class CacheFolder:
    """The place of one cache, filled or not."""

    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.name, self.path = folder, name, folder / name

    def info(self) -> CacheInfo | None:
        """None unless the cache is there as it was written."""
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
        """An empty folder to fill, or None if a pass is already filling one.

        Those who fill "now" wait for each other. Nobody waits for a "pass", since its consumer
        may be waiting for them.
        """
        self.folder.mkdir(parents=True, exist_ok=True)
        _sweep(self.folder)
        with _claimed(self.folder, f"{self.name}.{when}", wait=when == "now") as partial:
            if partial is not None:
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
        for path in partial.iterdir():  # A power cut must not leave the name without the data.
            with path.open("rb") as file:
                os.fsync(file.fileno())
        if self.path.exists() and self.info() is None:
            self.remove()
        try:
            partial.rename(self.path)
        except OSError:
            if self.info() is None:  # Otherwise another writer came first.
                raise

    def remove(self) -> None:
        with (
            _claimed(self.folder, f"{self.name}.gone", wait=True) as partial,
            contextlib.suppress(FileNotFoundError),
        ):
            if partial is not None:
                self.path.rename(partial)


def _seal(folder: Path) -> dict[str, Any]:
    """TensorFlow checks the elements as it reads them, but takes a damaged index for the end."""
    sizes = {path.name: path.stat().st_size for path in folder.glob(f"{_PREFIX}.*")}
    checksum = 0
    with (folder / _INDEX).open("rb") as file:
        while block := file.read(2**20):
            checksum = zlib.crc32(block, checksum)
    return {"sizes": sizes, "index_crc32": checksum}


@contextlib.contextmanager
def _claimed(folder: Path, stem: str, wait: bool) -> Iterator[Path | None]:
    """The sole use of a path that does not exist yet. Whatever is put there is deleted after."""
    lock, partial = folder / f"{stem}.lock", folder / f"{stem}.partial"
    descriptor, process = _locked(lock, wait), os.getpid()
    if descriptor is None:
        yield None
        return
    try:
        shutil.rmtree(partial, ignore_errors=True)
        yield partial
    finally:
        if os.getpid() == process:  # A forked child must leave its parent's work alone.
            shutil.rmtree(partial, ignore_errors=True)
            lock.unlink(missing_ok=True)
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _locked(path: Path, wait: bool) -> int | None:
    while True:
        with contextlib.ExitStack() as closing:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            closing.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                # The last holder deletes the file, and a lock on that one excludes nobody.
                if os.path.samestat(os.fstat(descriptor), path.stat()):
                    closing.pop_all()
                    return descriptor
            except BlockingIOError:
                return None
            except FileNotFoundError:
                continue


def _sweep(folder: Path) -> None:
    for stem in {match[1] for match in map(_LEFTOVER.fullmatch, _names_in(folder)) if match}:
        with contextlib.suppress(PermissionError), _claimed(folder, stem, wait=False):
            pass


def _names_in(folder: Path) -> list[str]:
    return sorted(os.listdir(folder)) if folder.is_dir() else []
