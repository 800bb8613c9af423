"""Recognise the conventions of xarray and AnnData in the stores that they write."""

from crossfeed.errors import DamageError, printable
from crossfeed.loaders.arrays.conventions import anndata, cf, nodes
from crossfeed.loaders.arrays.conventions.convention import Convention
from crossfeed.loaders.arrays.conventions.datetimes import time_convention
from crossfeed.loaders.zarr.nodes import Array, Group


def convention_of(root: Group | Array, array: Array) -> Convention | None:
    """Says what an array means, unless nothing in its store does."""
    try:
        found = time_convention(array.metadata.library_dtype)
        if isinstance(root, Group):
            found = found or anndata.describe(root, array.name.split("/"), array)
        if found or not (array.dimensions or array.attrs.keys() & cf.ATTRIBUTES):
            return found
        dimensions = zip(array.dimensions, array.shape, strict=False)
        return cf.describe(array, [_dimension(root, array, *each) for each in dimensions], False)
    except (DamageError, AttributeError, LookupError, TypeError, ValueError) as error:
        # The values themselves may be sound, so they still load as they are stored.
        refusal = f"has a description that cannot be read ({printable(error)}). Restore the store"
        return Convention(name="Zarr", refusal=refusal)


def _dimension(root: Group | Array, array: Array, name: str, size: int) -> cf.Dimension:
    """Finds the coordinate beside the array, or in a group above it, as in xarray's trees."""
    parts = array.name.split("/")
    for depth in reversed(range(len(parts))) if name and isinstance(root, Group) else ():
        found: nodes.Node = nodes.group_at(root, [*parts[:depth], name])
        if nodes.is_array(found) and found.shape == (size,):
            return name, found
    return name, None
