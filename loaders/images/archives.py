"""Download an archive of images, and unpack it without letting it write anywhere else."""

import functools
import gzip
import shutil
import stat
import tarfile
import urllib.error
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from crossfeed.errors import DataError, printable
from crossfeed.loaders.files import downloads
from crossfeed.loaders.files.atomic_write import locked_draft, publish_folder
from crossfeed.loaders.images.presets import Archive
from crossfeed.loaders.progress import progress_bar

# Several times what the known archives hold.
MAX_BYTES, MAX_MEMBERS = 4 * 2**30, 500_000
_PIECE_BYTES = 2**20
_DAMAGED = (
    *(EOFError, RuntimeError, gzip.BadGzipFile, tarfile.TarError, zipfile.BadZipFile, zlib.error),
    *(FileExistsError, IsADirectoryError, NotADirectoryError),  # Members with clashing names.
)


class _Member(NamedTuple):
    name: str
    size: int
    is_folder: bool
    is_file: bool
    open: Callable[[], IO[bytes] | None]


def unpacked(archive: Archive, data_dir: Path, download: bool) -> Path:
    """Return the archive's folder in `data_dir`, downloading and unpacking it only if needed."""
    final, given = data_dir / archive.folder, data_dir / PurePosixPath(archive.url).name
    if final.is_dir():
        return final
    if not download and not given.is_file():
        raise FileNotFoundError(
            f"Neither {str(final)!r} nor {str(given)!r} exists. Pass download=True."
        )
    with locked_draft(final) as draft:
        if final.is_dir():
            return final
        by_hand = f"Put a sound copy at {str(given)!r}."
        path, name = (given, str(given)) if given.is_file() else (draft / "download", archive.url)
        try:
            if path != given:
                downloads.download(archive.url, path, MAX_BYTES)
        except (DataError, urllib.error.URLError) as error:
            raise DataError(f"Cannot download {name!r}: {printable(error)} {by_hand}") from error
        try:
            _unpack(path, draft / "content")
            if not (draft / "content" / archive.folder).is_dir():
                raise DataError(f"it has no folder {archive.folder!r}")
        except (DataError, *_DAMAGED) as error:
            raise DataError(f"Cannot unpack {name!r}: {printable(error)}. {by_hand}") from error
        publish_folder(draft / "content" / archive.folder, final)
    return final


def _unpack(path: Path, target: Path) -> None:
    total = 0
    with progress_bar("Unpacking", 0, "file") as bar:
        for count, member in enumerate(_members(path), 1):
            name, total = PurePosixPath(member.name), total + member.size
            if name.is_absolute() or ".." in name.parts:
                raise DataError(f"its member {member.name!r} would land outside the folder")
            if not (member.is_file or member.is_folder):
                raise DataError(f"its member {member.name!r} is a link or a device")
            if total > MAX_BYTES or count > MAX_MEMBERS:
                raise DataError(f"it holds over {MAX_BYTES} bytes or {MAX_MEMBERS} members")
            place = target / name
            (place if member.is_folder else place.parent).mkdir(parents=True, exist_ok=True)
            if member.is_file and (source := member.open()):
                with source, place.open("wb") as sink:
                    shutil.copyfileobj(source, sink)
            bar.update()


def _members(path: Path) -> Iterator[_Member]:
    with path.open("rb") as file:
        signature = file.read(2)
    if signature == b"PK":
        with zipfile.ZipFile(path) as zipped:
            for entry in zipped.infolist():
                plain = stat.S_IFMT(entry.external_attr >> 16) in (0, stat.S_IFREG)
                kind = entry.is_dir(), plain and not entry.is_dir()
                content = functools.partial(zipped.open, entry)
                yield _Member(entry.filename, entry.file_size, *kind, content)
        return
    # Browsers sometimes save a .tgz already decompressed.
    with gzip.open(path) if signature == b"\x1f\x8b" else path.open("rb") as stream:
        with tarfile.open(fileobj=stream, mode="r|") as tar:
            for info in tar:
                extract = functools.partial(tar.extractfile, info)
                yield _Member(info.name, info.size, info.isdir(), info.isfile(), extract)
        while stream.read(_PIECE_BYTES):  # gzip's checksum comes last.
            pass
