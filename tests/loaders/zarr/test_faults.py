"""Missing chunks, damage, and stores that change while they are read."""

import os
import shutil
import warnings
import zipfile

import numpy as np
import psutil
import pytest
import zarr

import crossfeed as cf
from crossfeed.loaders.zarr import chunks, index
from tests.loaders.zarr.stores import everything, flip, write, write_group, zipped
from tests.support import assert_same, counting

pytestmark = [pytest.mark.one_backend, pytest.mark.usefixtures("either_path")]
VALUES = counting(6, 4, start=1)
CRC = {"compressors": [{"name": "crc32c"}]}


@pytest.fixture(params=["small", "large"])
def any_size(request, monkeypatch):
    """A large store is not surveyed when it is opened."""
    if request.param == "large":
        monkeypatch.setattr(index, "_MAX_SURVEYED_FILES", 0)
    return request.param


@pytest.mark.parametrize(
    "options",
    [{}, {"shards": (2, 4)}, {"compressors": {"name": "numcodecs.bz2", "configuration": {}}}],
)
def test_missing_chunks_are_filled_with_one_warning_or_refused(tmp_path, any_size, options):
    expected = VALUES.copy()
    expected[1:4] = 7
    path = write(tmp_path / "a.zarr", expected, fill_value=7, config={}, **options)
    with pytest.warns(cf.DataWarning, match=r"a\.zarr.*missing_chunks='fill'") as caught:  # noqa: PT031
        source = cf.open_zarr(path)
        assert len(caught) == (any_size == "small")
        for _ in range(2):
            assert_same(everything(source), expected)
    assert len(caught) == 1
    assert_same(everything(cf.open_zarr(path, missing_chunks="fill")), expected)
    with pytest.raises(cf.DataError, match="are missing"):
        everything(cf.open_zarr(path, missing_chunks="error", skip_damaged=True))
    assert_same(everything(cf.open_zarr(path, skip_frames=4, missing_chunks="error")), VALUES[4:])


def test_a_chunk_that_is_lost_later_is_reported_then(tmp_path):
    source = cf.open_zarr(write(tmp_path / "a.zarr", VALUES), missing_chunks="error")
    (tmp_path / "a.zarr/c/2/0").unlink()
    for _ in range(2):
        with pytest.raises(cf.DataError, match="are missing"):
            everything(source)


def test_opening_a_vast_array_looks_at_no_chunk(tmp_path):
    array = zarr.create_array(tmp_path / "a.zarr", shape=(10**12, 2), chunks=(1, 2), dtype="u1")
    array[10**12 - 1] = 5
    assert cf.open_zarr(tmp_path / "a.zarr")[-1].tolist() == [5, 5]


def _dangling(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    path.symlink_to("gone")


HARMS = {
    "a broken link": lambda chunk: _dangling(chunk),
    "a broken link above it": lambda chunk: _dangling(chunk.parent),
    "a folder": lambda chunk: (chunk.unlink(), chunk.mkdir()),
    "empty": lambda chunk: chunk.write_bytes(b""),
    "cut": lambda chunk: os.truncate(chunk, 9),
    "grown": lambda chunk: os.truncate(chunk, 2**33),
    "a value": lambda chunk: flip(chunk, 0),
    "its end": lambda chunk: flip(chunk, -6),
}


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("shards", [None, (2, 4)])
def test_an_unreadable_file_is_never_a_missing_chunk(tmp_path, harm, shards):
    path = write(tmp_path / "a.zarr", VALUES[:4], shards=shards, **CRC)
    HARMS[harm](path / "c/1/0")
    with warnings.catch_warnings(action="error"):
        source = cf.open_zarr(path)
    assert_same(source[0], VALUES[0])
    for source in (source, cf.open_zarr(path, missing_chunks="fill")):  # noqa: B020
        with pytest.raises(cf.DataError, match=r"a\.zarr.*(damaged|cannot be read)"):
            everything(source)


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_zips_own_checksums_are_verified(tmp_path, compression):
    path = zipped(write(tmp_path / "a.zarr", VALUES, compressors=None), compression)
    with zipfile.ZipFile(path) as archive:
        member = archive.getinfo("c/3/0")
    flip(path, member.header_offset + 30 + len("c/3/0") + member.compress_size - 3)
    source = cf.open_zarr(path)
    assert_same(source.read([0, 5]), VALUES[[0, 5]])
    with pytest.raises(cf.DataError, match="c/3/0"):
        everything(source)


def test_damaged_stores_can_be_skipped(tmp_path):
    for name in "abc":
        write_group(tmp_path / f"{name}.zarr", {"x": VALUES[:2]})
    (tmp_path / "b.zarr/x/zarr.json").write_text('{"zarr_format": 3, "sh')
    with pytest.raises(cf.DataError, match=r"x/zarr\.json.*b\.zarr.*damaged"):
        cf.open_zarr(tmp_path, "x")
    with pytest.warns(cf.DataWarning, match="Skipped 1 damaged stores"):
        assert len(cf.open_zarr(tmp_path, "x", skip_damaged="files")) == 4


@pytest.mark.parametrize("options", [{}, {"chunks": (3, 4)}, {"shards": (3, 4)}])
def test_chunks_that_are_written_again_are_read_again(tmp_path, options):
    path = write(tmp_path / "a.zarr", VALUES, compressors=None, **options)
    source, expected = cf.open_zarr(path, missing_chunks="fill"), VALUES.copy()
    array = zarr.open_array(path, mode="r+")
    # Leaving a chunk out moves the others within their shard.
    for rows, value in (0, 0), (slice(3, 6), 0), (4, 9):
        assert_same(everything(source), expected)
        array[rows] = expected[rows] = value
    array.attrs["note"] = "An edit of the metadata that changes no shape."
    assert_same(everything(source), expected)


@pytest.mark.parametrize(
    "change",
    [
        lambda path: zarr.open_array(path / "x", mode="r+").append(VALUES),
        lambda path: write(path, VALUES.astype("i4"), "x", overwrite=True),
        lambda path: shutil.rmtree(path),
    ],
)
@pytest.mark.parametrize("missing_chunks", ["warn", "fill"])
def test_a_store_that_grows_changes_its_type_or_goes_is_refused(tmp_path, change, missing_chunks):
    path = write_group(tmp_path / "a.zarr", {"x": VALUES})
    source = cf.open_zarr(path, "x", missing_chunks=missing_chunks)
    change(path)
    for _ in range(2):
        with pytest.raises(cf.DataError, match="has changed since"):
            everything(source)


def test_a_zip_may_be_touched_and_not_replaced(tmp_path):
    source = cf.open_zarr(path := zipped(write(tmp_path / "a.zarr", VALUES)))
    os.utime(path, (0, 0))
    assert_same(everything(source), VALUES)
    zipped(write(tmp_path / "b.zarr", VALUES + 1)).rename(path)
    with pytest.raises(cf.DataError, match="has changed since"):
        everything(source)


def test_no_file_stays_open_and_shard_indexes_are_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "_MAX_SHARDS_HELD", 2)
    values = counting(12, 2, start=1)
    source = cf.open_zarr(write(tmp_path / "a.zarr", values, shards=(2, 2)), missing_chunks="fill")
    for ids in np.random.default_rng(0).integers(0, 12, (20, 3)):
        assert_same(source.read(ids), values[ids])
    assert not [f for f in psutil.Process().open_files() if f.path.startswith(str(tmp_path))]


@pytest.mark.parametrize(("dtype", "fill"), [("i4", 1), ("f4", np.nan), ("?", False), (str, "")])
@pytest.mark.parametrize(
    "options",
    [
        {"compressors": zarr.codecs.GzipCodec()},
        {"compressors": None, "filters": zarr.codecs.TransposeCodec(order=(1, 0))},
    ],
)
def test_chunks_that_a_shard_within_other_codecs_omits(tmp_path, dtype, fill, options):
    inner = zarr.codecs.VLenUTF8Codec() if dtype is str else zarr.codecs.BytesCodec()
    serializer = zarr.codecs.ShardingCodec(chunk_shape=(2, 2), codecs=[inner])
    values = np.arange(2, 32).reshape(5, 6).astype(dtype)
    options = {**options, "dtype": dtype, "fill_value": fill, "serializer": serializer}
    path = write(tmp_path / "a.zarr", values, chunks=(4, 4), config={}, **options)
    assert len(everything(cf.open_zarr(path, missing_chunks="error"))) == 5
    values[2:4, :2] = fill
    write(path, values, chunks=(4, 4), config={}, overwrite=True, **options)
    with pytest.raises(cf.DataError, match="are missing"):
        everything(cf.open_zarr(path, missing_chunks="error"))
    with pytest.warns(cf.DataWarning, match="are missing"):
        everything(cf.open_zarr(path))


def test_a_batch_after_a_pause_checks_every_cached_chunk(tmp_path, monkeypatch):
    values = np.arange(1, 401).reshape(200, 2)
    path = write(tmp_path / "a.zarr", values, chunks=(2, 2))
    source = cf.open_zarr(path)
    for row in range(0, 200, 2):
        assert source[row].tolist() == values[row].tolist()
    monkeypatch.setattr("crossfeed.loaders.zarr.watching._ROUND_SECONDS", 1e-9)
    for row in (0, 70, 140):
        everything(source)
        zarr.open_array(path, mode="r+")[row] = -1
        assert source[row].tolist() == [-1, -1]
