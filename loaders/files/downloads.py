"""Download files. Those of a loader go to the cache folder, which keeps one copy for each URL."""

import contextlib
import hashlib
import http.client
import math
import urllib.error
import urllib.request
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from crossfeed.errors import DataError, DataWarning
from crossfeed.loaders.files.atomic_write import backdate, locked_draft, publish
from crossfeed.loaders.files.base import Identity, SourceFile, with_retries
from crossfeed.loaders.files.cache_folder import cache_folder
from crossfeed.loaders.files.local import LocalFile, OpenFiles
from crossfeed.loaders.files.names import is_hidden
from crossfeed.loaders.files.remote_calls import RangesIgnoredError, call, digest
from crossfeed.loaders.progress import progress_bar

if TYPE_CHECKING:  # It imports fsspec, which `download` must do without.
    from crossfeed.loaders.files.remote import RemoteFile

_FOLDER = "downloads-v1"
_PIECE_BYTES = 8 * 2**20
_PIECES_AT_ONCE = 4
_STREAM_BYTES, _TIMEOUT_SECONDS = 2**20, 60
_MAKE_ROOM = "Set CROSSFEED_CACHE_DIR to a writable folder with enough room."


def download(url: str, path: Path, max_bytes: int) -> None:
    """Copy a public web address to `path`, with retries. It needs no `remote` extra."""

    def attempt() -> None:
        with (
            urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as reply,
            path.open("wb") as sink,
            progress_bar("Downloading", reply.length or 0, "B") as bar,
        ):
            _transfer(reply, reply.length or -1, sink, bar, max_bytes)

    with_retries(url, attempt, _is_transient)


def download_all(files: Sequence["RemoteFile"], open_files: OpenFiles) -> list[SourceFile]:
    """Return an up-to-date copy of each file, or the file itself if the cache cannot be written."""
    identities = [file.identity() for file in files]
    copies: list[SourceFile] = []
    fault: OSError | None = None
    with progress_bar("Downloading", sum(max(each.size, 0) for each in identities), "B") as bar:
        for file, identity in zip(files, identities, strict=True):
            if fault is None:
                try:
                    copies.append(
                        LocalFile(str(_copy_of(file, identity, bar)), open_files, file.name)
                    )
                    continue
                except OSError as error:
                    fault = error
            if not file.serves_ranges():
                raise DataError(
                    f"{file.name!r} must be downloaded, as its server has no range reads, but "
                    f"that failed: {fault}. {_MAKE_ROOM}"
                ) from fault
            copies.append(file)
    if fault:
        message = f"Cannot download to the cache ({fault}), so reading by range. {_MAKE_ROOM}"
        warnings.warn(message, DataWarning, stacklevel=2)
    return copies


def _copy_of(file: "RemoteFile", identity: Identity, bar: Any) -> Path:
    folder = cache_folder() / _FOLDER / digest(file.name)
    copy = folder / digest(repr(tuple(identity))) if identity.pins_content() else None
    if not (copy and copy.exists()):
        with locked_draft(folder / "copy") as draft:
            if not (copy and copy.exists()):  # Another process may have fetched it meanwhile.
                return _fetch(file, identity, bar, draft, copy)
    bar.update(max(identity.size, 0))
    return copy


def _fetch(
    file: "RemoteFile", identity: Identity, bar: Any, draft: Path, copy: Path | None
) -> Path:
    folder, partial = draft.parent, draft / "content"
    partial.touch(0o600)  # The original may have needed credentials.
    with partial.open("w+b") as sink:
        try:
            if not _fetched_in_ranges(file, identity.size, sink, bar):
                _fetch_stream(file, identity.size, sink, bar)
        except (FileNotFoundError, PermissionError) as error:  # Not the cache folder's fault.
            raise DataError(*error.args) from None
        if not file.is_still(identity):
            raise DataError(f"{file.name!r} changed during its download. Try again later.")
        if copy is None:  # Nothing tells its versions apart but the content.
            sink.seek(0)
            copy = folder / hashlib.file_digest(sink, "sha256").hexdigest()
    backdate(partial)
    # A loader that reads an equal copy, perhaps on another node, must not see it replaced.
    with contextlib.suppress(FileExistsError):
        publish({partial: copy}, overwrite=False)
    partial.unlink(missing_ok=True)
    for older in folder.iterdir():
        if older != copy and not is_hidden(older.name):
            older.unlink(missing_ok=True)
    return copy


def _fetched_in_ranges(file: "RemoteFile", size: int, sink: IO[bytes], bar: Any) -> bool:
    """Download a file in pieces if its server allows, so that a failure costs only one piece."""
    if not file.serves_ranges():
        return False
    buffer = memoryview(bytearray(min(size, _PIECE_BYTES * _PIECES_AT_ONCE)))
    for start in range(0, size, max(1, len(buffer))):
        view = buffer[: size - start]
        offsets = range(0, len(view), _PIECE_BYTES)
        try:
            file.read_ranges([(start + at, view[at : at + _PIECE_BYTES]) for at in offsets])
        except RangesIgnoredError:
            return False
        bar.update(sink.write(view))
    return True


def _fetch_stream(file: "RemoteFile", size: int, sink: IO[bytes], bar: Any) -> None:
    def attempt() -> None:
        bar.update(-sink.tell())
        sink.seek(0)
        sink.truncate()
        with file.stream() as source:
            _transfer(source, size, sink, bar)

    call(file.name, attempt)


def _transfer(
    source: IO[bytes], size: int, sink: IO[bytes], bar: Any, max_bytes: float = math.inf
) -> None:
    """Copy a whole response, and check it against its `size`, which is -1 if unknown."""
    while piece := source.read(_STREAM_BYTES):
        bar.update(sink.write(piece))
        if max(size, sink.tell()) > max_bytes:
            raise DataError(f"it is larger than {max_bytes} bytes.")
    if size not in (-1, sink.tell()):
        raise ConnectionError("the transfer was cut short")


def _is_transient(error: Exception) -> bool:
    if isinstance(error, urllib.error.HTTPError):
        return error.code >= 500 or error.code in (408, 429)
    return isinstance(
        error, urllib.error.URLError | ConnectionError | TimeoutError | http.client.HTTPException
    )
