"""Nothing that opens or orders an array costs memory for each index of a long axis."""

import tracemalloc

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import crossfeed as cf
from crossfeed.loaders.arrays.geometry import MAX_CELLS_AT_ONCE, count_chunks
from tests.support import assert_same, run_python, write_h5

pytestmark = pytest.mark.one_backend


def test_long_recordings_are_cheap_or_refused_under_a_cap_on_memory(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name, length in [("short", 5 * 10**7), ("long", 10**9)]:
            file.create_dataset(name, (4, length), "u1", chunks=(1, 2**20))[3, -1] = 7
    code = """
        import resource, sys, crossfeed as cf
        from crossfeed.loaders.core.ordering.order import Order

        resource.setrlimit(resource.RLIMIT_DATA, (2**29, 2**29))

        def opened(key, **options):
            source = cf.open_hdf5(sys.argv[1], key, **options)
            source._reader.check_order(Order())
            return source, source._reader.blocks()

        opened("long")
        print(opened("short")[0][3][-1])
        for key, options in [
            ("long", {}), ("long", {"frames": 1000, "shift": 1}), ("short", {"iterate": [0]})
        ]:
            source, blocks = opened(key, axis=1, **options)
            print(source[-1].max(), len(blocks.starts))
        for options in [
            {"axis": 1, "frames": 5 * 10**8},
            {"axis": 1, "frames": 5 * 10**8, "iterate": [0]},
            {"select": {1: slice(None, None, -1)}},
        ]:
            try:
                opened("long", **options)
            except cf.DataError as error:
                print("fewer frames" in str(error) or "flip the batch" in str(error))
    """
    result = run_python(code, tmp_path / "a.h5", OPENBLAS_NUM_THREADS="1")
    assert result.stdout.splitlines() == ["7", "7 954", "7 954", "7 48", *["True"] * 3]


@pytest.mark.usefixtures("either_path")
def test_long_windows_are_located_in_parts(tmp_path):
    frames = 4 * MAX_CELLS_AT_ONCE + 3
    values = np.random.default_rng(0).integers(256, size=frames + 9, dtype=np.uint8)
    paths = [  # Two stored types, which the compiled loop reads apart.
        write_h5(tmp_path / f"{dtype}.h5", {"x": values.astype(dtype)}, chunks=(2**16,))
        for dtype in ("u1", "u2")
    ]
    source = cf.open_hdf5(paths, cf.Field("x", frames=frames, offset=2), shift=7)
    tracemalloc.start()
    try:
        batch = source.read([3, 0])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_same(batch, np.stack([values[9:], values[2:-7]]).astype("u2"))
    assert peak < 100 * 2**20


@given(st.slices(60), st.integers(1, 70))
def test_chunks_are_counted_as_a_set_would(selector, size):
    chosen = range(60)[selector]
    listed = np.array([*chosen, *chosen], np.int64)
    expected = len({index // size for index in chosen})
    assert count_chunks(listed, size) == expected
    assert count_chunks(chosen if chosen.step > 0 else chosen[::-1], size) == expected


@pytest.mark.parametrize("depth", [2, 7, 64])
def test_a_block_starts_at_the_first_window_in_each_chunk(tmp_path, depth):
    path = write_h5(tmp_path / "a.h5", {"x": np.arange(90)}, chunks=(depth,))
    for skip, shift in np.ndindex(9, 9):
        source = cf.open_hdf5(path, "x", skip_frames=skip, shift=shift + 1)
        _, firsts = np.unique(source.read(slice(None)) // depth, return_index=True)
        assert source._reader.blocks().starts.tolist() == firsts.tolist()
