"""Check the members that `np.savez` stored. A CRC covers a whole one, so no sample's read can."""

import contextlib
import warnings
from collections.abc import Sequence

from crossfeed.errors import DataError, DataWarning, callers_level, listing
from crossfeed.loaders.files.index_store import IndexStore
from crossfeed.loaders.npy.index import NpyFile
from crossfeed.loaders.progress import progress_bar

_MAX_REMOTE_BYTES = 2**26


def damage_in(files: Sequence[NpyFile]) -> dict[NpyFile, DataError]:
    """Returns the files with a wrong CRC. A sound member is read only once, over all runs.

    Remote members past a budget get a warning instead, as checking them would download them all.
    """
    members = [(file, *member) for file in files for member in file.stored_members()]
    if not members:
        return {}
    damage: dict[NpyFile, DataError] = {}
    unchecked, room = dict[str, None](), _MAX_REMOTE_BYTES
    with (
        contextlib.closing(IndexStore("npy")) as store,
        progress_bar("Checking CRCs", sum(size for *_, size in members), "B") as bar,
    ):
        for file, name, size in members:
            entry = f"{file.source.name}/{name}"
            if store.get(entry, file.identity, lambda is_sound, _: is_sound):
                bar.update(size)
            elif file.source.local_path is None and size > room:
                unchecked[repr(file.source.name)] = None
            else:
                room -= size * (file.source.local_path is None)
                try:
                    file.archive.check(name, bar.update)
                except DataError as error:
                    damage.setdefault(file, error)
                else:
                    store.put(entry, file.identity, True, b"")
    if unchecked:
        message = (
            f"The CRCs in {listing([*unchecked])} are not checked, since that would download the "
            "arrays whole. Pass remote=Remote(download=True), or check them once with `crossfeed "
            "verify` and filter this warning."
        )
        warnings.warn(message, DataWarning, stacklevel=callers_level())
    return damage
