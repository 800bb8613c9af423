"""Present a file to libraries that expect a file object."""

import io
import os
from typing import Any

from crossfeed.loaders.files.base import SourceFile


class Stream(io.RawIOBase):
    """Reads a file from a position that can be moved."""

    def __init__(self, source: SourceFile) -> None:
        self._source = source
        self._size = source.identity().size
        self._position = 0

    def __repr__(self) -> str:
        return self._source.name

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError("A position lies before the start of the file")  # zipfile expects this.
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(0, self._size - self._position)]
        self._source.read_ranges([(self._position, view)])
        self._position += len(view)
        return len(view)
