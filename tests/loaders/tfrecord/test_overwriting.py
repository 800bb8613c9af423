"""After a write, a name leads to the new records only, and nobody else's file is gone."""

import gzip
import os
import zlib
from pathlib import Path

import pytest

import crossfeed as cf
from tests.loaders.tfrecord.records import example, read_records, write_records

pytestmark = [pytest.mark.one_backend, pytest.mark.filterwarnings("error::crossfeed.DataWarning")]


def write(path, numbers, **options):
    return cf.write_tfrecord(path, ({"id": number} for number in numbers), **options)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("name", ["a.tfrecord", "a[1].tfrecord.gz"])
@pytest.mark.parametrize(("before", "after"), [(1, 3), (3, 1), (4, 2), (2, 4), (2, 2), (1, 1)])
def test_overwriting_gives_what_a_first_write_gives(tmp_path, name, before, after):
    for path in write(tmp_path / "used" / name, range(3), num_shards=before):
        os.chmod(path, 0o640)
    paths = write(tmp_path / "used" / name, range(10, 15), num_shards=after, overwrite=True)
    write(tmp_path / "fresh" / name, range(10, 15), num_shards=after)
    assert contents(tmp_path / "used") == contents(tmp_path / "fresh")
    assert {os.stat(path).st_mode & 0o777 for path in paths} == {0o640}


def test_other_datasets_in_the_folder_are_left_alone(tmp_path):
    for name in ("a-b", "aa", "a.gz", "a-1"):
        write(tmp_path / name, [0, 1], num_shards=2)
    before = contents(tmp_path)
    write(tmp_path / "a", [2])
    write(tmp_path / "a", [3], num_shards=3, overwrite=True)
    assert before.items() <= contents(tmp_path).items()


@pytest.mark.parametrize("name", ["a", "a-00000-of-00001"])
@pytest.mark.parametrize("kind", ["records", "text", "link"])
def test_a_file_of_someone_elses_is_not_removed(tmp_path, name, kind):
    if kind == "records":
        write_records(tmp_path / name, [example(id=[1])])
    elif kind == "text":
        (tmp_path / name).write_text("some notes of mine")
    else:
        (tmp_path / name).symlink_to(*write(tmp_path / "b", [1]))
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match=f"crossfeed's own: '{name}'"):
        write(tmp_path / "a", [2], num_shards=2, overwrite=True)
    assert contents(tmp_path) == before


def test_without_overwrite_other_shards_stay_with_one_warning(tmp_path):
    write(tmp_path / "a", [0, 1], num_shards=2)
    with pytest.warns(cf.DataWarning, match="overwrite=True") as caught:
        write(tmp_path / "a", [2])
    assert [warning.filename for warning in caught] == [__file__]
    assert len(contents(tmp_path)) == 3


def test_a_failed_write_keeps_the_old_shards_and_a_private_draft(tmp_path):
    write(tmp_path / "a", [0, 1], num_shards=2)
    before, modes = contents(tmp_path), []

    def failing():
        modes.extend(path.stat().st_mode & 0o777 for path in tmp_path.glob(".*"))
        yield 1 / 0

    with pytest.raises(ZeroDivisionError):
        write(tmp_path / "a", failing(), overwrite=True)
    assert (contents(tmp_path), modes) == (before, [0o600])


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize(
    ("suffix", "inflate"),
    [(".gz", gzip.decompress), (".GZIP", gzip.decompress), (".zlib", zlib.decompress)],
)
def test_the_name_chooses_the_compression(tmp_path, suffix, inflate, shards):
    plain = write(tmp_path / "a.tfrecord", range(4), num_shards=shards)
    packed = write(tmp_path / f"a.tfrecord{suffix}", range(4), num_shards=shards)
    for one, other in zip(plain, packed, strict=True):
        assert inflate(Path(other).read_bytes()) == Path(one).read_bytes()


@pytest.mark.parametrize(("name", "compression"), [("a.gz", "ZLIB"), ("a.zst", None)])
def test_a_misleading_name_gets_one_warning(tmp_path, name, compression):
    with pytest.warns(cf.DataWarning, match="is named like a") as caught:
        (path,) = write(tmp_path / name, [1], compression=compression)
    assert len(caught) == len(read_records(path, compression or "")) == 1
