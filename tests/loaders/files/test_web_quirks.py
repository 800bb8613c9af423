"""Sound files behind proxies, redirects, rate limits and servers that do only part of HTTP."""

import base64
import itertools
import time
import traceback

import numpy as np
import pytest

import crossfeed as cf
from crossfeed.loaders.files import downloads
from crossfeed.loaders.files.finding.find import find_files
from crossfeed.loaders.files.local import OpenFiles
from tests.loaders.files.servers import CloudStorage, Proxy, Web, serving
from tests.support import assert_same, counting, needs, write_h5

pytestmark = [needs("aiohttp"), pytest.mark.one_backend]

VALUES = counting(8, 500)
either_way = pytest.mark.parametrize("download", [False, True])


@pytest.fixture
def web(tmp_path):
    with serving(Web, tmp_path / "site") as server:
        write_h5(server.folder / "a.h5", {"x": VALUES})
        server.file = f"{server.url}/a.h5"
        yield server


@pytest.fixture
def proxy(tmp_path, monkeypatch):
    with serving(Proxy, tmp_path / "proxy") as server:
        monkeypatch.setenv("http_proxy", server.url)
        yield server


@pytest.fixture
def pauses(monkeypatch):
    """The pauses that were asked for. None is made."""
    asked = []
    monkeypatch.setattr(time, "sleep", lambda seconds: seconds and asked.append(seconds))
    return asked


def values(url, download=False, **options):
    source = cf.open_hdf5(url, "x", remote=cf.Remote(download=download, storage_options=options))
    return source.read(range(len(source)))


@either_way
@pytest.mark.parametrize("scheme", ["http://", ""])
def test_every_request_goes_through_the_proxy(web, proxy, monkeypatch, download, scheme):
    monkeypatch.setenv("http_proxy", proxy.url.replace("http://", scheme))
    assert_same(values(f"{web.url}/", download), VALUES)
    assert {headers["Via"] for _, _, headers in web.requests} == {"proxy"}


@needs("gcsfs")
def test_cloud_storage_goes_through_the_proxy(web, proxy):
    with serving(CloudStorage, web.folder) as store:
        options = {"endpoint_url": store.url, "token": "anon", "project": "none"}
        assert_same(values("gs://data/a.h5", **options), VALUES)
    assert {headers["Via"] for _, _, headers in store.requests} == {"proxy"}


def test_the_proxy_can_be_passed_by(web, proxy, monkeypatch):
    assert_same(values(web.file, client_kwargs={"trust_env": False}), VALUES)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert_same(values(web.file), VALUES)
    assert not proxy.requests


def test_a_proxy_that_wants_a_password(web, proxy, monkeypatch):
    right = f"Basic {base64.b64encode(b'me:sesame').decode()}"
    proxy.fault = lambda request: None if request.headers["Proxy-Authorization"] == right else 407
    monkeypatch.setenv("http_proxy", proxy.url.replace("//", "//me:sesame@"))
    assert_same(values(web.file), VALUES)
    monkeypatch.setenv("http_proxy", proxy.url.replace("//", "//you:sesame@"))
    with pytest.raises(PermissionError, match="The proxy refused") as caught:
        values(web.file)
    assert "sesame" not in "".join(traceback.format_exception(caught.value))


def test_a_netrc_file_does_not_replace_a_token(web, proxy, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login me password sesame")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    assert_same(values(web.file, headers={"Authorization": "Bearer 1"}), VALUES)
    assert {headers["Authorization"] for _, _, headers in web.requests} == {"Bearer 1"}


@either_way
@pytest.mark.parametrize(
    ("location", "arrives"),
    [
        ("/%61.h5?key=a%2Fb%3a%7E&name=x%20y+z", "/%61.h5?key=a%2Fb%3a%7E&name=x%20y+z"),
        ("/a.h5?key=a%2Fb&name=x y\xc3\xa9", "/a.h5?key=a%2Fb&name=x%20y%C3%A9"),
    ],
)
def test_a_redirect_keeps_its_signature(web, download, location, arrives):
    def signed(request):
        if request.path == "/latest.h5":
            return 302, {"Location": web.url + location}
        return None if request.path == arrives else 403

    web.fault = signed
    assert_same(values(f"{web.url}/latest.h5", download), VALUES)


@pytest.mark.parametrize("status", [403, 429, 503])
@pytest.mark.parametrize("way", ["ranges", "download", "no ranges"])
def test_each_pause_that_is_asked_for_is_made(web, pauses, way, status):
    web.ranges, refused = way != "no ranges", []

    def once_each(request):
        if (asked := (request.command, request.headers["Range"])) in refused:
            return None
        refused.append(asked)
        return status, {"Retry-After": "7"}

    web.fault = once_each
    remote = cf.Remote(download=way == "download")
    (file,) = find_files(web.file, [".h5"], OpenFiles(), remote)
    assert file.read_bytes(3, 9) == (web.folder / "a.h5").read_bytes()[3:12]
    assert pauses == [7] * len(refused)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Sun, 09 Sep 2001 01:46:49 GMT", [9]),
        ("Sun Sep  9 01:46:49 2001", [9]),
        ("Sun, 09 Sep 2001 01:46:00 GMT", []),
        *((text, []) for text in ("soon", "-1", "nan", "inf", "")),
    ],
)
def test_a_pause_until_a_date_goes_by_the_clock_of_the_server(
    web, pauses, monkeypatch, tmp_path, text, expected
):
    monkeypatch.setattr(Web, "date_time_string", lambda *_: "Sun, 09 Sep 2001 01:46:40 GMT")
    web.fault = lambda request: (429, {"Retry-After": text}) if len(web.requests) == 1 else None
    assert_same(values(web.file), VALUES)
    web.requests.clear()
    downloads.download(web.file, tmp_path / "copy", 10**6)
    assert pauses == expected * 2


def test_a_long_pause_is_reported_and_not_made(web, pauses):
    web.fault = lambda request: (503, {"Retry-After": "3600"})
    with pytest.raises(cf.DataError, match=r"a\.h5' is busy.*3600 s"):
        values(web.file)
    assert (pauses, len(web.requests)) == ([], 1)


def test_a_batch_gets_through_a_rate_limit_bit_by_bit(web, pauses):
    (file,) = find_files(web.file, [".h5"], OpenFiles())
    counts = [itertools.count() for _ in range(20)]
    web.fault = lambda _: (429, {"Retry-After": "1"}) if next(counts[len(pauses)]) >= 2 else None
    ranges = [(offset, memoryview(bytearray(1))) for offset in range(16)]
    file.read_ranges(ranges)
    assert b"".join(view for _, view in ranges) == (web.folder / "a.h5").read_bytes()[:16]
    assert pauses == [1] * 7


@pytest.mark.parametrize("status", [401, 403])
@pytest.mark.parametrize("refused", ["all", "all but data"])
def test_access_that_ends_is_not_called_a_change(web, status, refused):
    cf.write_tfrecord(web.folder / "a.tfrecord", [{"x": 1}])
    sources = cf.open_hdf5(web.file, "x"), cf.open_tfrecord(f"{web.url}/a.tfrecord")
    web.fault = lambda request: (
        status if refused == "all" or request.headers["Range"] in (None, "bytes=0-0") else None
    )
    for source in sources:
        with pytest.raises(cf.DataError, match=r"^Access to .* was refused.*expired"):
            source.read([0])


@pytest.mark.parametrize("ranges", [False, True])
def test_access_that_ends_during_a_download(web, ranges):
    web.ranges = ranges
    values(web.file, download=True)
    count = len(web.requests)
    for allowed in range(1, count):
        write_h5(web.folder / "a.h5", {"x": VALUES + allowed})
        web.requests.clear()
        web.fault = lambda request, allowed=allowed: 403 if len(web.requests) > allowed else None
        with pytest.raises(cf.DataError, match=r"^Access to .* was refused"):
            values(web.file, download=True)


@pytest.mark.parametrize("refusal", [403, 404, 405, 501, "hang up"])
def test_a_refused_head_costs_one_byte(web, refusal):
    web.fault = lambda request: refusal if request.command == "HEAD" else None
    source = cf.open_hdf5(web.file, "x")
    assert all(headers["Range"] for method, _, headers in web.requests if method == "GET")
    web.bytes_sent, web.requests = 0, []
    assert_same(source[3], VALUES[3])
    assert (web.bytes_sent, len(web.requests)) == (VALUES[3].nbytes + 1, 2)
    write_h5(web.folder / "a.h5", {"x": -VALUES})
    with pytest.raises(cf.DataError, match="has changed since"):
        source[3]


@pytest.mark.parametrize("ranges", [False, True])
@pytest.mark.parametrize("content", [b"", b"1", b"123"])
def test_tiny_files_without_head(web, ranges, content):
    (web.folder / "b.h5").write_bytes(content)
    web.ranges, web.fault = ranges, lambda request: 405 if request.command == "HEAD" else None
    (file,) = find_files(f"{web.url}/b.h5", [".h5"], OpenFiles())
    assert file.read_bytes(0, file.identity().size) == content


@either_way
@pytest.mark.parametrize("whole", ["/a.h5", "/b.h5"])
def test_only_some_files_are_served_by_range(web, cache_dir, download, whole):
    write_h5(web.folder / "b.h5", {"x": -VALUES})
    web.fault = lambda request: "whole" if request.path == whole else None
    assert_same(values(f"{web.url}/", download), np.concatenate([VALUES, -VALUES]))
    assert len(list(cache_dir.glob("downloads-v1/*/[!.]*"))) == 1 + download


def test_a_later_record_file_without_a_suffix_or_ranges(web):
    for number in range(2):
        cf.write_tfrecord(web.folder / "a.tfrecord", [{"x": number}])
        (web.folder / "d").mkdir(exist_ok=True)
        (web.folder / "a.tfrecord").rename(web.folder / f"d/part-{number}")
    web.fault = lambda request: "whole" if request.path == "/d/part-1" else None
    assert cf.open_tfrecord(f"{web.url}/d/").read([0, 1])["x"].ravel().tolist() == [0, 1]


def test_a_download_outlasts_the_end_of_ranges(web, monkeypatch):
    monkeypatch.setattr(downloads, "_PIECE_BYTES", 1000)
    web.fault = lambda request: "whole" if request.headers["Range"] == "bytes=9000-9999" else None
    assert_same(values(web.file, download=True), VALUES)
