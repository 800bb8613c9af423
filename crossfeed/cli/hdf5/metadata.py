"""Copy attributes and references from one HDF5 file to another."""

import posixpath
from collections.abc import Mapping
from typing import Any

import h5py
import numpy as np

from crossfeed.cli.digests import digest_of, mismatch
from crossfeed.cli.hdf5.walk import address, decoded, encoded


def holds_references(type_id: Any) -> bool:
    return bool(type_id.detect_class(h5py.h5t.REFERENCE))


class MetadataCopier:
    """Copies metadata between two files. `names` maps the source's addresses to their names."""

    def __init__(self, source: h5py.File, target: h5py.File, names: Mapping[Any, str]) -> None:
        self._source, self._target, self._names = source, target, names

    def attributes(self, old: Any, new: Any) -> None:
        """Copies attributes with their exact types: netCDF relies on the padding of strings."""
        for name in map(decoded, old.attrs):
            before = h5py.h5a.open(old.id, encoded(name))
            type_id = before.get_type().copy()
            if isinstance(type_id, h5py.h5t.TypeVlenID) and not holds_references(type_id):
                # MATLAB's rows of characters have a type that h5py can read, but not write.
                type_id = h5py.h5t.py_create(before.dtype, logical=True)
            after = h5py.h5a.create(new.id, encoded(name), type_id, before.get_space())
            if before.shape is None or 0 in before.shape:
                continue
            if holds_references(type_id):
                after.write(
                    self.remap_references(_values(before)), h5py.h5t.py_create(before.dtype)
                )
                continue
            raw_type = None if is_variable(type_id) else type_id
            values = _values(before, raw_type)
            after.write(values, raw_type or h5py.h5t.py_create(before.dtype))
            if digest_of(_values(after, raw_type)) != digest_of(values):
                raise mismatch(f"Attribute {name!r} of {old.name!r}")

    def remap_references(self, values: Any) -> Any:
        """Returns the values with each reference pointing to the target's copy of its object."""
        if isinstance(values, h5py.Reference) and values:
            old = self._source[values]
            name = encoded(posixpath.join("/", self._names[address(old)]))
            if not isinstance(values, h5py.RegionReference):
                return h5py.h5r.create(self._target.id, name, h5py.h5r.OBJECT)
            region = h5py.h5r.get_region(values, self._source.id)
            return h5py.h5r.create(self._target.id, name, h5py.h5r.DATASET_REGION, region)
        if not (isinstance(values, np.ndarray) and values.dtype.hasobject):
            return values
        result = values.copy()
        for name in values.dtype.names or ():
            result[name] = self.remap_references(values[name])
        if not values.dtype.names:
            for index, each in np.ndenumerate(values):
                result[index] = self.remap_references(each)
        return result


def _values(attribute: Any, raw_type: Any = None) -> Any:
    dtype = np.dtype(f"V{raw_type.get_size()}") if raw_type else attribute.dtype
    values = np.zeros(attribute.shape, dtype)
    attribute.read(values, raw_type or h5py.h5t.py_create(dtype))
    return values


def is_variable(type_id: Any) -> bool:
    if isinstance(type_id, h5py.h5t.TypeStringID):
        return bool(type_id.is_variable_str())
    if isinstance(type_id, h5py.h5t.TypeCompoundID):
        members = map(type_id.get_member_type, range(type_id.get_nmembers()))
        return any(map(is_variable, members))
    if isinstance(type_id, h5py.h5t.TypeArrayID):
        return is_variable(type_id.get_super())
    return isinstance(type_id, h5py.h5t.TypeVlenID)
