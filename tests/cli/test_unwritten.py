"""Rows that were never written."""

import h5py
import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tests.cli.test_rechunk import everything
from tests.support import SAMPLES, needs_samples, write_h5

pytestmark = pytest.mark.one_backend


def test_each_layout_is_reported(run, tmp_path):
    write_h5(tmp_path / "part.bin", {"x": [1, 2]})
    layout = h5py.VirtualLayout((3,), "int64")
    layout[1:] = h5py.VirtualSource("part.bin", "x", (2,))
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("chunked", (6,), "i8", chunks=(1,))[:3] = 1
        file.create_dataset("contiguous", (4, 2), "i8")
        file.create_dataset("half", (2, 2), "i8", chunks=(1, 1))[:, 0] = 1
        file.create_virtual_dataset("virtual", layout)
    lines = [
        "a.h5: 3 of 6 rows of 'chunked' were never written: 3 to 5.",
        "a.h5: 4 of 4 rows of 'contiguous' were never written: 0 to 3.",
        "a.h5: 2 of 2 rows of 'half' were never written, in whole or in part: 0 to 1.",
        "a.h5: 1 of 3 rows of 'virtual' was never written: 0.",
    ]
    verified = run("verify", "a.h5").out
    assert "Incomplete: 4 datasets. The rest is sound." in verified
    for text in (verified, run("inspect", "a.h5").out, run("convert", "a.h5", "b.h5").err):
        assert [line for line in lines if line not in text] == []
    assert run("inspect", "a.h5", "--json", "-k", "chunked").json["unwritten"] == [
        {"file": str(tmp_path / "a.h5"), "key": "chunked", "rows": 3, "ranges": [[3, 6]]}
    ]


def test_what_is_empty_on_purpose_is_not_reported(run):
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("zeros", data=np.zeros((5, 3)), chunks=(2, 2))
        file.create_dataset("no rows", (0, 3), "f4", maxshape=(None, 3))
        file.create_dataset("crs", (), "i4")
        name = "This is a netCDF dimension but not a netCDF variable.         5"
        file.create_dataset("time", (5,), "f4").make_scale(name)
    assert "No damage found" in run("verify", "a.h5").out
    assert "unwritten" not in run("inspect", "a.h5", "--json").json
    assert run("convert", "a.h5", "b.h5").err == ""


@hypothesis.settings(max_examples=15)
@hypothesis.given(
    shape=arrays.array_shapes(min_dims=2, max_dims=3, min_side=2, max_side=5),
    unlimited=st.sampled_from([1, -1, 0, None]),
    libver=st.sampled_from(["latest", "earliest"]),
    seed=st.integers(0, 99),
)
def test_the_rows_are_those_that_h5py_fills(run, tmp_path, shape, unlimited, libver, seed):
    rng = np.random.default_rng(seed)
    chunks, axis = tuple(rng.integers(1, 3, len(shape))), rng.integers(len(shape))
    maxshape = list(shape)
    if unlimited is not None:
        maxshape[unlimited] = None
    with h5py.File("a.h5", "w", libver=libver) as file:
        x = file.create_dataset("x", shape, "i4", chunks=chunks, maxshape=maxshape)
        for chunk in x.iter_chunks():
            if rng.random() < 0.8:
                x[chunk] = 1
        expected = np.unique(np.nonzero(x[...] == 0)[axis]).tolist()
    found = run("inspect", "a.h5", "--json", f"--axis={axis}").json.get("unwritten", [])
    assert [row for each in found for span in each["ranges"] for row in range(*span)] == expected
    run("convert", "a.h5", "b.h5", "--overwrite")
    assert everything(tmp_path / "b.h5") == everything(tmp_path / "a.h5")


@needs_samples
@pytest.mark.parametrize("command", ["inspect", "verify"])
def test_the_half_written_sample(run, command):
    out = run(command, SAMPLES / "meanings" / "half_written.h5").out
    assert "3 of 6 rows of 'labels' were never written" in out
