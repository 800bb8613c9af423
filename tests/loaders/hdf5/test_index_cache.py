"""The cached index saves opening files, and is never stale or needed."""

import contextlib
import os
import sqlite3
import struct
import zlib

import h5py
import numpy as np
import pytest

import crossfeed as cf
from crossfeed.loaders import progress
from crossfeed.loaders.arrays.conventions.convention import Axis, Convention
from crossfeed.loaders.arrays.storage.layouts import Lookup
from crossfeed.loaders.files import index_store
from crossfeed.loaders.files.base import Identity
from crossfeed.loaders.hdf5 import index
from crossfeed.loaders.hdf5.index_cache import IndexCache
from tests.loaders.hdf5.common import read_all
from tests.support import aged, assert_same, counting, load_all, write_h5

VALUES = counting(6, 4)


@pytest.fixture
def indexed(monkeypatch):
    """The names of the files that have been opened for indexing."""
    names, index_file = [], index.locate

    def recording(source, *rest):
        names.append(os.path.basename(source.name))
        return index_file(source, *rest)

    monkeypatch.setattr(index, "locate", recording)
    return names


def test_a_cached_index_gives_the_same_samples(tmp_path, indexed):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["plain"], file["text"] = VALUES.astype(">f4"), list("abcdef")
        file["table"] = np.ones(6, [("a", "i1"), ("b", "f8", (2,))])
        options = {"chunks": (2, 3), "compression": "gzip", "shuffle": True, "fillvalue": 9}
        file.create_dataset("holes", (6, 4), "i2", **options)[:3] = 1
        file["holes"].attrs["scale_factor"] = 0.5
        file.attrs.update(names=["é", ""], gains=np.float16([1, np.nan]))
    aged(tmp_path / "a.h5")
    key = "plain", "text", "table", "holes", cf.Attribute("/", "names"), cf.Attribute("/", "gains")
    first, second = (load_all(tmp_path, key, conventions=True) for _ in range(2))
    assert indexed == ["a.h5"]
    assert_same(second, first)


def test_only_changed_files_are_indexed_again(tmp_path, indexed):
    for name in ("a.h5", "b.h5"):
        write_h5(tmp_path / name, {"x": VALUES, "y": -VALUES})
    cf.load_hdf5(tmp_path, "x")
    # The same size, inode and time, as `cp -p` would leave them; but "x" lies elsewhere.
    before = (tmp_path / "b.h5").stat()
    write_h5(tmp_path / "b.h5", {"y": -VALUES, "x": 2 * VALUES})
    os.utime(tmp_path / "b.h5", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_same(load_all(tmp_path, "x"), np.concatenate([VALUES, 2 * VALUES]))
    assert indexed == ["a.h5", "b.h5", "b.h5"]


@pytest.mark.one_backend
@pytest.mark.parametrize("fault", ["no folder", "not a database", "altered row", "locked"])
def test_a_broken_cache_costs_speed_only(tmp_path, cache_dir, monkeypatch, fault):
    path = write_h5(tmp_path / "a.h5", {"x": VALUES}, compression="gzip")
    cf.load_hdf5(path, "x")
    (database,) = cache_dir.iterdir()
    connection = sqlite3.connect(database, isolation_level=None)
    if fault == "no folder":
        monkeypatch.setenv("CROSSFEED_CACHE_DIR", str(path / "below a file"))
    elif fault == "not a database":
        database.write_bytes(b"junk" * 2000)
    elif fault == "altered row":
        connection.execute("UPDATE files SET tables = zeroblob(length(tables))")
    else:
        monkeypatch.setattr(index_store, "_BUSY_SECONDS", 0.01)
        connection.execute("BEGIN EXCLUSIVE")
    assert_same(read_all(path, "x"), VALUES)
    connection.close()


def test_a_progress_bar_appears_only_when_indexing_is_slow(tmp_path, capsys, monkeypatch):
    path = write_h5(tmp_path / "a.h5", {"x": VALUES})
    for delay, shown in ((3600, False), (0, True)):
        monkeypatch.setattr(progress, "DELAY_SECONDS", delay)
        cf.load_hdf5(path, "x")
        assert ("Indexing" in capsys.readouterr().err) == shown


def test_a_row_of_format_4_is_still_understood(cache_dir):
    """If this fails, the format has changed, and `index_cache.py` needs a new version."""
    record = (
        b'[[[["demo_1"], ["demo_1/x", [4, 3], "[\\"plain\\", \\">i2\\"]", "chunked", '
        b'{"name": "netCDF", "scale": [0.5], "axes": [["t", "", 1, false, true]]}, '
        b'0, [2, 3], [2, 1], "0009", 2, [[1, 2, 2], true]]]], '
        b'[[[], ["O", [], ["61726d"]]]]]'
    )
    table = struct.pack("<qIIqII4q", 4096, 20, 1, 0, 0, 0, 0, 0, 2, 3)
    query = '[4, [["dataset", ["*/x"], "", false], ["attribute", ["/"], "robot", false]]]'
    row = query, b"/a.h5", "(9000, '7', 1, 2)", record, table, zlib.crc32(record + table)
    with contextlib.closing(sqlite3.connect(cache_dir / "hdf5-index-v2.sqlite")) as database:
        columns = "query, name, identity, record, tables, checksum, part"
        database.execute(f"CREATE TABLE files ({columns})")
        database.execute("INSERT INTO files VALUES (?, ?, ?, ?, ?, ?, 0)", row)
        database.commit()
    lookups = [Lookup("dataset", ("*/x",)), Lookup("attribute", ("/",), "robot")]
    with contextlib.closing(IndexCache(lookups)) as cache:
        (dataset,), (attribute,) = cache.get("/a.h5", Identity(9000, "7", 1, 2))
    stored = dataset.found
    assert (dataset.group, stored.name, stored.shape) == (("demo_1",), "demo_1/x", (4, 3))
    assert (stored.dtype, stored.chunks, stored.filters) == (">i2", (2, 3), (2, 1))
    assert (stored.fill, stored.table.tolist()) == (b"\0\t", [(4096, 20, 1), (0, 0, 0)])
    assert (stored.written.tolist(), stored.declares_fill) == ([[[0, 0], [2, 3]]], True)
    axes = (Axis("t", direction=1, is_time=True),)
    assert stored.convention == Convention(name="netCDF", scale=(0.5,), axes=axes)
    assert attribute.found == b"arm"
