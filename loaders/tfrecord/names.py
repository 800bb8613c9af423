"""Find TFRecord files, and check that sets of shards are complete."""

import collections
import itertools
import os
import re
import warnings
from collections.abc import Sequence

from crossfeed.errors import DataError, DataWarning, listing
from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.files.find import Paths, as_list, find_files
from crossfeed.loaders.files.local import OpenFiles
from crossfeed.loaders.files.options import Remote
from crossfeed.loaders.tfrecord.compression import compression_of, content
from crossfeed.loaders.tfrecord.framing import BrokenStreamError, starts_with_frame

MAX_SHARDS = 99_999

_SHARD = re.compile(r"(.*-)([0-9]{1,9})(-of-([0-9]{1,9})(?:\.[^/]*)?)", re.DOTALL)
_SHARD_SET = re.compile(r"(.*)@([0-9]{1,5})(\.[^/@]*)?", re.DOTALL)
_USUAL_NAME = re.compile(
    r"(\.(tfrecords?|tfrec|tfr|records?)(-[0-9]+)?|-[0-9]+-of-[0-9]+)(\.(gz|gzip|z|zz|zlib))?$",
    re.IGNORECASE,
)
_NUMBER = re.compile("[0-9]+")
_ANY_ENDING, _NO_ENDING = ("",), ("/",)


def shard_names(stem: str, count: int, ending: str = "") -> list[str]:
    return [f"{stem}-{number:05d}-of-{count:05d}{ending}" for number in range(count)]


def has_usual_name(path: str) -> bool:
    return bool(_USUAL_NAME.search(path))


def find_record_files(
    paths: Paths, open_files: OpenFiles, remote: Remote | None
) -> list[SourceFile]:
    files: list[SourceFile] = []
    searched: list[SourceFile] = []
    for path in as_list(paths):
        shard_set = _SHARD_SET.fullmatch(path)
        if shard_set and int(shard_set[2]) and not os.path.lexists(os.path.expanduser(path)):
            stem, count, ending = shard_set[1], int(shard_set[2]), shard_set[3] or ""
            names = shard_names(stem, count, ending)
            if count == 1 and os.path.isfile(os.path.expanduser(stem + ending)):
                names = [stem + ending]  # What `write_tfrecord` calls its only shard.
            files += _whole_set(path, names, open_files, remote)
            continue
        found = _records_under(path, open_files, remote)
        files += found
        if not os.path.isfile(os.path.expanduser(path)):
            searched += [file for file in found if file.name != path]
    for file in files:
        check_regular(file)
    _check_sets(files, {file.name for file in searched})
    _warn_of_conflicting_sets(searched)
    return files


def check_regular(file: SourceFile) -> None:
    """Refuses a pipe or a device, whose size of 0 would let it pass for an empty file."""
    path = file.local_path
    if path and os.path.exists(path) and not os.path.isfile(path):
        raise DataError(f"{path!r} is a pipe or a device. Save its content to a file first.")


def _whole_set(
    path: str, names: list[str], open_files: OpenFiles, remote: Remote | None
) -> list[SourceFile]:
    files, missing = [], []
    for name in names:
        try:
            files += find_files(name, _NO_ENDING, open_files, remote)
        except FileNotFoundError:
            missing.append(repr(os.path.basename(name)))
            if len(missing) > 10:
                missing[-1] = "and perhaps more"
                break
    if missing:
        raise FileNotFoundError(f"Shards of {path!r} are missing: {', '.join(missing)}.")
    return files


def _records_under(path: str, open_files: OpenFiles, remote: Remote | None) -> list[SourceFile]:
    """Finds all files that are named or matched, and in folders those that look like TFRecords."""
    everything = find_files(path, _ANY_ENDING, open_files, remote)
    if all(has_usual_name(file.name) for file in everything):
        return everything
    try:
        named = {file.name for file in find_files(path, _NO_ENDING, open_files, remote)}
    except FileNotFoundError:
        named = set()
    sure = {
        file.name
        for file in everything
        if file.name in named or has_usual_name(file.name) or holds_records(file)
    }
    # A damaged `part-7` beside a sound `part-6` must be reported, not taken for a stray file.
    patterns = {_NUMBER.sub("0", name) for name in sure}
    files = [file for file in everything if _NUMBER.sub("0", file.name) in patterns]
    if not files:
        raise FileNotFoundError(
            f"None of the {len(everything)} files under {path!r} is a TFRecord."
        )
    _warn_of_lookalikes(files, everything)
    return files


def _warn_of_lookalikes(chosen: Sequence[SourceFile], everything: Sequence[SourceFile]) -> None:
    """Warns of files left out, so that a damaged `train.bin` does not vanish beside `val.bin`."""
    names = {file.name for file in chosen}
    endings = {_ending(name) for name in names} - {""}
    left_out = [
        repr(file.name)
        for file in everything
        if file.name not in names and _ending(file.name) in endings and file.identity().size
    ]
    if left_out:
        warnings.warn(
            "Left out files that are named like the TFRecords beside them, but do not begin with "
            f"a record: {listing(left_out)}. Repair or move them, or list the files to read.",
            DataWarning,
            stacklevel=2,
        )


def _ending(name: str) -> str:
    return os.path.basename(name).partition(".")[2]


def holds_records(file: SourceFile) -> bool:
    if "tfevents" in os.path.basename(file.name):  # TensorBoard's logs have the same framing.
        return False
    size = min(file.identity().size, 2**16)
    try:
        pieces = content(file, size, compression_of(file, size))
        return starts_with_frame(next(pieces, b""))
    except BrokenStreamError:
        return False


def _check_sets(files: Sequence[SourceFile], searched: set[str]) -> None:
    """Reports shards that do not exist. Choosing only part of a set may be on purpose."""
    sets = collections.defaultdict(list)
    for file in files:
        if shard := _SHARD.fullmatch(file.name):
            sets[shard[1], shard[3], int(shard[4])].append((shard[2], file.name))
    for (stem, ending, count), shards in sets.items():
        numbers = {int(digits) for digits, _ in shards}
        width = min(len(digits) for digits, _ in shards)
        first = int(count in numbers or os.path.exists(f"{stem}{count:0{width}d}{ending}"))
        others = (n for n in range(first, first + count) if n not in numbers)
        names = (f"{stem}{number:0{width}d}{ending}" for number in others)
        missing = list(itertools.islice((n for n in names if not os.path.exists(n)), MAX_SHARDS))
        if not missing:
            continue
        is_local = os.path.isabs(stem)  # Behind a URL, a shard may exist though it was not chosen.
        state = "missing" if is_local else "missing or not chosen"
        message = f"Shards of a set of {count} are {state}: {listing([*map(repr, missing)])}."
        was_searched = any(name in searched for _, name in shards)
        if was_searched and is_local:
            raise FileNotFoundError(f"{message} Restore them, or list the files to read by name.")
        if was_searched or len(numbers) > 1:
            warnings.warn(message, DataWarning, stacklevel=2)


def _warn_of_conflicting_sets(files: Sequence[SourceFile]) -> None:
    """Warns of files left from writing with another `num_shards`, which double each record."""
    versions: dict[str, dict[int, str]] = collections.defaultdict(dict)
    for file in files:
        shard = _SHARD.fullmatch(file.name)
        stem = shard[1][:-1] + shard[3].removeprefix(f"-of-{shard[4]}") if shard else file.name
        versions[stem].setdefault(int(shard[4]) if shard else 0, file.name)
    for counts in versions.values():
        if len(counts) > 1:
            warnings.warn(
                f"{listing([*map(repr, counts.values())], ' and ')} look like one dataset, written "
                "with different numbers of shards. All are read. Choose one set as name@N.",
                DataWarning,
                stacklevel=2,
            )
