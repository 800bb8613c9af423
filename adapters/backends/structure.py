"""Maps a batch to a flat list of dense arrays, and builds batches from such lists again."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import optree

from crossfeed.adapters.backends.placement import Slot, Wrap
from crossfeed.loaders.core.collate import ArraySpec, Leaves
from crossfeed.loaders.core.containers import Ragged, Sparse

_INDEX = np.dtype(np.int64)


class Structure:
    """The nesting of a pipeline's elements, and what each leaf holds.

    Args:
        numbered: An element whose leaves are their own positions in `leaves`.
        leaves: An `ArraySpec` for each; None for a leaf that is None; or TensorFlow's spec for
            one that only TensorFlow can hold.
        pack: Builds an element from its leaves, in case optree does not know its containers.
    """

    def __init__(
        self, numbered: Any, leaves: Sequence[Any], pack: Callable[[Any], Any] | None = None
    ) -> None:
        self.numbered, self.leaves = numbered, leaves
        self.is_dense = all(isinstance(leaf, ArraySpec) and leaf.is_dense for leaf in leaves)
        self.names = [f"leaf {index}" for index in range(len(leaves))]
        """Each leaf's place in the batch, such as `batch[0]['image']`."""
        accessors, order, tree = optree.tree_flatten_with_accessor(numbered)
        for accessor, index in zip(accessors, order, strict=True):
            if isinstance(index, int):
                self.names[index] = accessor.codify("batch")
        self.pack: Callable[[Any], Any] = tree.unflatten
        """Builds a tree that is shaped like an element, from one value for each leaf."""
        if order != list(range(len(leaves))):
            in_order = all(isinstance(index, int) for index in order)
            reordered = lambda flat: tree.unflatten([flat[i] for i in order])  # noqa: E731
            self.pack = pack if pack and not in_order else reordered

    @classmethod
    def of(cls, spec: Any) -> "Structure":
        """Takes tuples and dicts of `ArraySpec`."""
        leaves, tree = optree.tree_flatten(spec)
        return cls(tree.unflatten(range(len(leaves))), leaves)

    @property
    def spec(self) -> Any:
        return self.pack(list(self.leaves))

    def spread(self, name: str, value: Any) -> list[Any]:
        """Lists one entry per leaf, from one value or a tree that matches the top of a batch."""
        if optree.tree_is_leaf(value, none_is_leaf=True):
            return [value] * len(self.leaves)
        try:
            full = optree.tree_broadcast_prefix(value, self.numbered, none_is_leaf=True)
            by_leaf: dict[int, Any] = {}  # Paired by key, as two mappings may differ in order.
            optree.tree_map_(by_leaf.__setitem__, self.numbered, full, none_is_leaf=True)
            return [by_leaf[index] for index in range(len(self.leaves))]
        except (KeyError, TypeError, ValueError):
            shape = self.pack(["*"] * len(self.leaves))
            raise ValueError(
                f"{name} must be shaped like a batch, {shape}; got {value!r}"
            ) from None

    def slots(self) -> list[Slot]:
        """Describes the dense arrays of a batch, in the order of `components`."""
        return [
            Slot(name, dtype, index, not leaf.is_dense)
            for index, (leaf, name) in enumerate(zip(self.leaves, self.names, strict=True))
            for dtype in _component_dtypes(leaf, name)
        ]

    def build(self, arrays: Sequence[Any], wrap: Wrap | None = None) -> Any:
        """Builds a batch from one array per slot, and passes each leaf through `wrap`."""
        if not self.is_dense:
            remaining = iter(arrays)
            arrays = [_build_leaf(leaf, remaining) for leaf in self.leaves]
        return self.pack(list(map(wrap, arrays, self.leaves)) if wrap else arrays)


def components(leaves: Leaves) -> list[Any]:
    """Takes `Ragged` and `Sparse` leaves apart into their arrays."""
    return optree.tree_leaves(leaves)  # type: ignore[arg-type]


def _component_dtypes(leaf: Any, name: str) -> list[np.dtype[Any]]:
    if leaf is None:
        return []
    if not isinstance(leaf, ArraySpec):
        raise TypeError(
            f"{name} is a {type(leaf).__name__}, which only TensorFlow can hold. Turn it into "
            "tensors first (after `window`, use `flat_map` and `batch`)."
        )
    if leaf.sparse:
        return [_INDEX, leaf.dtype, _INDEX]
    return [leaf.dtype, *[_INDEX] * leaf.ragged_rank]


def _build_leaf(leaf: ArraySpec | None, arrays: Iterator[Any]) -> Any:
    if leaf is None:
        return None
    if leaf.sparse:
        return Sparse(next(arrays), next(arrays), next(arrays))
    built = next(arrays)
    for _ in range(leaf.ragged_rank):
        built = Ragged(built, next(arrays))
    return built
