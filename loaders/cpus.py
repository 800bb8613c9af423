"""Count the CPUs that this process may really use."""

import contextlib
import math
import os
from pathlib import Path

_QUOTA_FILES = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}
"""The quota's files for each controller. Version 2 of cgroups has one hierarchy, with no name."""


def usable_cpus(
    mount: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> int:
    """Returns the fewest CPUs that the affinity mask, this cgroup or one above it allows."""
    affinity = getattr(os, "sched_getaffinity", None)
    cpus = len(affinity(0)) if affinity else os.cpu_count() or 1
    for controller, names in _QUOTA_FILES.items():
        own = _cgroup(membership, controller)
        for group in (own, *own.parents):
            try:
                texts = [(mount / controller / group / name).read_text() for name in names]
                quota, period = map(int, " ".join(texts).split())
            except (OSError, ValueError):  # No such controller, or a quota of "max".
                continue
            if quota > 0:
                cpus = min(cpus, math.ceil(quota / period))
    return cpus


def _cgroup(membership: Path, controller: str) -> Path:
    with contextlib.suppress(OSError, ValueError):
        for line in membership.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                return Path(path.lstrip("/"))
    return Path()
