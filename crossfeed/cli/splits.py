"""Tell from a name whether it stands for training data or for held-out data."""

import re
from collections.abc import Sequence

_SPLIT = re.compile("(?<![a-z])(train|test|val|eval|dev)(?:ing|id|idation)?(?![a-z])", re.I)


def split_of(name: str) -> str:
    """Returns the split that a name mentions, such as "train", or "" if there is none."""
    found = _SPLIT.search(name)
    return found[1].lower() if found else ""


def splits_among(files: Sequence[str]) -> list[str]:
    """Returns the splits that the paths mention, apart from folders that they all share."""
    paths = [file.split("/") for file in files]
    shared = set(paths[0][:-1]).intersection(*paths)
    own = ("/".join(part for part in path if part not in shared) for path in paths)
    return sorted(set(map(split_of, own)) - {""})
