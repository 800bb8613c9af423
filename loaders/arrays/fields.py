"""Define what may stand in a `key`: datasets, attributes, and where a sample came from."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike, NDArray

from crossfeed.loaders import arguments

Selector = int | slice | Sequence[int]
Channels = Literal[1, 3, "index"]


@dataclass(frozen=True)
class Field:
    """Names a dataset in a key, and says how to cut samples from it.

        key = (Field("data/*/obs", frames=2), Field("data/*/actions", frames=16, offset=2))

    Args:
        path: The dataset. `*` and `?` match within one name, and each match is its own group.
        axis: The axis that holds frames. None makes the whole dataset one value: a sample of
            its own, or, beside other fields, a value that comes with each sample of its group.
        frames: Frames per sample, stacked on a new axis. None is one frame with no such axis.
        stride: The distance between a sample's frames.
        offset: How many frames after the window's anchor this field starts, or before if negative.
        stack_axis: Where in the sample the new axis goes.
        concatenate: Join the frames along the existing axis `stack_axis` instead.
        iterate: Further axes whose every index makes a sample. They leave the sample. With
            `axis=None`, each sample gets the value at its own index, as of its trajectory.
        select: For other axes of the dataset: an index, a slice or a list of indices to read.
        dtype: The type to deliver. A float type rounds, large integers too. A value that would be
            cut or overflow is a `DataError`.
        decode: The values are JPEG or PNG bytes. They become (height, width, channels).
        channels: With `decode`, 3 converts to RGB and 1 to grey. None keeps what is stored, and
            gives a palette's colours. "index" gives its indices, which in a mask are the classes.
        pad_value: The filler for `shapes="pad"` and `edges="fill"`.
    """

    path: str
    _: KW_ONLY
    axis: int | None = 0
    frames: int | None = None
    stride: int = 1
    offset: int = 0
    stack_axis: int = 0
    concatenate: bool = False
    iterate: Sequence[int] = ()
    select: Mapping[int, Selector] = field(default_factory=dict)
    dtype: DTypeLike | None = None
    decode: bool = False
    channels: Channels | None = None
    pad_value: Any = 0

    def __post_init__(self) -> None:
        _check_name("A key", self.path)
        arguments.optional_integer("axis", self.axis)
        arguments.optional_integer("frames", self.frames, 1)
        arguments.integer("stride", self.stride, 1)
        arguments.integer("offset", self.offset)
        arguments.integer("stack_axis", self.stack_axis)
        arguments.flag("concatenate", self.concatenate)
        arguments.flag("decode", self.decode)
        channels: Any = self.channels
        if not isinstance(channels, str):
            channels = arguments.optional_integer("channels", channels)
        if arguments.choice("channels", channels, (None, 1, 3, "index")) and not self.decode:
            raise ValueError(f"channels={channels!r} is for decoded images: pass decode=True too.")
        object.__setattr__(self, "iterate", arguments.integers("iterate", self.iterate))
        object.__setattr__(self, "select", _checked_selection(self.select))
        if self.dtype is not None and not is_number(np.dtype(self.dtype)):
            raise ValueError(
                f"dtype must be a numeric type that TensorFlow has, got {self.dtype!r}"
            )
        if not isinstance(self.pad_value, numbers.Number | np.bool_):
            raise TypeError(f"pad_value must be a number, got {self.pad_value!r}")
        axes = [*([] if self.axis is None else [self.axis]), *self.iterate, *self.select]
        if len(set(axes)) != len(axes):
            raise ValueError(f"The frame axis, iterated axes and selected axes must differ: {axes}")
        if self.axis is None and (self.frames or self.offset):
            raise ValueError("axis=None takes the whole dataset: no frames or offset.")

    @property
    def is_whole(self) -> bool:
        return self.axis is None

    @property
    def frame_count(self) -> int:
        return int(self.frames or 1)

    @property
    def reach(self) -> int:
        """How many frames, from the window's anchor on, this field needs."""
        return self.offset + (self.frame_count - 1) * self.stride + 1

    @property
    def offsets(self) -> NDArray[np.int64]:
        """How far each frame lies from the window's anchor."""
        return np.arange(self.offset, self.reach, self.stride, dtype=np.int64)

    def at(self, offset: int) -> "Field":
        """Returns the field of the single frame at this offset."""
        return replace(self, frames=None, stride=1, offset=offset, concatenate=False)


@dataclass(frozen=True)
class Attribute:
    """Names an attribute of a group or dataset, which comes with each sample of its group.

    `Attribute("/", "patient")` is the file's own; `Attribute("data/*", "success")` each group's.
    """

    path: str
    name: str

    def __post_init__(self) -> None:
        _check_name("An attribute's path", self.path)
        _check_name("An attribute's name", self.name)


@dataclass(frozen=True)
class Origin:
    """Says where each sample lies, as a dict of the first field's `file`, `dataset` and `frame`.

    `frame` is the window's anchor. Without `edges` and `join`, a positive offset is added to it.
    Behind an external link, the file and dataset are those of its target.

    Args:
        position: Add `position`, the sample's index along each axis of that dataset, and the
            dataset's `shape`. That is enough to stitch patches, or to split by trajectory. The
            position of a patch leaves out its halo, and is negative where it is padded in front. A
            file that `conventions` brings into the first file's order counts in that order.
    """

    _: KW_ONLY
    position: bool = False

    def __post_init__(self) -> None:
        arguments.flag("position", self.position)


@dataclass(frozen=True)
class FrameMask:
    """Gives a bool for each frame of a field: true if it is real, and false if `edges` made it.

    `field` is a `Field`, or the name or path of one that is in the key.
    """

    field: Field | str

    def __post_init__(self) -> None:
        if not isinstance(self.field, Field):
            _check_name("FrameMask's field", self.field)


def is_number(dtype: np.dtype[Any]) -> bool:
    """Says whether a tensor can hold this type as a number."""
    widest = {"b": 1, "i": 8, "u": 8, "f": 8, "c": 16}.get(dtype.kind, 0)
    return 0 < dtype.itemsize <= widest or dtype.name == "bfloat16"


def _check_name(what: str, name: Any) -> None:
    if not isinstance(name, str):
        raise TypeError(f"{what} must be a string, got {name!r}")
    if not name:
        raise ValueError(f"{what} must not be empty")


def _checked_selection(select: Any) -> dict[int, Selector]:
    if not isinstance(select, Mapping):
        raise TypeError(f"select must be a dict from axis to selection, got {select!r}")
    checked: dict[int, Selector] = {}
    for axis, selector in select.items():
        name = f"select[{arguments.integer('An axis of select', axis)}]"
        if isinstance(selector, slice):
            selector.indices(0)  # Raises for a zero step or a part that is no integer.
            checked[int(axis)] = selector
        elif isinstance(selector, numbers.Integral):
            checked[int(axis)] = arguments.integer(name, selector)
        else:
            checked[int(axis)] = arguments.integers(name, selector)
    return checked
