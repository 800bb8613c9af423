"""Turn a loader's `key` into things to look up in each file, and then into a reader."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import optree

from crossfeed.errors import DataWarning, callers_level
from crossfeed.loaders.arrays.cutting.corners import Corners
from crossfeed.loaders.arrays.cutting.foreground import Foreground
from crossfeed.loaders.arrays.cutting.table import SampleTable
from crossfeed.loaders.arrays.fields import Attribute, Field, FrameMask, Origin
from crossfeed.loaders.arrays.reading import columns, metadata
from crossfeed.loaders.arrays.reading.frames import FrameReader
from crossfeed.loaders.arrays.reading.patch_reader import PatchReader
from crossfeed.loaders.arrays.reading.reader import ArrayReader
from crossfeed.loaders.arrays.reading.reordering import ReorderingReader
from crossfeed.loaders.arrays.storage.cells import Resources
from crossfeed.loaders.arrays.storage.layouts import Lookup

_MAX_BAD_FIRST_IMAGES = 1000  # After that many, the key is more likely wrong than the data.


class Keys:
    """Parses a `key`. `defaults` are the `Field` options for its plain strings."""

    def __init__(self, key: Any, defaults: dict[str, Any]) -> None:
        self._plain_strings = 0
        self._as_written: list[Field] = []  # Flattening sorts the entries of a dict.
        self._given: list[Field] = []
        self.tree = self._normalised(key, defaults)
        """`key`, with a `Field` for each plain string."""
        self._entries, self._structure = optree.tree_flatten(self.tree)
        self.lookups = list(dict.fromkeys(filter(None, map(_lookup, self._entries))))
        self.fields = [
            (entry, self._lookup_of(entry)) for entry in self._entries if isinstance(entry, Field)
        ]
        if not self.fields:
            raise ValueError(f"key must name at least one dataset, got {key!r}")
        self._masks = [self._masked(each) for each in self._entries if isinstance(each, FrameMask)]
        self._check_defaults(Field("any", **defaults), defaults)

    def index_of(self, wanted: Field | str) -> int:
        """Returns the number of a field, and adds it, to be read by others, if the key lacks it."""
        first, fields = self._as_written[0], [field for field, _ in self.fields]
        if isinstance(wanted, str):
            if not (named := self._named(wanted)) and first.select:
                raise ValueError(
                    f"{wanted!r} is not in the key, so select does not apply to it. Pass "
                    f"Field({wanted!r}, ...) in its place, with the axis and select that it needs."
                )
            wanted = named or Field(wanted, axis=first.axis, iterate=first.iterate)
        if wanted not in fields:
            self.fields.append((wanted, self.lookup_of_dataset(wanted.path)))
        return [*fields, wanted].index(wanted)

    def lookup_of_dataset(self, path: str) -> int:
        """Returns the number of a dataset's lookup, which is added if the key lacks it."""
        if (lookup := Lookup("dataset", (path,))) not in self.lookups:
            self.lookups.append(lookup)
        return self.lookups.index(lookup)

    def _named(self, name: str) -> Field | None:
        """Finds the field that has this name in a dict, or else this path."""
        pairs = zip(self._structure.paths(), self._entries, strict=True)
        fields = [(path, entry) for path, entry in pairs if isinstance(entry, Field)]
        found = [field for path, field in fields if path[-1:] == (name,)]
        found = found or [field for _, field in fields if field.path == name]
        if any(field != found[0] for field in found):
            raise ValueError(f"{name!r} could mean several fields of the key. Pass the Field.")
        return next(iter(found), None)

    def _masked(self, mask: FrameMask) -> Field:
        if field := mask.field if isinstance(mask.field, Field) else self._named(mask.field):
            return field
        raise ValueError(f"{mask!r} names no field of the key. Pass a Field, or a field's path.")

    def _check_defaults(self, default: Field, names: Iterable[str]) -> None:
        if not self._plain_strings and default != Field("any"):
            raise ValueError(
                f"{', '.join(names)} apply to keys that are strings, and none is. "
                "Set them on the Field instead."
            )
        for field in self._given:
            ignored = {
                "frames": not (field.is_whole or field.frames) and default.frames,
                "stride": field.frame_count > 1 == field.stride < default.stride,
                "dtype": field.dtype is None and default.dtype is not None,
            }
            if text := ", ".join(f"{n}={getattr(default, n)!r}" for n, x in ignored.items() if x):
                message = (
                    f"The call's {text} is for keys that are strings, and not for "
                    f"Field({field.path!r}). Write Field({field.path!r}, {text}) if it should "
                    "apply. If not, move it from the call to a Field for each of the other keys."
                )
                warnings.warn(message, DataWarning, stacklevel=callers_level())
                return

    def _normalised(self, key: Any, defaults: dict[str, Any]) -> Any:
        if isinstance(key, Field):
            self._given.append(key)
        if isinstance(key, str):
            self._plain_strings += 1
            key = Field(key, **defaults)
        if isinstance(key, Field):
            self._as_written.append(key)
        if isinstance(key, Field | Attribute | Origin | FrameMask):
            return key
        if isinstance(key, Mapping) and key:
            return {name: self._normalised(item, defaults) for name, item in key.items()}
        if isinstance(key, tuple | list) and key:
            items = [self._normalised(item, defaults) for item in key]
            return type(key)(*items) if hasattr(key, "_fields") else tuple(items)
        raise TypeError(
            "key must be a dataset's name, a Field, an Attribute, an Origin, a FrameMask, or a "
            f"tuple or dict of them; got {key!r}"
        )

    def _lookup_of(self, entry: Field | Attribute) -> int:
        return next(n for n, lookup in enumerate(self.lookups) if lookup == _lookup(entry))

    def reader(
        self,
        table: SampleTable,
        resources: Resources,
        vary: bool,
        may_skip: bool,
        warn: bool = True,
    ) -> ArrayReader:
        """Returns a reader of samples structured like the key. With `vary`, shapes may differ.

        With `warn`, it says so if the brightness of a palette takes the place of its indices.
        """
        made: list[columns.Column] = []
        numbers, masks = iter(range(len(self.fields))), iter(self._masks)
        for entry in self._entries:
            if isinstance(entry, Origin):
                made.append(metadata.OriginColumn(table, entry, self.index_of(self._as_written[0])))
            elif isinstance(entry, Attribute):
                made.append(metadata.AttributeColumn(table, entry, self._lookup_of(entry), vary))
            elif isinstance(entry, FrameMask):
                made.append(metadata.MaskColumn(table, next(masks)))
            else:
                # Encoded images differ in length even when they agree in size.
                index = next(numbers)
                frames = _frame_reader(table, index, resources, vary or entry.decode)
                if entry.decode:
                    tried = min(table.size, _MAX_BAD_FIRST_IMAGES) if may_skip else 1
                    firsts = table.locate(np.arange(tried))
                    limit = resources.limits.item_bytes
                    made.append(columns.ImageColumn(frames, firsts, vary, limit, warn))
                else:
                    meanings = (segment.parts[index].meaning for segment in table.segments)
                    terms = next(filter(None, (meaning.terms for meaning in meanings)), None)
                    made.append(columns.FieldColumn(frames, terms))
        tree, corners = self._structure.unflatten(made), self._corners(table, resources)
        return ArrayReader(table, tree, resources, may_skip=may_skip, corners=corners)

    def _corners(self, table: SampleTable, resources: Resources) -> Corners | None:
        if (volumes := table.volumes) is None:
            return None
        if volumes.patches.foreground is None:
            return Corners(table, volumes, None)
        labels = _frame_reader(table, self.index_of(volumes.patches.foreground[0]), resources, True)
        return Corners(table, volumes, Foreground(table, volumes, labels, resources))


def _frame_reader(table: SampleTable, index: int, resources: Resources, vary: bool) -> FrameReader:
    remedy = None if vary else columns.VARYING_REMEDY
    if table.volumes and table.volumes.axes[index]:
        return PatchReader(table, index, resources, remedy, table.volumes)
    is_reordered = any(segment.parts[index].meaning.cell_order for segment in table.segments)
    return (ReorderingReader if is_reordered else FrameReader)(table, index, resources, remedy)


def _lookup(entry: Field | Attribute | Origin | FrameMask) -> Lookup | None:
    if isinstance(entry, Attribute):
        return Lookup("attribute", (entry.path,), entry.name)
    return Lookup("dataset", (entry.path,)) if isinstance(entry, Field) else None
