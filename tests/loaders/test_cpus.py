import os

import pytest

from crossfeed.loaders.cpus import usable_cpus

V1 = {"cpu/job/cpu.cfs_period_us": "100", "cpu/job/cpu.cfs_quota_us": "300"}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        (None, {}, 64),
        ("0::/", {"cpu.max": "max 100"}, 64),
        ("0::/", {"cpu.max": "250 100"}, 3),
        ("0::/", {"cpu.max": "9900 100"}, 64),
        ("0::/seen/from/the/host", {"cpu.max": "400 100"}, 4),
        ("0::/job/step", {"job/cpu.max": "800 100", "job/step/cpu.max": "max 100"}, 8),
        ("0::/job/step", {"job/cpu.max": "800 100", "job/step/cpu.max": "50 100"}, 1),
        ("0::/job", {"other/cpu.max": "100 100"}, 64),
        ("5:memory:/a\n3:cpu,cpuacct:/job", V1, 3),
        ("3:cpu,cpuacct:/job", {**V1, "cpu/job/cpu.cfs_quota_us": "-1"}, 64),
    ],
)
def test_the_tightest_of_affinity_and_quotas(tmp_path, monkeypatch, membership, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    for name, text in {**files, **({"self": membership} if membership else {})}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cpus(tmp_path, tmp_path / "self") == expected
