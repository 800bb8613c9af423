import os
import socket

import pytest

from crossfeed.loaders.files import base


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(base, "RETRY_PAUSES_SECONDS", (0, 0, 0))


@pytest.fixture(autouse=True)
def offline_clients(monkeypatch, tmp_path):
    """No client sees the user's settings or credentials, and none so much as tries another host."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "HF_", "GOOGLE_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    settings = {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "HF_HOME": str(tmp_path / "hub"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_XET": "1",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # It uses gRPC, which Python cannot watch.
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    hosts, look_up = set(), socket.getaddrinfo

    def recording(host, *arguments, **options):
        hosts.add(host)
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", recording)
    yield
    assert hosts <= {"127.0.0.1"}  # Retries would hide the error that a look-up raises in tests.
