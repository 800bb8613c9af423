"""Give each category one code in all files."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from crossfeed.loaders.arrays.conventions.convention import Convention, unpack
from crossfeed.loaders.arrays.meanings.decoding import ConflictError


class CommonCodes(NamedTuple):
    names: dict[int, Any]
    """The name of each code."""
    changes: dict[str, dict[int, int]]
    """The new code for each old one, by the `categories` of the datasets that need them."""


def common_codes(conventions: Sequence[Convention]) -> CommonCodes:
    """Keeps the stored codes if no files contradict each other, and else numbers all names anew."""
    texts = dict.fromkeys(each.categories for each in conventions if each.categories)
    tables = {text: dict(unpack(text)) for text in texts}
    pairs = {pair for table in tables.values() for pair in table.items()}
    names = dict.fromkeys(name for table in tables.values() for name in table.values())
    stored = dict(sorted(pairs, key=lambda pair: pair[0]))
    if len(tables) < 2 or len(pairs) == len(stored) == len(names):
        return CommonCodes(stored, {})
    if any(each.is_ordered for each in conventions):
        listed = _in_their_order([list(table.values()) for table in tables.values()])
    else:  # Sorted, so that the order of the files plays no part.
        listed = sorted(names, key=lambda name: (isinstance(name, str), name))
    codes = {name: code for code, name in enumerate(listed)}
    changes = {
        text: {code: codes[name] for code, name in table.items()}
        for text, table in tables.items()
        if any(codes[name] != code for code, name in table.items())
    }
    return CommonCodes(dict(enumerate(listed)), changes)


def check_members(own: Convention, first: Convention) -> None:
    """Raises if the members of two compounds stand for other columns or categories."""
    if own.members and first.members and own.members != first.members:
        odd = set(unpack(own.members)) - set(unpack(first.members)) or unpack(own.members)
        raise ConflictError(f"has the columns or categories {min(map(repr, odd))[:200]}")


def _in_their_order(lists: list[list[Any]]) -> list[Any]:
    longest = max(lists, key=len)
    for names in lists:
        present = set(names)
        if [name for name in longest if name in present] != names:
            raise ConflictError("has ordered categories, and no file lists all in their order")
    return longest
