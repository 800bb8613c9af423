"""The presets that come as archives, served from loopback."""

import dataclasses
import http.server
import io
import shutil
import tarfile
import threading
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_allclose

import crossfeed as cf
from crossfeed.loaders.files import base
from crossfeed.loaders.images import archives, presets
from tests.loaders.images.common import write_folder
from tests.loaders.images.test_folders import tiny_imagenet
from tests.support import run_python

pytestmark = pytest.mark.one_backend


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            served.requests += 1
            path = tmp_path / self.path.lstrip("/")
            if not path.exists():
                self.send_error(404)
                return
            self.send_response(200)
            self.send_header("Content-Length", str(path.stat().st_size))
            self.end_headers()
            self.wfile.write(path.read_bytes()[: 50 if served.requests <= served.cuts else None])

        def log_message(self, *arguments):
            pass

    served = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    served.requests = served.cuts = 0
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(base, "RETRY_PAUSES_SECONDS", (0, 0))
    for name, archive in presets.ARCHIVES.items():
        url = f"http://127.0.0.1:{served.server_port}/{archive.url.rpartition('/')[2]}"
        monkeypatch.setitem(presets.ARCHIVES, name, dataclasses.replace(archive, url=url))
    threading.Thread(target=served.serve_forever, args=(0.01,)).start()
    yield served
    served.shutdown()
    served.server_close()


def test_tiny_imagenet(tmp_path, server):
    images, _ = tiny_imagenet(tmp_path / "source/tiny-imagenet-200", side=64)
    shutil.make_archive(tmp_path / "tiny-imagenet-200", "zip", tmp_path / "source")
    server.cuts = 1
    data = cf.load_images("tiny_imagenet")
    assert data.info == cf.ImageInfo("tiny_imagenet", (64, 64, 3), ("n01", "n02"), 4, 2, "zca")
    assert data.preprocessing.mean == (0.4759, 0.4481, 0.3926)
    assert_allclose(data.preprocessing.inverse(data.arrays("test")[0]), images[4:], atol=1e-4)
    assert_allclose(cf.load_images("tiny_imagenet", preprocess=None).arrays()[0], images[:4])
    assert server.requests == 2


def imagewoof(tmp_path, *extra):
    write_folder(tmp_path / "source", 4, 2, (20, 16, 3))
    with tarfile.open(tmp_path / "imagewoof2-160.tgz", "w:gz") as tar:
        tar.add(tmp_path / "source", "imagewoof2-160")
        for member in extra:
            tar.addfile(member, io.BytesIO())
    return tmp_path / "imagewoof2-160.tgz"


def test_imagewoof(tmp_path, server):
    archive = imagewoof(tmp_path)
    with pytest.raises(FileNotFoundError, match="download=True"):
        cf.load_images("imagewoof", download=False)
    data = cf.load_images("imagewoof")
    zca = data.preprocessing.zca
    assert zca.image_shape == (128, 128, 3)
    assert (zca.block_size, zca.checkerboard, zca.shared_block) == (64, True, True)
    assert data.info.prototype_scale == pytest.approx(np.sqrt(3) * 128)
    small = cf.load_images("imagewoof", data_dir=archive.parent, resolution=8, download=False)
    assert small.preprocessing.zca.block_size is None
    assert server.requests == 1


@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [
        ("../../../escaped", tarfile.REGTYPE, "outside"),
        ("{}/escaped", tarfile.REGTYPE, "outside"),
        ("imagewoof2-160/escaped", tarfile.SYMTYPE, "a link"),
        ("imagewoof2-160/escaped", tarfile.LNKTYPE, "a link"),
    ],
)
def test_members_stay_in_the_folder(tmp_path, name, kind, message):
    member = tarfile.TarInfo(name.format(tmp_path))
    member.type, member.linkname = kind, str(tmp_path)
    imagewoof(tmp_path, member)
    with pytest.raises(cf.DataError, match=f"escaped.*{message}"):
        cf.load_images("imagewoof", data_dir=tmp_path / "data")
    assert not list(tmp_path.rglob("escaped"))
    assert [path.name for path in (tmp_path / "data").iterdir()] == [".imagewoof2-160.lock"]


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [("../escaped", 1, "outside"), ("a", 10**5, "over 10000 bytes"), ("a", 1, "no folder")],
)
def test_unfit_zips(tmp_path, monkeypatch, name, size, message):
    monkeypatch.setattr(archives, "MAX_BYTES", 10_000)
    with zipfile.ZipFile(tmp_path / "tiny-imagenet-200.zip", "w", zipfile.ZIP_DEFLATED) as zipped:
        zipped.writestr(name, bytes(size))
    with pytest.raises(cf.DataError, match=message):
        cf.load_images("tiny_imagenet")


def test_failed_downloads(tmp_path, server):
    with pytest.raises(cf.DataError, match=r"404.*Put a sound copy at"):
        cf.load_images("imagewoof")
    archive = imagewoof(tmp_path)
    whole = archive.read_bytes()
    for content in (b"<html>Sign in</html>", whole[:-300], whole[:-8] + bytes(8)):
        archive.write_bytes(content)
        with pytest.raises(cf.DataError, match="Cannot unpack"):
            cf.load_images("imagewoof")
    server.cuts = 99
    with pytest.raises(cf.DataError, match="cut short"):
        cf.load_images("imagewoof")


def test_a_download_past_the_limit_is_not_tried_again(tmp_path, server, monkeypatch):
    imagewoof(tmp_path)
    monkeypatch.setattr(archives, "MAX_BYTES", 100)
    with pytest.raises(cf.DataError, match=r"Cannot download.*larger than 100 bytes"):
        cf.load_images("imagewoof")
    assert server.requests == 1


def test_presets_need_no_remote_extra(tmp_path):
    code = """
        import pathlib, sys
        sys.modules.update(fsspec=None, aiohttp=None)
        from crossfeed.loaders.images import archives, presets
        archive = presets.Archive(sys.argv[1], "imagewoof2-160")
        archives.unpacked(archive, pathlib.Path(sys.argv[2]), download=True)
    """
    imagewoof(tmp_path)
    run_python(code, presets.ARCHIVES["imagewoof"].url, tmp_path / "data")
    assert (tmp_path / "data/imagewoof2-160/train").is_dir()
