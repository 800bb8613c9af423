"""Hold what a writer means by a dataset, in terms that all conventions share."""

import dataclasses
import json
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Number = int | float


class Axis(NamedTuple):
    """Says what lies along one axis of a dataset."""

    name: str = ""
    labels: str = ""
    """The name or coordinate of each index, from `pack`. Empty if there are none, or too many."""
    direction: int = 0
    """1 if the coordinates rise, and -1 if they fall."""
    is_strict: bool = False
    """All files need the same labels, as with genes, and unlike the tiles of a map."""
    is_time: bool = False


@dataclass(frozen=True, kw_only=True)
class Convention:
    """What the stored values of one dataset mean. The defaults say that they mean themselves.

    Datasets whose conventions have the same repr share one decoder.
    """

    name: str
    refusal: str = ""
    """Why the values are not data, and what to do. It completes "'x' in 'a.h5' ..."."""
    mask: str = ""
    """Another dataset, which marks some of these values as missing."""
    reversed_axes: bool = False
    is_empty: bool = False
    dtype: str = ""
    """The type of the decoded values, if they need decoding."""
    unsigned: bool = False
    scale: tuple[float, ...] = ()
    """One factor, or one for each index of axis 1."""
    offset: float | None = None
    gaps: tuple[Number, ...] = ()
    """The stored values that stand for a missing one."""
    valid: tuple[Number | None, Number | None] = (None, None)
    """The least and the greatest stored value that is not a gap."""
    may_have_gaps: bool = False
    """Only reading every value would tell whether decoding changes any."""
    units: str = ""
    calendar: str = ""
    categories: str = ""
    """Pairs of a code and its name, from `pack`."""
    is_ordered: bool = False
    members: str = ""
    """What the members of a compound type stand for, from `pack`."""
    axes: tuple[Axis, ...] = field(default=(), repr=False)
    cells: str = field(default="", repr=False)
    """A digest of the names along axis 0, in a file whose datasets may list other cells."""
    sample_axis: int | None = 0
    """The stored axis that usually holds samples. None for such datasets as a list of genes."""

    @property
    def changes_values(self) -> bool:
        """Says whether the dataset is known to mean something else than it stores."""
        decodes = bool(self.dtype) and not self.may_have_gaps
        return decodes or self.unsigned or self.reversed_axes or bool(self.refusal)

    def to_json(self) -> dict[str, Any]:
        fields = dataclasses.fields(self)
        return {f.name: value for f in fields if (value := getattr(self, f.name)) != f.default}

    @classmethod
    def from_json(cls, found: dict[str, Any]) -> "Convention":
        fields: dict[str, Any] = {name: _frozen(value) for name, value in found.items()}
        fields["axes"] = tuple(Axis(*axis) for axis in fields.get("axes", ()))
        return cls(**fields)


def pack(values: Iterable[Any]) -> str:
    """Returns a list as one text, so that a thousand files with the same genes hold them once."""
    return sys.intern(json.dumps(list(values), separators=(",", ":"), default=repr))


def unpack(text: str) -> tuple[Any, ...]:
    values: tuple[Any, ...] = _frozen(json.loads(text), intern=False)
    return values


def _frozen(value: Any, intern: bool = True) -> Any:
    if isinstance(value, list):
        return tuple(_frozen(each, intern) for each in value)
    return sys.intern(value) if intern and isinstance(value, str) else value
