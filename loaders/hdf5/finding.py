"""Recognise HDF5 files by their names or their content."""

import dataclasses

from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.files.finding.kinds import ending_in

SUFFIXES = (
    *(".h5", ".hdf5", ".hdf", ".he5", ".hf5", ".h5py", ".h5ad", ".nwb"),
    *(".nc", ".nc4", ".mat", ".nxs", ".nx", ".nx5", ".cxi"),
)
_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_FIRST_USER_BLOCK = 512


def is_hdf5(file: SourceFile) -> bool:
    """Looks for the signature at the start, and after a user block of any power of two."""
    offset, size = 0, file.identity().size
    while offset + len(_SIGNATURE) <= size:
        if file.read_bytes(offset, len(_SIGNATURE)) == _SIGNATURE:
            return True
        offset = 2 * offset or _FIRST_USER_BLOCK
    return False


HDF5 = dataclasses.replace(ending_in(SUFFIXES), has_content=is_hdf5, signature=_SIGNATURE)
