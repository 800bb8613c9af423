"""Let bytes in memory stand where a file is expected."""

from typing import Any

from crossfeed.loaders.files.base import Identity, Ranges, SourceFile


class MemoryFile(SourceFile):
    """A contiguous buffer of bytes. Without one it only lends a name, such as a folder's."""

    local_path = None

    def __init__(self, name: str, buffer: Any = b"") -> None:
        self.name, self.memory = name, memoryview(buffer)
        self._identity = Identity(len(self.memory), "", 0)

    def identity(self) -> Identity:
        return self._identity

    def read_ranges(self, ranges: Ranges) -> None:
        for offset, view in ranges:
            if offset + len(view) > len(self.memory):
                raise self._too_short(offset, len(view))
            view[:] = self.memory[offset : offset + len(view)]
