"""Keep the index of each file between runs, in one SQLite database for each format.

An entry is a JSON record and a block of bytes for tables. It serves only the very file that it was
made from, and only the same query. SQLite makes each write atomic among processes. Any failure
here costs a fresh index and nothing else.
"""

import contextlib
import json
import os
import sqlite3
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from crossfeed.loaders.files.base import Identity, T
from crossfeed.loaders.files.cache_folder import cache_folder
from crossfeed.loaders.files.inodes import Inode

_VERSION = 2
_BUSY_SECONDS = 2.0
_SECONDS_PER_WRITE = 1.0
_PART_BYTES = 2**28  # SQLite refuses a row of a gigabyte, so large tables take several.
_FAILURES = (sqlite3.Error, OSError, OverflowError, TypeError)


class IndexStore:
    """Fetches and stores the entries of one format, from any thread. `close` writes the last.

    `query` names whatever besides the file decides an entry, such as the keys that were looked up.
    """

    def __init__(self, format: str, query: str = "") -> None:
        self._path, self._query = cache_folder() / f"{format}-index-v{_VERSION}.sqlite", query
        self._pending: dict[bytes, list[tuple[Any, ...]]] = {}
        self._written_at = time.monotonic()
        self._lock = threading.RLock()
        self._database: sqlite3.Connection | None = None
        with self._guarded():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(
                self._path, timeout=_BUSY_SECONDS, check_same_thread=False
            )
            self._database.execute(
                "CREATE TABLE IF NOT EXISTS files (name, query, part, identity, record, tables, "
                "checksum, PRIMARY KEY (name, query, part))"
            )
            self._database.execute("BEGIN")  # One lock for all the reads, not one for each.

    def get(
        self, name: str, identity: Identity, decode: Callable[[Any, bytes], T | None]
    ) -> T | None:
        """Return `decode(record, tables)`, or None if there is no sound entry that it accepts.

        Either way, a local file's `Inode` has its excerpt afterwards.
        """
        rows, state = [], _state_of(identity)
        with self._guarded():
            if self._database is not None:
                rows = self._database.execute(
                    "SELECT identity, record, tables, checksum FROM files "
                    "WHERE name = ? AND query = ? AND instr(identity, ?) = 1 ORDER BY part",
                    (os.fsencode(name), self._query, state),
                ).fetchall()
        is_same_file = _recognise(identity, rows[0][0].removeprefix(state) if rows else "")
        with self._guarded():
            if rows and is_same_file:
                (_, text, _, checksum), tables = rows[0], b"".join([row[2] for row in rows])
                sound = zlib.crc32(tables, zlib.crc32(text)) == checksum
                if sound and (found := decode(json.loads(text.decode()), tables)) is not None:
                    return found
            if self._database is not None:
                self._database.commit()  # Indexing takes a while; let other processes write.
        return None

    def put(self, name: str, identity: Identity, record: Any, tables: bytes) -> None:
        """Replace the file's entry, unless the file could change and keep this identity."""
        if self._database is None or not identity.pins_content():
            return
        key, text, view = os.fsencode(name), json.dumps(record).encode(), memoryview(tables)
        state, checksum = _state_of(identity), zlib.crc32(tables, zlib.crc32(text))
        if isinstance(inode := identity.origin, Inode):
            state += f"{inode.number} {inode.excerpt}"
        with self._lock:
            self._pending[key] = [
                (key, self._query, at, state, text, view[at : at + _PART_BYTES], checksum)
                for at in range(0, len(tables) + 1, _PART_BYTES)
            ]
            if time.monotonic() - self._written_at > _SECONDS_PER_WRITE:
                self._write()

    def close(self) -> None:
        self._write()
        if self._database is not None:
            self._database.close()

    def _write(self) -> None:
        with self._guarded():
            pending, self._pending = self._pending, {}
            if (database := self._database) is not None and pending:
                database.commit()
                with database:
                    for rows in pending.values():
                        database.execute("DELETE FROM files WHERE name=? AND query=?", rows[0][:2])
                        database.executemany("INSERT INTO files VALUES (?,?,?,?,?,?,?)", rows)
            self._written_at = time.monotonic()

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """Hold the lock, and after a failure do without the database."""
        with self._lock:
            try:
                yield
            except _FAILURES as error:
                database, self._database = self._database, None
                with contextlib.suppress(*_FAILURES):
                    if database is not None:
                        database.close()
                    if getattr(error, "sqlite_errorname", 0) in ("SQLITE_CORRUPT", "SQLITE_NOTADB"):
                        self._path.unlink()  # So that the next run starts a sound one.


def _state_of(identity: Identity) -> str:
    """Returns the part of an identity that must be just as it was when the entry was made."""
    is_local = isinstance(identity.origin, Inode)
    return repr(tuple(identity._replace(origin="local") if is_local else identity))


def _recognise(identity: Identity, noted: str) -> bool:
    """Compares a local file with an entry's inode number or, if that differs, with its excerpt."""
    if not isinstance(inode := identity.origin, Inode):
        return True
    number, _, excerpt = noted.partition(" ")
    if number == str(inode.number):
        inode.excerpt = inode.excerpt or excerpt  # So a run with a warm cache opens no file.
    return inode.take_excerpt(identity.size) == excerpt != ""
