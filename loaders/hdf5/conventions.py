"""Interpret the conventions that other programs follow in the HDF5 files that they write."""

from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from crossfeed.errors import DataError
from crossfeed.loaders.arrays.storage.layouts import DatasetLayout, Meaning
from crossfeed.loaders.hdf5.opening import H5PY_ERRORS

_MATLAB = ("MATLAB_class", "MATLAB_empty")
_FACTORS = ("scale_factor", "add_offset")
_NETCDF = (*_FACTORS, "_FillValue", "missing_value", "_Unsigned")
# Some writers keep each recording in a group of a collection, and name keys without that group.
# A row holds the root attribute that marks such a file, the collection, and how those keys begin.
_COLLECTIONS = [("zea_version", "tracks", ("data/", "scan/"))]

EFFECTS = {
    "MATLAB": "get MATLAB's order of axes, complex numbers and logicals",
    "netCDF": "apply scale_factor and add_offset, and turn _FillValue into NaN",
}


def implied_groups(file: h5py.File, paths: Sequence[str]) -> tuple[str, list[str]]:
    """Returns the collection that the file's writer leaves out of these paths, and its groups."""
    for marker, name, starts in _COLLECTIONS:
        applies = any(path.lstrip("/").startswith(starts) for path in paths)
        if applies and marker in file.attrs and isinstance(found := file.get(name), h5py.Group):
            return name, [f"{name}/{child}" for child in found]
    return "", []


def read_attributes(dataset: h5py.Dataset) -> dict[str, Any]:
    """Returns the attributes that change a dataset's meaning, as JSON values."""
    found: dict[str, Any] = {}
    for name in set(dataset.attrs).intersection(_MATLAB + _NETCDF):
        try:
            value = np.asarray(dataset.attrs[name])
        except H5PY_ERRORS:
            continue
        if value.dtype.kind in "SU" and value.size == 1:
            text = value.item()
            found[name] = text.decode(errors="replace") if isinstance(text, bytes) else text
        elif value.dtype.kind in "iuf" and value.dtype.itemsize <= 8 and value.size:
            # NaN as the marker of gaps means what it says already.
            is_gap = name in ("_FillValue", "missing_value")
            if not (is_gap and np.isnan(value).all()):
                found[name] = [value.dtype.name, value.ravel().tolist()]
    return found


def name_of(layout: DatasetLayout) -> str | None:
    """Returns the name of the convention that would change this dataset, if there is one."""
    if "MATLAB_class" in layout.convention:
        return "MATLAB"
    if layout.dtype.kind not in "iuf":
        return None
    return "netCDF" if layout.convention.keys() & _FACTORS or _netcdf(layout).decode else None


def meaning(layout: DatasetLayout, file_name: str) -> Meaning:
    """Returns how the dataset is delivered once its convention, if it has one, is applied."""
    name = name_of(layout)
    if name is None:
        return Meaning(layout.shape, layout.dtype)
    if name == "MATLAB":
        return _matlab(layout)
    for attribute in _FACTORS:
        factor = layout.convention.get(attribute)
        if factor is not None and (isinstance(factor, str) or len(factor[1]) > 1):
            raise DataError(
                f"The {attribute} of {layout.name!r} in {file_name!r} is not a single number. "
                "Load it with conventions=False, and apply the attribute yourself."
            )
    return _netcdf(layout, file_name)


def _matlab(layout: DatasetLayout) -> Meaning:
    shape, dtype = layout.shape[::-1], layout.dtype
    if "MATLAB_empty" in layout.convention:  # The dataset then holds a shape, and no values.
        return Meaning((0,) * len(shape), np.dtype(np.float64), True)
    if dtype.names == ("real", "imag"):
        joined = np.promote_types(dtype["real"], np.complex64)

        def to_complex(values: NDArray[Any]) -> NDArray[Any]:
            result = np.empty(values.shape, joined)
            result.real, result.imag = values["real"], values["imag"]
            return result

        return Meaning(shape, joined, True, to_complex)
    if layout.convention["MATLAB_class"] == "logical":
        return Meaning(shape, np.dtype(bool), True, lambda values: np.not_equal(values, 0))
    return Meaning(shape, dtype, True)


def _netcdf(layout: DatasetLayout, file_name: str = "") -> Meaning:
    numbers = {
        name: np.array(value[1], value[0])
        for name, value in layout.convention.items()
        if isinstance(value, list) and name in _NETCDF
    }
    scale, offset = numbers.get("scale_factor"), numbers.get("add_offset")
    gaps = [gap for name in ("_FillValue", "missing_value") for gap in numbers.get(name, ())]
    packed = layout.dtype
    if str(layout.convention.get("_Unsigned")).lower() == "true" and packed.kind == "i":
        packed = np.dtype(packed.str.replace("i", "u"))
    if not numbers:
        unsigned = packed != layout.dtype
        return Meaning(
            layout.shape, packed, decode=(lambda v: v.view(packed)) if unsigned else None
        )
    factors = [factor.dtype for factor in (scale, offset) if factor is not None]
    dtype = np.result_type(np.float32, packed, *factors)

    def unpack(values: NDArray[Any]) -> NDArray[Any]:
        result = values.view(packed).astype(dtype)
        if scale is not None:
            result *= scale[0]
        if offset is not None:
            result += offset[0]
        for gap in gaps:
            # With _Unsigned, a marker may be given as the signed value or as the unsigned one.
            marked = values if gap < 0 else values.view(packed)
            result[marked == (gap.astype(values.dtype) if packed.kind == "f" else gap)] = np.nan
        counts_exactly = packed.kind in "iu" and packed.itemsize == 8 and not factors
        if counts_exactly and (np.abs(result) >= 2**53).any():
            raise DataError(
                f"{layout.name!r} in {file_name!r} holds integers that float64 would round, so its "
                "gaps cannot become NaN. Load it with conventions=False."
            )
        return result

    return Meaning(layout.shape, dtype, decode=unpack)
