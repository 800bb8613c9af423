"""Stores behind URLs."""

import json
import pickle
import time

import numpy as np
import pytest
import zarr

import crossfeed as cf
from tests.loaders.files.servers import Web, serving
from tests.loaders.files.test_object_stores import gs, hf, s3
from tests.loaders.zarr.stores import everything, write, write_group, zipped
from tests.support import assert_same, counting

pytestmark = [pytest.mark.one_backend, pytest.mark.filterwarnings("ignore:Consolidated metadata")]
VALUES = counting(4, 3, start=1)


@pytest.fixture
def web(tmp_path):
    """A server that lists no folder."""
    with serving(Web, tmp_path / "served") as server:
        server.fault = lambda request: 404 if request.path.endswith("/") else None
        yield server


def asked(server):
    return [path for _, path, _ in server.requests]


@pytest.mark.parametrize(
    ("options", "way"),
    [
        ({"zarr_format": 2}, "ranges"),
        ({}, "download"),
        ({"shards": (2, 3)}, "ranges"),
        ({"shards": (2, 3)}, "no ranges"),
    ],
)
def test_folders_and_zips(web, options, way):
    zipped(write_group(web.folder / "a b.zarr", {"g/é #1": VALUES}, **options))
    web.ranges, remote = way != "no ranges", cf.Remote(download=way == "download")
    for name in "a%20b.zarr/", "a%20b.zarr.zip", "a%20b.zarr?token=secret":
        source = cf.open_zarr(f"{web.url}/{name}", "g/é #1", remote=remote)
        assert_same(everything(source), VALUES)
        assert "secret" not in source.paths[0]
    assert asked(web)[-1].endswith("?token=secret")
    assert_same(pickle.loads(pickle.dumps(source))[1], VALUES[1])


def test_opening_asks_for_no_chunk_and_reading_for_its_own(web):
    write(web.folder / "a.zarr", VALUES)
    source = cf.open_zarr(f"{web.url}/a.zarr")
    assert set(asked(web)) == {"/a.zarr/zarr.json"}
    assert_same(source[2], VALUES[2])
    assert [path for path in asked(web) if "/c/" in path] == ["/a.zarr/c/2/0"]


@pytest.mark.parametrize("version", [2, 3])
def test_a_pattern_needs_consolidated_metadata_or_a_listing(web, version):
    path = write_group(web.folder / "a.zarr", {"e1/x": [1], "e2/x": [2]}, zarr_format=version)
    url = f"{web.url}/a.zarr"
    with pytest.raises(cf.DataError, match="consolidate_metadata"):
        cf.open_zarr(url, "e*/x")
    hiding, web.fault = web.fault, lambda request: None
    assert everything(cf.open_zarr(url, "e*/x")).tolist() == [1, 2]
    assert everything(cf.open_zarr(f"{web.url}/*.zarr", "e2/x")).tolist() == [2]
    web.fault = hiding
    zarr.consolidate_metadata(path)
    zarr.open_array(path / "e2/x", mode="r+").append(np.array([3]))
    assert everything(cf.open_zarr(url, "e*/x")).tolist() == [1, 2, 3]
    with pytest.raises(cf.DataError, match="'e1/x', 'e2/x'"):
        cf.open_zarr(url, "y")
    write(path / "e3", np.array([4]), "x", zarr_format=version)
    web.fault = lambda request: None
    assert everything(cf.open_zarr(url, "e*/x")).tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("shards", [None, (1, 3)])
def test_only_not_found_means_a_missing_chunk(web, shards):
    write(web.folder / "a.zarr", VALUES, shards=shards)
    url = f"{web.url}/a.zarr"
    for fault in 500, 503, 429, 403, 401, "hang up", "cut":
        web.fault = lambda request, fault=fault: fault if "/c/1/" in request.path else None
        with pytest.raises(cf.DataError, match=r"a\.zarr"):
            everything(cf.open_zarr(url, missing_chunks="fill"))
    faults = [503, "hang up"]
    web.fault = lambda request: faults.pop() if faults and "/c/1/" in request.path else None
    assert_same(everything(cf.open_zarr(url, missing_chunks="error")), VALUES)
    (web.folder / "a.zarr/c/1/0").unlink()
    with pytest.warns(cf.DataWarning, match="are missing"):
        assert cf.open_zarr(url)[1].tolist() == [0, 0, 0]


@pytest.mark.parametrize("missing_chunks", ["warn", "fill"])
def test_a_server_that_finds_nothing_any_more_gives_no_fill_values(web, missing_chunks):
    write(web.folder / "a.zarr", VALUES)
    source = cf.open_zarr(f"{web.url}/a.zarr", missing_chunks=missing_chunks)
    web.fault = lambda request: 404
    with pytest.raises(cf.DataError, match="has changed"):
        everything(source)


def test_a_shard_is_never_read_with_its_former_index(web):
    path = write(web.folder / "a.zarr", VALUES, shards=(4, 3), compressors=None)
    source = cf.open_zarr(f"{web.url}/a.zarr")
    assert_same(source[1], VALUES[1])
    zarr.open_array(path, mode="r+")[0] = 0
    with pytest.raises(cf.DataError, match="has changed"):
        source[1]


def test_a_bucket_that_refuses_what_it_lacks(web):
    path = write_group(web.folder / "a.zarr", {"x": VALUES}, zarr_format=2)
    (path / "x/.zattrs").unlink()
    listed = {key: json.loads((path / key).read_text()) for key in (".zgroup", "x/.zarray")}
    (path / ".zmetadata").write_text(json.dumps({"metadata": listed}))
    web.fault = lambda request: None if (web.folder / request.path[1:]).is_file() else 403
    assert_same(everything(cf.open_zarr(f"{web.url}/a.zarr", "x")), VALUES)


@pytest.mark.parametrize("service", [s3, gs, hf])
def test_object_stores(tmp_path, service):
    tmp_path = tmp_path / "store"
    write_group(tmp_path / "d/a.zarr", {"e1/x": VALUES[:1], "e2/x": VALUES[1:2]}, zarr_format=2)
    write_group(tmp_path / "d/b.zarr", {"e/x": VALUES[2:]}, shards=(1, 3))
    (tmp_path / "d/b.zarr/e/x/c/1/0").unlink()
    expected = np.concatenate([VALUES[:3], 0 * VALUES[3:]])
    with service(tmp_path) as store:
        for file in filter(lambda file: file.is_file(), (tmp_path / "d").rglob("*")):
            store._upload(str(file.relative_to(tmp_path)))
        for path in "d", "d/*.zarr":
            source = cf.open_zarr(f"{store.url}/{path}", "e*/x", remote=store.remote())
            with pytest.warns(cf.DataWarning, match="are missing"):
                assert_same(everything(source), expected)


def test_a_simple_server_that_stalls_gets_few_requests_at_once(web, monkeypatch):
    monkeypatch.setattr("crossfeed.loaders.files.web._RETRY_SECONDS", 0)
    write(web.folder / "a.zarr", values := counting(32, 1, start=1))
    source, waiting, peaks = cf.open_zarr(f"{web.url}/a.zarr"), set(), []

    def linger(request):
        waiting.add(request)
        time.sleep(0.01)
        peaks.append(len(waiting))
        waiting.remove(request)

    web.fault = linger
    assert_same(everything(source), values)
    assert max(peaks) <= 5
