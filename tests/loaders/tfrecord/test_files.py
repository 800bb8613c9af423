"""Finding files, and the cached index of each."""

import os

import pytest

import crossfeed as cf
from crossfeed.loaders.tfrecord import index
from tests.loaders.tfrecord.records import ID, example, ids, samples, write_ids, write_records
from tests.support import needs, run_python


def write_named(folder, names, compression=""):
    for number, name in enumerate(names):
        write_records(folder / name, [example(id=[number])], compression)


def shards(count, ending=""):
    return [f"train-{number:05d}-of-{count:05d}{ending}" for number in range(count)]


@pytest.mark.parametrize("pattern", ["", "train*", "train@3.gz", "**/train-?????-of-00003.gz"])
def test_ways_to_name_a_set(tmp_path, pattern):
    write_named(tmp_path, shards(3, ".gz"), "GZIP")
    assert ids(cf.load_tfrecord(tmp_path / pattern)) == [0, 1, 2]


@pytest.mark.parametrize("pattern", ["", "train*", "train@3"])
@pytest.mark.parametrize("lost", [0, 2])
def test_a_missing_shard_is_named(tmp_path, pattern, lost):
    write_named(tmp_path, shards(3))
    (tmp_path / shards(3)[lost]).unlink()
    with pytest.raises(FileNotFoundError, match=f"missing: .*{shards(3)[lost]}"):
        cf.load_tfrecord(tmp_path / pattern)


def test_part_of_a_set_may_be_chosen(tmp_path):
    write_named(tmp_path, shards(3))
    assert ids(cf.load_tfrecord(tmp_path / "train-0000[02]-*")) == [0, 2]
    (tmp_path / shards(3)[1]).unlink()
    assert len(cf.load_tfrecord(tmp_path / shards(3)[0])) == 1
    with pytest.warns(cf.DataWarning, match=shards(3)[1]):
        assert len(cf.load_tfrecord(sorted(tmp_path.iterdir()))) == 2


def test_shards_may_count_from_one(tmp_path):
    write_named(tmp_path, ["a-1-of-2.tfrec", "a-2-of-2.tfrec"])
    assert len(cf.load_tfrecord(tmp_path)) == 2


def test_two_shardings_of_one_name_are_pointed_out(tmp_path):
    write_named(tmp_path, shards(2) + shards(3))
    with pytest.warns(cf.DataWarning, match="different numbers of shards"):
        cf.load_tfrecord(tmp_path)
    assert len(cf.load_tfrecord(tmp_path / "train@2")) == 2


def test_odd_names(tmp_path):
    names = ["a@2", "[x] é.TFRecord", "only"]
    write_named(tmp_path, names)
    assert ids(cf.load_tfrecord([tmp_path / name for name in (*names[:2], "only@1")])) == [0, 1, 2]


def test_a_folder_gives_its_records_whatever_their_names(tmp_path):
    write_named(tmp_path, ["part-2", "part-10", "sub/z.bin", ".hidden", "events.out.tfevents.1"])
    write_records(tmp_path / "zipped", [example(id=[3])], "GZIP")
    for name in ("dataset_info.json", "part-2.idx", "_SUCCESS"):
        (tmp_path / name).write_text("" if name == "_SUCCESS" else "0 31 and other text")
    assert ids(cf.load_tfrecord(tmp_path)) == [0, 1, 2, 3]
    (tmp_path / "part-3").write_text("damaged from its first byte")
    with pytest.raises(cf.DataError, match="part-3"):
        cf.load_tfrecord(tmp_path)


def test_nothing_to_read(tmp_path):
    (tmp_path / "notes.txt").write_text("no records here")
    for path in (tmp_path, tmp_path / "absent", tmp_path / "*.tfrecord", tmp_path / "absent@99999"):
        with pytest.raises(FileNotFoundError):
            cf.load_tfrecord(path)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(cf.DataError, match="is a pipe"):
        cf.load_tfrecord(tmp_path / "pipe")


@needs("fsspec")
@pytest.mark.parametrize("compression", ["", "GZIP"])
def test_urls(tmp_path, compression):
    import fsspec

    write_named(tmp_path, shards(2), compression)
    folder = f"memory://{tmp_path.name}"
    for name in shards(2):
        fsspec.filesystem("memory").pipe(f"{folder}/{name}", (tmp_path / name).read_bytes())
    with pytest.warns(cf.DataWarning, match="more than once"):
        assert ids(cf.load_tfrecord([folder, f"{folder}/train@2"])) == [0, 1, 0, 1]
    with pytest.raises(FileNotFoundError, match="train-00000-of-00003"):
        cf.load_tfrecord(f"{folder}/train@3")
    with pytest.raises(ValueError, match="download=True"):
        cf.load_tfrecord(folder, graph_only=True)


@pytest.fixture
def scanned(monkeypatch):
    """The names of the files that have been read through."""
    names, scan_file = [], index.scan_file

    def recording(source, *rest, **options):
        names.append(os.path.basename(source.name))
        return scan_file(source, *rest, **options)

    monkeypatch.setattr(index, "scan_file", recording)
    return names


def test_only_changed_files_are_scanned_again(tmp_path, scanned):
    cf.load_tfrecord(write_ids(tmp_path, [1, 1]))
    scanned.clear()
    # The same size, inode and time, as `cp -p` would leave them.
    path = tmp_path / "1.tfrecord"
    before = path.stat()
    write_records(path, [example(no=[1])])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    found = samples(cf.load_tfrecord(tmp_path), False)
    assert found == [{"id": [0], "no": []}, {"id": [], "no": [1]}]
    assert scanned == ["1.tfrecord"]


@pytest.mark.one_backend
def test_what_is_scanned_when(tmp_path, scanned):
    write_ids(tmp_path, [2])
    for options, scans in [
        ({"features": ID, "scan": False}, 0),
        ({"features": "raw"}, 1),
        ({}, 2),
        ({"features": "raw"}, 2),
    ]:
        cf.load_tfrecord(tmp_path, **options)
        assert len(scanned) == scans


@pytest.mark.parametrize("fault", ["no folder", "emptied", "altered"])
def test_a_broken_cache_costs_speed_only(tmp_path, cache_dir, monkeypatch, fault):
    cf.load_tfrecord(write_ids(tmp_path, [3]))
    (entry,) = cache_dir.iterdir()
    if fault == "no folder":
        monkeypatch.setenv("CROSSFEED_CACHE_DIR", str(entry))
    else:
        entry.write_bytes(entry.read_bytes()[:-8] if fault == "altered" else b"")
    assert ids(cf.load_tfrecord(tmp_path)) == [0, 1, 2]
    assert os.listdir(tmp_path) == ["0.tfrecord"]


@pytest.mark.parametrize("compression", ["", "GZIP"])
def test_more_files_than_descriptors(tmp_path, compression):
    def open_files():
        return len(os.listdir("/dev/fd"))

    write_ids(tmp_path, [2] * 60, compression)
    before = open_files()
    dataset = cf.load_tfrecord(tmp_path, batch_size=9, shuffle=True, limits=cf.Limits(open_files=3))
    assert sorted(ids(dataset)) == list(range(120))
    assert open_files() <= before + 3


@pytest.mark.one_backend
def test_indexing_needs_no_tensorflow(tmp_path):
    code = """
        import sys, crossfeed as cf
        from crossfeed.loaders.files.local import OpenFiles
        from crossfeed.loaders.tfrecord import index
        from crossfeed.loaders.tfrecord.parsing import inference
        from crossfeed.loaders.tfrecord import names
        sources = names.find_record_files(sys.argv[1], OpenFiles(), None)
        files = [index.RecordFile(source, source.identity()) for source in sources]
        found = index.build_index(files, cf.Limits(), with_survey=True, skip_damaged=False)
        print(found.counts, *inference.feature_names(found.survey), "tensorflow" in sys.modules)
    """
    assert run_python(code, write_ids(tmp_path, [2, 3], "GZIP")).stdout == "[2, 3] id False\n"
