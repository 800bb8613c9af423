"""Tell from their names that files of one array each belong side by side, and not end to end."""

import posixpath
import re
import string
import warnings
from collections.abc import Iterable, Iterator, Sequence

from crossfeed.errors import DataError, DataWarning, callers_level, listing

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_ARCHIVE = ".npz"
_JOINING = "list the files by name"
_COUNTER = re.compile(r"(?<![a-z])(?=[a-f]*[0-9])[0-9a-f][0-9a-f-]{7,}(?![a-z])|[0-9]+")
_LETTER = re.compile(r"(?<![a-z])[a-z](?![a-z])")
_INPUTS = {"x", "input", "image", "img", "feature", "data", "noisy", "observation", "obs"}
_TARGETS = {"y", "target", "output", "label", "mask", "seg", "gt", "clean", "action"}


def refuse_pairs(stems: Iterable[str], joining: str = _JOINING) -> None:
    """Raises if files that would be joined are named as inputs and their targets are.

    `stems` are their paths, ending as they would in a key. `joining` says how to join them anyway.
    """
    roles: dict[str, tuple[bool, str]] = {}
    for stem in stems:
        for rest, is_input in _without_role(stem):
            was_input, other = roles.setdefault(rest, (is_input, stem))
            if was_input != is_input:
                start = len(posixpath.dirname(posixpath.commonprefix([other, stem]))) + 1
                pair = (other, stem) if was_input else (stem, other)
                keys = tuple(each[start:] for each in pair)
                pairing = f"pass a key such as {keys}, with * for the part of the names that varies"
                if stem.endswith(_ARCHIVE):  # A key would name its members.
                    pairing = "open them apart and use Source.zip"
                raise DataError(
                    f"{other!r} and {stem!r} are named like inputs and their targets, but would be "
                    f"joined end to end. To pair them, {pairing}. To join them, {joining}."
                )


def warn_of_unlike_names(stems: Sequence[str], are_samples: bool, joining: str = _JOINING) -> None:
    """Warns if the files that one search found may hold different things."""
    if names := unlike_names(stems, are_samples):
        message = (
            f"Files such as {listing([*map(repr, names)], most=4)} differ in more than a number, "
            "and are joined end to end. If they hold different things, open them apart, or pair "
            f"them with a key or Source.zip. To join them without this warning, {joining}."
        )
        warnings.warn(message, DataWarning, stacklevel=callers_level())


def unlike_names(stems: Sequence[str], are_samples: bool = False) -> list[str]:
    """Returns one name of each series, unless all are named as the parts of one array are.

    Parts differ only in numbers, hashes, or a letter that counts from "a". Files that each are one
    sample may have any names, unless those fall into several series.
    """
    bare = [stem.removesuffix(_ARCHIVE) for stem in stems]
    stems = bare if len(set(bare)) == len(bare) else stems  # a.npz may hold a.npy once more.
    series = {_COUNTER.sub("0", stem.lower()): stem for stem in reversed(stems)}
    if len(series) < 2 or (are_samples and 2 * len(series) > len(stems)):
        return []
    return [] if _are_lettered([*series]) else sorted(series.values())


def _are_lettered(names: Sequence[str]) -> bool:
    start = len(posixpath.commonprefix(list(names)))
    letters = "".join(sorted(name[start : start + 1] for name in names))
    differ_there = all(_LETTER.match(name, start) for name in names)
    rests = {name[start + 1 :] for name in names}
    return differ_there and len(rests) == 1 and string.ascii_lowercase.startswith(letters)


def _without_role(stem: str) -> Iterator[tuple[str, bool]]:
    """Yields the name without each word that tells a role, and whether that is an input's."""
    for word in _WORD.finditer(stem, len(stem.rsplit("/", 2)[0])):
        forms = {word[0].lower(), word[0].lower().removesuffix("s")}
        if forms & (_INPUTS | _TARGETS):
            yield f"{stem[: word.start()]}\0{stem[word.end() :]}", bool(forms & _INPUTS)
