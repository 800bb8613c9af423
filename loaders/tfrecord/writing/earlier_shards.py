"""Find the files that an earlier write of the same name left, with another number of shards."""

import glob
import warnings
from collections.abc import Collection, Sequence
from pathlib import Path

from crossfeed.errors import DataError, DataWarning, callers_level, listing
from crossfeed.loaders.files.local import LocalFile, OpenFiles
from crossfeed.loaders.tfrecord.compression import compression_of, content
from crossfeed.loaders.tfrecord.framing import split_records
from crossfeed.loaders.tfrecord.protos import parse_example
from crossfeed.loaders.tfrecord.stored_format import DESCRIPTION_KEY

_NUMBER = "[0-9]" * 5
_MAX_RECORD_BYTES = 2**31


def stale_shards(stem: Path, finals: Collection[Path], overwrite: bool) -> list[Path]:
    """Returns the files to remove when `finals` become the dataset that is called `stem`.

    Without `overwrite` there are none, and those that stay get a warning.

    Raises:
        FileExistsError: If one would have to be removed that crossfeed did not write.
    """
    shards = stem.parent.glob(f"{glob.escape(stem.name)}-{_NUMBER}-of-{_NUMBER}")
    others = sorted(path for path in {stem, *shards}.difference(finals) if path.is_file())
    if others and not overwrite:
        warnings.warn(
            f"{str(stem)!r} also exists with another number of shards, whose records stay beside "
            f"the new ones: {_names(others)}. Pass overwrite=True (or --overwrite) to replace "
            "them, or choose another name.",
            DataWarning,
            stacklevel=callers_level(),
        )
        return []
    if foreign := [path for path in others if not _is_own(path)]:
        raise FileExistsError(
            f"{str(stem)!r} also exists with another number of shards, in files that are not "
            f"recognisably crossfeed's own: {_names(foreign)}. Their records would be loaded "
            "too, so remove them, or choose another name."
        )
    return others


def _is_own(path: Path) -> bool:
    """Says whether a file starts with a record of `write_tfrecord`, or is an empty shard."""
    if path.is_symlink():
        return False
    file = LocalFile(str(path), OpenFiles(1))
    size = file.identity().size
    try:
        pieces = content(file, size, compression_of(file, size))
        first = next(split_records(pieces, file.name, _MAX_RECORD_BYTES), None)
    except DataError:
        return False
    if first is None:
        return True
    example = parse_example(first[0])
    entries = [] if example is None else example.features.entries
    return any(entry.key == DESCRIPTION_KEY.encode() for entry in entries)


def _names(paths: Sequence[Path]) -> str:
    return listing([repr(path.name) for path in paths])
