"""Drafts and their locks, under kills, forks and file systems that cannot lock."""

import errno
import fcntl
import os
import signal
import struct

import filelock
import pytest

import crossfeed as cf
from crossfeed.loaders.files.atomic_write import (
    atomic_write,
    claim,
    locked_draft,
    publish,
    publish_folder,
)
from tests.support import run_python

pytestmark = pytest.mark.one_backend


def test_a_failed_write_keeps_the_old_file(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(ZeroDivisionError), atomic_write(tmp_path / "a") as draft:
        draft.write_text(str(1 / draft.write_text("")))
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a", "old")]


def replace(path):
    with atomic_write(path) as draft:
        draft.write_text("new")


@pytest.mark.parametrize("mode", [0o600, 0o444, 0o664], ids=oct)
def test_the_mode_and_owner_are_kept(tmp_path, mode):
    (path := tmp_path / "a").touch()
    path.chmod(mode)
    if os.geteuid() == 0:
        os.chown(path, 12, 34)
    before = path.stat()
    replace(path)
    after = path.stat()
    assert (after.st_mode, after.st_uid, after.st_gid) == (
        before.st_mode,
        before.st_uid,
        before.st_gid,
    )


@pytest.mark.skipif(os.geteuid() != 0, reason="Only root can give a file to any group.")
def test_a_group_that_cannot_be_kept_passes_on_no_rights(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise PermissionError

    (path := tmp_path / "a").touch()
    path.chmod(0o664)
    os.chown(path, -1, 34)
    monkeypatch.setattr(os, "chown", refuse)
    replace(path)
    assert path.stat().st_mode & 0o777 == 0o644


def test_an_acl_is_kept(tmp_path):
    # The owner may write, user 12 may read, and the group and others may do nothing.
    entries = [(1, 6, -1), (2, 4, 12), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    (path := tmp_path / "a").touch()
    try:
        os.setxattr(path, "system.posix_acl_access", acl)
    except (AttributeError, OSError):
        pytest.skip("This file system has no POSIX ACLs.")
    replace(path)
    assert os.getxattr(path, "system.posix_acl_access") == acl


def test_a_symlink_is_replaced_with_a_warning(tmp_path):
    (tmp_path / "target").write_text("old")
    (tmp_path / "a").symlink_to("target")
    with pytest.warns(cf.DataWarning, match="keeps the old data"):
        replace(tmp_path / "a")
    assert [(tmp_path / name).read_text() for name in ("a", "target")] == ["new", "old"]


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "a")
    with pytest.raises(FileExistsError, match="pipe or a device"):
        replace(tmp_path / "a")
    assert (tmp_path / "a").is_fifo()


def test_the_old_files_return_if_a_new_one_cannot_be_named(tmp_path):
    for name in ("a", "stale", "no folder", "draft 1", "draft 2"):
        (tmp_path / name).write_text(name)
    finals = {tmp_path / "draft 1": tmp_path / "a", tmp_path / "draft 2": tmp_path / "no folder/b"}
    with pytest.raises(FileExistsError):
        publish(finals, True, [tmp_path / "stale"])
    left = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert left == {name: name for name in ("a", "stale", "no folder", "draft 2")}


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
