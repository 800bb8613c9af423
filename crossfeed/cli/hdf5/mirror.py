"""Tell where the copies of HDF5 files go, and which earlier copies have lost their source."""

import hashlib
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

from crossfeed.cli.commands.convert import Request, is_one_file
from crossfeed.cli.data import Data
from crossfeed.cli.hdf5 import writing
from crossfeed.cli.isolation import each_file
from crossfeed.cli.recognition import format_by_name
from crossfeed.cli.terminal import RefusalError
from crossfeed.errors import DataError, DataWarning, listing
from crossfeed.loaders.files.local import LocalFile, OpenFiles
from crossfeed.loaders.files.names import is_hidden


class Mirror:
    """Lays out the copies in DST as their sources lie in SRC."""

    def __init__(self, data: Data, request: Request) -> None:
        target, names = request.target, [file.name for file in data.files]
        is_single = not request.is_folder and is_one_file(data)
        if not (request.is_folder or is_single) and format_by_name(target.name):
            raise RefusalError("Each file of SRC is rechunked by itself, so DST must be a folder.")
        top = self._pattern = os.path.abspath(os.path.expanduser(data.paths[0]))
        self._is_whole_folder = os.path.isdir(top)
        if not self._is_whole_folder:
            top = os.path.commonpath([os.path.dirname(name) for name in names])
        elif target.resolve().is_relative_to(Path(top).resolve()):
            raise RefusalError("DST lies in SRC, which would then hold every sample twice.")
        self._target, self._top, self._real_top = target, top, os.path.realpath(top)
        relative = {name: os.path.relpath(name, top) for name in names}
        self.finals = {name: target if is_single else target / relative[name] for name in names}
        self.origins = {name: self._origin(relative[name]) for name in names}

    def stale_copies(self) -> list[Path]:
        """Returns the copies of files that SRC no longer has, and warns of other data in DST."""
        if not self._is_whole_folder:  # A file or a glob says nothing of the rest of DST.
            self._warn_of_lost_matches()
            return []
        stale, unproven, unrelated = [], [], []
        paths = sorted(set(self._files_in_target()).difference(self.finals.values()))
        files = [LocalFile(str(path), OpenFiles(1)) for path in paths if path.is_file()]
        for file, found in each_file(lambda file: writing.read_mark(Path(file.name)), files):
            path, mark = Path(file.name), {} if isinstance(found, DataError) else found
            if mark is None:
                continue
            if path.is_symlink() or mark.get("from") != "hdf5":
                unrelated.append(repr(str(path)))
            elif "origin" not in mark:
                unproven.append(repr(str(path)))
            elif self._has_lost_its_source(path, mark["origin"]):
                stale.append(path)
            else:
                unrelated.append(repr(str(path)))
        if unproven:
            raise RefusalError(
                "DST holds copies that SRC has no file for, and that do not say where they came "
                f"from: {listing(unproven)}. Remove or move them, or choose another DST."
            )
        if unrelated:
            warnings.warn(
                f"DST holds other HDF5 files: {listing(unrelated)}. They stay, and may "
                "load with the new ones. Remove them, or give each SRC a DST of its own.",
                DataWarning,
                stacklevel=2,
            )
        return stale

    def _warn_of_lost_matches(self) -> None:
        """Warns of files in DST whose source the glob would have matched, were it still there."""
        if os.path.exists(self._pattern):
            return
        lost = []
        for path in sorted(self._files_in_target()):
            source = Path(self._top, os.path.relpath(path, self._target))
            if source.match(self._pattern) and not source.exists():
                lost.append(repr(str(path)))
        if lost:
            warnings.warn(
                f"DST holds files that SRC has none for: {listing(lost)}. They stay, and may load "
                "with the new ones. Remove them, or give a whole folder as SRC.",
                DataWarning,
                stacklevel=2,
            )

    def _has_lost_its_source(self, copy: Path, origin: object) -> bool:
        relative = os.path.relpath(copy, self._target)
        return origin == self._origin(relative) and not Path(self._real_top, relative).exists()

    def _origin(self, relative: str) -> str:
        # A hash, so that a copy that is passed on does not tell its maker's folders.
        return hashlib.sha256(os.fsencode(os.path.join(self._real_top, relative))).hexdigest()[:32]

    def _files_in_target(self) -> Iterator[Path]:
        for folder, children, names in os.walk(self._target):
            children[:] = [name for name in children if not is_hidden(name)]
            if os.path.realpath(folder) == self._real_top:
                children.clear()
            else:
                yield from (Path(folder, name) for name in names if not is_hidden(name))
