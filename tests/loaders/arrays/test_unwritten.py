"""Chunks that were never written do not pass for data."""

import contextlib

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
    with pytest.raises(cf.DataError, match="3 of the values"):
        cf.open_hdf5(path, "x", missing_chunks="error")


def test_a_virtual_dataset_has_the_gaps_of_its_sources_and_those_between_them(tmp_path):
    def virtual(name, source, length, **fill):
        layout = h5py.VirtualLayout((length,), "i8")
        layout[:6] = h5py.VirtualSource(source, "x", (6,))
        with h5py.File(tmp_path / name, "w") as file:
            file.create_virtual_dataset("x", layout, **fill)
        return tmp_path / name

    half = half_written(tmp_path / "half.h5", chunks=(1,))
    whole = half_written(tmp_path / "whole.h5", 6)
    nested = virtual("nested.h5", virtual("a.h5", half, 6, fillvalue=-1), 6)
    for path, count in [(tmp_path / "a.h5", 3), (nested, 3), (virtual("b.h5", whole, 8), 2)]:
        with pytest.warns(cf.DataWarning, match=f"{count} of the values"):
            cf.open_hdf5(path, "x")
        cf.open_hdf5(path, "x", max_frames=3)
    assert cf.open_hdf5(virtual("c.h5", whole, 8, fillvalue=-1), "x")[7] == -1


@hypothesis.given(
    st.sets(st.tuples(st.integers(0, 3), st.integers(0, 2)), max_size=3),
    st.sampled_from([np.s_[:4], np.s_[4:], np.s_[::2], np.s_[1::2]]),
    st.sampled_from([np.s_[:4], np.s_[2:], np.s_[1:5]]),
    st.integers(0, 7),
    st.integers(0, 2),
)
def test_gaps_lie_where_hdf5_maps_them(tmp_path_factory, holes, target, taken, row, column):
    folder = tmp_path_factory.mktemp("virtual")
    with h5py.File(folder / "a.h5", "w") as file:
        dataset = file.create_dataset("part", (6, 3), "u1", chunks=(1, 1))
        for place in set(np.ndindex(6, 3)) - holes:
            dataset[place] = 1
        layout = h5py.VirtualLayout((8, 3), "u1")
        layout[target] = h5py.VirtualSource(dataset)[taken]
        value = file.create_virtual_dataset("x", layout)[row, column]
    cutting = {"skip_frames": row, "max_frames": 1, "select": {1: column}}
    with contextlib.nullcontext() if value else pytest.warns(cf.DataWarning, match="never written"):
        assert cf.open_hdf5(folder / "a.h5", "x", **cutting)[0] == value


def test_an_unlimited_second_axis(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w", libver="latest") as file:
        file.create_dataset("x", (4, 6), "u1", chunks=(1, 2), maxshape=(4, None))[:, :4] = 1
    assert cf.open_hdf5(tmp_path, "x", axis=1, max_frames=4).read(slice(None)).all()
    with pytest.warns(cf.DataWarning, match="8 of the values"):
        cf.open_hdf5(tmp_path, "x", axis=1)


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
