"""What an array format supplies: a file with an index of where its datasets' bytes lie."""

import abc
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from crossfeed.errors import DataError
from crossfeed.loaders.arrays import dtypes
from crossfeed.loaders.arrays.geometry import HyperslabReader
from crossfeed.loaders.arrays.storage.layouts import DatasetLayout, FileRecord, Lookup, Meaning
from crossfeed.loaders.files.base import Identity, SourceFile

if TYPE_CHECKING:
    from crossfeed.loaders.arrays.indexing.unwritten import MissingReport

_refreshing = threading.RLock()


class IndexedFile(abc.ABC):
    """A file and its `record`, which holds what each lookup found. Each format subclasses this.

    Readers call `refresh` after reading, before they trust the bytes.
    """

    __slots__ = ("_lookups", "holders", "identity", "record", "source", "version")

    changes: ClassVar[int] = 0
    """Counts changes to any file, so that one comparison tells that no record has changed."""

    missing: "MissingReport | None" = None
    """Is told of missing chunks, if some may turn up only as they are read."""

    def __init__(
        self, source: SourceFile, identity: Identity, lookups: Sequence[Lookup], record: FileRecord
    ) -> None:
        self.source, self.identity, self._lookups, self.record = source, identity, lookups, record
        self.version = 0
        """The value of `changes` when this file last changed. Earlier reads of it are void."""
        self.holders: dict[str, tuple[SourceFile, Identity]] = {}
        """The files that external links lead to."""

    @abc.abstractmethod
    def reindex(self) -> FileRecord:
        """Runs the lookups again on the file as it is now, without any cache."""

    @abc.abstractmethod
    def open_fallback(self, layout: DatasetLayout) -> HyperslabReader:
        """Returns the format's own reader, for a dataset that cannot be read directly."""

    def meaning(self, layout: DatasetLayout) -> Meaning:
        """Returns the shape that a dataset has for the user. A convention may change it."""
        shape = layout.shape[::-1] if layout.reversed_axes else layout.shape
        return Meaning(shape, layout.dtype, layout.reversed_axes)

    def source_of(self, layout: DatasetLayout) -> SourceFile:
        return self.holders[layout.holder][0] if layout.holder else self.source

    def identity_of(self, layout: DatasetLayout) -> Identity:
        """Returns a state that changes with a dataset's values, to store results under."""
        return self.identity

    def covers_its_values(self) -> bool:
        """Says whether every change of a value changes the identity of this file or of a holder."""
        return not any(
            match.found.access == "linked"
            if isinstance(match.found, DatasetLayout)
            else match.elsewhere
            for matches in self.record
            for match in matches
        )

    def refresh(self) -> None:
        """Indexes a file again if it was touched or edited in place, and refuses greater changes.

        Merely opening a file for writing changes its time, and that must not end a training run.
        """
        for holder, identity in self.holders.values():
            if _current_identity(holder)[:3] != identity[:3]:
                raise changed(holder, " The target of a link may not be edited either.")
        if self.source.is_still(self.identity):
            return
        with _refreshing:
            identity = _current_identity(self.source)
            if identity == self.identity:
                return
            if identity.origin != self.identity.origin or self.source.local_path is None:
                raise changed(self.source)
            self._index_again()
            # Last, because a reader that finds it current goes on without taking the lock.
            self.identity = identity

    def _index_again(self) -> None:
        """Replaces the record with one of the same outline, and so voids all earlier reads."""
        try:
            record = self.reindex()
        except DataError as error:
            raise changed(self.source, f" Now: {error}") from error
        with _refreshing:
            if _outline(record) != _outline(self.record):
                raise changed(self.source)
            self.record = record
            self.version = IndexedFile.changes + 1
            IndexedFile.changes = self.version


def _outline(record: FileRecord) -> list[Any]:
    """Returns the parts of a record that decide a loader's length, shapes and attributes."""

    def outline(found: Any) -> Any:
        if isinstance(found, np.ndarray):
            return repr(found.tolist())
        return found.shape, dtypes.to_text(found.dtype), found.convention, found.holder

    return [[(match.group, outline(match.found)) for match in matches] for matches in record]


def _current_identity(source: SourceFile) -> Identity:
    try:
        return source.identity()
    except OSError as error:
        raise changed(source, " It can no longer be found.") from error


def changed(source: SourceFile, detail: str = "") -> DataError:
    return DataError(
        f"{source.name!r} has changed since the loader was built: it was replaced, grown or "
        f"truncated.{detail} Build the loader again once the file is complete."
    )
