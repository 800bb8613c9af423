"""The interface through which a file format gives random access to its samples."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
import optree
from numpy.typing import NDArray

from crossfeed.loaders.core.conversion import Scaling
from crossfeed.loaders.core.ordering.order import Blocks, SampleIds

LeafValues = NDArray[Any] | list[NDArray[Any]]
"""One array with a row per sample; or, for a leaf whose shape varies, an array per sample."""


class Terms(Protocol):
    """Says what the numbers of a leaf stand for, such as their categories, genes or units."""

    @property
    def remedy(self) -> str:
        """What to do about a `conflict`, as a sentence."""

    def after(self, scaling: Scaling) -> "Terms":
        """Returns the terms of these numbers once they are rescaled or standardized."""

    def conflict(self, others: Sequence[Any]) -> str | None:
        """Says how equal numbers would mean different things in these terms and in the `others`."""

    def categories(self) -> dict[int, Any] | None:
        """Returns the name of each code, if these numbers are codes."""

    def column_names(self) -> list[Any] | None:
        """Returns what lies along the last axis of a frame, if that has names."""


@dataclass(frozen=True)
class Leaf:
    """Describes one array of a sample, as a reader returns it."""

    dtype: np.dtype[Any]
    """`object` stands for bytes."""
    shape: tuple[int | None, ...]
    """None where samples differ."""
    ragged_rows: bool = False
    """The last axis also varies within a sample, which is then an object array of rows."""
    pad_value: Any = 0
    terms: tuple[Terms, ...] = field(default=(), compare=False, repr=False)
    """One for each source that the values come from, as far as those say what they mean."""
    codes: frozenset[int] = field(default=frozenset(), compare=False, repr=False)
    """The numbers that stand for a category, if all values are known to be such codes or gaps."""
    frame_axis: int | None = field(default=None, compare=False, repr=False)
    """The axis of a sample on which a window's frames are stacked, if that is known."""

    @property
    def varies(self) -> bool:
        return None in self.shape


def joint_leaf(*leaves: Leaf) -> Leaf:
    """Returns the leaf whose values come from all these, which are alike but for their terms."""
    terms = dict.fromkeys(each for leaf in leaves for each in leaf.terms)
    codes = [leaf.codes for leaf in leaves]
    known = frozenset().union(*codes) if all(codes) else frozenset()
    return replace(leaves[0], terms=tuple(terms), codes=known)


class SampleReader(Protocol):
    """Reads numbered samples. `read` is called from several threads at once."""

    @property
    def structure(self) -> Any:
        """Tuples and dicts of `Leaf`, shaped like one sample."""

    @property
    def size(self) -> int: ...

    @property
    def sample_bytes(self) -> int:
        """A sample's rough size, which decides how many are read at once."""

    @property
    def may_skip(self) -> bool:
        """Whether `read` may return fewer samples than it is asked for."""

    def blocks(self) -> Blocks | None:
        """Returns the runs of samples that `shuffle="blocks"` should keep close, if any."""

    def read(self, ids: SampleIds) -> Sequence[LeafValues]:
        """Returns new arrays for these samples, one entry per leaf in `optree` order."""


class RandomReader(SampleReader, Protocol):
    """A reader whose samples depend on a salt, which stands for the pass and the draw."""

    def read(self, ids: SampleIds, salts: SampleIds | None = None) -> Sequence[LeafValues]:
        """The same number and salt always give the same sample."""


class ColumnReader(abc.ABC):
    """Marks a `SampleReader` whose leaves are stored apart, and can be converted while read."""

    @abc.abstractmethod
    def only(self, leaves: list[int]) -> tuple[SampleReader, list[int]]:
        """Returns a reader of little more than these leaves, and their numbers in it."""

    @abc.abstractmethod
    def rescaled(self, conversion: Scaling, leaves: list[int]) -> tuple[SampleReader, list[int]]:
        """Returns a reader that converts what it can of these leaves, and the others."""


class FillingReader(abc.ABC):
    """Marks a `SampleReader` that may be able to read straight into the rows of other arrays."""

    @abc.abstractmethod
    def fill(self, ids: SampleIds, outputs: Sequence[NDArray[Any]], rows: SampleIds) -> bool:
        """Fills these rows of one array for each leaf. False means that `read` must be used."""


class PickedReader:
    """Gives some leaves of another reader, as a list."""

    def __init__(self, reader: Any, leaves: list[int]) -> None:
        self._reader, self._leaves, found = reader, leaves, optree.tree_leaves(reader.structure)
        self.structure = [found[leaf] for leaf in leaves]
        self.size, self.may_skip, self.blocks = reader.size, reader.may_skip, reader.blocks
        self.sample_bytes = reader.sample_bytes

    def read(self, ids: SampleIds, *salts: SampleIds | None) -> Sequence[LeafValues]:
        values = self._reader.read(ids, *salts)
        return [values[leaf] for leaf in self._leaves]
