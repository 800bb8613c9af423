"""Turns what a reader returns into samples and batches of NumPy values."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import optree
from numpy.typing import NDArray

from crossfeed.loaders.core.containers import Ragged
from crossfeed.loaders.core.reader import Leaf, LeafValues

Leaves = list[Any]
"""A flattened sample or batch: arrays, `Ragged`, `Sparse`, and `bytes` for a single string."""


@dataclass(frozen=True)
class ArraySpec:
    """The shape and type of one part of a sample or batch. A size of None varies.

    The dtype `object` stands for bytes. With a `ragged_rank` the value is a `Ragged`, nested that
    many times.
    """

    shape: tuple[int | None, ...]
    dtype: np.dtype[Any]
    ragged_rank: int = 0
    sparse: bool = False

    @property
    def is_dense(self) -> bool:
        return not (self.ragged_rank or self.sparse)

    def __repr__(self) -> str:
        kind = "sparse " if self.sparse else "ragged " if self.ragged_rank else ""
        return f"{kind}{'bytes' if self.dtype == object else self.dtype}{list(self.shape)}"


class Collator:
    """Batches a reader's leaves. Those of varying shape become `Ragged`, or with `pad` are padded.

    The results equal those of tf.data's `ragged_batch` and `padded_batch`.
    """

    def __init__(self, structure: Any, pad: bool = False) -> None:
        self.leaves: list[Leaf]
        self.leaves, self.tree = optree.tree_flatten(structure)
        self.pad = pad

    def specs(self, batched: bool) -> list[ArraySpec]:
        """Describes each leaf of a batch, or of a sample."""
        specs = []
        for leaf in self.leaves:
            ragged = not self.pad and (batched or leaf.ragged_rows)
            rank = _varying_axes(leaf) - (not batched) if ragged else 0
            specs.append(ArraySpec((None,) * batched + leaf.shape, leaf.dtype, rank))
        return specs

    def batch(self, values: Sequence[LeafValues]) -> Leaves:
        """Makes one batch of all the samples that were read."""
        return [
            each if isinstance(each, np.ndarray) else self._joined(leaf, each)
            for leaf, each in zip(self.leaves, values, strict=True)
        ]

    def samples(self, values: Sequence[LeafValues]) -> list[Leaves]:
        """Separates the samples that were read. A single number is an array with no axes."""
        columns = []
        for leaf, each in zip(self.leaves, values, strict=True):
            if leaf.ragged_rows:
                columns.append([self._of_rows(leaf, sample) for sample in each])
            elif isinstance(each, list) or (leaf.dtype == object and not leaf.shape):
                columns.append(list(each))
            else:  # As a view, one sample would keep all that was read with it alive.
                columns.append(list(map(np.array, each)))
        return list(map(list, zip(*columns, strict=True)))

    def copies(self, values: Sequence[LeafValues]) -> list[Leaves]:
        """Separates the samples that were read, so that each can be changed in place."""
        own = [[x.copy() for x in each] if isinstance(each, list) else each for each in values]
        return self.samples(own)

    def batches(self, values: Sequence[LeafValues], size: int) -> list[Leaves]:
        """Divides the samples that were read into batches, of which the last may be short."""
        starts = range(0, len(values[0]), size)
        return [self.batch([each[start : start + size] for each in values]) for start in starts]

    def _of_rows(self, leaf: Leaf, rows: NDArray[Any]) -> Any:
        outer = len(leaf.shape) - 1
        inner = dataclasses.replace(leaf, shape=leaf.shape[1:], ragged_rows=outer > 1)
        return self._joined(inner, list(rows))

    def _joined(self, leaf: Leaf, samples: list[NDArray[Any]]) -> Any:
        outer: Any = leaf.shape[:-1] if leaf.ragged_rows else ()
        if outer:  # Each row counts as a sample, and the axes around the rows are put back below.
            leaf = dataclasses.replace(leaf, shape=(None,), ragged_rows=False)
        parts = [row for sample in samples for row in sample.flat] if outer else samples
        shapes = np.array([part.shape for part in parts], np.int64).reshape(-1, len(leaf.shape))
        if self.pad:
            padded = _padded(leaf, parts, shapes)
            return padded.reshape(len(samples), *outer, *padded.shape[1:])
        batch = _ragged(leaf, parts, shapes)
        for axis in reversed(range(len(outer))):
            rows = len(samples) * math.prod(outer[:axis])
            batch = Ragged(batch, np.arange(rows + 1, dtype=np.int64) * outer[axis])
        return batch


def scalar(leaf: Any) -> Any:
    """Turns an array with no axes into a NumPy scalar."""
    return leaf[()] if isinstance(leaf, np.ndarray) and not leaf.ndim else leaf


def _varying_axes(leaf: Leaf) -> int:
    """Counts the axes up to the last one whose size varies."""
    return max((axis + 1 for axis, size in enumerate(leaf.shape) if size is None), default=0)


def _padded(leaf: Leaf, parts: list[NDArray[Any]], shapes: NDArray[np.int64]) -> NDArray[Any]:
    largest = shapes.max(axis=0, initial=0).tolist()
    sizes = [most if size is None else size for size, most in zip(leaf.shape, largest, strict=True)]
    filler = b"" if leaf.dtype == object else leaf.pad_value
    padded = np.full((len(parts), *sizes), filler, leaf.dtype)
    for row, part in zip(padded, parts, strict=True):
        row[tuple(map(slice, part.shape))] = part
    return padded


def _ragged(leaf: Leaf, parts: list[NDArray[Any]], shapes: NDArray[np.int64]) -> Any:
    axes = _varying_axes(leaf)
    inner: Any = leaf.shape[axes:]
    flat = [part.reshape(math.prod(part.shape[:axes]), *inner) for part in parts]
    batch: Any = np.concatenate([np.empty((0, *inner), leaf.dtype), *flat])
    for axis in reversed(range(axes)):
        lengths = shapes[:, axis].repeat(shapes[:, :axis].prod(axis=1))
        batch = Ragged(batch, np.concatenate([np.zeros(1, np.int64), lengths.cumsum()]))
    return batch
