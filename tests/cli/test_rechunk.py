import shutil

import h5py
import hdf5plugin
import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from crossfeed.cli.arrays import reading
from crossfeed.cli.hdf5 import writing
from tests.cli.common import damage_chunk, write_rows
from tests.support import SAMPLES, counting, load_all, needs_samples, write_h5


def plain(value, file):
    """What h5py read, with each reference as what it points to."""
    if isinstance(value, h5py.RegionReference):
        return file[value].name, file[value][value].tolist()
    if isinstance(value, h5py.Reference):
        return file[value].name if value else None
    if isinstance(value, np.ndarray | np.void) and value.dtype.names:
        return {name: plain(value[name], file) for name in value.dtype.names}
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return [plain(each, file) for each in value.flat]
    return (value.dtype, value.shape, value.tobytes()) if hasattr(value, "tobytes") else value


def everything(path):
    """All that h5py tells of a file, storage aside."""
    found = {}

    def add(name, link=None):
        if isinstance(link, h5py.SoftLink | h5py.ExternalLink):
            found[name] = repr(link)
            return
        item = file[name]
        names = [each for each in item.attrs if each != writing.MARK]
        found[name] = [
            {each: plain(item.attrs[each], file) for each in names},
            {each: item.attrs.get_id(each).get_type().get_size() for each in names},
        ]
        if isinstance(item, h5py.Dataset):
            found[name] += [item.dtype, item.maxshape, plain(item[()], file)]
        elif isinstance(item, h5py.Group):
            found[name].append(list(item))

    with h5py.File(path) as file:
        add("/")
        file.visititems_links(add)
        return found, path.read_bytes()[: file.userblock_size]


def test_chunks_become_samples_and_all_else_is_kept(run, tmp_path):
    old = tmp_path / "old.h5"
    with h5py.File(old, "w", userblock_size=512, track_order=True) as file:
        options = {"chunks": (6, 8, 8), "compression": "gzip", "compression_opts": 7}
        x = file.create_dataset("z/x", data=counting(6, 64, 80), shuffle=True, **options)
        x.attrs.update(unit="m", fixed=np.bytes_("ab"), empty=h5py.Empty("f"), none=np.zeros(0))
        file.attrs.update(large=np.arange(20000), names=["a", "bc"], to=x.ref)
        file["time"] = np.arange(6, dtype=">i2")
        file["time"].make_scale("time")
        x.dims[0].attach_scale(file["time"])
        sparse = file.create_dataset("sparse", (9, 3), "f4", maxshape=(None, 3), fillvalue=7)
        sparse[2] = 1
        file["refs"] = np.array([x.ref, file["z"].ref, h5py.Reference()], h5py.ref_dtype)
        file["regions"] = np.array([x.regionref[1, :2, :2]], h5py.regionref_dtype)
        file["hard"], file["z/loop"], file["soft"] = x, file["z"], h5py.SoftLink("/nowhere")
        file["type"], file["scalar"], file["null"] = np.dtype("i2"), "text", h5py.Empty("i4")
        table = np.array([(1, [2, 3])] * 4, [("a", "u1"), ("b", "f8", 2)])
        file.create_dataset("table", data=table, chunks=True)
        file.create_dataset("kinds", data=[0, 1], dtype=h5py.enum_dtype({"a": 0, "b": 1}), chunks=1)
        write_rows(file, "rows", [np.arange(2), np.arange(3)])
    with old.open("r+b") as raw:
        raw.write(b"a user block")
    assert "Rechunked 4 datasets" in run("convert", "old.h5", "new.h5").out
    assert everything(tmp_path / "new.h5") == everything(old)
    with h5py.File("new.h5") as file:
        x = file["z/x"]
        assert (x.chunks, x.compression_opts, x.shuffle) == ((1, 64, 80), 7, True)
        assert (file["hard"], x.dims[0][0]) == (x, file["time"])
        assert (file["sparse"].fillvalue, file["time"].chunks) == (7, None)
        assert h5py.check_enum_dtype(file["kinds"].dtype) == {"a": 0, "b": 1}


@pytest.mark.one_backend
@hypothesis.settings(max_examples=25)
@hypothesis.given(st.data())
def test_any_shape_in_small_pieces(run, tmp_path, monkeypatch, data):
    shape = data.draw(arrays.array_shapes(max_dims=3, max_side=7))
    chunks = tuple(data.draw(st.integers(1, size)) for size in shape)
    written = tuple(
        data.draw(st.slices(size).filter(lambda s: (s.step or 1) > 0)) for size in shape
    )
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    for module in (reading, writing):
        monkeypatch.setattr(module, "PIECE_BYTES", data.draw(st.integers(4, 200)))
    monkeypatch.setattr(writing, "NEGLIGIBLE_BYTES", 8)
    with h5py.File(tmp_path / "old.h5", "w") as file:
        x = file.create_dataset("x", shape, "f4", chunks=chunks, fillvalue=-1)
        x[written] = counting(*shape)[written]
    run("convert", "old.h5", "new.h5", "--overwrite", f"--axis={axis}")
    assert everything(tmp_path / "new.h5") == everything(tmp_path / "old.h5")


@pytest.mark.parametrize(
    ("stored", "options", "filters"),
    [
        (hdf5plugin.Zstd(), [], ["zstd"]),
        (hdf5plugin.BZip2(), [], ["gzip"]),
        ({"compression": "gzip", "shuffle": True}, ["--compression=none"], []),
        ({"fletcher32": True}, ["--compression=lz4"], ["lz4", "fletcher32"]),
        ({}, ["--compression=blosc"], ["blosc"]),
    ],
)
def test_the_result_takes_the_fast_path(run, tmp_path, stored, options, filters):
    values = counting(5, 64, 65)
    write_h5(tmp_path / "old.h5", {"x": values}, **stored)
    run("convert", "old.h5", "new.h5", *options)
    (key,) = run("inspect", "new.h5", "--json").json["keys"]
    assert (key["filters"], key["fast_path"], key["over_read_uncached"]) == (filters, True, 1)
    np.testing.assert_array_equal(load_all("new.h5", "x"), values)


def test_only_the_named_key_is_rechunked_along_its_axis(run, tmp_path):
    write_h5(tmp_path / "old.h5", dict.fromkeys("xy", counting(70, 70, 3)), chunks=(2, 2, 3))
    run("convert", "old.h5", "new.h5", "--key=x", "--axis=2")
    with h5py.File("new.h5") as file:
        assert (file["x"].chunks, file["y"].chunks) == ((70, 70, 1), (2, 2, 3))


def test_a_folder_is_mirrored_and_still_finds_its_parts(run, tmp_path):
    write_h5(tmp_path / "outside.h5", {"x": [1, 2]})
    write_h5(tmp_path / "old/sub/part.h5", {"x": [3, 4]})
    layout = h5py.VirtualLayout((2,), "int64")
    layout[:] = h5py.VirtualSource("sub/part.h5", "x", (2,))
    with h5py.File(tmp_path / "old/main.h5", "w") as file:
        file["inside"] = h5py.ExternalLink("sub/part.h5", "x")
        file["outside"] = h5py.ExternalLink("../outside.h5", "x")
        file.create_virtual_dataset("virtual", layout)
    run("convert", "old", "far/new")
    shutil.rmtree("old")
    with h5py.File("far/new/main.h5") as file:
        assert [file[name][0] for name in file] == [3, 1, 3]
        assert not file["virtual"].is_virtual


def test_one_damaged_file_leaves_nothing_behind(refusal, tmp_path):
    for name in "ab":
        write_h5(tmp_path / f"old/{name}.h5", {"x": counting(4, 99)}, compression="gzip")
    damage_chunk(tmp_path / "old/b.h5", "x", 0)
    assert "b.h5' is damaged" in refusal("convert", "old", "new")
    assert [path.name for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.one_backend
@needs_samples
@pytest.mark.parametrize("folder", ["matlab", "netcdf", "ml", "pyfive"])
def test_public_files_keep_everything(run, tmp_path, folder):
    run("convert", SAMPLES / "hdf5" / folder, "new", "--compression=lzf")
    for old in (SAMPLES / "hdf5" / folder).iterdir():
        assert everything(tmp_path / "new" / old.name) == everything(old), old.name
