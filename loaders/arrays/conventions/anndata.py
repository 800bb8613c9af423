"""The conventions of AnnData and MuData: cells by genes, categoricals and nullable columns."""

import dataclasses
import hashlib
from typing import Any

from crossfeed.loaders.arrays.conventions import nodes
from crossfeed.loaders.arrays.conventions.convention import Axis, Convention, pack
from crossfeed.loaders.arrays.conventions.nodes import Node

NAME = "AnnData"
# What the leading axes of each element run over.
_ELEMENTS = {
    **dict.fromkeys(("X", "layers"), ("obs", "var")),
    **dict.fromkeys(("obs", "obsm"), ("obs",)),
    **dict.fromkeys(("var", "varm"), ("var",)),
    "obsp": ("obs", "obs"),
    "varp": ("var", "var"),
    "uns": (),
}
_FORMATS = {"csr_matrix": "csr", "csc_matrix": "csc", "csr": "csr", "csc": "csc"}
# Version 0.6 keeps each of these in one compound.
_TABLES = ("obs", "var", "obsm", "varm", "raw.var", "raw.varm")


def describe(root: Node, parts: list[str], array: Node) -> Convention | None:
    if parts == ["raw.X"] and _is_table(genes := root.get("raw.var")):  # Version 0.6.
        return Convention(name=NAME, axes=matrix_axes(_index(genes)))
    for depth, part in enumerate(parts):
        genes = "/".join([*parts[:depth], "var"])
        if part in _ELEMENTS and genes in root and _is_table(root.get(genes)):
            owner = nodes.group_at(root, parts[:depth])
            return _element(root, owner, _ELEMENTS[part], parts, array)
    return None


def matrix_axes(genes: list[Any]) -> tuple[Axis, Axis]:
    """Returns the axes of a matrix of cells by these genes."""
    return Axis("obs"), Axis("var", pack(genes) if genes else "", is_strict=True)


def sparse_matrix(group: Node) -> tuple[str, list[Any]] | None:
    """Returns "csr" or "csc" and the declared shape, if a group is a sparse matrix."""
    for encoding, shape in (("encoding-type", "shape"), ("h5sparse_format", "h5sparse_shape")):
        if found := _FORMATS.get(nodes.text(group, encoding)):
            return found, nodes.numbers(group, shape).tolist()
    return None


def is_categorical(group: Node) -> bool:
    return nodes.text(group, "encoding-type") == "categorical"


def former_names(root: Node, key: str) -> list[str]:
    """Lists what version 0.6 called a key of `raw`, if it wrote this file."""
    key = key.lstrip("/")
    return [f"raw.{key[4:]}"] if key.startswith("raw/") and "raw.X" in root else []


def is_table_of_members(root: Node, name: str) -> bool:
    """Says whether an array is a table of version 0.6, whose columns later became arrays."""
    return name in _TABLES and nodes.is_array(genes := root.get("var")) and _is_table(genes)


def describe_member(root: Node, table: str, member: str, rank: int) -> Convention:
    """Says what one column of such a table means."""
    is_of_cells = table.startswith("obs")
    axes = (Axis("obs" if is_of_cells else "var"), *[Axis()] * (rank - 1))
    found = Convention(name=NAME, axes=axes, sample_axis=0 if is_of_cells else None)
    categories = root.get(f"uns/{member}_categories")
    is_code = rank == 1 and root[table].dtype[member].kind in "iu"
    if is_code and categories is not None:
        return _categorical(found, categories, categories)
    return found


def _is_table(node: Node) -> bool:
    if nodes.is_array(node):
        return "index" in (node.dtype.names or ())
    return nodes.is_group(node) and "_index" in node.attrs


def _element(
    root: Node, owner: Node, names: tuple[str, ...], parts: list[str], array: Node
) -> Convention:
    parent = nodes.group_at(root, parts[:-1])
    encoding = nodes.text(parent, "encoding-type")
    lists_names = "__categories" in parts or (encoding == "categorical" and parts[-1] != "codes")
    lists_names |= "categories" in parts[:-1] and encoding.startswith("nullable-")
    if lists_names or encoding.endswith("_matrix") or "h5sparse_format" in parent.attrs:
        return Convention(name=NAME, sample_axis=None)
    genes = pack(_index(owner["var"])) if "var" in names else ""
    axes = [Axis("var", genes, is_strict=True) if name == "var" else Axis(name) for name in names]
    found = Convention(
        name=NAME,
        axes=tuple([*axes, *[Axis()] * len(array.shape)][: len(array.shape)]),
        cells=_cells(root, parts) if names[:1] == ("obs",) else "",
        sample_axis=0 if names[:1] == ("obs",) else None,
    )
    if encoding == "categorical":
        return _categorical(found, parent.get("categories"), parent)
    if (categories := parent.get(f"__categories/{parts[-1]}")) is not None:  # Version 0.7.
        return _categorical(found, categories, categories)
    if array.dtype.names:  # Version 0.6 keeps a whole table in one compound.
        listed = ((name, owner.get(f"uns/{name}_categories")) for name in array.dtype.names)
        members = [[name, _names(each)] for name, each in listed if each is not None]
        return dataclasses.replace(found, members=pack(members))
    is_nullable = encoding.startswith("nullable-") and parts[-1] == "values"
    if is_nullable and nodes.values(parent.get("mask")).any():
        return dataclasses.replace(found, mask="/".join([*parts[:-1], "mask"]))
    return found


def _cells(root: Node, parts: list[str]) -> str:
    """Sums up the names of cells in MuData, where each modality has its own, in its own order."""
    if nodes.text(root, "encoding-type") != "MuData":
        return ""
    table = nodes.group_at(root, [*parts[: 2 if parts[0] == "mod" else 0], "obs"])
    return hashlib.sha256(pack(_index(table)).encode()).hexdigest() if _is_table(table) else ""


def _categorical(found: Convention, categories: Node, flagged: Node) -> Convention:
    is_ordered = bool(nodes.numbers(flagged, "ordered").any())
    codes = pack(enumerate(_names(categories)))
    return dataclasses.replace(found, categories=codes, is_ordered=is_ordered)


def _index(table: Node) -> list[object]:
    if nodes.is_array(table):
        return nodes.labels(nodes.values(table)["index"])
    return _names(table.get(nodes.text(table, "_index")))


def _names(column: Node) -> list[object]:
    if nodes.is_group(column) and "codes" in column:
        categories = _names(column.get("categories"))
        return [categories[code] for code in nodes.values(column["codes"]).tolist()]
    return nodes.labels(nodes.values(column.get("values") if nodes.is_group(column) else column))
