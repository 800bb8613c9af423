"""s3://, gs:// and hf://, through their real clients."""

import contextlib
import logging
import uuid

import numpy as np
import pytest

import crossfeed as cf
from crossfeed.loaders.files.finding.find import find_files
from crossfeed.loaders.files.local import OpenFiles
from tests.loaders.files.servers import CloudStorage, Hub, serving
from tests.support import assert_same, batches, counting, joined, load_all, needs, write_h5

VALUES = counting(8, 5000)
NAMES = ["d/a2.h5", "d/a10.H5", "d/e [1]/é.h5", "d/._a2.h5", "d/.git/b.h5", "d/c.txt", "d2/a.h5"]


class Store:
    """`upload` copies a file of `folder` to a store that does not serve the folder itself."""

    def __init__(self, url, folder, options, upload=lambda name: None, server=None):
        self.url, self.folder, self.options, self.server = url, folder, options, server
        self._upload = upload

    def put(self, name, values, **options):
        write_h5(self.folder / name, {"x": values}, **options)
        self._upload(name)

    def remote(self, download=False):
        return cf.Remote(download=download, storage_options=self.options)

    def names(self, path):
        files = find_files(f"{self.url}/{path}", [".h5"], OpenFiles(), self.remote())
        return [file.name.split(self.url.rpartition("/")[2] + "/", 1)[1] for file in files]


@contextlib.contextmanager
def s3(folder):
    import botocore.session
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        endpoint, bucket = f"http://127.0.0.1:{server.get_host_and_port()[1]}", uuid.uuid4().hex
        client = botocore.session.get_session().create_client(
            "s3",
            "us-east-1",
            endpoint_url=endpoint,
            aws_access_key_id="a",
            aws_secret_access_key="b",
        )
        client.create_bucket(Bucket=bucket)
        yield Store(
            f"s3://{bucket}",
            folder,
            {"endpoint_url": endpoint, "key": "a", "secret": "b"},
            lambda name: client.put_object(
                Bucket=bucket, Key=name, Body=(folder / name).read_bytes()
            ),
        )
    finally:
        server.stop()


@contextlib.contextmanager
def gs(folder):
    with serving(CloudStorage, folder) as server:
        options = {"endpoint_url": server.url, "token": "anon", "project": "none"}
        yield Store("gs://data", folder, options, server=server)


@contextlib.contextmanager
def hf(folder):
    with serving(Hub, folder) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_ENDPOINT", server.url)
        yield Store(
            "hf://org/repo", folder, {"endpoint": server.url, "token": False}, server=server
        )


S3 = pytest.param(s3, marks=[needs("s3fs"), needs("moto")])
GS = pytest.param(gs, marks=needs("gcsfs"))
HF = pytest.param(hf, marks=needs("huggingface_hub"))


def on(*stores):
    return pytest.mark.parametrize("store", stores, indirect=True)


@pytest.fixture
def store(request, tmp_path):
    with request.param(tmp_path / "store") as store:
        yield store


@pytest.mark.one_backend
@on(S3, GS, HF)
def test_files_folders_and_globs(store):
    for name in NAMES:
        store.put(name, [1])
    assert store.names("d") == store.names("d/") == NAMES[:3]
    assert (
        store.names("d/e [1]") == store.names("d/e [1]/é.h5") == store.names("d/e*") == NAMES[2:3]
    )
    assert store.names("**/*.h5") == [NAMES[6], NAMES[0], NAMES[2]]
    assert store.names("d/c.txt") == ["d/c.txt"]
    for missing in ("none", "d/a", "d/z*.h5"):
        with pytest.raises(FileNotFoundError, match="does not exist"):
            store.names(missing)
    store.put("d/z.h5", [1])
    assert "d/z.h5" in store.names("d")


@on(S3, GS, HF)
def test_samples_by_range_and_by_download(store):
    store.put("d/1.h5", VALUES[:5])
    store.put("d/2.h5", VALUES[5:], chunks=(2, 5000), compression="gzip")
    for download in (False, True):
        found = load_all(f"{store.url}/d", "x", shuffle=True, remote=store.remote(download))
        assert_same(found[np.argsort(found[:, 0])], VALUES)


@on(S3, GS)
def test_an_object_that_is_overwritten(store):
    store.put("a.h5", VALUES)
    dataset = cf.load_hdf5(f"{store.url}/a.h5", "x", remote=store.remote())
    cf.load_hdf5(f"{store.url}/a.h5", "x", remote=store.remote(download=True))
    store.put("a.h5", -VALUES)
    with pytest.raises(cf.DataError, match=r"a\.h5' has changed since"):
        batches(dataset)
    for download in (False, True):
        assert_same(load_all(f"{store.url}/a.h5", "x", remote=store.remote(download)), -VALUES)


@pytest.mark.one_backend
@on(S3)
def test_missing_credentials_are_named(store):
    store.options = {"endpoint_url": store.options["endpoint_url"]}
    with pytest.raises(PermissionError, match=r"locate credentials.*anonymous"):
        store.names("a.h5")


@on(HF)
def test_a_loader_stays_with_its_commit_and_fetches_only_samples(store):
    store.put("a.h5", VALUES)
    dataset = cf.load_hdf5(store.url, "x", batch_size=2, remote=store.remote())
    store.put("a.h5", -VALUES)
    store.server.requests, store.server.bytes_sent = [], 0
    assert_same(joined(dataset), VALUES)
    assert store.server.bytes_sent == VALUES.nbytes
    (path,) = {path for _, path, _ in store.server.requests}
    commit = path.split("/")[-2]
    assert_same(load_all("hf://datasets/org/repo/a.h5", "x", remote=store.remote()), -VALUES)
    assert_same(load_all(f"hf://org/repo@{commit}/a.h5", "x", remote=store.remote()), VALUES)
    for url in ("hf://org/other/a.h5", "hf://org/repo@v9/a.h5"):
        with pytest.raises(FileNotFoundError, match="does not exist, or is private"):
            cf.load_hdf5(url, "x", remote=store.remote())
