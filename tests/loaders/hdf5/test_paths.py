"""Folders, globs and names as people have them."""

import os
import pathlib

import pytest

import crossfeed as cf
from tests.loaders.hdf5.common import read_all
from tests.support import write_h5

pytestmark = pytest.mark.one_backend


def write(folder, *names):
    """Each file holds its place among `names`."""
    return [write_h5(folder / name, {"x": [number]}) for number, name in enumerate(names)]


def found(paths):
    return read_all(paths, "x").tolist()


def test_suffixes_in_any_case_and_natural_order(tmp_path):
    names = ["a2.H5", "a10.hdf5", "b.Hdf", "c.he5", "d.NC", "e.mat", "r2/x.nxs", "r10/a.h5"]
    write(tmp_path, *names)
    assert found(tmp_path) == list(range(len(names)))


def test_hidden_files_and_strangers_are_passed_over(tmp_path):
    write(tmp_path, "a.h5", ".b.h5", ".git/c.h5", "__MACOSX/d.h5", "e.h5.bak")
    (tmp_path / "._a.h5").write_bytes(b"\0\5\26\7")
    assert found(tmp_path) == found(f"{tmp_path}/*.h5") == [0]


@pytest.mark.parametrize(
    "name", ["no suffix", "scan [1].h5", "*.h5", "数据 é.h5", os.fsdecode(b"\xff.h5"), ".hidden"]
)
def test_a_file_named_directly(tmp_path, name):
    write(tmp_path / "run [a]", name, "scan 1.h5")
    assert found(tmp_path / "run [a]" / name) == found(str(tmp_path / "run [a]" / name)) == [0]


def test_globs_and_lists(tmp_path):
    paths = write(tmp_path / "[x]", "a1.h5", "a2.dat", "b.h5", "deep/er/a3.h5")
    assert found(f"{tmp_path}/[x]/a*") == [0, 1]
    assert found(f"{tmp_path}/[x]/**/a?.h5") == [0, 3]
    assert found([paths[2], str(paths[0]), tmp_path / "[x]" / "deep"]) == [2, 0, 3]
    assert found(set(paths)) == found(iter(paths)) == [0, 1, 2, 3]


def test_home_and_relative_paths(tmp_path, monkeypatch):
    write(tmp_path, "data/a.h5")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert found("~/data") == found(pathlib.Path("~/data/*.h5")) == [0]
    monkeypatch.chdir(tmp_path)
    dataset = cf.load_hdf5("data", "x")
    monkeypatch.chdir("/")
    assert [int(x) for x in dataset] == [0]


def test_links_are_followed_and_serve_each_file_once(tmp_path):
    first, _, third = write(tmp_path, "data/a.h5", "other/b.h5", "c.h5")
    data = first.parent
    (data / "b").symlink_to(tmp_path / "other")
    (data / "c.h5").symlink_to(third)
    (data / "latest.h5").symlink_to(first)
    (data / "loop").symlink_to(data)
    (data / "self").symlink_to(data / "self")
    assert found(data) == found(f"{data}/**/*.h5") == [0, 1, 2]
    (data / "gone.h5").symlink_to("nowhere")
    with pytest.raises(FileNotFoundError, match=r"gone\.h5' is a link to 'nowhere'"):
        found(data)


def test_nothing_is_written_beside_the_data(tmp_path):
    (path,) = write(tmp_path, "a.h5")
    path.chmod(0o444)
    tmp_path.chmod(0o555)
    before = tmp_path.stat().st_ctime_ns, path.stat().st_ctime_ns
    assert found(tmp_path) == [0]
    assert (tmp_path.stat().st_ctime_ns, path.stat().st_ctime_ns) == before
    tmp_path.chmod(0o755)
