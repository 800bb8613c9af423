"""Two real ranks of torch DDP, accelerate, Lightning and `jax.distributed`, on loopback."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest

from tests.support import ROOT, needs, write_h5


def two_ranks(engine, folder):
    write_h5(folder / "n.h5", {"n": np.arange(17, dtype="float32")})
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = {
        **{name: value for name, value in os.environ.items() if "proxy" not in name.lower()},
        "KERAS_BACKEND": "jax" if engine == "jax" else "torch",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "XLA_FLAGS": "--xla_force_host_platform_device_count=2",
    }
    logs = [folder / f"{rank}.log" for rank in range(2)]
    ranks = []
    try:
        for rank, log in enumerate(logs):
            program = (
                "tests.adapters.integrations.rank_programs",
                engine,
                str(rank),
                str(port),
                folder,
            )
            with log.open("w") as errors:
                options = {"stdout": subprocess.PIPE, "stderr": errors, "env": environment}
                ranks.append(
                    subprocess.Popen([sys.executable, "-m", *program], cwd=ROOT, **options)
                )
        printed = [rank.communicate(timeout=200)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0], [log.read_text()[-2000:] for log in logs]
    return [json.loads(text.splitlines()[-1]) for text in printed]


@needs("torch")
def test_torch_ddp_on_gloo(tmp_path):
    first, second = two_ranks("torch", tmp_path)
    assert first["weight"] == second["weight"]
    for one, other in zip(first["epochs"], second["epochs"], strict=True):
        assert len(one) == len(other) == 8
        assert len({*one, *other}) == 16
    assert set(second["epochs"][0]) != set(second["epochs"][1])
    assert first["totals"] == second["totals"] == [17, sum(range(17))]


@needs("accelerate")
@needs("lightning")
def test_accelerate_and_lightning_on_gloo(tmp_path):
    first, second = two_ranks("trainers", tmp_path)
    for seen in (first, second):
        assert "before the distributed engine started" in seen["too early"]
        assert "the same seed" in seen["unseeded"]
        assert seen["lightning resumed"] == seen["lightning"][3:]
    for name in ("dispatches True", "dispatches False"):
        assert len(np.unique([first[name]["unbroken"][:4], second[name]["unbroken"][:4]])) == 16
        for seen in (first[name], second[name]):
            assert seen["resumed"] == seen["unbroken"][1:]
            assert "reads one shard already" in seen["twice"]
    shards = np.reshape([first["lightning"], second["lightning"]], (2, 3, 8))
    assert [len(np.unique(shards[:, epoch])) for epoch in range(3)] == [16] * 3
    assert len({frozenset(shard) for shard in shards[1]}) == 3


@needs("jax")
@pytest.mark.one_backend("jax")  # The ranks set their own backend.
def test_jax_distributed(tmp_path):
    first, second = two_ranks("jax", tmp_path)
    assert first["global"] == second["global"]
    assert first["global"] == [
        first["local"][i : i + 4] + second["local"][i : i + 4] for i in (0, 4)
    ]
    assert len({*first["local"], *second["local"]}) == 16
    for seen in (first, second):
        assert seen["totals"] == [17, sum(range(17))]
        assert seen["keras False"] == [2, pytest.approx(7.5)]
        assert seen["keras True"] == [1, pytest.approx(7.5)]
        assert "would shard it again" in seen["twice"]
        assert "a seed" in seen["unseeded"]
