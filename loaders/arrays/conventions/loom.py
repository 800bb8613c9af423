"""The conventions of Loom and of 10x Genomics, which store matrices as genes by cells."""

from typing import Any

from crossfeed.loaders.arrays.conventions import anndata, nodes
from crossfeed.loaders.arrays.conventions.convention import Axis, Convention, pack
from crossfeed.loaders.arrays.conventions.nodes import Node

_LOOM_PARTS = ("matrix", "layers", "row_attrs", "col_attrs", "row_graphs", "col_graphs", "attrs")
_GENE_NAMES = ("Accession", "Gene", "var_names", "gene_names", "GeneID")
_10X_PARTS = ("data", "indices", "indptr", "shape", "features", "genes", "gene_names")


def describe(root: Node, parts: list[str], array: Node) -> Convention | None:
    if parts[0] in _LOOM_PARTS and all(name in root for name in ("row_attrs", "col_attrs")):
        return _loom(root, parts[0], len(array.shape))
    if len(parts) > 1 and parts[1] in _10X_PARTS:
        return Convention(name="10x", sample_axis=None) if is_10x(root.get(parts[0])) else None
    return None


def is_10x(group: Node) -> bool:
    return "barcodes" in group and "indptr" in group


def shape_of_10x(group: Node) -> list[Any]:
    """Returns the numbers of cells and genes. Its columns are cells, so by cells it is CSR."""
    return nodes.labels(nodes.values(group.get("shape")))[::-1]


def describe_10x(group: Node) -> Convention:
    """Labels the genes of a matrix with their IDs, since their names may repeat."""
    ids = next((group[name] for name in ("features/id", "genes") if name in group), None)
    genes = [] if ids is None else nodes.labels(nodes.values(ids))
    return Convention(name="10x", axes=anndata.matrix_axes(genes))


def _loom(root: Node, part: str, rank: int) -> Convention:
    cells, others = Axis("cells"), (Axis(),) * (rank - 1)
    if part == "col_attrs":
        return Convention(name="Loom", axes=(cells, *others)[:rank])
    rows = root["row_attrs"]
    names = next((rows[name] for name in _GENE_NAMES if name in rows), None)
    labels = "" if names is None else pack(nodes.labels(nodes.values(names)))
    genes = Axis("genes", labels, is_strict=True)
    if part in ("matrix", "layers") and rank == 2:
        return Convention(name="Loom", axes=(genes, cells), sample_axis=1)
    axes = (genes, *others)[:rank] if part == "row_attrs" else ()
    return Convention(name="Loom", axes=axes, sample_axis=None)
