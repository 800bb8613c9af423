"""Checks `last_batch`, `even` and `channels_first`, for both the graph and the NumPy form."""

from typing import Any, NamedTuple

from crossfeed.adapters.backends.structure import Structure
from crossfeed.loaders.core.collate import ArraySpec

POLICIES = ("keep", "drop", "pad", "pad_weighted")
PADDING = ("pad", "pad_weighted")


class BatchOptions(NamedTuple):
    """Says what to do with batches after all that the user has chained."""

    last_batch: str
    channels_first: Any
    ranks: int
    """How many ranks must get the same number of batches: 1 unless `even` is on."""
    divisor: int
    """Padding rounds the batch size up to a multiple of this."""


def check_last_batch(structure: Structure, is_batched: bool, policy: str) -> None:
    if not is_batched:
        raise ValueError(f"last_batch={policy!r} needs a batched dataset, but this one is not.")
    top = structure.numbered
    if policy == "pad_weighted" and not (isinstance(top, tuple) and len(top) in (2, 3)):
        raise ValueError("last_batch='pad_weighted' needs (x, y) or (x, y, sample_weight) batches.")
    for leaf, name in zip(structure.leaves, structure.names, strict=True):
        if policy in PADDING and isinstance(leaf, ArraySpec) and leaf.sparse:
            raise ValueError(
                f"last_batch={policy!r} cannot pad {name}, which is sparse. Make it dense or "
                "ragged first."
            )


def uncountable(operation: object) -> ValueError:
    return ValueError(
        f"The ranks cannot be evened out: after {operation}, their numbers of batches are not "
        "known. End the pipeline with .repeat().take(steps), or pass even=False."
    )


def check_ranks(ranks: int, fewest_rows: float, most_rows: float) -> None:
    if most_rows and not fewest_rows:
        raise ValueError(
            f"Some of the {ranks} ranks would get no batch. Use fewer ranks, or more samples."
        )


def round_up(number: Any, divisor: int) -> Any:
    return -(-number // divisor) * divisor
