"""Recognise the conventions that other programs follow in the HDF5 files that they write."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np

from crossfeed.errors import printable
from crossfeed.loaders.arrays.conventions import anndata, cf, loom, matlab, nodes, nwb, pandas
from crossfeed.loaders.arrays.conventions.convention import Convention, pack
from crossfeed.loaders.hdf5.opening import H5PY_ERRORS

# Some writers keep each recording in a group of a collection, and name keys without that group.
# A row holds the root attribute that marks such a file, the collection, and how those keys begin.
_COLLECTIONS = [("zea_version", "tracks", ("data/", "scan/"))]
# netCDF keeps each dimension as a dataset, and renames a variable that would clash with one.
_BARE_DIMENSION, _RENAMED = "This is a netCDF dimension but not", "_nc4_non_coord_"
_NETCDF_MARKS = {"_Netcdf4Coordinates", "_Netcdf4Dimid"}


def implied_groups(file: h5py.File, paths: Sequence[str]) -> tuple[str, list[str]]:
    """Returns the collection that the file's writer leaves out of these paths, and its groups."""
    for marker, name, starts in _COLLECTIONS:
        applies = any(path.lstrip("/").startswith(starts) for path in paths)
        if applies and marker in file.attrs and isinstance(found := file.get(name), h5py.Group):
            return name, [f"{name}/{child}" for child in found]
    return "", []


def stored_name(group: h5py.Group, name: str) -> str:
    """Returns the name under which a group holds the variable that its writer calls `name`."""
    is_renamed = group.id.links.exists(f"{_RENAMED}{name}".encode(errors="surrogateescape"))
    return _RENAMED + name if is_renamed else name


def convention_of(dataset: h5py.Dataset, name: str, dtype: np.dtype[Any]) -> Convention | None:
    """Says what a dataset means, unless nothing in its file does. `dtype` is h5py's."""
    attributes = set(dataset.attrs)
    try:
        found = matlab.describe(dataset) if attributes else None
        found = found or _of_its_place(dataset, name) or _netcdf(dataset, name, attributes)
    except (*H5PY_ERRORS, AttributeError, IndexError) as error:
        # The values themselves may be sound, so they still load as they are stored.
        refusal = f"has a description that cannot be read ({printable(error)}). Restore the file"
        return Convention(name="HDF5", refusal=refusal)
    if codes := _enum(dtype):
        return dataclasses.replace(found or Convention(name="HDF5"), categories=pack(codes))
    members = [[each, codes] for each in dtype.names or () if (codes := _enum(dtype[each]))]
    if members and not (found and found.members):
        return dataclasses.replace(found or Convention(name="HDF5"), members=pack(members))
    return found


def declares_fill(dataset: h5py.Dataset) -> bool:
    """Says whether the writer chose what unwritten chunks read as, so that it marks them."""
    # netCDF fills bytes with a value that nobody chose, and that may well be data.
    is_byte = dataset.dtype.itemsize == 1 and "DIMENSION_LIST" in dataset.attrs
    if is_byte and "_FillValue" not in dataset.attrs:
        return False
    defined = dataset.id.get_create_plist().fill_value_defined()
    return bool(defined == h5py.h5d.FILL_VALUE_USER_DEFINED)


def _of_its_place(dataset: h5py.Dataset, name: str) -> Convention | None:
    if name.encode(errors="ignore").decode() != name:  # These writers all use UTF-8.
        return None
    root, parts = dataset.file, name.split("/")
    found = (each.describe(root, parts, dataset) for each in (anndata, pandas, nwb, loom))
    return next(filter(None, found), None)


def _netcdf(dataset: h5py.Dataset, name: str, attributes: set[str]) -> Convention | None:
    has_dimensions = "DIMENSION_LIST" in attributes or _is_dimension(dataset, attributes)
    is_scalar = not dataset.shape and "_NCProperties" in dataset.file.attrs
    if not (has_dimensions or is_scalar or attributes & cf.ATTRIBUTES):
        return None
    if is_bare_dimension(dataset):
        own = name.rpartition("/")[2]
        refusal = "is a netCDF dimension, which has no values. Use another key"
        if (other := stored_name(dataset.parent, own)) != own:
            refusal = f"is a netCDF dimension. Pass conventions=True or {other!r} for the variable"
        return Convention(name=cf.NAME, refusal=refusal, sample_axis=None)
    is_netcdf = bool(attributes & _NETCDF_MARKS) or "_NCProperties" in dataset.file.attrs
    if not is_netcdf and (fill := cf.default_fill(dataset.dtype)):  # Old files have no mark.
        is_netcdf = has_dimensions and bool(dataset.fillvalue == fill)
    return cf.describe(dataset, _dimensions(dataset) if has_dimensions else [], is_netcdf)


def _dimensions(dataset: h5py.Dataset) -> list[cf.Dimension]:
    if "DIMENSION_LIST" in dataset.attrs:
        try:
            listed = dataset.attrs["DIMENSION_LIST"]
            scales = [dataset.file[each[0]] if len(each) else None for each in listed]
        except H5PY_ERRORS:  # A dataset that was copied from another file has lost its scales.
            return []
    else:
        scales = [dataset, *[None] * dataset.ndim][: dataset.ndim]
    if len(scales) != dataset.ndim or dataset.dtype.shape:
        return []
    return [_dimension(scale, size) for scale, size in zip(scales, dataset.shape, strict=True)]


def _dimension(scale: Any, size: int) -> cf.Dimension:
    if not isinstance(scale, h5py.Dataset):
        return "", None
    # A dimension's own NAME is quick to get, whereas HDF5 searches the file for its path.
    if not is_bare_dimension(scale) and scale.shape == (size,):
        return nodes.text(scale, "NAME") or str(scale.name).rpartition("/")[2], scale
    return str(scale.name).rpartition("/")[2], None


def _is_dimension(dataset: h5py.Dataset, attributes: set[str]) -> bool:
    return "CLASS" in attributes and nodes.text(dataset, "CLASS") == "DIMENSION_SCALE"


def is_bare_dimension(dataset: h5py.Dataset) -> bool:
    return nodes.text(dataset, "NAME").startswith(_BARE_DIMENSION)


def _enum(dtype: np.dtype[Any]) -> list[tuple[int, str]]:
    names = h5py.check_enum_dtype(dtype.base) or {}
    return sorted((int(code), str(name)) for name, code in names.items())
