"""The part of `verify` for arrays that a `Lister` finds: read every stored value of a file."""

import math
from collections.abc import Iterable, Iterator

from crossfeed.cli.arrays.commands import ArrayData
from crossfeed.cli.arrays.contents import Contents
from crossfeed.cli.arrays.keys import Member
from crossfeed.cli.arrays.matrices import check_matrix
from crossfeed.cli.arrays.reading import pieces
from crossfeed.cli.commands import verify
from crossfeed.cli.terminal import counted
from crossfeed.errors import DataError
from crossfeed.loaders.arrays.sparse.matrix import parts_of
from crossfeed.loaders.files.base import SourceFile

CHECKSUMS = frozenset({"fletcher32", "gzip", "zlib", "bzip2", "crc32", "crc32c", "adler32"})
"""The filters under which a changed byte shows."""


class ArrayChecker(verify.Checker):
    def __init__(self, data: ArrayData) -> None:
        super().__init__(data)
        self._lister = data.lister()
        keys = data.contents().find(data.wanted) if data.wanted else []
        self._wanted = {
            (member.holder, stored.name)
            for key in keys
            for member in key.members
            for stored in (member.stored, *parts_of(member.stored))
        }

    def __str__(self) -> str:
        return f"{counted(self.count, 'dataset')} read"

    def problems(self, source: SourceFile, advance: verify.Advance) -> Iterator[str]:
        contents = Contents(self._lister, 0)
        members = self._lister.members(source, contents)
        yield from contents.problems
        if self._wanted:
            members = [each for each in members if (each.holder, each.stored.name) in self._wanted]
        arrays = {each.stored.name: each for each in members if not each.stored.composite}
        done, total = 0, sum(math.prod(each.stored.shape) for each in arrays.values())
        size = source.identity().size
        for member in members:
            try:
                if member.stored.composite:
                    check_matrix(member.stored, source, lambda part: arrays[part.name].open())
                    continue
                for values in self.read(member, source):
                    advance((done := done + values) / max(total, 1) * size)
            except DataError as error:
                yield str(error)
            else:
                self.count += 1
                self.unchecked += CHECKSUMS.isdisjoint(member.filters)
        names = {member.name for member in members}
        self.unwritten += [str(each) for each in contents.unwritten if each.key in names]

    def read(self, member: Member, source: SourceFile) -> Iterable[int]:
        """Reads a dataset, and yields the number of values in each piece."""
        stored, values = member.stored, member.open()
        return (values.read(each).size for each in pieces(stored, stored.chunks, stored.written))
