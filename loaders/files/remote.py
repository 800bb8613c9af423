"""Read a file behind an fsspec URL by byte range."""

import asyncio
import contextlib
import email.utils
import gc
import os
import threading
import urllib.parse
from collections.abc import Iterator, Sequence
from typing import Any

import fsspec.asyn

from crossfeed.errors import DataError
from crossfeed.loaders.files.base import Identity, Ranges, SourceFile, asked_pause
from crossfeed.loaders.files.finding import web_pages
from crossfeed.loaders.files.remote_calls import RangesIgnoredError, call, says_not_found

_VERSION_FIELDS = ("ETag", "generation", "etag", "blob_id", "xet_hash", "Content-MD5", "Digest")
_TIME_FIELDS = ("Last-Modified", "LastModified", "last_modified", "mtime", "modify", "created")
_REQUESTS_AT_ONCE = 32

_pausing_collection = threading.RLock()


def _after_fork() -> None:
    """End a pause that was begun by a thread of the parent process."""
    global _pausing_collection
    if _pausing_collection.acquire(blocking=False):
        _pausing_collection.release()
    else:
        _pausing_collection = threading.RLock()
        gc.enable()


os.register_at_fork(after_in_child=_after_fork)


class RemoteFile(SourceFile):
    """Reads one URL. If it cannot change, pass its identity as `fixed` to save asking for it."""

    local_path = None

    def __init__(self, system: Any, path: str, name: str, fixed: Identity | None = None) -> None:
        self._system, self._path, self.name, self._fixed = system, path, name, fixed
        self._is_known, self._is_pinned = False, fixed is not None
        self._serves_ranges: bool | None = None if is_web(system) else True

    def identity(self) -> Identity:
        if self._fixed:
            return self._fixed
        if not self._is_pinned:
            self._system.invalidate_cache(self._path)
        try:
            identity = self.note(call(self.name, lambda: self._system.info(self._path)))
        except PermissionError as error:
            if not self._is_known:
                raise
            raise DataError(*error.args) from None  # An OSError would say that the file is gone.
        self._fixed = identity if self._is_pinned else None
        return identity

    def note(self, info: dict[str, Any]) -> Identity:
        """Return the identity in fsspec's `info`, and keep what else that says of the file."""
        self._is_known = True
        if self._serves_ranges is None:
            self._serves_ranges = False if info["size"] is None else info.get("partial")
        return identity_from(info)

    def read_ranges(self, ranges: Ranges) -> None:
        missing = [(offset, view) for offset, view in ranges if len(view)]

        def fetch() -> None:
            # Only what failed is asked for again, or a large batch might never get through.
            asked, failures = list(missing), []
            pieces = self._pieces([(offset, offset + len(view)) for offset, view in asked])
            missing.clear()
            for (offset, view), piece in zip(asked, pieces, strict=True):
                if isinstance(piece, RangesIgnoredError):
                    raise self._ranges_ignored()
                if isinstance(piece, Exception):
                    missing.append((offset, view))
                    failures.append(piece)
                elif len(piece) < len(view):
                    raise self._too_short(offset, len(view))
                elif len(piece) > len(view):
                    raise self._ranges_ignored()
                else:
                    view[:] = piece
            if failures:
                raise max(failures, key=asked_pause)

        try:
            if missing:
                call(self.name, fetch, missing.__len__)
        except OSError as error:
            raise DataError(*error.args) from None

    def beside(self, key: str) -> "RemoteFile":
        """Returns the file with this relative path in the same folder."""
        web = is_web(self._system)
        key = urllib.parse.quote(key) if web else key

        def moved(path: str) -> str:
            path, mark, query = path.partition("?") if web else (path, "", "")
            return f"{path.rpartition('/')[0]}/{key}{mark}{query}"

        other = RemoteFile(self._system, moved(self._path), moved(self.name))
        other._is_pinned = self._is_pinned
        return other

    def read_beside(self, keys: Sequence[str]) -> list[bytes | None]:
        """Fetches whole files of the same folder. None is the answer that there is no such file."""
        files, found = [self.beside(key) for key in keys], dict[int, bytes | None]()

        def fetch() -> None:
            asked = [number for number in range(len(files)) if number not in found]
            pieces = self._wholes([files[number]._path for number in asked])
            failures = []
            for number, piece in zip(asked, pieces, strict=True):
                if not isinstance(piece, BaseException):
                    found[number] = piece
                elif says_not_found(piece):
                    found[number] = None
                else:
                    failures.append(piece)
            if failures:
                raise max(failures, key=asked_pause)

        name = files[0].name if len(files) == 1 else self.beside(os.path.commonpath(keys)).name
        try:
            call(name, fetch, lambda: len(files) - len(found))
        except OSError as error:
            raise DataError(*error.args) from None
        return [found[number] for number in range(len(files))]

    def _wholes(self, paths: list[str]) -> list[bytes | BaseException]:
        if self._system.async_impl:
            ends = [None] * len(paths)
            return list(self._system.cat_ranges(paths, ends, ends, batch_size=_REQUESTS_AT_ONCE))
        pieces: list[bytes | BaseException] = []
        for path in paths:
            try:
                # As a stream, the Hub serves a file without first listing its folder.
                with self._system.open(path, block_size=0 if self._is_pinned else None) as stream:
                    pieces.append(stream.read())
            except Exception as error:
                pieces.append(error)
        return pieces

    def names_beside(self, folder: str) -> list[str]:
        """Lists a folder that is given by its relative path. On the web, that takes a page."""
        place = self.beside(folder)
        path = place._path.rstrip("/")

        def listed() -> list[str]:
            if not is_web(self._system):
                self._system.invalidate_cache(path)
                return list(self._system.ls(path, detail=False))
            page = self._system.cat_file(f"{path}/").decode(errors="ignore")
            return list(map(urllib.parse.unquote, web_pages.entries(page, path)))

        entries = (entry.rstrip("/") for entry in call(place.name, listed))
        return [entry.rpartition("/")[2] for entry in entries if entry != path]

    def _ranges_ignored(self) -> RangesIgnoredError:
        return RangesIgnoredError(
            f"The server of {self.name!r} has stopped honouring range requests. "
            "Pass remote=Remote(download=True)."
        )

    def _pieces(self, spans: list[tuple[int, int]]) -> list[bytes | Exception]:
        if self._system.async_impl:
            starts, stops = map(list, zip(*spans, strict=True))
            paths = [self._path] * len(spans)
            return list(self._system.cat_ranges(paths, starts, stops, batch_size=_REQUESTS_AT_ONCE))
        pieces: list[bytes | Exception] = []
        # `cat_ranges` would open the file for each range here, and read megabytes ahead.
        with self._system.open(self._path, cache_type="none") as stream:
            try:
                for start, stop in spans:
                    stream.seek(start)
                    pieces.append(stream.read(stop - start))
            except Exception as error:
                pieces += [error] * (len(spans) - len(pieces))
        return pieces

    def serves_ranges(self) -> bool:
        """Tell whether range requests work, as some web servers answer with the whole file."""

        def probe() -> bool:
            try:
                return len(self._system.cat_file(self._path, 1, 2)) == 1
            except Exception as error:
                if isinstance(error, RangesIgnoredError) or getattr(error, "status", 0) == 416:
                    return False
                raise

        if self._serves_ranges is None and not self._is_known:
            self.identity()
        if self._serves_ranges is None:
            self._serves_ranges = call(self.name, probe)
        return self._serves_ranges

    def stream(self) -> Any:
        """Open the whole file on a web server as one response."""
        return self._system.open(self._path, block_size=0, size=-1)  # No size need be asked for.

    @contextlib.contextmanager
    def read_under_lock(self) -> Iterator[None]:
        """Pause the cycle collector, which could otherwise deadlock fsspec's network thread.

        A collection there may free an h5py object. That waits for h5py's lock, whose holder waits
        for the network thread.
        """
        with _pausing_collection:
            enabled = gc.isenabled()
            gc.disable()
            try:
                if self._system.async_impl:  # Let a collection that has begun there finish.
                    fsspec.asyn.sync(self._system.loop, asyncio.sleep, 0)
                yield
            finally:
                if enabled:
                    gc.enable()


def identity_from(info: dict[str, Any]) -> Identity:
    """Build an identity from fsspec's `info`. An untold size is -1, and an untold origin empty."""
    size = -1 if info.get("size") is None else int(info["size"])
    field = next((field for field in _VERSION_FIELDS + _TIME_FIELDS if info.get(field)), "")
    seconds = 0.0
    if field == "Last-Modified":
        with contextlib.suppress(ValueError):
            seconds = email.utils.parsedate_to_datetime(info[field]).timestamp()
    return Identity(size, str(info.get(field, "")), int(seconds) * 10**9)


def is_web(system: Any) -> bool:
    return "http" in system.protocol
