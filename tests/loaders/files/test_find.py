"""No file is served twice or passed over without a word, and ordinary folders get no warning."""

import bz2
import gzip
import os
import shutil
import tarfile
import zipfile

import pytest

import crossfeed as cf
from crossfeed.loaders.files.finding import web_pages
from crossfeed.loaders.files.local import OpenFiles
from crossfeed.loaders.tfrecord.names import find_record_files
from tests.loaders.files.servers import Web, serving
from tests.loaders.hdf5.common import read_all
from tests.loaders.tfrecord.records import example, write_records
from tests.support import needs, write_h5

pytestmark = pytest.mark.one_backend


def write(folder, *names):
    """Each file holds its place among `names`."""
    return [write_h5(folder / name, {"x": [number]}) for number, name in enumerate(names)]


def found(paths):
    return read_all(paths, "x").tolist()


def records(paths):
    return [os.path.basename(file.name) for file in find_record_files(paths, OpenFiles(), None)]


def warned(match, function, *arguments):
    with pytest.warns(cf.DataWarning, match=match) as caught:
        result = function(*arguments)
    assert len(caught) == 1
    return result


def pack(path, *members):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for member in members:
                archive.write(member, member.name)
    else:
        with tarfile.open(path, "w:gz" if path.name.endswith("gz") else "w") as archive:
            for member in members:
                archive.add(member, f"top/{member.name}")


def test_an_ordinary_folder_gets_no_warning(tmp_path):
    data = tmp_path / "data"
    names = ["mice.h5", "mice (1).h5", "mice_old.h5", "old/mice.h5", "s-1-of-2.h5", "s-2-of-2.h5"]
    first, *_ = write(data, *names)
    write_h5(data / "model.ckpt", {"weights": [1]})
    write(data, "mice.h5.bak", "@eaDir/a.h5", "#recycle/a.h5")
    (data / "README").write_text("Mice")
    (data / "labels.csv.gz").write_bytes(gzip.compress(b"1,2"))
    (data / "mice.h5.gz").write_bytes(gzip.compress(first.read_bytes()))
    (data / "notes.txt").symlink_to("gone")
    pack(data / "code.zip", data / "README")
    pack(data / "download.tar.gz", first)
    assert sorted(found(data)) == list(range(6))
    assert found(f"{data}/*/*.h5") == [3]


def test_links_within_a_search_are_served_once(tmp_path):
    first, outside = write(tmp_path, "data/a.h5", "b.h5")
    os.link(first, first.with_name("hard.h5"))
    for name in ("b1.h5", "b2.h5"):
        first.with_name(name).symlink_to(outside)
    (tmp_path / "again").symlink_to(first.parent)
    assert found(first.parent) == found(f"{tmp_path}/*/*.h5") == [0, 1]


@pytest.mark.parametrize(
    "name", ["a (1).h5", "a copy.h5", "a - Copy (2).h5", "a.bak.h5", "backup/a.h5", "a.h5~"]
)
def test_a_copy_is_left_out(tmp_path, name):
    first, _ = write(tmp_path, "a.h5", "b.h5")
    (tmp_path / name).parent.mkdir(exist_ok=True)
    shutil.copy(first, tmp_path / name)
    assert warned("Left out backups", found, f"{tmp_path}/*") == [0, 1]
    assert found([first, tmp_path / name]) == [0, 0]


def test_a_backup_with_other_values_is_kept(tmp_path):
    write(tmp_path, "a.h5", "a_backup.h5")
    assert warned("other versions", found, tmp_path) == [0, 1]


@pytest.mark.parametrize("ending", [".bak", ".old", "~", ".part", ".bak2", ".1", ".copy"])
def test_leftovers_beside_records(tmp_path, ending):
    write_records(tmp_path / "a.tfrecord", [example(id=[0]), example(id=[1])])
    write_records(tmp_path / f"a.tfrecord{ending}", [example(id=[0])])
    assert warned("Left out backups", records, tmp_path) == ["a.tfrecord"]
    assert len(records(f"{tmp_path}/*{ending}")) == 1


def test_a_leftover_without_an_original(tmp_path):
    for name in ("a.tfrecord", "b.tfrecord.part"):
        write_records(tmp_path / name, [example(id=[0])])
    assert len(warned("but are read", records, tmp_path)) == 2


def test_a_gzip_twin(tmp_path):
    plain, twin = tmp_path / "a.tfrecord", tmp_path / "a.tfrecord.gz"
    write_records(plain, [example(id=[0])])
    twin.write_bytes(gzip.compress(plain.read_bytes()))
    assert records(tmp_path) == ["a.tfrecord"]
    write_records(twin, [example(id=[0]), example(id=[1])], "GZIP")
    assert len(warned("other versions", records, tmp_path)) == 2
    write_records(twin, [example(id=[1])], "GZIP")
    assert len(records(tmp_path)) == 2


def test_overlapping_paths_are_kept(tmp_path):
    first, _ = write(tmp_path, "a.h5", "b.h5")
    (tmp_path / "latest.h5").symlink_to(first)
    assert warned("more than once", found, [first, first]) == [0, 0]
    assert warned("more than once", found, [tmp_path, f"{tmp_path}/a*"]) == [0, 1, 0]
    assert warned("which is", found, [first, tmp_path / "latest.h5"]) == [0, 0]


@pytest.mark.parametrize(
    "name", ["b.h5.gz", "b.h5.bz2", "b.gz", "b.zip", "b.tar", "b.tgz", "b.7z", "b.h5.part"]
)
def test_packed_data_is_pointed_out(tmp_path, name):
    first, second = write(tmp_path, "data/a.h5", "b.h5")
    path = first.with_name(name)
    if path.suffix in (".zip", ".tar", ".tgz"):
        pack(path, second)
    else:
        path.write_bytes((gzip if path.suffix == ".gz" else bz2).compress(second.read_bytes()))
    assert warned(name, found, first.parent) == [0]
    assert found(f"{first.parent}/*.h5") == [0]
    first.unlink()
    with pytest.raises(FileNotFoundError, match=f"Unpack or restore .*{name}"):
        found(first.parent)


@pytest.mark.parametrize("name", ["b.loom", "b.h5mu", "b"])
def test_hdf5_under_another_suffix(tmp_path, name):
    first, _ = write(tmp_path, "a.h5", name)
    assert warned("another suffix", found, tmp_path) == [0]
    assert found([tmp_path, tmp_path / name]) == [0, 1]
    first.unlink()
    assert found(tmp_path) == [1]


@pytest.mark.parametrize("pattern", ["", "*/*.h5", "**/*.h5"])
def test_a_broken_link_to_a_folder(tmp_path, pattern):
    write(tmp_path, "a/a.h5")
    (tmp_path / "b").symlink_to("unmounted")
    assert warned("broken links .*/b'", found, tmp_path / pattern) == [0]


def test_a_missing_shard(tmp_path):
    paths = write(tmp_path, "a-00000-of-00003.h5", "a-00002-of-00003.h5")
    assert warned("a-00001-of-00003.h5", found, tmp_path) == found(paths) == [0, 1]


def test_folders_and_files_that_report_one_inode(tmp_path, monkeypatch):
    write(tmp_path, "a/x.h5", "b/x.h5")
    stat = os.stat

    def one_inode(*arguments, **options):
        real = stat(*arguments, **options)
        times = dict.fromkeys(("st_atime_ns", "st_mtime_ns", "st_ctime_ns"), 10**9)
        return os.stat_result((real.st_mode, 256, *real[2:]), times)

    monkeypatch.setattr(os, "stat", one_inode)
    assert found(tmp_path) == [0, 1]


class Apache(Web):
    def answer(self, path, query):
        if path != "/d/":
            return super().answer(path, query)
        links = ["?C=N;O=D", "/", "./12:30.h5", "a&amp;b.h5", "it's.h5", "%40eaDir/"]
        page = "".join(f'<a href="{link}">name</a>' for link in links)
        return self.send(page.encode(), headers={"Content-Type": "text/html"})


@needs("fsspec")
def test_the_names_in_apaches_listings(tmp_path):
    with serving(Apache, tmp_path / "site") as server:
        write(server.folder / "d", "12:30.h5", "a&b.h5", "it's.h5", "@eaDir/a.h5")
        assert found(f"{server.url}/d/") == found(f"{server.url}/d/*.h5") == [0, 1, 2]


@needs("fsspec")
def test_copies_and_packed_files_behind_a_url(tmp_path):
    with serving(Web, tmp_path / "site") as server:
        first, _ = write(server.folder / "d", "a.h5", "b.h5.gz")
        shutil.copy(first, first.with_name("a (1).h5"))
        assert warned(r"(?s)Left out.*b\.h5\.gz", found, f"{server.url}/d/") == [0]


def test_the_links_of_an_index_page():
    links = ["a:b", "./a:b", "/é/c", "http://127.0.0.1/%C3%A9/d/", "../e", "#top", "/f"]
    page = "".join(f"<A HREF={link}>" for link in links)
    folder = "http://127.0.0.1/é"
    assert web_pages.entries(page, folder) == [f"{folder}/{name}" for name in ("a:b", "c", "d/")]


def test_copies_without_an_original_are_pointed_out(tmp_path):
    first, _ = write(tmp_path, "a (1).h5", "a (2).h5")
    assert found(tmp_path) == [0, 1]
    shutil.copy(first, tmp_path / "a (3).h5")
    assert warned("other versions", found, tmp_path) == [0, 1, 0]


def test_any_ending_may_mark_a_copy(tmp_path):
    for name, number in (("a.tfrecord", 0), ("a.tfrecord.aB3xYz", 0), ("a.tfrecord.val", 1)):
        write_records(tmp_path / name, [example(id=[number])])
    assert warned("Left out backups", records, tmp_path) == ["a.tfrecord", "a.tfrecord.val"]


def test_two_globs_that_give_a_file_and_its_twin(tmp_path):
    write_records(tmp_path / "a.tfrecord", [example(id=[0])])
    write_records(tmp_path / "a.tfrecord.gz", [example(id=[0])], "GZIP")
    assert len(warned("a copy", records, [f"{tmp_path}/*.tfrecord", f"{tmp_path}/*.gz"])) == 2


@pytest.mark.parametrize("name", ["s02.zip", "s02.tar.gz"])
def test_an_archive_is_not_unpacked_because_its_names_occur_elsewhere(tmp_path, name):
    _, second = write(tmp_path, "data/s01/scan.h5", "scan.h5")
    pack(tmp_path / "data" / name, second)
    assert warned(name, found, tmp_path / "data") == [0]
    shutil.copy(second, write(tmp_path, "data/unpacked/scan.h5")[0])
    assert found(tmp_path / "data") == [0, 1]
