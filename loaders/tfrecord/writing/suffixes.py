"""Choose the compression that the suffix of a file's name promises."""

import os
import warnings

from crossfeed.errors import DataWarning, callers_level

_WRITTEN = {".gz": "gzip", ".gzip": "gzip", ".z": "zlib", ".zz": "zlib", ".zlib": "zlib"}
_NEVER_WRITTEN = {".bz2": "bzip2", ".lz4": "LZ4", ".xz": "xz", ".zip": "zip", ".zst": "zstd"}


def compression_for(name: str, asked: str | None) -> str:
    """Returns "none", "gzip" or "zlib": the one asked for, or else the one that the name has.

    It warns if the name then promises something else, since other readers go by the name.
    """
    suffix = os.path.splitext(name)[1].lower()
    chosen = (asked or _WRITTEN.get(suffix, "none")).lower()
    promised = (_WRITTEN | _NEVER_WRITTEN).get(suffix, chosen)
    if promised != chosen:
        warnings.warn(
            f"{name!r} is named like a {promised} file, but its compression is {chosen}. End the "
            "name in .gz for gzip, in .zlib for zlib, or in .tfrecord for none.",
            DataWarning,
            stacklevel=callers_level(),
        )
    return chosen
