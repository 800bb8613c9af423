"""Write records to hidden partial files, which get their final names once all are complete."""

import os
import secrets
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from isal import isal_zlib

from crossfeed.loaders.files.atomic_write import discard, publish, refuse_existing, refuse_special
from crossfeed.loaders.tfrecord.compression import WINDOW_BITS
from crossfeed.loaders.tfrecord.framing import framed
from crossfeed.loaders.tfrecord.writing.earlier_shards import stale_shards

_BUFFER_BYTES = 2**24  # Over all shards.
_MAX_BYTES_PER_SHARD = 2**20


class _Draft:
    """Buffers one shard, and opens its file only to append, so shards need not fit `ulimit -n`."""

    def __init__(self, final: Path, compression: str | None) -> None:
        self.final = final
        self.path = final.with_name(f".crossfeed-{secrets.token_hex(8)}.partial")
        self.pending = bytearray()
        self._deflater: Any = compression and isal_zlib.compressobj(wbits=WINDOW_BITS[compression])

    def flush(self, last: bool = False) -> None:
        data, self.pending = self.pending, bytearray()
        if self._deflater:
            data = self._deflater.compress(data) + (self._deflater.flush() if last else b"")
        with self.path.open("r+b") as file:  # Unlike "ab", this fails if the draft was deleted.
            file.seek(0, os.SEEK_END)
            file.write(data)


class RecordOutput:
    """Deals records to the files in turn."""

    def __init__(
        self, stem: Path, paths: Sequence[Path], compression: str | None, overwrite: bool
    ) -> None:
        for path in paths:
            refuse_special(path)
            if not overwrite:
                refuse_existing(path)
        stale = stale_shards(stem, paths, overwrite)
        self._stem, self._overwrite = stem, overwrite
        self._drafts = [_Draft(path, compression) for path in paths]
        self._flush_bytes = min(_MAX_BYTES_PER_SHARD, _BUFFER_BYTES // len(paths))
        self._count = 0
        self._discard = weakref.finalize(self, discard, [d.path for d in self._drafts], os.getpid())
        paths[0].parent.mkdir(parents=True, exist_ok=True)
        for draft in self._drafts:
            # The file that it replaces may be private. `publish` gives it that one's mode.
            is_private = bool(stale) or draft.final.exists()
            draft.path.touch(0o600 if is_private else 0o666, exist_ok=False)

    def write(self, record: bytes) -> None:
        self._check_open()
        draft = self._drafts[self._count % len(self._drafts)]
        self._count += 1
        draft.pending += framed(record)
        if len(draft.pending) >= self._flush_bytes:
            try:
                draft.flush()
            except BaseException:  # Part of the buffer is lost, so the file must never appear.
                self._discard()
                raise

    def finish(self, keep: bool) -> None:
        try:
            if keep:
                self._check_open()
                for draft in self._drafts:
                    draft.flush(last=True)
                finals = {draft.path: draft.final for draft in self._drafts}
                # The folder may have changed during a long write.
                stale = stale_shards(self._stem, finals.values(), True) if self._overwrite else []
                publish(finals, self._overwrite, stale)
        finally:
            self._discard()

    def _check_open(self) -> None:
        if not self._discard.alive:
            raise ValueError("The writer is closed, or an earlier write to the disk failed.")
