"""Define what each kind of source provides: splits of encoded images with their labels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from crossfeed.errors import DataError
from crossfeed.loaders.core.ordering.order import SampleIds
from crossfeed.loaders.files.base import SourceFile, wait_until_changes_would_show
from crossfeed.loaders.files.inodes import lasting_states
from crossfeed.loaders.images.store import digest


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
        states = lasting_states([identity for _, identity in self._states])
        self.digest = digest(
            [(name, split.selection) for name, split in splits.items()],
            [(file.name, *state) for (file, _), state in zip(self._states, states, strict=True)],
            collection.upright,
        )
        wait_until_changes_would_show(identity for _, identity in self._states)

    def check_unchanged(self) -> None:
        for file, identity in self._states:
            if not file.is_still(identity):
                raise DataError(f"{file.name!r} changed while it was being loaded. Load again.")
