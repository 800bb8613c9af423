"""The index store gives back what was put, for the same file and query, or nothing."""

import concurrent.futures
import contextlib
import signal
import sqlite3
import time

import pytest

from crossfeed.loaders.files import index_store
from crossfeed.loaders.files.base import Identity
from crossfeed.loaders.files.index_store import IndexStore
from tests.support import run_python

pytestmark = pytest.mark.one_backend

OLD = Identity(10, "7", 1, 2)


def put(name, record, tables=b"", identity=OLD):
    with contextlib.closing(IndexStore("test")) as store:
        store.put(name, identity, record, tables)


def get(name, identity=OLD, format="test", query=""):
    with contextlib.closing(IndexStore(format, query)) as store:
        return store.get(name, identity, lambda *entry: entry)


def test_an_entry_serves_one_state_of_one_file_for_one_query():
    put("/a\udcff", {"x": [1]}, b"table")
    assert get("/a\udcff") == ({"x": [1]}, b"table")
    for other in ({"identity": OLD._replace(changed_ns=3)}, {"format": "other"}, {"query": "y"}):
        assert get("/a\udcff", **other) is None
    young = OLD._replace(modified_ns=time.time_ns())
    put("/b", 1, identity=young)
    assert get("/b", young) is None


def test_tables_of_any_size_replace_each_other(monkeypatch):
    monkeypatch.setattr(index_store, "_PART_BYTES", 4)
    for size in (50, 8, 9, 3, 0):
        put("/a", size, bytes(range(size)))
        assert get("/a") == (size, bytes(range(size)))


def test_a_table_that_lost_a_part_is_not_served(monkeypatch, cache_dir):
    monkeypatch.setattr(index_store, "_PART_BYTES", 4)
    put("/a", 1, bytes(10))
    with contextlib.closing(sqlite3.connect(cache_dir / "test-index-v2.sqlite")) as database:
        database.executescript("DELETE FROM files WHERE part = 8")
    assert get("/a") is None


def test_a_damaged_database_is_started_anew(cache_dir):
    (cache_dir / "test-index-v2.sqlite").write_bytes(b"junk" * 2000)
    assert get("/a") is None
    put("/a", 1)
    assert get("/a") == (1, b"")


def test_a_reader_that_rejects_an_entry_lets_others_write():
    put("/a", 1)
    with contextlib.closing(IndexStore("test")) as reader:
        assert reader.get("/a", OLD, lambda *entry: None) is None
        put("/a", 2)
    assert get("/a") == (2, b"")


def test_threads_share_a_store(monkeypatch):
    monkeypatch.setattr(index_store, "_SECONDS_PER_WRITE", 0.001)

    def index(number):
        assert store.get(str(number), OLD, lambda *entry: entry) is None
        store.put(str(number), OLD, number, b"")

    with (
        contextlib.closing(IndexStore("test")) as store,
        concurrent.futures.ThreadPoolExecutor(4) as pool,
    ):
        list(pool.map(index, range(100)))
    assert [get(str(number))[0] for number in range(100)] == list(range(100))


def test_slow_work_survives_a_kill():
    code = """
        import os, signal, time
        from crossfeed.loaders.files.index_store import Identity, IndexStore
        store = IndexStore("test")
        time.sleep(1.1)
        store.put("/a", Identity(10, "7", 1, 2), 1, b"table")
        os.kill(os.getpid(), signal.SIGKILL)
    """
    assert run_python(code, check=False).returncode == -signal.SIGKILL
    assert get("/a") == (1, b"table")
