"""The loop unpacks netCDF's values to the bits that NumPy's arithmetic gives."""

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import crossfeed as cf
from crossfeed.loaders.arrays.compiled import loop
from crossfeed.loaders.arrays.storage.layouts import Unpacking
from tests.support import write_h5

pytestmark = pytest.mark.one_backend


@settings(max_examples=120)
@given(
    stored=st.sampled_from(["i1", "u1", "<i2", ">i2", "<u2", "<f2", "<f4", ">f4"]),
    precision=st.sampled_from([np.float32, np.float64]),
    factors=st.dictionaries(
        st.sampled_from(["scale_factor", "add_offset"]), st.sampled_from([0.1, -3e-5, 273.15])
    ),
    missing=st.sampled_from([None, 7, 7.5, 10**6]),
    valid=st.sampled_from([None, (2, 100)]),
    is_unsigned=st.booleans(),
    then=st.sampled_from([None, "rescale", "standardize"]),
)
def test_unpacking(tmp_path_factory, stored, precision, factors, missing, valid, is_unsigned, then):
    values = np.arange(-1500, 1500).reshape(2, -1).astype(stored)
    fill, is_unsigned = values[0, 1400], is_unsigned and values.dtype.kind == "i"
    path = write_h5(tmp_path_factory.mktemp("packed") / "a.nc", {"x": values})
    with h5py.File(path, "a") as file:
        attributes = {name: precision(factor) for name, factor in factors.items()}
        attributes |= {
            "_FillValue": fill,
            "missing_value": missing,
            "_Unsigned": "true" * is_unsigned,
        }
        attributes |= {"valid_range": valid and np.array(valid, stored)}
        file["x"].attrs.update({name: x for name, x in attributes.items() if x is not None})

    packed = values.view(values.dtype.str.replace("i", "u")) if is_unsigned else values
    low, high = valid or (-np.inf, np.inf)
    with np.errstate(over="ignore"):
        is_gap = (values == fill) | (packed == missing) | (packed < low) | (packed > high)
    expected = np.where(is_gap, np.nan, packed.astype(precision if factors else np.float32))
    expected = expected * attributes.get("scale_factor", 1) + attributes.get("add_offset", -0.0)
    source = cf.open_hdf5(path, "x", conventions=True, dtype="float32")
    plain = cf.as_source(expected.astype("float32"))
    if then:
        arguments = {"rescale": ((-1, 3), (0, 1)), "standardize": ((np.arange(1500), 3),)}[then]
        options = {"outside": "keep"} if then == "rescale" else {}
        source, plain = (getattr(each, then)(*arguments, **options) for each in (source, plain))
    with pytest.MonkeyPatch.context() as patch:
        if loop.is_on:
            patch.delattr(Unpacking, "__call__")
        assert source.read([1, 0]).tobytes() == plain.read([1, 0]).tobytes()
