"""Decide what a file's name says of it, and how names sort."""

import re
import urllib.parse
from collections.abc import Collection, Sequence
from typing import Any

PARTIAL_ENDINGS = (".part", ".partial", ".filepart", ".crdownload", ".download", ".incomplete")
LEFTOVER = re.compile(
    r"(?:\.(?:bak|backup|bk|old|orig|save|tmp|temp)(?:[._-]?[0-9][0-9_-]*)?|\.~[0-9]+~|~|"
    + "|".join(map(re.escape, PARTIAL_ENDINGS))
    + r")+\Z",
    re.IGNORECASE,
)
"""Matches the ending that marks a backup or an unfinished copy."""
COMPRESSED_ENDINGS = (".gz", ".gzip", ".z", ".zz", ".zlib", ".bz2", ".xz", ".lzma", ".zst", ".lz4")

_DIGITS = re.compile(r"([0-9]+)")
# What macOS's zips, Synology, QNAP, NetApp, Windows and fsck keep among a user's files.
_SYSTEM_FOLDERS = {
    *("__MACOSX", "@eaDir", "#recycle", "#snapshot", "@Recycle", "@Recently-Snapshot"),
    *("@__thumb", "~snapshot", "$RECYCLE.BIN", "System Volume Information", "lost+found"),
}
_COMMON_ENDINGS = (
    *(".txt", ".md", ".rst", ".log", ".json", ".jsonl", ".yaml", ".yml", ".toml", ".xml", ".html"),
    *(".csv", ".tsv", ".parquet", ".npy", ".npz", ".pkl", ".pt", ".pth", ".py", ".ipynb", ".sh"),
    *(".png", ".jpg", ".jpeg", ".gif", ".tif", ".tiff", ".pdf", ".mp4", ".wav", ".md5", ".sha256"),
    *(".db", ".sqlite"),
)


def natural_key(path: str) -> tuple[Any, ...]:
    """Return a key that sorts "run2/b" before "run10/a", and "folder/a" before "folder-2"."""
    parts: list[Any] = _DIGITS.split(path.replace("/", "\0"))
    parts[1::2] = map(int, parts[1::2])
    return parts, path


def distinct_names(paths: Sequence[str]) -> list[str]:
    """Return each file's name, with its folders below the one that holds all files of that name."""
    split = [path.split("/") for path in paths]
    shared: dict[str, list[str]] = {}
    for *folders, name in split:
        known = shared.setdefault(name, folders)
        while known != folders[: len(known)]:
            known.pop()
    return ["/".join(parts[len(shared[parts[-1]]) :]) for parts in split]


def is_hidden(name: str) -> bool:
    """Tell whether a name is a dot file, or a folder that a system keeps for itself."""
    return name.startswith(".") or name in _SYSTEM_FOLDERS


def is_wanted(name: str, suffixes: Collection[str]) -> bool:
    return not is_hidden(name) and name.lower().endswith(tuple(suffixes))


def is_of_common_format(name: str) -> bool:
    """Tell whether a name ends like the notes, tables and pictures that lie beside datasets."""
    return name.lower().endswith(_COMMON_ENDINGS)


def without_numbers(name: str) -> str:
    """Return the pattern that a name shares with the others of its numbered series."""
    return _DIGITS.sub("0", name)


def without_compression(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(COMPRESSED_ENDINGS) else name


def unescaped(name: str) -> str:
    """Return a file's name without the percent signs of a web address."""
    return urllib.parse.unquote(name) if name.startswith(("http://", "https://")) else name
