"""The interface through which a file format gives random access to its samples."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from crossfeed.loaders.core.order import Blocks, SampleIds

LeafValues = NDArray[Any] | list[NDArray[Any]]
"""One array with a row per sample; or, for a leaf whose shape varies, an array per sample."""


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

    @property
    def varies(self) -> bool:
        return None in self.shape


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
