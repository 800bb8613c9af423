"""Ways of storing values that ordinary calls of h5py seldom produce."""

import h5py
import hdf5plugin
import numpy as np
import pytest

from tests.support import assert_same, counting, load_all, run_python, write_h5

VALUES = counting(4, 32, 32, dtype="i4")


def test_every_kind_of_chunk_index(tmp_path):
    early = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    early.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    edged = {"chunks": (3, 5, 7), "compression": "gzip"}
    indexes = {
        "single chunk": {**edged, "chunks": VALUES.shape},
        "implicit": {"chunks": (3, 5, 7), "dcpl": early},
        "fixed array": edged,
        "paged fixed array": {"chunks": (1, 1, 2)},
        "extensible array": {**edged, "maxshape": (None, 32, 32)},
        "extensible along an inner axis": {**edged, "maxshape": (4, None, 32)},
        "version 2 B-tree": {**edged, "maxshape": (None, None, 32)},
    }
    with h5py.File(tmp_path / "a.h5", "w", libver="latest") as file:
        for name, options in indexes.items():
            file.create_dataset(name, data=VALUES, **options)
    assert_same(load_all(tmp_path, tuple(indexes)), (VALUES,) * len(indexes))


@pytest.mark.parametrize("options", [{}, {"chunks": (1, 2) * 4, "compression": "gzip"}])
def test_rank_eight(tmp_path, options):
    values = counting(*[2] * 8)
    assert_same(load_all(write_h5(tmp_path / "a.h5", {"x": values}, **options), "x"), values)


def test_datasets_that_were_never_written(tmp_path):
    layouts = {"plain": {}, "gzip": {"compression": "gzip"}, "bzip2": hdf5plugin.BZip2()}
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=512) as file:
        for name, options in layouts.items():
            file.create_dataset(name, (3, 2), "i4", fillvalue=5, **options)
    assert_same(load_all(tmp_path, tuple(layouts)), (np.full((3, 2), 5, "i4"),) * 3)


@pytest.mark.one_backend
def test_every_filter_of_hdf5plugin_loads_without_an_import(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name in hdf5plugin.FILTERS:
            (kind,) = hdf5plugin.get_filters(name)
            lossy = {"sz": {"absolute": 1}, "sz3": {"absolute": 1}, "sperr": {"rate": 8}}
            values = VALUES.astype("f4" if name in (*lossy, "zfp") else "u2")
            options = kind(**lossy.get(name, {}))
            file.create_dataset(name, data=values, chunks=(1, 32, 32), **options)
    with h5py.File(tmp_path / "a.h5") as file:
        np.savez(tmp_path / "expected.npz", **{name: file[name][()] for name in file})
    code = """
        import sys, numpy as np, crossfeed as cf
        from crossfeed.loaders.arrays.opening import open_reader
        from crossfeed.loaders.hdf5.source import Hdf5Files
        from crossfeed.loaders.arrays.keys import Keys
        from crossfeed.loaders.arrays.cutting.windows import Windows

        for name, expected in np.load(f"{sys.argv[1]}/expected.npz").items():
            windows = Windows(span=1, step=1)
            reader = open_reader(Hdf5Files(sys.argv[1]), Keys(name, {}), windows, cf.Limits())
            np.testing.assert_array_equal(reader.read(np.arange(4))[0], expected, strict=True)
            print(name)
    """
    assert set(hdf5plugin.FILTERS) <= set(run_python(code, tmp_path).stdout.split())
