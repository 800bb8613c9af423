"""A toy format, written only against what `arrays/` asks of one."""

import h5py
import numpy as np
import pytest

import crossfeed as cf
from crossfeed.loaders.arrays import dtypes
from crossfeed.loaders.arrays.cutting.table import SampleTable
from crossfeed.loaders.arrays.cutting.windows import Windows
from crossfeed.loaders.arrays.geometry import pick
from crossfeed.loaders.arrays.indexing.indexed_file import IndexedFile
from crossfeed.loaders.arrays.keys import Keys
from crossfeed.loaders.arrays.storage.cells import Resources
from crossfeed.loaders.arrays.storage.layouts import DatasetLayout, Match
from crossfeed.loaders.files.local import LocalFile
from tests.support import assert_same, counting, run_python

pytestmark = pytest.mark.one_backend
VALUES = counting(6, 4, 3, dtype="int16")


class NpyFile(IndexedFile):
    def __init__(self, source, lookups):
        self.source = source
        super().__init__(source, source.identity(), lookups, self.reindex())

    def reindex(self):
        array = np.load(self.source.name, mmap_mode="r")
        access = "contiguous" if array.flags.c_contiguous else "library"
        layout = DatasetLayout("x", array.shape, array.dtype, access, offset=array.offset)
        return [[Match((), layout)]]

    def open_fallback(self, layout):
        def read(requests):
            for slab, out in requests:
                out[...] = pick(np.load(self.source.name), slab, [0] * len(slab))

        return read


def open_reader(path, key):
    keys, resources = Keys(key, {}), Resources(cf.Limits())
    files = [NpyFile(LocalFile(str(path), resources.open_files), keys.lookups)]
    table = SampleTable(files, keys.lookups, keys.fields, Windows(span=2, step=1), [])
    return keys.reader(table, resources, vary=False, may_skip=False)


@pytest.mark.parametrize("order", ["C", "F"], ids=["direct", "fallback"])
def test_an_index_is_enough_to_cut_windows_and_notice_changes(tmp_path, order):
    path = tmp_path / "a.npy"
    np.save(path, np.asarray(VALUES, order=order))
    reader = open_reader(path, cf.Field("x", frames=2, select={1: [3, 0]}))
    (windows,) = reader.read(np.array([4, 1]))
    assert_same(windows, VALUES[[[4, 5], [1, 2]]][:, :, [3, 0]])
    np.save(path, VALUES[:5])
    with pytest.raises(cf.DataError, match="has changed since"):
        reader.read(np.array([0]))


def test_variable_length_types_are_marked_as_h5py_marks_them():
    assert dtypes.VARIABLE_TEXT.metadata == h5py.string_dtype().metadata
    assert h5py.check_vlen_dtype(dtypes.rows_of(np.dtype(">i2"))) == np.dtype(">i2")
    assert dtypes.row_dtype(h5py.vlen_dtype("u1")) == np.uint8
    assert dtypes.is_text(h5py.string_dtype("ascii"))
    assert not dtypes.is_text(h5py.ref_dtype)


def test_the_array_readers_import_nothing_of_hdf5():
    code = """
        import importlib, pkgutil, sys
        from crossfeed.loaders import arrays
        for module in pkgutil.walk_packages(arrays.__path__, "crossfeed.loaders.arrays."):
            importlib.import_module(module.name)
        print([name for name in ("h5py", "crossfeed.loaders.hdf5") if name in sys.modules])
    """
    assert run_python(code).stdout.strip() == "[]"
