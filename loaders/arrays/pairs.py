"""Tell from their names that files of one array each belong side by side, and not end to end."""

import posixpath
import re
from collections.abc import Iterable, Iterator

from crossfeed.errors import DataError

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_INPUTS = {"x", "input", "image", "img", "feature", "data", "noisy", "observation", "obs"}
_TARGETS = {"y", "target", "output", "label", "mask", "seg", "gt", "clean", "action"}


def refuse_pairs(stems: Iterable[str]) -> None:
    """Raises if files that would be joined are named as inputs and their targets are.

    `stems` are their paths, ending as they would in a key.
    """
    roles: dict[str, tuple[bool, str]] = {}
    for stem in stems:
        for rest, is_input in _without_role(stem):
            was_input, other = roles.setdefault(rest, (is_input, stem))
            if was_input != is_input:
                start = len(posixpath.dirname(posixpath.commonprefix([other, stem]))) + 1
                pair = (other, stem) if was_input else (stem, other)
                keys = tuple(each[start:] for each in pair)
                raise DataError(
                    f"{other!r} and {stem!r} are named like inputs and their targets, but would be "
                    f"joined end to end. To pair them, pass a key such as {keys}, with * for the "
                    "part of the names that varies. To join them, list the files by name."
                )


def _without_role(stem: str) -> Iterator[tuple[str, bool]]:
    """Yields the name without each word that tells a role, and whether that is an input's."""
    for word in _WORD.finditer(stem, len(stem.rsplit("/", 2)[0])):
        forms = {word[0].lower(), word[0].lower().removesuffix("s")}
        if forms & (_INPUTS | _TARGETS):
            yield f"{stem[: word.start()]}\0{stem[word.end() :]}", bool(forms & _INPUTS)
