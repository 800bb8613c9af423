"""Find image files, which are known by their names alone."""

from collections.abc import Sequence

from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.files.finding.find import Finder, Found
from crossfeed.loaders.files.finding.kinds import ending_in
from crossfeed.loaders.files.local import OpenFiles
from crossfeed.loaders.files.names import natural_key
from crossfeed.loaders.images.pixels import SUFFIXES

_IMAGES = ending_in(SUFFIXES)

has_name = _IMAGES.has_name


def has_content(file: SourceFile) -> bool:
    return False


def find(paths: Sequence[str], open_files: OpenFiles) -> Found:
    """Finds every image, whatever the folders are like, since `verify` needs no classes."""
    finder, found = Finder(_IMAGES, open_files), Found()
    for path in paths:
        listed = finder.list_all(path)
        files = [file for file in listed.matched + listed.inside if has_name(file.name)]
        files = [file for file in files if file.name not in listed.broken_links]
        if not files:
            raise FileNotFoundError(f"There are no images under {path!r}.")
        files.sort(key=lambda file: natural_key(file.name))
        found += files if files[0].local_path else finder.fetched_alike(files)
        found.unreadable += listed.broken_links
    return found
