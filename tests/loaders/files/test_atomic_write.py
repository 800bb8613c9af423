"""Drafts and their locks, under kills, forks and file systems that cannot lock."""

import errno
import fcntl
import os
import signal

import filelock
import pytest

from crossfeed.loaders.files.atomic_write import atomic_write, claim, locked_draft, publish_folder
from tests.support import run_python

pytestmark = pytest.mark.one_backend


def test_a_failed_write_keeps_the_old_file(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(ZeroDivisionError), atomic_write(tmp_path / "a") as draft:
        draft.write_text(str(1 / draft.write_text("")))
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a", "old")]


def test_the_next_writer_removes_the_draft_of_a_killed_one(tmp_path):
    code = """
        import os, pathlib, signal, sys
        from crossfeed.loaders.files.atomic_write import locked_draft
        with locked_draft(pathlib.Path(sys.argv[1])) as draft:
            (draft / "half").touch()
            os.kill(os.getpid(), signal.SIGKILL)
    """
    assert run_python(code, tmp_path / "a", check=False).returncode == -signal.SIGKILL
    assert list(tmp_path.glob("*/half"))
    with locked_draft(tmp_path / "a"):
        assert not list(tmp_path.glob("*/half"))
    assert os.listdir(tmp_path) == [".a.lock"]


def test_a_forked_child_leaves_the_draft_and_the_lock_alone(tmp_path):
    code = """
        import filelock, os, pathlib, sys
        from crossfeed.loaders.files.atomic_write import claim
        stem = pathlib.Path(sys.argv[1])
        with claim(stem, keep_lock=False) as draft:
            draft.touch()
            if not os.fork():
                sys.exit()
            print(os.wait()[1], draft.exists())
            try:
                claim(stem, wait=False).__enter__()
            except filelock.Timeout:
                print("held")
    """
    assert run_python(code, tmp_path / "a").stdout.split() == ["0", "True", "held"]
    assert os.listdir(tmp_path) == []


def test_a_writer_that_does_not_wait_disturbs_nothing(tmp_path):
    with claim(tmp_path / "a", keep_lock=False) as draft:
        draft.touch()
        with pytest.raises(filelock.Timeout), claim(tmp_path / "a", wait=False, keep_lock=False):
            pass
        assert sorted(os.listdir(tmp_path)) == ["a.lock", draft.name]


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_locks_each_writer_works_and_the_first_wins(tmp_path, monkeypatch, code):
    def refuse(*arguments):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", refuse)
    with locked_draft(tmp_path / "a") as first:
        (first / "x").write_text("first")
        with locked_draft(tmp_path / "a") as second:
            (second / "x").write_text("second")
            publish_folder(first, tmp_path / "a")
            publish_folder(second, tmp_path / "a")
    assert [path.read_text() for path in tmp_path.glob("*/x")] == ["first"]
