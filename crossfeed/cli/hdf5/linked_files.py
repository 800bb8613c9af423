"""List the files that HDF5 files refer to: by external links, as virtual sources, as storage."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import h5py

from crossfeed.cli.hdf5 import walk
from crossfeed.cli.watchdog import working_on
from crossfeed.errors import DataError
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.files.local import LocalFile, OpenFiles
from crossfeed.loaders.hdf5 import linked
from crossfeed.loaders.hdf5.opening import H5PY_ERRORS, opened


def linked_files(sources: Sequence[SourceFile]) -> Iterator[tuple[str, str]]:
    """Yields pairs of a file and an existing one that it refers to, along chains of any length."""
    pending = [source for source in sources if source.local_path == source.name]
    seen = {_place(source.name) for source in pending}
    while pending:
        for holder, path in _references(pending.pop()):
            if os.path.isfile(path) and (place := _place(path)) not in seen:
                seen.add(place)
                pending.append(LocalFile(path, OpenFiles(1)))
                yield holder, path


def _link_target(name: str, holder: str) -> str:
    """Returns the path at which HDF5 finds the file that an external link in `holder` names."""
    return linked.locate(name, holder, "HDF5_EXT_PREFIX")


def relinked(source: SourceFile, final: Path, copies: Mapping[str, Path], link: str) -> str:
    """Points an external link at its target's copy if there is one, and else at the target."""
    if source.local_path != source.name:  # What a remote file names is no file of this machine.
        return link
    target = os.path.realpath(_link_target(link, source.name))
    if copy := copies.get(target):
        # The copy's own name is not resolved: a symlink there is about to be replaced.
        target = os.path.join(os.path.realpath(copy.parent), copy.name)
    elif not os.path.exists(target) or (os.path.isabs(link) and os.path.exists(link)):
        return link
    return os.path.relpath(target, os.path.realpath(final.parent))


def _place(path: str) -> tuple[str, str]:
    # Relative names start at the folder through which a file was opened, so that counts too.
    return os.path.realpath(os.path.dirname(path)), os.path.realpath(path)


def _references(source: SourceFile) -> list[tuple[str, str]]:
    found = []
    # External storage is no HDF5 file, and whoever reads a damaged file or object reports it.
    with working_on(source.name), contextlib.suppress(DataError), opened(source) as file:
        for entry in walk.walk(file, source):
            if not (entry.problem or entry.is_alias):
                with contextlib.suppress(DataError, *H5PY_ERRORS):
                    for path in _paths_in(entry.item):
                        found.append((entry.holder.name, path))
    return found


def _paths_in(item: h5py.HLObject) -> Iterator[str]:
    holder = item.file.filename
    if isinstance(item, h5py.Group):
        for child in item.id:
            if item.id.links.get_info(child).type == h5py.h5l.TYPE_EXTERNAL:
                yield _link_target(os.fsdecode(item.id.links.get_val(child)[0]), holder)
    elif isinstance(item, h5py.Dataset):
        for name in {mapping.file_name for mapping in linked.mappings(item)} - {"."}:
            yield linked.locate(name, holder)
        if item.external:
            try:
                prefix = linked.storage_prefix(item, holder)
            except DataError:  # One piece is lost, but the others still hold values.
                prefix = os.path.dirname(holder)
            yield from (os.path.join(prefix, name) for name, _, _ in item.external)
