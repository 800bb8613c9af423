"""Works out what `channels_first` transposes, and warns where it would scramble a window."""

import warnings
from collections.abc import Iterable
from typing import Any

from crossfeed.adapters.backends.structure import Structure
from crossfeed.errors import DataWarning, callers_level, listing
from crossfeed.loaders.core.collate import ArraySpec
from crossfeed.loaders.core.plan import Plan

Shape = tuple[int | None, ...]

# A last axis this short holds colours or coordinates, as in (frames, joints, 3), and is no width.
_MAX_CHANNELS = 3


def channel_orders(structure: Structure, which: Any, is_batched: bool) -> list[list[int] | None]:
    """Lists the new order of each leaf's axes under `channels_first`, or None if it has none.

    `which` is True for every leaf that has three axes besides the batch axis, or a tree of
    booleans that picks the leaves.
    """
    ranks = [
        len(leaf.shape) if isinstance(leaf, ArraySpec) and leaf.is_dense else 0
        for leaf in structure.leaves
    ]
    if which is True:
        chosen = [rank >= 3 + is_batched for rank in ranks]
        if not any(chosen):
            raise ValueError(
                f"channels_first=True found no images in {structure.spec}. Add a channel axis, or "
                "pick the leaves with a tree of booleans, such as (True, False)."
            )
    else:
        chosen = structure.spread("channels_first", which)
        for pick, rank, name in zip(chosen, ranks, structure.names, strict=True):
            if not isinstance(pick, bool):
                raise TypeError(f"channels_first must hold booleans, got {which!r}")
            if pick and rank < 3:
                raise ValueError(f"channels_first needs three known axes in {name}, not {rank}.")
    return [
        [*range(rank - 3), rank - 1, rank - 3, rank - 2] if pick else None
        for rank, pick in zip(ranks, chosen, strict=True)
    ]


def window_shapes(plans: Iterable[Plan]) -> set[Shape]:
    """Returns the sample shapes that, in these plans, only windows with no channel axis have."""
    windows, others = set[Shape](), set[Shape]()
    for plan in plans:
        for leaf in plan.reading.collator.leaves if plan.reading else ():
            is_stack = len(leaf.shape) == 3 and leaf.frame_axis in (0, 1)
            has_width = is_stack and (leaf.shape[2] is None or leaf.shape[2] > _MAX_CHANNELS)
            (windows if has_width else others).add(leaf.shape)
    return windows - others


def warn_of_windows(
    structure: Structure, which: Any, is_batched: bool, windows: set[Shape]
) -> None:
    """Warns if `channels_first` takes a leaf that has one of the shapes in `windows`."""
    if which is False or not windows:
        return
    picks, scrambled = [], []
    orders = channel_orders(structure, which, is_batched)
    for order, leaf, name in zip(orders, structure.leaves, structure.names, strict=True):
        is_window = bool(order) and leaf.shape[-3:] in windows
        picks.append(bool(order) and not is_window)
        if is_window:
            rows, columns, last = leaf.shape[-3:]
            scrambled.append(f"{name} from {rows, columns, last} into {last, rows, columns}")
    if scrambled:
        fitting = structure.pack(picks) if any(picks) else False
        warnings.warn(
            f"channels_first turns each sample of {listing(scrambled)}. That is a window of "
            "frames with no channel axis, so its width is taken for the channels. Pass "
            f"channels_first={fitting!r} to leave it as it is, with frames in place of channels. "
            "Or give it a channel axis first, in a map: window[..., None].",
            DataWarning,
            stacklevel=callers_level(),
        )
