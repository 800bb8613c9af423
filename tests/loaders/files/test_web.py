"""Files on web servers, good and bad."""

import concurrent.futures
import gc
import itertools
import socket
import traceback

import h5py
import hdf5plugin
import numpy as np
import pytest

import crossfeed as cf
from crossfeed.loaders import progress
from crossfeed.loaders.files import downloads
from crossfeed.loaders.files.finding.find import find_files
from crossfeed.loaders.files.local import OpenFiles
from tests.loaders.files.servers import Web, serving
from tests.support import assert_same, batches, counting, joined, load_all, needs, write_h5

pytestmark = needs("aiohttp")

VALUES = counting(8, 500)
DOWNLOAD = cf.Remote(download=True)


@pytest.fixture
def web(tmp_path):
    with serving(Web, tmp_path / "site") as server:
        write_h5(server.folder / "a.h5", {"x": VALUES})
        server.file = f"{server.url}/a.h5"
        yield server


def found(url, remote=None):
    return find_files(url, [".h5"], OpenFiles(), remote)


def content(url, remote=None):
    (file,) = found(url, remote)
    return bytes(file.read_bytes(0, file.identity().size))


def test_every_layout_by_range(web, cache_dir):
    words = np.array(list("abcdefgh"), h5py.string_dtype())
    with h5py.File(web.folder / "a.h5", "w", userblock_size=512) as file:
        file["plain"], file["words"] = VALUES, words
        file.create_dataset("gzip", data=VALUES, chunks=(3, 200), compression="gzip")
        file.create_dataset("bzip2", data=VALUES, chunks=(1, 500), **hdf5plugin.BZip2())
    key = "plain", "gzip", "bzip2", "words", cf.Origin()
    *numbers, text, origin = load_all(web.file, key, shuffle=True)
    assert sorted(origin["frame"]) == list(range(8))
    assert_same(numbers, [VALUES[origin["frame"]]] * 3)
    assert text.tolist() == [words[frame].encode() for frame in origin["frame"]]
    assert set(origin["file"]) == {web.file.encode()}
    assert not list(cache_dir.glob("downloads*"))


def test_only_the_samples_are_fetched_once_the_file_is_indexed(web):
    values = counting(100, 10000)
    write_h5(web.folder / "a.h5", {"x": values})
    cf.load_hdf5(web.file, "x")
    assert web.bytes_sent < values.nbytes / 20
    web.bytes_sent = 0
    assert_same(load_all(web.file, "x", max_frames=3), values[:3])
    assert web.bytes_sent <= values[:3].nbytes + 1


@pytest.mark.parametrize(
    "tells", [["Content-Length", "ETag"], ["Content-Length", "Accept-Ranges"], []], ids=str
)
def test_a_server_without_ranges_is_downloaded_from(web, tells):
    web.ranges, web.tells = False, tells
    first = cf.load_hdf5(web.file, "x", batch_size=8)
    assert_same(load_all(web.file, "x"), VALUES)
    assert_same(joined(first), VALUES)


@pytest.mark.parametrize("version", ["ETag", "Last-Modified"])
def test_a_download_is_reused_until_the_file_changes(web, cache_dir, version):
    web.tells = ["Content-Length", version]
    assert content(web.file, DOWNLOAD) == (web.folder / "a.h5").read_bytes()
    web.bytes_sent = 0
    assert content(web.file, DOWNLOAD) == (web.folder / "a.h5").read_bytes()
    assert web.bytes_sent <= 1
    for byte in b"12":  # Within one second, which is all that Last-Modified can tell.
        (web.folder / "a.h5").write_bytes(bytes([byte] * 9))
        assert content(web.file, DOWNLOAD) == bytes([byte] * 9)
    assert len(list(cache_dir.glob("downloads-v1/*/[!.]*"))) == 1


def test_ranks_that_start_together_download_once(web):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        copies = list(pool.map(lambda _: found(web.file, DOWNLOAD)[0].identity(), range(4)))
    assert len(set(copies)) == 1
    assert web.bytes_sent < 2 * copies[0].size


def test_a_download_shows_progress(web, capsys, monkeypatch):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    found(web.file, DOWNLOAD)
    assert "Downloading" in capsys.readouterr().err


def test_an_unwritable_cache(web, monkeypatch):
    monkeypatch.setenv("CROSSFEED_CACHE_DIR", str(web.folder / "a.h5" / "below a file"))
    with pytest.warns(cf.DataWarning, match="so reading by range"):
        assert_same(load_all(web.file, "x", remote=DOWNLOAD), VALUES)
    web.ranges = False
    with pytest.raises(cf.DataError, match=r"must be downloaded.*CROSSFEED_CACHE_DIR"):
        found(web.file)


@pytest.mark.one_backend
@pytest.mark.parametrize("fault", [503, 429, "hang up", "cut"])
@pytest.mark.parametrize("way", ["ranges", "download", "no ranges"])
def test_passing_faults_are_retried(web, monkeypatch, way, fault):
    """Each request for some bytes fails the first two times."""
    monkeypatch.setattr(downloads, "_PIECE_BYTES", 3000)
    web.ranges, asked = way != "no ranges", []

    def twice(request):
        asked.append((request.command, request.headers["Range"]))
        return fault if asked.count(asked[-1]) <= 2 else None

    web.fault = twice
    remote = cf.Remote(download=way == "download")
    assert content(web.file, remote) == (web.folder / "a.h5").read_bytes()


def test_a_lasting_fault_is_named_and_never_skipped(web):
    dataset = cf.load_hdf5(web.file, "x", batch_size=8, skip_damaged="samples")
    web.fault, web.requests = lambda request: 503, []
    with pytest.raises(cf.DataError, match=r"a\.h5' failed 4 times.*answered 503"):
        batches(dataset)
    assert len(web.requests) <= 12
    with pytest.raises(cf.DataError, match="failed 4 times"):
        cf.load_hdf5(web.file, "x", skip_damaged="files")


def test_a_server_that_is_down_or_silent(monkeypatch):
    monkeypatch.setattr("crossfeed.loaders.files.web._SILENCE_SECONDS", 0.02)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/a.h5"
        with pytest.raises(cf.DataError, match=r"failed 4 times.*onnect"):
            found(url)
        silent.listen(64)
        with pytest.raises(cf.DataError, match=r"failed 4 times.*Timeout"):
            found(url)


@pytest.mark.parametrize("change", ["edited", "shorter", "removed"])
def test_a_file_that_changes(web, change):
    dataset = cf.load_hdf5(web.file, "x", batch_size=8)
    values = -VALUES[:, : 500 if change == "edited" else 5]
    write_h5(web.folder / "a.h5", {"x": values})
    if change == "removed":
        (web.folder / "a.h5").unlink()
    with pytest.raises(cf.DataError, match=r"a\.h5' has changed since"):
        batches(dataset)
    if change != "removed":
        assert_same(load_all(web.file, "x"), values)


def test_a_file_that_changes_during_its_download(web, monkeypatch, cache_dir):
    monkeypatch.setattr(downloads, "_PIECE_BYTES", 1000)

    def change(request):
        if request.headers.get("Range", "").startswith("bytes=4000-"):
            with (web.folder / "a.h5").open("r+b") as file:
                file.write(b"other")

    web.fault = change
    with pytest.raises(cf.DataError, match="changed during its download"):
        found(web.file, DOWNLOAD)
    assert [path.name for path in cache_dir.glob("downloads-v1/*/*")] == [".copy.lock"]


def test_a_server_that_stops_honouring_ranges(web):
    (file,) = found(web.file)
    web.ranges = False
    with pytest.raises(cf.DataError, match=r"stopped honouring range.*download=True"):
        file.read_bytes(10, 10)


@pytest.mark.one_backend
def test_folders_and_globs(web):
    for name in ("d/b10.h5", "d/b2.H5", "d/e/é c.h5", "d/._b2.h5", "d/.git/f.h5", "d/g.txt"):
        write_h5(web.folder / name, {"x": [1]})

    def names(path):
        return [file.name.removeprefix(f"{web.url}/d/") for file in found(web.url + path)]

    assert names("/d") == names("/d/") == ["b2.H5", "b10.h5", "e/%C3%A9%20c.h5"]
    assert names("/d/*.h5") == ["b10.h5"]
    assert names("/*/e/é *") == names("/d/**/*c.h5") == names("/d/e*") == ["e/%C3%A9%20c.h5"]
    assert content(f"{web.url}/d/e/é c.h5") == content(f"{web.url}/d/e/")
    for status, path in itertools.product((404, 503), ("/d/", "/d/**/*.h5")):
        web.fault = lambda request, status=status: status if "/e/" in request.path else None
        with pytest.raises((FileNotFoundError, cf.DataError)):
            names(path)


def test_missing_refused_and_mistaken_addresses(web):
    for path in ("/b.h5", "/none/", "/b*.h5"):
        with pytest.raises(FileNotFoundError, match="does not exist"):
            found(web.url + path)
    (web.folder / "login").write_text("<!DOCTYPE html><p>Sign in")
    with pytest.raises(cf.DataError, match="not an HDF5 file: it is a web page"):
        cf.load_hdf5(f"{web.url}/login", "x")
    web.fault = lambda request: None if request.headers["Authorization"] == "Bearer 1" else 401
    with pytest.raises(PermissionError, match="storage_options"):
        found(web.file)
    assert content(web.file, cf.Remote(storage_options={"headers": {"Authorization": "Bearer 1"}}))


@pytest.mark.parametrize("fault", [403, 404, 500, "cut"])
def test_secrets_reach_the_server_but_no_message_or_cache(web, cache_dir, fault):
    secret = "open%2Fsesame"
    url = f"{web.file}?signature={secret}".replace("//", f"//me:{secret}@")
    dataset = cf.load_hdf5(url, "x")
    assert {path for _, path, _ in web.requests} == {f"/a.h5?signature={secret}"}
    web.fault = lambda request: fault
    with pytest.raises(cf.DataError) as caught:
        batches(dataset)
    assert "sesame" not in "".join(traceback.format_exception(caught.value))
    assert b"sesame" not in b"".join(path.read_bytes() for path in cache_dir.iterdir())


@pytest.mark.one_backend
def test_values_in_other_files_are_refused(web):
    with h5py.File(web.folder / "b.h5", "w") as file:
        file["x"] = -VALUES
        file["link"] = h5py.ExternalLink("a.h5", "x")
        file["soft"] = h5py.SoftLink("/link")
        layout = h5py.VirtualLayout(VALUES.shape, "f4")
        layout[:] = h5py.VirtualSource("a.h5", "x", VALUES.shape)
        file.create_virtual_dataset("virtual", layout)
    for key, remote in itertools.product(("link", "soft", "virtual"), (None, DOWNLOAD)):
        with pytest.raises(cf.DataError, match=r"(followed from a URL|another file)"):
            cf.load_hdf5(f"{web.url}/b.h5", key, remote=remote)


def test_no_collection_can_start_while_h5py_waits_for_the_network(web):
    """One that freed an h5py object in the network's thread would wait for h5py's lock forever."""
    write_h5(web.folder / "a.h5", {"x": counting(8, 50000, dtype="i4")}, scaleoffset=0)
    collecting = set()

    def note(request):
        if request.headers["Range"] not in (None, "bytes=1-1"):
            collecting.add(gc.isenabled())

    web.fault = note
    load_all(web.file, "x")
    assert collecting == {False}
    assert gc.isenabled()


def test_a_file_url_is_a_local_path(tmp_path):
    path = write_h5(tmp_path / "a b.h5", {"x": VALUES})
    assert found(path.as_uri())[0].local_path == found(f"file://{path}")[0].local_path == str(path)
