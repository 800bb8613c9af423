"""Drafts on a file system whose locks hold within one node only."""

import contextlib
import fcntl
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from crossfeed.loaders.files.atomic_write import locked_draft, publish_folder
from crossfeed.loaders.steps.caching.cache_store import CacheFolder, clear_caches
from tests.support import run_python

pytestmark = pytest.mark.one_backend


@pytest.fixture(autouse=True)
def every_lock_is_granted(monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)


@pytest.mark.parametrize("second_node", ["another", socket.gethostname()], ids=["another", "same"])
def test_two_writers_keep_their_drafts_and_the_first_wins(tmp_path, monkeypatch, second_node):
    def write_second(first):
        with locked_draft(tmp_path / "a") as second:
            (second / "x").write_text("second")
            publish_folder(first, tmp_path / "a")
            publish_folder(second, tmp_path / "a")

    with locked_draft(tmp_path / "a") as first, ThreadPoolExecutor() as pool:
        (first / "x").write_text("first")
        monkeypatch.setattr(socket, "gethostname", lambda: second_node)
        pool.submit(write_second, first).result()
    assert [path.read_text() for path in tmp_path.glob("*/x")] == ["first"]


def test_caches_that_are_being_filled_are_not_swept(tmp_path):
    with contextlib.ExitStack() as stack:
        drafts = [
            stack.enter_context(CacheFolder(tmp_path, f"crossfeed-{digit * 32}").staging(when))
            for digit, when in [("0", "now"), ("0", "pass"), ("0", "pass"), ("1", "now")]
        ]
        clear_caches(tmp_path)
        assert all(draft.is_dir() for draft in drafts)
    assert os.listdir(tmp_path) == []


def test_the_draft_of_another_node_goes_after_a_day_without_a_write(tmp_path):
    code = """
        import os, pathlib, socket, sys
        from crossfeed.loaders.files.atomic_write import claim
        socket.gethostname = lambda: "another"
        with claim(pathlib.Path(sys.argv[1]), keep_lock=False) as draft:
            (draft / "deep").mkdir(parents=True)
            (draft / "deep/half").touch()
            os._exit(0)
    """
    run_python(code, tmp_path / f"crossfeed-{'0' * 32}.now")
    (half,) = tmp_path.glob("*/deep/half")
    for path in (half.parent.parent, half.parent, half):
        clear_caches(tmp_path)
        assert half.exists()
        os.utime(path, (time.time() - 25 * 3600,) * 2)
    clear_caches(tmp_path)
    assert os.listdir(tmp_path) == []
