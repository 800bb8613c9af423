"""Find the shape and dtype that a key has in all files, or name the files that disagree."""

import collections
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from crossfeed.errors import DataError, listing
from crossfeed.loaders.arrays import dtypes

Describe = Callable[[int], str]
"""Names the dataset or attribute at an index, with its file."""


def common_dtype(found: Sequence[np.dtype[Any]], describe: Describe) -> np.dtype[Any]:
    """Returns the type, in native byte order, that holds every file's values without loss."""
    objects = {id(dtype): index for index, dtype in reversed(list(enumerate(found)))}
    firsts = {dtypes.to_text(found[i]): i for i in sorted(objects.values(), reverse=True)}
    indices = sorted(firsts.values())
    dtype = dtypes.common(*(found[index] for index in indices))
    if dtype is not None:
        return dtypes.native(dtype)
    pairs = itertools.combinations(indices, 2)
    one, other = next((a, b) for a, b in pairs if dtypes.common(found[a], found[b]) is None)
    raise DataError(
        f"{describe(one)} is {found[one]}, but {describe(other)} is {found[other]}, and no one "
        "type holds both without loss. Load them apart, or store them in one type."
    )


def common_shape(
    found: Sequence[tuple[int, ...]], describe: Describe, may_vary: bool, remedy: str
) -> tuple[int | None, ...]:
    """Returns the samples' shape. With `may_vary`, it has None on the axes where files differ."""
    counts = collections.Counter(found)
    usual = counts.most_common(1)[0][0]
    if may_vary and all(len(shape) == len(usual) for shape in counts):
        return tuple(
            sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*counts, strict=True)
        )
    odd = [f"{describe(index)} has {shape}" for index, shape in enumerate(found) if shape != usual]
    if odd:
        raise DataError(
            f"Samples differ in shape. {describe(found.index(usual))} has {usual}, but "
            f"{len(odd)} of {len(found)} do not: {listing(odd)}. "
            + ("Samples must have one rank; load these apart." if may_vary else remedy)
        )
    return usual
