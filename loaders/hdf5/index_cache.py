"""Encode the records of HDF5 files for the index store, as JSON values and chunk tables."""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from crossfeed.loaders.arrays import dtypes
from crossfeed.loaders.arrays.conventions.convention import Convention
from crossfeed.loaders.arrays.storage.layouts import (
    CHUNK_TABLE,
    Composite,
    DatasetLayout,
    FileRecord,
    Lookup,
    Match,
)
from crossfeed.loaders.files.base import Identity
from crossfeed.loaders.files.index_store import IndexStore

_RECORD_VERSION = 4  # It is part of the query, so records of another version are never found.


class IndexCache:
    """Keeps what the same lookups found in each file between runs."""

    def __init__(self, lookups: Sequence[Lookup]) -> None:
        self._store = IndexStore("hdf5", json.dumps([_RECORD_VERSION, lookups]))

    def get(self, name: str, identity: Identity) -> FileRecord | None:
        return self._store.get(name, identity, _decoded)

    def put(self, name: str, identity: Identity, record: FileRecord) -> None:
        if _stands_alone(record):
            self._store.put(name, identity, *_encoded(record))

    def close(self) -> None:
        self._store.close()


def _stands_alone(record: FileRecord) -> bool:
    """Tell whether the file's own identity covers everything that the record says."""
    return not any(
        match.elsewhere
        or match.passed_over
        or (isinstance(match.found, DatasetLayout) and match.found.access == "linked")
        for matches in record
        for match in matches
    )


def _encoded(record: FileRecord) -> tuple[Any, bytes]:
    tables: list[Any] = []

    def encode(found: Any) -> list[Any]:
        if isinstance(found, DatasetLayout):
            rows = written = None
            if found.table is not None:
                tables.append(found.table.data)
                rows = len(found.table)
            if found.written is not None:
                tables.append(found.written.astype("<i8").tobytes())
                written = found.written.shape, found.declares_fill
            place = [found.offset, found.chunks, found.filters, found.fill.hex(), rows, written]
            convention = found.convention and found.convention.to_json()
            dtype = dtypes.to_text(found.dtype)
            code: list[Any] = [found.name, found.shape, dtype, found.access, convention, *place]
            if found.composite:
                code.append([found.composite.encoding, *map(encode, found.composite.parts)])
            return code
        if found.dtype == object:
            return ["O", found.shape, [text.hex() for text in found.flat]]
        return [found.dtype.str, found.shape, found.tobytes().hex()]

    nested = [[[match.group, encode(match.found)] for match in matches] for matches in record]
    return nested, b"".join(tables)


def _decoded(nested: Any, tables: bytes) -> FileRecord:
    position = 0

    def decode(code: list[Any]) -> Any:
        nonlocal position
        if len(code) == 3:
            dtype, shape, content = code
            if dtype == "O":
                return np.array([bytes.fromhex(each) for each in content], object).reshape(shape)
            return np.frombuffer(bytes.fromhex(content), dtype).reshape(shape)
        name, shape, dtype, access, convention, offset, *place = code
        chunks, filters, fill, rows, written, *composite = place
        convention = convention and Convention.from_json(convention)
        stored = DatasetLayout(
            name, tuple(shape), dtypes.from_text(dtype), access, convention, offset
        )
        if chunks:
            stored.chunks, stored.filters = tuple(chunks), tuple(filters)
        if rows is not None:
            stored.fill = bytes.fromhex(fill)
            stored.table = np.frombuffer(tables, CHUNK_TABLE, rows, position)
            position += stored.table.nbytes
        if written is not None:
            extents, stored.declares_fill = written
            places = np.frombuffer(tables, "<i8", math.prod(extents), position)
            stored.written = places.reshape(extents)
            position += places.nbytes
        for encoding, *parts in composite:
            stored.composite = Composite(encoding, tuple(map(decode, parts)))
        return stored

    return [[Match(tuple(group), decode(code)) for group, code in matches] for matches in nested]
