"""Chunks that were never written do not pass for data."""

import h5py
import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import crossfeed as cf
from tests.support import aged

pytestmark = pytest.mark.one_backend


def half_written(path, rows=3, **storage):
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("x", (6,), "i8", **storage)
        if rows:
            dataset[:rows] = 7
    return aged(path)


@pytest.mark.parametrize(
    ("rows", "storage"),
    [(3, {"chunks": (1,)}), (3, {"chunks": (3,), "scaleoffset": 0}), (0, {})],
    ids=["direct", "through h5py", "contiguous"],
)
def test_it_warns_unless_told_to_fill_or_refuse(tmp_path, rows, storage):
    path, expected = half_written(tmp_path / "a.h5", rows, **storage), [7] * rows + [0] * (6 - rows)
    for _ in ("indexed", "cached"):
        with pytest.warns(cf.DataWarning, match=r"'x' in .*a\.h5.* never written") as caught:
            assert cf.open_hdf5(path, "x").read(slice(None)).tolist() == expected
        assert len(caught) == 1
    assert cf.open_hdf5(path, "x", missing_chunks="fill").read(slice(None)).tolist() == expected
    with pytest.raises(cf.DataError, match="never written"):
        cf.open_hdf5(path, "x", missing_chunks="error")


def test_a_fill_value_that_the_writer_chose_is_meant(tmp_path):
    path = half_written(tmp_path / "a.h5", chunks=(1,), fillvalue=-1)
    assert cf.open_hdf5(path, "x")[5] == -1
    with pytest.raises(cf.DataError, match="3 of the chunks"):
        cf.open_hdf5(path, "x", missing_chunks="error")


@hypothesis.given(
    st.tuples(st.integers(1, 3), st.integers(1, 3)),
    st.sets(st.tuples(st.integers(0, 7), st.integers(0, 5)), max_size=2),
    st.fixed_dictionaries(
        {
            "skip_frames": st.integers(0, 7),
            "max_frames": st.integers(1, 8),
            "shift": st.integers(1, 4),
        }
    ),
    st.integers(0, 5) | st.slices(6) | st.lists(st.integers(0, 5), max_size=3),
)
def test_only_what_is_read_counts(tmp_path_factory, chunks, holes, cutting, selector):
    path = tmp_path_factory.mktemp("holes") / "a.h5"
    skipped = {(row // chunks[0], column // chunks[1]) for row, column in holes}
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("x", (8, 6), "u1", chunks=chunks)
        for box in dataset.iter_chunks():
            if (box[0].start // chunks[0], box[1].start // chunks[1]) not in skipped:
                dataset[box] = 1
        values = dataset[:][cutting["skip_frames"] :][: cutting["max_frames"] : cutting["shift"]]
    try:
        cf.open_hdf5(path, "x", select={1: selector}, missing_chunks="error", **cutting)
    except cf.DataError:
        assert not np.all(values[:, selector])
    else:
        assert np.all(values[:, selector])
