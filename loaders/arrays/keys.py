"""Turn a loader's `key` into things to look up in each file, and then into a reader."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import optree

from crossfeed.loaders.arrays import columns
from crossfeed.loaders.arrays.fields import Attribute, Field, Origin
from crossfeed.loaders.arrays.frames import FrameReader
from crossfeed.loaders.arrays.meanings.reordering import ReorderingReader
from crossfeed.loaders.arrays.reader import ArrayReader
from crossfeed.loaders.arrays.storage.cells import Resources
from crossfeed.loaders.arrays.storage.layouts import Lookup
from crossfeed.loaders.arrays.table import SampleTable

_MAX_BAD_FIRST_IMAGES = 1000  # After that many, the key is more likely wrong than the data.


class Keys:
    """Parses a `key`. `defaults` are the `Field` options for its plain strings."""

    def __init__(self, key: Any, defaults: dict[str, Any]) -> None:
        self._plain_strings = 0
        self._as_written: list[Field] = []  # Flattening sorts the entries of a dict.
        self.tree = self._normalised(key, defaults)
        """`key`, with a `Field` for each plain string."""
        self._entries, self._structure = optree.tree_flatten(self.tree)
        self.lookups = list(dict.fromkeys(filter(None, map(_lookup, self._entries))))
        self.fields = [
            (entry, self._lookup_of(entry)) for entry in self._entries if isinstance(entry, Field)
        ]
        if not self.fields:
            raise ValueError(f"key must name at least one dataset, got {key!r}")
        if not self._plain_strings and Field("any", **defaults) != Field("any"):
            raise ValueError(
                f"{', '.join(defaults)} apply to keys that are strings, and none is. "
                "Set them on the Field instead."
            )

    def _normalised(self, key: Any, defaults: dict[str, Any]) -> Any:
        if isinstance(key, str):
            self._plain_strings += 1
            key = Field(key, **defaults)
        if isinstance(key, Field):
            self._as_written.append(key)
        if isinstance(key, Field | Attribute | Origin):
            return key
        if isinstance(key, Mapping) and key:
            return {name: self._normalised(item, defaults) for name, item in key.items()}
        if isinstance(key, tuple | list) and key:
            items = [self._normalised(item, defaults) for item in key]
            return type(key)(*items) if hasattr(key, "_fields") else tuple(items)
        raise TypeError(
            "key must be a dataset's name, a Field, an Attribute, an Origin, or a tuple or dict "
            f"of them; got {key!r}"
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
        numbers = iter(range(len(self.fields)))
        for entry in self._entries:
            if isinstance(entry, Origin):
                first = [field for field, _ in self.fields].index(self._as_written[0])
                made.append(columns.OriginColumn(table, first))
            elif isinstance(entry, Attribute):
                made.append(columns.AttributeColumn(table, entry, self._lookup_of(entry), vary))
            else:
                # Encoded images differ in length even when they agree in size.
                remedy = None if vary or entry.decode else columns.VARYING_REMEDY
                index = next(numbers)
                meanings = [segment.parts[index].meaning for segment in table.segments]
                kind = ReorderingReader if any(m.cell_order for m in meanings) else FrameReader
                frames = kind(table, index, resources, remedy)
                if entry.decode:
                    tried = min(table.size, _MAX_BAD_FIRST_IMAGES) if may_skip else 1
                    firsts = table.locate(np.arange(tried))
                    limit = resources.limits.item_bytes
                    made.append(columns.ImageColumn(frames, firsts, vary, limit, warn))
                else:
                    terms = next(filter(None, (meaning.terms for meaning in meanings)), None)
                    made.append(columns.FieldColumn(frames, terms))
        return ArrayReader(table, self._structure.unflatten(made), resources, may_skip=may_skip)


def _lookup(entry: Field | Attribute | Origin) -> Lookup | None:
    if isinstance(entry, Attribute):
        return Lookup("attribute", (entry.path,), entry.name)
    return Lookup("dataset", (entry.path,)) if isinstance(entry, Field) else None
