"""Describe what a key names that is not stored as one array: a matrix, a categorical or a column.

The groups and arrays are those of h5py or of Zarr, as in `conventions/nodes.py`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

from crossfeed.errors import DamageError, DataError, printable
from crossfeed.loaders.arrays.conventions import anndata, loom, nodes
from crossfeed.loaders.arrays.conventions.convention import Convention, unpack
from crossfeed.loaders.arrays.conventions.nodes import Node
from crossfeed.loaders.arrays.storage.layouts import Composite, DatasetLayout

PARTS = ("data", "indices", "indptr")
_MAX_SIZE = 2**32 - 1  # Along one axis. The place of a selected column is a uint32.
_UNREADABLE = (AttributeError, IndexError, KeyError, OSError, TypeError, ValueError)

LayoutOf = Callable[[str], DatasetLayout]
"""Returns the layout of the array that has this name in the group."""


def is_matrix(group: Node) -> bool:
    return nodes.is_group(group) and bool(anndata.sparse_matrix(group) or loom.is_10x(group))


def stands_for_array(group: Node) -> bool:
    """Says whether a key may name this group, as it is a sparse matrix or a categorical."""
    return is_matrix(group) or (nodes.is_group(group) and anndata.is_categorical(group))


def as_keys(arrays: list[str], group_at: Callable[[str], Node]) -> list[str]:
    """Puts each group that `stands_for_array` in the place of its arrays, in a list of paths."""
    split = [path.rpartition("/") for path in arrays]
    marked = {parent for parent, _, name in split if parent and name in ("indptr", "codes")}
    groups = {parent for parent in marked if stands_for_array(group_at(parent))}
    own = (*PARTS, "shape", "codes", "categories")
    keys = (
        parent if parent in groups and name in own else parent + slash + name
        for parent, slash, name in split
    )
    return list(dict.fromkeys(keys))


def group_layout(root: Node, path: str, file_name: str, layout_of: LayoutOf) -> DatasetLayout:
    """Returns the layout of a group that `stands_for_array`. A categorical is its codes."""
    group, where = nodes.group_at(root, path.split("/") if path else []), _where(path, file_name)
    for name in PARTS if is_matrix(group) else ("codes",):
        if not nodes.is_array(group.get(name)):
            raise damaged(where, f"it lacks the array {name!r}")
    if not is_matrix(group):
        return layout_of("codes")
    encoding, shape = _declared(group, where)
    parts = tuple(map(layout_of, PARTS))
    _check_parts(parts, shape[encoding == "csc"], where)
    _check_ends(group["indptr"], parts[0].shape[0], where)
    layout = _composed(path, shape, parts[0].dtype, Composite(encoding, parts), where)
    try:
        layout.convention = _convention(root, group, layout)
    except _UNREADABLE as error:  # The values themselves may be sound.
        refusal = f"has a description that cannot be read ({printable(error)}). Restore the file"
        layout.convention = Convention(name=anndata.NAME, refusal=refusal)
    return layout


def member_layout(root: Node, table: DatasetLayout, member: str) -> DatasetLayout:
    """Returns the layout of one column of a table that passes `anndata.is_table_of_members`."""
    name, dtype = f"{table.name}/{member}", table.dtype[member]
    layout = _composed(name, table.shape + dtype.shape, dtype.base, Composite("member", (table,)))
    layout.convention = anndata.describe_member(root, table.name, member, len(layout.shape))
    return layout


def damaged(where: str, reason: str) -> DamageError:
    return DamageError(f"{where} is damaged: {reason}. Restore the file, or write it again.")


def _where(path: str, file_name: str) -> str:
    return f"{path or '/'!r} in {file_name!r}"


def _composed(
    name: str, shape: tuple[int, ...], dtype: Any, composite: Composite, where: str = ""
) -> DatasetLayout:
    holder, *others = {part.holder for part in composite.parts}
    if others:
        raise DataError(f"{where} has its arrays in several files. Copy them into one.")
    is_linked = any(part.access == "linked" for part in composite.parts)
    access: Any = "linked" if is_linked else "composite"
    return DatasetLayout(name, shape, dtype, access, holder=holder, composite=composite)


def _declared(group: Node, where: str) -> tuple[Any, tuple[int, ...]]:
    try:
        encoding, shape = anndata.sparse_matrix(group) or ("csr", loom.shape_of_10x(group))
    except _UNREADABLE as error:
        raise damaged(where, f"its shape cannot be read ({printable(error)})") from error
    is_whole = (isinstance(size, int | float) and size >= 0 and size % 1 == 0 for size in shape)
    if len(shape) != 2 or not all(is_whole):
        raise damaged(where, f"its shape is {printable(shape[:8])}, and not two sizes")
    if max(shape) > _MAX_SIZE:
        raise DataError(
            f"{where} has shape {tuple(shape)}, past the limit of {_MAX_SIZE} along an axis. "
            "Divide it among several files."
        )
    return encoding, tuple(map(int, shape))


def _check_parts(parts: tuple[DatasetLayout, ...], rows: int, where: str) -> None:
    for name, part, kinds in zip(PARTS, parts, ("biufc", "iu", "iu"), strict=True):
        is_fit = part.dtype.kind in kinds or not any(part.shape)
        if len(part.shape) != 1 or not is_fit:
            raise damaged(where, f"its {name!r} holds {part.dtype} of shape {part.shape}")
    values, indices, pointers = (part.shape[0] for part in parts)
    if values != indices:
        raise damaged(where, f"it has {values} values in 'data', and {indices} in 'indices'")
    if pointers != rows + 1:
        raise damaged(where, f"its 'indptr' has {pointers} entries, and its shape needs {rows + 1}")


def _check_ends(indptr: Node, entries: int, where: str) -> None:
    if not nodes.is_small(indptr, _MAX_SIZE + 1):
        return  # Its chunks are too large to decode for two numbers. Reading checks them too.
    try:
        ends = int(indptr[0]), int(indptr[-1])
    except Exception as error:  # Each of Zarr's codecs has an error of its own.
        if isinstance(error, DataError):
            raise
        raise damaged(where, f"its 'indptr' cannot be read ({printable(error)})") from error
    if ends != (0, entries):
        raise damaged(where, f"its 'indptr' runs from {ends[0]} to {ends[1]}, not 0 to {entries}")


def _convention(root: Node, group: Node, layout: DatasetLayout) -> Convention | None:
    if anndata.sparse_matrix(group):
        found = anndata.describe(root, layout.name.split("/"), layout)
    else:
        found = loom.describe_10x(group)
    for axis, size in zip(found.axes if found else (), layout.shape, strict=False):
        if found and axis.labels and (count := len(unpack(axis.labels))) != size:
            refusal = f"has {size} columns, and names for {count}. Restore the file"
            return dataclasses.replace(found, axes=(), refusal=refusal)
    return found
