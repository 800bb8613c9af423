"""Define what each kind of source provides: splits of encoded images with their labels."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from crossfeed.errors import DataError
from crossfeed.loaders.core.order import SampleIds
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.images.store import digest

# How long after a change a second one can leave a file's times as they were.
_TICK_SECONDS, _COARSE_TICK_SECONDS = 0.02, 2.0


class Encoded(NamedTuple):
    data: bytes
    label: int
    where: str
    """Names the image, in words that can start an error message."""


@dataclass(frozen=True)
class Split:
    size: int
    files: Sequence[SourceFile]
    read: Callable[[SampleIds], list[Encoded]]
    selection: str
    """A digest of what, beside the files' content, decides the samples and their labels."""


@dataclass(frozen=True)
class Collection:
    splits: dict[str, Split]
    """Holds "train", and "test" if there is a labelled test split."""
    class_names: tuple[str, ...]
    declared_shape: tuple[int | None, int | None, int | None] = (None, None, None)
    upright: bool = False
    """Turn photographs as their EXIF orientation says."""


class Snapshot:
    """Records the state of a collection's files, and waits until any later change would show."""

    def __init__(self, collection: Collection) -> None:
        splits = collection.splits
        self._states = [(f, f.identity()) for split in splits.values() for f in split.files]
        self.is_reliable = all(identity.origin for _, identity in self._states)
        self.digest = digest(
            [(name, split.selection) for name, split in splits.items()],
            [(file.name, *identity) for file, identity in self._states],
            collection.upright,
        )
        now, wait = time.time(), 0.0
        for _, identity in self._states:
            latest = max(identity.modified_ns, identity.changed_ns)
            tick = _TICK_SECONDS if latest % 10**9 else _COARSE_TICK_SECONDS
            wait = max(wait, tick - abs(now - latest / 1e9))
        time.sleep(wait)

    def check_unchanged(self) -> None:
        for file, identity in self._states:
            if not file.is_still(identity):
                raise DataError(f"{file.name!r} changed while it was being loaded. Load again.")
