"""Keep the scan of each file between runs, in a file of its own under the cache folder.

An entry is a checksum, a line of JSON, and two int64 arrays. It serves only the very file that
it was made from. Any failure here costs a fresh scan and nothing else.
"""

import contextlib
import hashlib
import json
import os
import secrets
import zlib
from pathlib import Path

import numpy as np

from crossfeed.loaders.files.base import Identity
from crossfeed.loaders.files.cache_folder import cache_folder
from crossfeed.loaders.tfrecord.framing import Damage, Place
from crossfeed.loaders.tfrecord.parsing.survey import Survey
from crossfeed.loaders.tfrecord.scan import Losses, Scan

_FOLDER = "tfrecord-index-v1"


def cached_scan(name: str, identity: Identity) -> Scan | None:
    try:
        with _entry(name).open("rb") as file:
            checksum, line = file.read(4), file.readline()
            tables = file.read()
    except OSError:
        return None
    if checksum != _checksum(line, tables):
        return None
    owner, totals, (records, file_ends, examples), survey, edge_count = json.loads(line)
    if owner != [name, *identity]:
        return None
    compression, count, total_bytes, largest = totals
    damage = [Damage(Place(*place), *rest) for place, *rest in examples]
    numbers = np.frombuffer(tables, "<i8")
    return Scan(
        compression,
        count,
        total_bytes,
        largest,
        Losses(records, file_ends, damage),
        survey and Survey.from_json(survey),
        numbers[:edge_count],
        numbers[edge_count:],
    )


def store_scan(name: str, identity: Identity, scan: Scan) -> None:
    content = [
        [name, *identity],
        [scan.compression, scan.count, scan.total_bytes, scan.largest],
        [scan.losses.records, scan.losses.file_ends, scan.losses.examples],
        scan.survey and scan.survey.to_json(),
        len(scan.edges),
    ]
    line = json.dumps(content).encode() + b"\n"
    tables = np.concatenate([scan.edges, scan.skipped], dtype="<i8").tobytes()
    entry = _entry(name)
    draft = entry.with_suffix(f".{secrets.token_hex(8)}")
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("xb") as file:
            file.writelines([_checksum(line, tables), line, tables])
        draft.replace(entry)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()


def _entry(name: str) -> Path:
    return cache_folder() / _FOLDER / hashlib.sha256(os.fsencode(name)).hexdigest()


def _checksum(line: bytes, tables: bytes) -> bytes:
    return zlib.crc32(tables, zlib.crc32(line)).to_bytes(4, "little")
