"""Keep file records between runs, in one SQLite database under the cache folder.

A row serves only the very file that it was made from, and only the same lookups. SQLite makes
each write atomic among processes. Any failure here costs a fresh index and nothing else.
"""

import contextlib
import json
import os
import sqlite3
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from crossfeed.loaders.arrays import dtypes
from crossfeed.loaders.arrays.storage.layouts import (
    CHUNK_TABLE,
    DatasetLayout,
    FileRecord,
    Lookup,
    Match,
)
from crossfeed.loaders.files.base import Identity
from crossfeed.loaders.files.cache_folder import cache_folder

_DATABASE = "hdf5-index-v1.sqlite"
_BUSY_SECONDS = 2.0
_ROWS_PER_WRITE = 1000
_FAILURES = (sqlite3.Error, OSError, OverflowError)


class IndexCache:
    def __init__(self, lookups: Sequence[Lookup]) -> None:
        self._query = json.dumps(lookups)
        self._pending: list[tuple[Any, ...]] = []
        self._database: sqlite3.Connection | None = None
        self._path = cache_folder() / _DATABASE
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(self._path, timeout=_BUSY_SECONDS)
            self._database.execute(
                "CREATE TABLE IF NOT EXISTS files "
                "(query, name, identity, record, tables, checksum, PRIMARY KEY (name, query))"
            )
            self._database.execute("BEGIN")  # One lock for all the reads, not one for each.
        except _FAILURES as error:
            self._give_up(error)

    def get(self, name: str, identity: Identity) -> FileRecord | None:
        if self._database is None:
            return None
        try:
            row = self._database.execute(
                "SELECT record, tables, checksum FROM files "
                "WHERE name = ? AND query = ? AND identity = ?",
                (os.fsencode(name), self._query, repr(tuple(identity))),
            ).fetchone()
            if row is None:
                self._database.commit()  # Indexing takes a while; let other processes write.
            elif zlib.crc32(row[1], zlib.crc32(row[0])) == row[2]:
                return _decoded(row[0], row[1])
        except (*_FAILURES, TypeError) as error:
            self._give_up(error)
        return None

    def put(self, name: str, identity: Identity, record: FileRecord) -> None:
        if self._database is None or not (identity.pins_content() and _stands_alone(record)):
            return
        text, tables = _encoded(record)
        checksum = zlib.crc32(tables, zlib.crc32(text))
        row = self._query, os.fsencode(name), repr(tuple(identity)), text, tables, checksum
        self._pending.append(row)
        if len(self._pending) >= _ROWS_PER_WRITE:
            self._write()

    def close(self) -> None:
        self._write()
        if self._database is not None:
            self._database.close()

    def _write(self) -> None:
        rows, self._pending = self._pending, []
        if self._database is None or not rows:
            return
        try:
            self._database.commit()
            with self._database:
                self._database.executemany("REPLACE INTO files VALUES (?, ?, ?, ?, ?, ?)", rows)
        except _FAILURES as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        database, self._database = self._database, None
        with contextlib.suppress(*_FAILURES):
            if database is not None:
                database.close()
            if getattr(error, "sqlite_errorname", "") in ("SQLITE_CORRUPT", "SQLITE_NOTADB"):
                self._path.unlink()  # So that the next run starts a sound one.


def _stands_alone(record: FileRecord) -> bool:
    """Whether the file's own identity covers everything that the record says."""
    return not any(
        match.elsewhere
        or (isinstance(match.found, DatasetLayout) and match.found.access == "linked")
        for matches in record
        for match in matches
    )


def _encoded(record: FileRecord) -> tuple[bytes, bytes]:
    tables = []

    def encode(found: Any) -> list[Any]:
        if isinstance(found, DatasetLayout):
            rows = None
            if found.table is not None:
                tables.append(found.table.data)
                rows = len(found.table)
            place = [found.offset, found.chunks, found.filters, found.fill.hex(), rows]
            dtype = dtypes.to_text(found.dtype)
            return [found.name, found.shape, dtype, found.access, found.convention, *place]
        if found.dtype == object:
            return ["O", found.shape, [text.hex() for text in found.flat]]
        return [found.dtype.str, found.shape, found.tobytes().hex()]

    nested = [[[match.group, encode(match.found)] for match in matches] for matches in record]
    return json.dumps(nested).encode(), b"".join(tables)


def _decoded(text: bytes, tables: bytes) -> FileRecord:
    position = 0

    def decode(code: list[Any]) -> Any:
        nonlocal position
        if len(code) == 3:
            dtype, shape, content = code
            if dtype == "O":
                return np.array([bytes.fromhex(each) for each in content], object).reshape(shape)
            return np.frombuffer(bytes.fromhex(content), dtype).reshape(shape)
        name, shape, dtype, access, convention, offset, chunks, filters, fill, rows = code
        stored = DatasetLayout(
            name, tuple(shape), dtypes.from_text(dtype), access, convention, offset
        )
        if chunks:
            stored.chunks, stored.filters = tuple(chunks), tuple(filters)
        if rows is not None:
            stored.fill = bytes.fromhex(fill)
            stored.table = np.frombuffer(tables, CHUNK_TABLE, rows, position)
            position += stored.table.nbytes
        return stored

    return [
        [Match(tuple(group), decode(code)) for group, code in matches]
        for matches in json.loads(text.decode())
    ]
