"""Run a measurement in a process of its own, and print results as Markdown."""

import importlib
import json
import os
import platform
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).resolve().parent.parent
CPUS = len(os.sched_getaffinity(0))
_RESULT = "RESULT "
_OFFLINE = {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "disabled", "TF_CPP_MIN_LOG_LEVEL": "3"}


def data_folder(name: str) -> Path:
    """Where a benchmark keeps the files that it generates, between runs."""
    base = os.environ.get("CROSSFEED_BENCH_DIR") or Path(tempfile.gettempdir(), "crossfeed-bench")
    folder = Path(base, name)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def compiled(name: str, *options: str) -> str:
    """Builds a C file of the benchmarks, and returns the path of the shared library."""
    library, source = data_folder("tools") / f"{name}.so", Path(__file__).with_name(name)
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library, *options], check=True)
    return str(library)


def hold_the_gil(milliseconds: float) -> None:
    """Runs pure Python for this much CPU time."""
    end = time.thread_time() + milliseconds / 1000
    while time.thread_time() < end:
        for _ in range(1000):
            pass


class Process:
    """A Python process that runs functions of the benchmarks. Both ways travel as JSON."""

    def __init__(self, env: Mapping[str, str] | None = None, python: str = sys.executable) -> None:
        cache = {"CROSSFEED_CACHE_DIR": str(data_folder("cache"))}
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._child = subprocess.Popen(
            [python, "-c", "from benchmarks.harness import serve; serve()"],
            cwd=ROOT,
            env={**os.environ, **_OFFLINE, **cache, **(env or {})},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )
        self.pid = self._child.pid

    def call(self, module: str, function: str, *arguments: Any) -> Any:
        """`benchmarks.<module>.<function>(*arguments)`."""
        print(json.dumps([module, function, arguments]), file=self._child.stdin, flush=True)
        for line in self._child.stdout or ():
            if line.startswith(_RESULT):
                return json.loads(line.removeprefix(_RESULT))
        self._log.seek(0)
        raise RuntimeError(f"{module}.{function}{arguments} failed:\n{self._log.read()[-3000:]}")

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *exception: object) -> None:
        self._child.communicate()
        self._log.close()


def serve() -> None:
    for line in sys.stdin:
        module, function, arguments = json.loads(line)
        result = getattr(importlib.import_module(f"benchmarks.{module}"), function)(*arguments)
        print(f"\n{_RESULT}{json.dumps(result)}", flush=True)


def isolated(
    module: str, function: str, *arguments: Any, env: Mapping[str, str] | None = None
) -> Any:
    """One call in a process of its own."""
    with Process(env) as process:
        return process.call(module, function, *arguments)


class PeakMemory:
    """The peak growth of this process and its children, in MB, over a `with` block.

    It sums proportional set sizes, so pages that forked workers share count once. Sampling takes
    CPU time: do not time the same block.
    """

    megabytes = 0.0
    at_start = 0.0

    def __enter__(self) -> "PeakMemory":
        self.at_start = self._now()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch)
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._done.set()
        self._thread.join()

    def _watch(self) -> None:
        finished = False
        while not finished:
            finished = self._done.wait(0.05)
            self.megabytes = max(self.megabytes, self._now() - self.at_start)

    @staticmethod
    def _now() -> float:
        total = 0
        for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
            try:
                total += process.memory_full_info().pss
            except psutil.Error:
                continue
        return total / 1e6


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join("| " + " | ".join(map(str, line)) + " |\n" for line in lines)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(table(header, rows), flush=True)


def machine(*packages: str) -> str:
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in packages)
    return f"{CPUS} CPUs, {platform.machine()}, Python {platform.python_version()}, {versions}"


def print_machine(*packages: str) -> None:
    print(machine(*packages), end="\n\n", file=sys.stderr)
