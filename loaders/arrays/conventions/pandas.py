"""The conventions of pandas and PyTables, which store columns in blocks and name them elsewhere."""

import itertools
import pickletools
import re

from crossfeed.loaders.arrays.conventions import nodes
from crossfeed.loaders.arrays.conventions.convention import Axis, Convention, pack
from crossfeed.loaders.arrays.conventions.nodes import Node

NAME = "pandas"
_NOT_A_TIME = -(2**63)
_TICKS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}


def describe(root: Node, parts: list[str], array: Node) -> Convention | None:
    if "CLASS" not in array.attrs or "PYTABLES_FORMAT_VERSION" not in root.attrs:
        return None
    if any(part.startswith("_i_") for part in parts):
        refusal = "is part of the index that PyTables keeps for a table. Load the table"
        return Convention(name=NAME, refusal=refusal, sample_axis=None)
    frame = nodes.group_at(root, parts[:-1])
    if not nodes.text(frame, "pandas_type"):
        return None
    if nodes.text(array, "PSEUDOATOM") == "object":
        refusal = "holds pickled Python objects. Write the frame with format='table'"
        return Convention(name=NAME, refusal=refusal)
    # A categorical's names are a table of their own, in `meta/<column>/meta`.
    if parts[-4::2] == ["meta", "meta"] or re.fullmatch(r"axis0.*|.*_(items|level).*", parts[-1]):
        return Convention(name=NAME, sample_axis=None)
    if array.dtype.names:
        members = [_member(frame, array, name) for name in array.dtype.names]
        return Convention(name=NAME, members=pack(members))
    axes: tuple[Axis, ...] = ()
    if (block := re.fullmatch(r"(block\d+)_values", parts[-1])) and len(array.shape) == 2:
        axes = Axis("index"), Axis("columns", pack(_columns(frame, block[1])), is_strict=True)
    kind = nodes.text(array, "value_type") or nodes.text(array, "kind")
    # h5py cannot read some PyTables releases' flags. This one is set in all but empty blocks.
    is_transposed = "transposed" in array.attrs and nodes.numbers(array, "transposed").all()
    units, is_turned = _units(kind), bool(axes) and not is_transposed
    return Convention(
        name=NAME,
        units=units,
        gaps=(_NOT_A_TIME,) if units else (),
        axes=axes[::-1] if is_turned else axes,
        sample_axis=int(is_turned),
    )


def _columns(frame: Node, block: str) -> list[object]:
    if f"{block}_items" in frame:
        return nodes.labels(nodes.values(frame[f"{block}_items"]))
    levels = []
    for level in itertools.takewhile(lambda n: f"{block}_items_level{n}" in frame, range(64)):
        names = nodes.values(frame[f"{block}_items_level{level}"])
        levels.append(nodes.labels(names[nodes.values(frame[f"{block}_items_label{level}"])]))
    return list(zip(*levels, strict=True))


def _member(frame: Node, table: Node, name: str) -> list[object]:
    """Returns the columns that a member of a table holds, and its categories or unit of time."""
    kind = nodes.text(table, f"{name}_kind")
    found: list[object] = [name, *(_pickled_names(kind) if kind.startswith("(l") else ())]
    if (categories := frame.get(f"meta/{name}/meta/table")) is not None:
        found.append(nodes.labels(nodes.values(categories)["values"]))
    return [*found, *filter(None, [_units(nodes.text(table, f"{name}_dtype") or kind)])]


def _pickled_names(pickled: str) -> list[object]:
    """Lists the strings and numbers in a pickle, without running it."""
    operations = pickletools.genops(pickled.encode(errors="surrogateescape"))
    literals = ("UNICODE", "STRING", "INT", "LONG", "FLOAT")
    return [value for operation, value, _ in operations if operation.name in literals]


def _units(kind: str) -> str:
    if not (match := re.match(r"(datetime|timedelta)64(?:\[(\w+))?", kind)):
        return ""
    return _TICKS.get(match[2] or "ns", match[2]) + " since 1970-01-01" * (match[1] == "datetime")
