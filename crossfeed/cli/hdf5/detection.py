"""Find HDF5 files, and recognise them by name or by content."""

from collections.abc import Sequence

from crossfeed.cli.formats import FORMATS
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.files.find import find_files
from crossfeed.loaders.files.local import OpenFiles
from crossfeed.loaders.hdf5.index import SUFFIXES

_FIRST_USER_BLOCK = 512


def find(paths: Sequence[str], open_files: OpenFiles) -> list[SourceFile]:
    return find_files(paths, SUFFIXES, open_files)


def has_name(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def has_content(file: SourceFile) -> bool:
    """Looks for the signature after a user block, whose size is a power of two."""
    signature, offset, size = FORMATS["hdf5"].signature, _FIRST_USER_BLOCK, file.identity().size
    while offset + len(signature) <= size:
        if file.read_bytes(offset, len(signature)) == signature:
            return True
        offset *= 2
    return False
