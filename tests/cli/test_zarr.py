"""The commands on Zarr stores."""

import shutil

import numpy as np
import pytest

from tests.cli.common import flip_byte, opened_by
from tests.loaders.arrays.sparse.common import by_row, counts
from tests.loaders.files.servers import Web, serving
from tests.support import SAMPLES, assert_same, counting, needs_samples

zarr = pytest.importorskip("zarr")
pytestmark = pytest.mark.one_backend

IMAGES, LABELS = counting(8, 6, 6, start=1), np.arange(1, 9)


def write_store(path, version=3, **options):
    group = zarr.open_group(path, mode="w", zarr_format=version, attributes={"site": {"id": 1}})
    group.create_array("images", data=IMAGES, chunks=(2, 6, 6), **options)
    group.create_array("labels", data=LABELS)
    return path


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("path", ["d/a.zarr", "d/plain", "d", "packed.zip"])
def test_a_store_is_found_under_any_name(run, tmp_path, version, path):
    store = write_store(tmp_path / (path if "/" in path else "d/plain"), version)
    shutil.make_archive("packed", "zip", store)
    report = run("inspect", path, "--json").json
    assert (report["format"], report["attributes"]) == ("zarr", {"site": {"id": 1}})
    assert report["keys"][0]["chunks"] == [2, 6, 6]
    assert_same(opened_by(run("inspect", path).out), (IMAGES, LABELS))
    assert run("verify", path).out.startswith("1 Zarr store, ")


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("name", ["a.zarr", "plain", "packed.zip"])
def test_a_store_on_a_server_that_lists_nothing(run, tmp_path, name):
    store = write_store(tmp_path / "web" / name.removesuffix(".zip"), 2)
    zarr.consolidate_metadata(store)
    (store / "images/1.0.0").unlink()
    shutil.make_archive("web/packed", "zip", store)
    with serving(Web, tmp_path / "web") as server:
        server.fault = lambda request: 403 if request.path.endswith("/") else None
        url = f"{server.url}/{name}"
        report = run("inspect", url, "--json", "-k", "labels").json
        assert (report["bytes"] is None) == (name != "packed.zip")
        assert_same(opened_by(run("inspect", url, "-k", "labels").out), LABELS)
        assert "1 of 4 chunks of 'images' is missing" in run("verify", url).out
        assert "8 samples of images" in run("preview", url, "-o", "a.png").out


@pytest.mark.parametrize("shards", [None, (4, 6, 6)])
def test_missing_chunks_are_counted_and_are_no_damage(run, tmp_path, shards):
    store = write_store(tmp_path / "a.zarr", shards=shards)
    zarr.open_group(store)["images"][2:8] = 0
    assert "3 of 4 chunks of 'images' are missing, in rows 2 to 7." in run("verify", store).out
    (gap,) = run("inspect", store, "--json").json["unwritten"]
    assert (gap["missing_chunks"], gap["ranges"]) == (3, [[2, 8]])
    assert "1 dataset read\nNo damage" in run("verify", store, "-k", "labels").out


@pytest.mark.filterwarnings("ignore:Combining a `sharding_indexed`")
def test_verify_counts_the_incomplete_shards_within_other_codecs(run, tmp_path):
    serializer = zarr.codecs.ShardingCodec(chunk_shape=(1, 6, 6))
    store = write_store(tmp_path / "a.zarr", serializer=serializer)
    assert "missing" not in run("verify", store).out
    zarr.open_group(store)["images"][3:6] = 0
    out = run("verify", store).out
    assert "1 of 4 chunks of 'images' is missing, in rows 4 to 5." in out
    assert "chunks are missing from 1 of 4 shards of 'images', within rows 2 to 3." in out


def test_verify_lists_each_damaged_store(run, tmp_path):
    checked = {"compressors": [zarr.codecs.Crc32cCodec()]}
    stores = [write_store(tmp_path / f"{number}.zarr", **checked) for number in range(4)]
    stores += [write_store(tmp_path / "4.zarr", shards=(4, 6, 6))]
    flip_byte(stores[1] / "images/c/3/0/0", 9)
    for cut in (stores[2] / "images/c/0/0/0", stores[4] / "images/c/1/0/0"):
        cut.write_bytes(cut.read_bytes()[:-9])
    (stores[3] / "labels/zarr.json").write_text("{")
    out = run("verify", ".", status=1).out
    assert [line[0] for line in out.splitlines() if line.endswith(".zarr")] == [*"1234"]
    assert out.endswith("4 of 5 stores.\n")


def test_verify_fails_for_a_zip_that_it_must_pass_over(run, tmp_path):
    write_store(tmp_path / "a.zarr")
    (tmp_path / "b.zarr.zip").write_bytes(b"PK\x03\x04")
    assert "Not checked\n  b.zarr.zip" in run("verify", ".", status=1).out


def test_single_arrays_are_joined_if_numbered_and_else_paired(run):
    for name, values in {"d/x.zarr": IMAGES, "d/y.zarr": LABELS}.items():
        zarr.create_array(name, data=values)
    assert_same(opened_by(run("inspect", "d").out), (IMAGES, LABELS))
    assert "labels: y.zarr" in run("preview", "d", "-o", "a.png").out
    for number in range(2):
        zarr.create_array(f"e/{number}.zarr", data=LABELS + number)
    assert_same(opened_by(run("inspect", "e").out), np.concatenate([LABELS, LABELS + 1]))


def test_a_sparse_matrix_is_loaded_and_checked(run):
    dense = counts()
    marks = {"encoding-type": "csr_matrix", "shape": dense.shape}
    matrix = zarr.open_group("a.zarr", mode="w").create_group("X", attributes=marks)
    for name, values in zip(("data", "indices", "indptr"), by_row(dense), strict=True):
        matrix.create_array(name, data=values)
    assert_same(opened_by(run("inspect", "a.zarr").out), dense)
    run("verify", "a.zarr")
    matrix["indices"][5] = dense.shape[1]
    assert "its 'indices' holds 12" in run("verify", "a.zarr", "-k", "X", status=1).out


@needs_samples
@pytest.mark.filterwarnings("ignore:Both zarr.json")
@pytest.mark.parametrize("name", ["v2_blosc_fortran", "v3_sharded", "v3_transposed"])
def test_public_stores(run, name):
    path = SAMPLES / "zarr" / f"{name}.zarr"
    assert_same(opened_by(run("inspect", path).out), zarr.open_array(path, mode="r")[...])
    assert "No damage" in run("verify", path).out


@pytest.mark.parametrize("version", [2, 3])
def test_only_the_finest_level_of_an_ome_image_is_suggested(run, version):
    levels = {"multiscales": [{"datasets": [{"path": "0"}, {"path": "1"}]}]}
    attributes = levels if version == 2 else {"ome": levels}
    for path, values in {"a.zarr": IMAGES, "a.zarr/labels/cells": IMAGES % 2 + 1}.items():
        group = zarr.open_group(path, zarr_format=version, attributes=attributes)
        group.create_array("0", data=values)
        group.create_array("1", data=values[:, ::2, ::2])
    assert_same(opened_by(run("inspect", "a.zarr").out), (IMAGES, IMAGES % 2 + 1))
    assert_same(opened_by(run("inspect", "a.zarr", "--key", "1").out), IMAGES[:, ::2, ::2])
