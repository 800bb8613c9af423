"""List the members of a zip archive, and find where their bytes lie."""

import contextlib
import lzma
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from typing import IO, Any

from isal import isal_zlib

from crossfeed.errors import DamageError, DataError, printable
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.files.stream import Stream

SIGNATURE = b"PK\x03\x04"

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # The signature, and the sizes of the name and extras.
_ENCRYPTED = 0x1
_LIKELY_HEADER_BYTES = 256  # Besides the name.
_DAMAGE: tuple[Any, ...] = (
    *(zipfile.BadZipFile, zlib.error, isal_zlib.error, lzma.LZMAError, struct.error),
    *(EOFError, OSError, ValueError, OverflowError, NotImplementedError),
)


class Zip:
    """Holds the directory of a local or remote archive. It is thread-safe, and keeps no file open.

    Raises:
        DamageError: If the archive or a member is damaged.
    """

    def __init__(self, source: SourceFile) -> None:
        self.source, self._size = source, source.identity().size
        with self._reporting("its directory"):
            self._archive = zipfile.ZipFile(Stream(source))
        listed = (each for each in self._archive.infolist() if not each.is_dir())
        self.members = {each.filename: each for each in listed}
        """The files by name. Of two with one name the later counts, as in `zipfile`."""

    def stored_offset(self, name: str) -> int | None:
        """Returns where a member's `file_size` bytes begin, or None if they are compressed.

        It costs one small read, since only a member's own header tells how long that header is.
        """
        member = self._readable(name)
        if member.compress_type != zipfile.ZIP_STORED:
            return None
        with self._reporting(repr(name)):
            if not 0 <= member.header_offset < self._size:
                raise zipfile.BadZipFile("it lies outside the file")
            header = self.source.read_bytes(member.header_offset, _LOCAL_HEADER.size)
            signature, *sizes = _LOCAL_HEADER.unpack(header)
            offset: int = member.header_offset + _LOCAL_HEADER.size + sum(sizes)
            fits = member.compress_size == member.file_size <= self._size - offset
            if signature != SIGNATURE or not fits:
                raise zipfile.BadZipFile("its header disagrees with the directory")
        return offset

    def read(self, names: Sequence[str], max_bytes: int) -> list[bytes]:
        """Returns small members, cut to `max_bytes`, and checks the CRC of each that is whole.

        Unlike `open`, it takes no lock, and asks for all of them at once.
        """
        ranges = {}
        for member in map(self._readable, names):
            is_plain = member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
            fits = max(member.file_size, member.compress_size) <= max_bytes
            if is_plain and fits and 0 <= (start := member.header_offset) < self._size:
                size = _LIKELY_HEADER_BYTES + len(member.filename) + member.compress_size
                ranges[member.filename] = (
                    start,
                    memoryview(bytearray(min(size, self._size - start))),
                )
        self.source.read_ranges(list(ranges.values()))
        found = []
        for name in names:
            content = _unpacked(self.members[name], ranges[name][1]) if name in ranges else None
            if content is None:  # It is unusual, or damaged in a way that zipfile will name.
                with self.open(name) as stream:
                    content = stream.read(max_bytes)
            found.append(content)
        return found

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        """Opens a member of any compression. Its CRC is checked once its last byte is read."""
        member = self._readable(name)
        with self._reporting(repr(name)), self._archive.open(member) as stream:
            yield stream

    def _readable(self, name: str) -> zipfile.ZipInfo:
        member = self.members[name]
        if member.flag_bits & _ENCRYPTED:
            raise DataError(f"{name!r} in {self.source.name!r} is encrypted. Unpack the archive.")
        return member

    @contextlib.contextmanager
    def _reporting(self, part: str) -> Iterator[None]:
        try:
            yield
        except _DAMAGE as error:
            raise DamageError(
                f"{self.source.name!r} is damaged, truncated or no zip archive that Python reads, "
                f"at {part}: {printable(error)}. Copy or download it again."
            ) from error


def _unpacked(member: zipfile.ZipInfo, stored: memoryview) -> bytes | None:
    """Returns a member's content from the bytes that begin with its header, if they hold it."""
    with contextlib.suppress(*_DAMAGE):
        _, *sizes = _LOCAL_HEADER.unpack_from(stored)
        content = bytes(stored[_LOCAL_HEADER.size + sum(sizes) :][: member.compress_size])
        if member.compress_type == zipfile.ZIP_DEFLATED:
            content = isal_zlib.decompressobj(-15).decompress(content, member.file_size + 1)
        if len(content) == member.file_size and isal_zlib.crc32(content) == member.CRC:
            return content
    return None
