"""The rate of each loading workload as a multiple of that of an earlier commit, in one run.

docs/performance.md gives the method.
"""

import argparse
import os
import subprocess
import sysconfig
import tempfile
import tomllib
from pathlib import Path

from benchmarks.contestants import BACKENDS
from benchmarks.harness import ROOT, Process, print_machine, print_table
from benchmarks.loading import slow_reads
from benchmarks.turns import Epoch
from benchmarks.workloads import WORKLOADS, warm

RELEASE = "0be1739"
_TURN_SECONDS = 2.0


def ratios(checkout: str, backend: str, workloads: list[str], rounds: int) -> list[float]:
    env = {"KERAS_BACKEND": backend, "LD_PRELOAD": slow_reads()}
    # Without the first of these, the working folder's package would come before the checkout's.
    earlier = {"PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join([checkout, str(ROOT)])}
    found = []
    with Process(env | earlier) as before, Process(env) as now:
        if not before.call("regression", "package_folder").startswith(checkout):
            raise RuntimeError("The earlier commit's package was not the one imported.")
        for name in workloads:
            warm(WORKLOADS[name].files.paths())
            turn = "turns", "take_turn", f"crossfeed-{backend}", name, {}
            rates = [
                [Epoch(*process.call(*turn, seconds)).rate for process in (before, now)]
                for seconds in (0, *[_TURN_SECONDS] * rounds)  # The first only builds the index.
            ]
            old, new = map(max, zip(*rates[1:], strict=True))
            found.append(new / old)
    return found


def package_folder() -> str:
    import crossfeed

    return crossfeed.__path__[0]


def check_out(commit: str, folder: Path) -> None:
    """Unpacks a commit's package without its benchmarks, and compiles its loop if it has one."""
    source = "adapters", "crossfeed", "loaders", "pyproject.toml"
    archive = subprocess.check_output(["git", "archive", commit, *source], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    project = tomllib.loads((folder / "pyproject.toml").read_text())
    for module in project["tool"]["setuptools"].get("ext-modules", ()):
        flags = (
            *module["extra-compile-args"],
            "-shared",
            "-fPIC",
            "-I",
            sysconfig.get_path("include"),
        )
        target = module["name"].replace(".", "/") + ".abi3.so"
        subprocess.run(["cc", *flags, *module["sources"], "-o", target], cwd=folder, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", default=RELEASE)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as checkout:
        check_out(options.commit, Path(checkout))
        columns = [
            ratios(checkout, each, options.workloads, options.rounds) for each in options.backends
        ]
    print_machine("tensorflow", "h5py", "numpy")
    rows = zip(options.workloads, *columns, strict=True)
    header = ["Workload", *(f"× {backend}" for backend in options.backends)]
    print_table(header, ([name, *(f"{ratio:.2f}" for ratio in row)] for name, *row in rows))


if __name__ == "__main__":
    main()
