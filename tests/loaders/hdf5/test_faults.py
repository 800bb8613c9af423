"""Locks, descriptors, passing errors, files that change, damage, and sizes past the limits."""

import errno
import os
import subprocess
import sys
import zlib

import h5py
import hdf5plugin
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import crossfeed as cf
from crossfeed.loaders.arrays.storage import codecs
from crossfeed.loaders.files import base
from tests.loaders.hdf5.common import read_all
from tests.support import assert_same, batches, counting, joined, load_all, run_python, write_h5

VALUES = counting(8, 500)
LAYOUTS = {
    "contiguous": {},
    "chunk per sample": {"chunks": (1, 500), "compression": "gzip"},
    "cached chunks": {"chunks": (4, 100), "compression": "gzip"},
    "through h5py": {"chunks": (1, 500), **hdf5plugin.BZip2()},
}


@pytest.fixture(params=LAYOUTS)
def path(request, tmp_path):
    options = {"maxshape": (None, 500)} if LAYOUTS[request.param] else {}
    return write_h5(tmp_path / "a.h5", {"x": VALUES}, **LAYOUTS[request.param], **options)


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr(base, "RETRY_PAUSES_SECONDS", (0, 0, 0))


def test_two_thousand_files_under_a_low_limit_on_descriptors(tmp_path):
    for number in range(2000):
        options = [{}, {"compression": "gzip"}, {"scaleoffset": 0}][number % 3]
        write_h5(tmp_path / f"{number}.h5", {"x": [number, number]}, **options)
    code = """
        import resource, sys
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        import numpy as np, crossfeed as cf
        dataset = cf.load_hdf5(sys.argv[1], "x", batch_size=500, shuffle=True)
        print(set(np.bincount(np.concatenate(list(cf.Loader(dataset, "numpy")))).tolist()))
    """
    assert run_python(code, tmp_path).stdout.strip() == "{2}"


@pytest.mark.parametrize(
    "options", [{"mode": "r"}, {"mode": "r", "locking": False}, {"mode": "r+"}], ids=str
)
def test_the_user_has_the_file_open_before_or_after(path, options):
    with h5py.File(path, **options):
        assert_same(load_all(path, "x"), VALUES)
    loader = cf.Loader(cf.load_hdf5(path, "x", batch_size=8), "numpy")
    assert_same(joined(loader), VALUES)
    with h5py.File(path, **options) as file:
        assert_same(joined(loader), file["x"][()])


def test_values_that_the_user_has_not_flushed_yet(path):
    with h5py.File(path, "r+") as file:
        dataset = file["x"]
        dataset[3, 5] = -1
        assert_same(read_all(path, "x"), dataset[()])


def test_a_file_system_without_locks(tmp_path, monkeypatch):
    path, open_file = write_h5(tmp_path / "a.h5", {"x": VALUES}), h5py.File.__init__

    def refuse_locks(self, name, *arguments, locking=None, **options):
        if isinstance(name, str) and locking is not False:
            raise OSError(errno.ENOLCK, "Unable to synchronously open file (unable to lock file)")
        open_file(self, name, *arguments, locking=locking, **options)

    monkeypatch.setattr(h5py.File, "__init__", refuse_locks)
    assert_same(read_all(path, "x"), VALUES)


@pytest.mark.one_backend
@pytest.mark.parametrize("indexed_before", [False, True])
def test_another_process_holds_the_write_lock(tmp_path, indexed_before):
    path = write_h5(tmp_path / "a.h5", {"x": VALUES})
    if indexed_before:
        cf.load_hdf5(path, "x")
    code = "import h5py, sys; file = h5py.File(sys.argv[1], 'r+'); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, path], **pipes) as writer:
        writer.stdout.readline()
        try:
            with pytest.raises(cf.DataError, match="another process has it open for writing"):
                cf.load_hdf5(path, "x")
        finally:
            writer.communicate(b"\n")
    assert_same(read_all(path, "x"), VALUES)


def fail_reads(monkeypatch, times):
    failures = iter(range(times))

    def flaky(real):
        def read(*arguments):
            if next(failures, None) is not None:
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            return real(*arguments)

        return read

    for name in ("pread", "preadv"):
        monkeypatch.setattr(os, name, flaky(getattr(os, name)))


@pytest.mark.usefixtures("numpy_path")
def test_a_passing_read_error_is_retried(path, monkeypatch, no_pauses):
    dataset = cf.load_hdf5(path, "x", batch_size=8)
    fail_reads(monkeypatch, 3)
    assert_same(joined(dataset), VALUES)


@pytest.mark.usefixtures("numpy_path")
def test_a_lasting_read_error_is_named_and_never_skipped(path, monkeypatch, no_pauses):
    dataset = cf.load_hdf5(path, "x", skip_damaged="samples")
    fail_reads(monkeypatch, 10**6)
    with pytest.raises(cf.DataError, match=r"a\.h5' failed 4 times.*Input/output error"):
        batches(dataset)


def replace(path):
    os.replace(write_h5(path.with_name("new"), {"pad": np.ones(777), "x": -VALUES}), path)


def grow(path):
    write_h5(path, {"x": counting(9, 500)})


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize("change", [replace, grow, truncate, os.unlink])
def test_a_file_that_changes_after_indexing(path, change):
    dataset = cf.Loader(cf.load_hdf5(path, "x", batch_size=8), "numpy")
    batches(dataset)
    change(path)
    with pytest.raises(cf.DataError, match=r"a\.h5' has changed since"):
        batches(dataset)


def test_a_file_rewritten_in_the_same_shape_is_followed(path):
    dataset = cf.load_hdf5(path, "x", batch_size=8)
    batches(dataset)
    write_h5(path, {"pad": np.ones((2, 777)), "x": -VALUES}, chunks=(2, 500))
    assert_same(joined(dataset), -VALUES)


def damage_chunk(path, corner, content=None):
    with h5py.File(path, "r+") as file:
        mask, stored = file["x"].id.read_direct_chunk(corner)
        content = content or stored[:20] + bytes([stored[20] ^ 1]) + stored[21:]
        file["x"].id.write_direct_chunk(corner, content, mask)


CHECKED = {
    "gzip": {"compression": "gzip"},
    "fletcher32": {"fletcher32": True},
    "bzip2": hdf5plugin.BZip2(),
}


@pytest.mark.parametrize("name", CHECKED)
def test_a_damaged_chunk_is_named_or_skipped(tmp_path, name):
    path = write_h5(tmp_path / "a.h5", {"x": VALUES}, chunks=(2, 500), **CHECKED[name])
    damage_chunk(path, (4, 0))
    with pytest.raises(cf.DataError, match=r"(\(4, 0\)|4:6, 0:500\]) of 'x' in .*a\.h5'"):
        load_all(path, "x")
    with pytest.warns(cf.DataWarning, match="Skipped sample [45]") as caught:
        found = batches(cf.load_hdf5(path, "x", batch_size=3, skip_damaged=True))
    assert len(caught) == 2
    assert_same(found, [VALUES[:3], VALUES[[3, 6, 7]]])


def test_damaged_files_are_skipped_on_request_but_unfit_ones_never(tmp_path):
    write_h5(tmp_path / "a.h5", {"x": VALUES})
    truncate(write_h5(tmp_path / "b.h5", {"x": VALUES}))
    with pytest.warns(cf.DataWarning, match=r"(?s)Skipped 1 damaged.*b\.h5"):
        assert_same(load_all(tmp_path, "x", skip_damaged="files"), VALUES)
    write_h5(tmp_path / "b.h5", {"y": VALUES})
    with pytest.raises(cf.DataError, match="has no dataset 'x'"):
        cf.load_hdf5(tmp_path, "x", skip_damaged="files")


def test_an_unknown_filter_is_named(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        options = {"chunks": (4,), "compression": 40123, "allow_unknown_filter": True}
        file.create_dataset("x", (4,), "u1", **options).id.write_direct_chunk((0,), b"abcd")
    with pytest.raises(cf.DataError, match="needs HDF5 filter 40123"):
        cf.load_hdf5(tmp_path, "x")


@pytest.mark.parametrize(
    ("shape", "chunks", "message"),
    [
        ((2, 2**20, 2**20), (1, 8, 8), "A sample of 'x'.*item_bytes"),
        ((2**20, 3000), (2**20, 3000), "A chunk of 'x'.*item_bytes"),
        ((2**50,), (1024,), "past the limit"),
    ],
)
def test_declared_sizes_past_the_limits_are_refused(tmp_path, shape, chunks, message):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", shape, "u1", chunks=chunks, compression="gzip")
    with pytest.raises(cf.DataError, match=message):
        cf.load_hdf5(tmp_path, "x")


GZIP = {"compression": "gzip"}
SIZED = {
    "gzip": GZIP,
    "lzf": {"compression": "lzf"},
    "szip": {"compression": "szip"},
    "blosc": hdf5plugin.Blosc(),
    "blosc2": hdf5plugin.Blosc2(),
    "bzip2": hdf5plugin.BZip2(),
    "bzip2+fletcher32": {**hdf5plugin.BZip2(), "shuffle": True, "fletcher32": True},
    "bitshuffle": hdf5plugin.Bitshuffle(),
    "bitshuffle alone": hdf5plugin.Bitshuffle(cname="none"),
    "scaleoffset": {"scaleoffset": 0},
    "scaleoffset+gzip": {"scaleoffset": 0, **GZIP},
    "scaleoffset+zstd": {"scaleoffset": 0, **hdf5plugin.Zstd()},
    "scaleoffset+lz4": {"scaleoffset": 0, **hdf5plugin.LZ4()},
    "scaleoffset+blosc": {"scaleoffset": 0, **hdf5plugin.Blosc()},
    "scaleoffset at full width": {"scaleoffset": 32, **GZIP},
}


@pytest.mark.one_backend
@pytest.mark.parametrize("length", [200, 50000])
@pytest.mark.parametrize("name", SIZED)
def test_a_chunk_that_inflates_to_another_size(tmp_path, name, length):
    """The chunk is sound in itself, but comes from a dataset with chunks of another size."""
    values, path = counting(8, 500, dtype="i4") % 7, tmp_path / "a.h5"
    with h5py.File(path, "w") as file:
        stranger = counting(1, length, dtype="i4") % 7
        other = file.create_dataset("other", data=stranger, chunks=(1, length), **SIZED[name])
        dataset = file.create_dataset("x", data=values, chunks=(1, 500), **SIZED[name])
        mask, stored = other.id.read_direct_chunk((0, 0))
        dataset.id.write_direct_chunk((2, 0), stored, mask)
    assert_same(read_all(path, "x", max_frames=2), values[:2])
    with pytest.raises(cf.DataError, match=r"chunk at \(2, 0\) of 'x'.* is damaged"):
        read_all(path, "x")


def test_a_chunk_of_strings_that_inflates_without_end(tmp_path):
    words = np.array(["a", "b", "c", "d"], h5py.string_dtype())
    path = write_h5(tmp_path / "a.h5", {"x": words}, chunks=(2,), **GZIP)
    assert read_all(path, "x").tolist() == [b"a", b"b", b"c", b"d"]
    damage_chunk(path, (2,), zlib.compress(bytes(10**6)))
    with pytest.raises(cf.DataError, match=r"chunk at \(2,\).*declared size"):
        read_all(path, "x")


@given(
    st.sampled_from([codecs.DEFLATE, codecs.LZF, codecs.BLOSC, codecs.LZ4, codecs.ZSTD]),
    st.binary(max_size=60),
    st.booleans(),
)
def test_no_codec_writes_past_its_chunk(code, junk, with_header):
    headers = {
        codecs.BLOSC: b"\2\1\0\1" + np.array([16, 16, 16 + len(junk)], "<u4").tobytes(),
        codecs.LZ4: np.array([0, 16, 16], ">u4").tobytes(),
    }
    data, buffer = headers.get(code, b"") * with_header + junk, bytearray(48)
    try:
        codecs.decode(memoryview(data), [code], 0, 1, memoryview(buffer)[16:32])
    except codecs.ChunkError as error:
        assert str(error)  # noqa: PT017
    assert buffer[:16] == buffer[32:] == bytes(16)
