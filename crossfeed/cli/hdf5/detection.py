"""Find HDF5 files, and recognise them by name or by content."""

from collections.abc import Sequence

from crossfeed.loaders.files.finding.find import Found, find_files
from crossfeed.loaders.files.local import OpenFiles
from crossfeed.loaders.hdf5.finding import HDF5, is_hdf5

has_name = HDF5.has_name
has_content = is_hdf5


def find(paths: Sequence[str], open_files: OpenFiles) -> Found:
    return find_files(paths, HDF5, open_files)
