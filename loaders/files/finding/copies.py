"""Tell backups and copies from their originals. The name suggests one, and the bytes decide."""

import collections
import contextlib
import functools
import re
import zlib
from collections.abc import Iterator, Sequence

from crossfeed.errors import DataError, listing
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.files.names import LEFTOVER, unescaped, without_compression

# What browsers, file managers, sync clients and people put before a suffix or after a folder.
_MARK = re.compile(
    r"(?: ?\([0-9]+\)| \([^()]*copy[^()]*\)|\.sync-conflict-[\w-]+|~| [0-9]"
    r"|(?: - |[ ._-])(?:copy|bak|backup|old|orig|tmp)(?:[ _-]?[0-9]+)?)+(?=\.|\Z)"
    r"|\.[0-9]\Z|\Acopy of |\A(?:backups?|bak|old)\Z",
    re.IGNORECASE,
)
_BACKUP = re.compile(
    r"(?<![a-z])(?:bak|backups?|conflict(?:ed)?)(?![a-z])|\.(?:\w+[_-])?(?:old|orig)\b|~", re.I
)
_DIGITS_AS_ZERO = str.maketrans("123456789", "0" * 9)
_FIRST_BYTES, _MAX_BLOCK_BYTES = 2**16, 2**23
_ZLIB_OR_GZIP = 32 + zlib.MAX_WBITS


def without_copies(files: Sequence[SourceFile], notes: list[str]) -> list[SourceFile]:
    """Leaves out the copies of other files in the list. Adds to `notes` what users should know."""
    by_name = {unescaped(file.name): file for file in files}
    # Files in a numbered series differ in digits only, so one test clears them all.
    is_marked = functools.cache(_is_marked)
    unmarked_folder = functools.cache(_unmarked_path)
    left_out: dict[str, str] = {}
    doubtful: list[str] = []
    twins: set[str] = set()
    orphans = collections.defaultdict(list)
    for name, file in by_name.items():
        folder, _, base = name.rpartition("/")
        shorter = f"{folder}/{base.rpartition('.')[0]}"  # Tools add endings of every kind.
        has_mark = unmarked_folder(folder) != folder or is_marked(base.translate(_DIGITS_AS_ZERO))
        if not (has_mark or shorter in by_name):
            continue
        if (plain := without_compression(name)) != name and plain in by_name:
            same = _unpacks_to(file, by_name[plain])
            if same:
                twins.add(file.name)
            elif same is None:
                doubtful.append(f"{file.name!r} of {by_name[plain].name!r}")
            continue
        bare = LEFTOVER.sub("", base)
        unmarked = _MARK.sub("", bare)
        guesses = f"{folder}/{bare}", f"{folder}/{unmarked}", f"{unmarked_folder(folder)}/{base}"
        guess = next((each for each in (*guesses, shorter) if each != name and each in by_name), "")
        if not guess:
            orphans[guesses[1]].append(file)
            continue
        pair = f"{file.name!r} of {by_name[guess].name!r}"
        if guess == guesses[0] or _is_start_of(file, by_name[guess]):
            left_out[file.name] = pair
        elif _says_backup(name, guess) or _is_start_of(by_name[guess], file):
            doubtful.append(pair)
    doubtful += (pair for siblings in orphans.values() for pair in _equal_siblings(siblings))
    if left_out:
        notes.append(
            f"Left out backups and copies: {listing([*left_out.values()])}. Move them away, or "
            "list the files to read by name."
        )
    if doubtful:
        notes.append(
            f"These look like other versions of files beside them: {listing(doubtful)}. All are "
            "read. Move them away, or list the files to read by name."
        )
    return [file for file in files if file.name not in left_out and file.name not in twins]


def _equal_siblings(files: Sequence[SourceFile]) -> Iterator[str]:
    """Yields pairs like `a (2)` and `a (1)` with the same bytes, where no `a` is there."""
    firsts: dict[int, SourceFile] = {}
    for file in files if len(files) > 1 else ():
        with contextlib.suppress(DataError, OSError):  # Whoever reads the file reports it.
            first = firsts.setdefault(file.identity().size, file)
            if first is not file and _is_start_of(file, first):
                yield f"{file.name!r} of {first.name!r}"


def _is_marked(base: str) -> bool:
    return bool(LEFTOVER.search(base) or _MARK.search(base)) or without_compression(base) != base


def _says_backup(name: str, original: str) -> bool:
    return len(_BACKUP.findall(name)) > len(_BACKUP.findall(original))


def _unmarked_path(folder: str) -> str:
    """Removes the last mark of a copy from a folder's path, as earlier ones lie above the data."""
    parts = folder.split("/")
    for place in reversed(range(len(parts))):
        if (plain := _MARK.sub("", parts[place])) != parts[place]:
            return "/".join([*parts[:place], *filter(None, [plain]), *parts[place + 1 :]])
    return folder


def _is_start_of(copy: SourceFile, original: SourceFile) -> bool:
    """Compares every byte, since `scan (1)` and `scan (2)` are often different recordings."""
    try:
        size, offset, step = copy.identity().size, 0, _FIRST_BYTES
        if not 0 < size <= original.identity().size:
            return False
        while offset < size:
            count = min(step, size - offset)
            if bytes(copy.read_bytes(offset, count)) != bytes(original.read_bytes(offset, count)):
                return False
            offset, step = offset + count, min(2 * step, _MAX_BLOCK_BYTES)
    except (DataError, OSError):  # Whoever reads the file reports it.
        return False
    return True


def _unpacks_to(packed: SourceFile, plain: SourceFile) -> bool | None:
    """Compares the first bytes and gzip's note of the size. None means that only those agree."""
    try:
        packed_size, size = packed.identity().size, plain.identity().size
        start = bytes(packed.read_bytes(0, min(packed_size, _FIRST_BYTES)))
        inflater = zlib.decompressobj(_ZLIB_OR_GZIP)
        head = inflater.decompress(start, _MAX_BLOCK_BYTES)
        count = min(len(head), size)
        if not count or head[:count] != bytes(plain.read_bytes(0, count)):
            return False
        if start[:2] == b"\x1f\x8b":
            stated = int.from_bytes(packed.read_bytes(packed_size - 4, 4), "little")
            return stated == size % 2**32 or None
        return (inflater.eof and len(head) == size) or None
    except (DataError, OSError, zlib.error):  # Whoever reads the file reports it.
        return False
