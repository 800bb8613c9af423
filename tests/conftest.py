import gc
import ipaddress
import os
import sys

import hypothesis
import pytest

gc.set_threshold(50_000)  # Importing and tracing make many objects, and little garbage.
_paths = os.path.join(os.path.dirname(__file__), "startup"), os.environ.get("PYTHONPATH")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _paths))
os.environ.setdefault("KERAS_BACKEND", "tensorflow")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"
# Cloud clients would otherwise look for credentials at a metadata address.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["NO_GCE_CHECK"] = "true"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = os.environ["HF_DATASETS_OFFLINE"] = "1"
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("CROSSFEED_EXAMPLES", "60")),
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def _loopback_only(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    host = host.decode() if isinstance(host, bytes) else host
    try:
        local = host in (None, "localhost") or ipaddress.ip_address(host).is_loopback
    except ValueError:
        local = False
    if not local:
        raise RuntimeError(f"Tests talk to loopback only, not to {host!r}")


sys.addaudithook(_loopback_only)


def pytest_addoption(parser):
    parser.addoption(
        "--skip-other-backends",
        action="store_true",
        help="leave out the one_backend tests that a run under another KERAS_BACKEND covers",
    )


def pytest_collection_modifyitems(config, items):
    if config.getoption("--skip-other-backends"):
        for item in items:
            marker = item.get_closest_marker("one_backend")
            home = marker.args[0] if marker and marker.args else "tensorflow"
            if marker and home != os.environ["KERAS_BACKEND"]:
                item.add_marker(pytest.mark.skip(f"it builds no loader, so {home} alone runs it"))


def pytest_collection_finish():
    gc.freeze()  # Otherwise every full collection would walk the frameworks' modules again.


@pytest.fixture(autouse=True)
def loaders_are_tested_under_every_backend(request, monkeypatch):
    if request.node.get_closest_marker("one_backend"):
        from crossfeed.adapters.iteration.loader_base import LoaderBase

        reason = "A test that builds a Loader or Batches must not be marked one_backend."
        monkeypatch.setattr(LoaderBase, "_attach", lambda *_: pytest.fail(reason))


@pytest.fixture(autouse=True)
def cache_dir(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("CROSSFEED_CACHE_DIR", str(folder))
    return folder


@pytest.fixture
def numpy_path(monkeypatch):
    """Reads arrays as an installation without a compiler does."""
    monkeypatch.setattr("crossfeed.loaders.arrays.compiled.loop.is_on", False)


@pytest.fixture(params=["compiled", "numpy"])
def either_path(request):
    if request.param == "numpy":
        request.getfixturevalue("numpy_path")


@pytest.fixture
def decoded(monkeypatch):
    """Gets an entry for each chunk that is decoded, on either path."""
    from crossfeed.loaders.arrays.compiled.loop import extension
    from crossfeed.loaders.arrays.storage import codecs

    calls, decode, copy = [], codecs.decode, extension.copy

    def counting_copy(*arguments):
        which, chunks = arguments[2], arguments[9]
        if chunks is not None:
            calls.extend(set(zip(which, chunks[:, 0], strict=True)))
        return copy(*arguments)

    monkeypatch.setattr(codecs, "decode", lambda *a: calls.append(decode(*a)))
    monkeypatch.setattr(extension, "copy", counting_copy)
    return calls


@pytest.fixture(autouse=True)
def no_global_seed_is_left_behind():
    """With one, a later test's unseeded tf.data operations would count as seeded."""
    yield
    tf = sys.modules.get("tensorflow")
    if tf and tf.compat.v1.get_seed(None) != (None, None):
        tf.random.set_seed(None)  # This also empties TensorFlow's cache of kernels.
