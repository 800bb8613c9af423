"""Applies `BatchOptions` to a plan's batches, in NumPy. `in_graph` is the twin for datasets."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import optree
from numpy.typing import NDArray

from crossfeed.adapters.backends.structure import Structure
from crossfeed.adapters.batching import options as rules
from crossfeed.adapters.batching.channels import channel_orders
from crossfeed.adapters.batching.options import PADDING, BatchOptions, round_up
from crossfeed.loaders.core.collate import ArraySpec, Leaves
from crossfeed.loaders.core.containers import Ragged, Sparse
from crossfeed.loaders.core.ordering.order import Start
from crossfeed.loaders.core.plan import UNCOUNTED, Plan

_FLOAT = np.dtype(np.float32)


def plan_structure(plan: Plan) -> Structure:
    collator = plan.random_access.collator
    return Structure.of(collator.tree.unflatten(collator.specs(plan.order.batch_size is not None)))


class HostBatching:
    """Transposes, cuts and pads the batches of one plan, and says how many each pass has.

    `read_rows` counts a pass by reading it, which weights need if samples may be skipped.
    """

    def __init__(self, plan: Plan, options: BatchOptions, read_rows: Callable[[], int]) -> None:
        self.policy, channels_first, self._ranks, divisor = options
        is_batched, self._size = plan.order.batch_size is not None, plan.batch_size
        self.structure = given = plan_structure(plan)
        self._orders: list[list[int] | None] = []
        if channels_first is not False:
            self._orders = channel_orders(given, channels_first, is_batched)
        if self.policy != "keep":
            rules.check_last_batch(given, is_batched, self.policy)

        self.evens = self._ranks > 1 and plan.repeats > 0
        self.fills = self.evens and self.policy in PADDING
        of_ranks = [plan.rows(rank) or 0 for rank in range(self._ranks)] if self.evens else []
        if self.evens:
            if plan.total is None:
                raise rules.uncountable(UNCOUNTED)
            rules.check_ranks(self._ranks, of_ranks[-1], of_ranks[0])
        self._fewest_rows = of_ranks[-1] if self.evens and not self.fills else None
        if self.policy == "drop":
            plan = dataclasses.replace(
                plan, order=dataclasses.replace(plan.order, drop_remainder=True)
            )
        self.plan = plan
        """What to run: it leaves out a short batch that would only be dropped."""

        rows = of_ranks[0] if self.fills else self.row_limit(Start()) if self.evens else plan.rows()
        self.length = None if rows is None else plan.order.count_batches(rows)
        self._full, self._weight = round_up(self._size, divisor), 1.0
        if self.policy == "pad_weighted" and not plan.is_endless:
            # One factor for every real row undoes Keras's averaging over the padding too.
            rows = read_rows() if rows is None else rows
            real, padded = sum(of_ranks) or rows, plan.order.count_batches(rows) * self._full
            self._weight = max(len(of_ranks), 1) * padded / real if real else 1.0
        self._labels: list[int] = []
        self._given_weights = 0
        if self.policy in PADDING:
            self.structure = self._padded_structure(given)

    def row_limit(self, start: Start) -> int | None:
        """Counts the rows that `even` lets each rank keep, or returns None if it drops none."""
        if self._fewest_rows is None:
            return None
        rows = self._fewest_rows if start.samples_left < 0 else start.samples_left // self._ranks
        return rows - rows % self._size if self.plan.order.drop_remainder else rows

    def finish(self, leaves: Leaves, rows: int | None = None, masked: bool = False) -> Leaves:
        """Finishes one batch, of which at most `rows` rows are kept. `masked` hides them all."""
        if self._orders:
            leaves = [
                np.ascontiguousarray(leaf.transpose(order)) if order else leaf
                for leaf, order in zip(leaves, self._orders, strict=True)
            ]
        if rows is not None and rows < self._size:
            leaves = [_take(leaf, np.arange(min(rows, count_rows(leaf)))) for leaf in leaves]
        return self._padded(leaves, masked) if self.policy in PADDING else leaves

    def _padded_structure(self, given: Structure) -> Structure:
        if self.policy == "pad":
            return Structure.of((given.spec, ArraySpec((None,), np.dtype(bool))))
        x, y, *weights = given.spec
        # Keras lines weights up with a loss from the last axis, so they need the labels' rank.
        self._labels = [len(labels.shape) for labels in optree.tree_leaves(y)]
        self._given_weights = len(optree.tree_leaves(weights))
        spec = (
            optree.tree_map(_weights_spec, weights[0]) if weights else optree.tree_map(_new_spec, y)
        )
        return Structure.of((x, y, spec))

    def _padded(self, leaves: Leaves, masked: bool) -> Leaves:
        count = count_rows(leaves[0])
        if count < self._full:
            # Copies of the last row, because zeros can give NaN losses, and NaN survives a mask.
            picks = np.minimum(np.arange(self._full), count - 1)
            leaves = [_take(leaf, picks) for leaf in leaves]
        mask = np.arange(self._full) < (0 if masked else count)
        if self.policy == "pad":
            return [*leaves, mask]
        factor = mask.astype(_FLOAT) * _FLOAT.type(self._weight)
        if not (given := self._given_weights):
            return leaves + [_per_row(factor, rank).copy() for rank in self._labels]
        return leaves[:-given] + [_scaled(own, factor, masked) for own in leaves[-given:]]


def _new_spec(labels: ArraySpec) -> ArraySpec:
    return ArraySpec((None,) + (1,) * (len(labels.shape) - 1), _FLOAT)


def _weights_spec(weights: ArraySpec) -> ArraySpec:
    if not weights.is_dense or weights.dtype == object:
        raise ValueError(f"last_batch='pad_weighted' needs dense numbers as weights, got {weights}")
    return dataclasses.replace(weights, dtype=_weights_dtype(weights.dtype))


def _weights_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.kind == "f" or dtype.name == "bfloat16" else _FLOAT


def _per_row(factor: NDArray[Any], rank: int) -> NDArray[Any]:
    return factor.reshape(-1, *[1] * (rank - 1))


def _scaled(weights: NDArray[Any], factor: NDArray[Any], masked: bool) -> NDArray[Any]:
    dtype = _weights_dtype(weights.dtype)
    if masked:
        return np.zeros(weights.shape, dtype)
    return np.asarray(weights.astype(dtype) * _per_row(factor, weights.ndim).astype(dtype))


def count_rows(leaf: Any) -> int:
    if isinstance(leaf, Sparse):
        return int(leaf.dense_shape[0])
    return len(leaf.row_splits) - 1 if isinstance(leaf, Ragged) else len(leaf)


def _take(leaf: Any, rows: NDArray[np.int64]) -> Any:
    """Gathers rows. Of a `Sparse`, which is never padded, they must be the first ones."""
    if isinstance(leaf, Sparse):
        kept = leaf.indices[:, 0] < len(rows)
        shape = np.array([len(rows), *leaf.dense_shape[1:]], np.int64)
        return Sparse(leaf.indices[kept], leaf.values[kept], shape)
    if not isinstance(leaf, Ragged):
        return leaf[rows]
    starts = leaf.row_splits[rows]
    lengths = leaf.row_splits[rows + 1] - starts
    splits = np.concatenate([[0], lengths.cumsum()]).astype(leaf.row_splits.dtype)
    inner = (starts - splits[:-1]).repeat(lengths) + np.arange(splits[-1])
    return Ragged(_take(leaf.values, inner), splits)
