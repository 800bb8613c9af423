"""Epochs of shuffled float32 batches: crossfeed against its peers and the machine's limit.

docs/performance.md gives the method.
"""

import argparse
import contextlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from benchmarks import bare
from benchmarks.contestants import CONTESTANTS, PEERS, Setting
from benchmarks.harness import CPUS, Process, compiled, print_machine, print_table
from benchmarks.turns import LIMIT, Epoch
from benchmarks.workloads import WORKLOADS, Workload, warm

EVERYONE = [*CONTESTANTS, LIMIT]
_TRIAL_SECONDS, _TURN_SECONDS = 0.7, 2.0
_CACHING_SECONDS = 8.0  # A cache pays off late, so whoever has one gets a whole epoch.
_LATENCY_FACTOR = 2.5  # Workers that wait for storage take long to deliver their first batches.
_ROUNDS = 3
_CONTENDER = 0.5  # A peer below this share of the fastest peer's rate gets one round only.


class Result(NamedTuple):
    rate: float
    first_batch: float
    setting: Setting
    trials: list[tuple[Setting, float]]


def _settings(name: str, workload: Workload) -> list[Setting]:
    return bare.settings(workload) if name == LIMIT else CONTESTANTS[name].settings(workload)


def slow_reads() -> str:
    return compiled("slow_reads.c", "-O2", "-ldl")


@contextlib.contextmanager
def _processes(names: Sequence[str], workloads: Sequence[Workload]) -> Iterator[dict[str, Process]]:
    preload = {"LD_PRELOAD": slow_reads()} if any(w.latency_ms for w in workloads) else {}
    with contextlib.ExitStack() as stack:
        yield {
            name: stack.enter_context(
                Process(preload | ({} if name == LIMIT else CONTESTANTS[name].environment()))
            )
            for name in names
            if any(_settings(name, workload) for workload in workloads)
        }


def _race(processes: dict[str, Process], workload_name: str, rounds: int) -> dict[str, Result]:
    """The contestants take turns, so that a slow spell of the machine falls on all of them."""
    workload = WORKLOADS[workload_name]
    settings = {name: found for name in processes if (found := _settings(name, workload))}

    def turn(name: str, setting: Setting, seconds: float) -> Epoch:
        if seconds and workload.decodes_twice and ("cache_bytes" in setting or name not in PEERS):
            seconds = _CACHING_SECONDS
        elif workload.latency_ms:
            seconds *= _LATENCY_FACTOR
        return Epoch(
            *processes[name].call("turns", "take_turn", name, workload_name, setting, seconds)
        )

    def best(epochs: list[Epoch]) -> float:
        return max(epoch.rate for epoch in epochs)

    warm(workload.files.paths())
    with ThreadPoolExecutor(CPUS) as pool:  # Imports, indexing and the like are not timed.
        list(pool.map(lambda name: turn(name, settings[name][0], 0), settings))
    trials, chosen, epochs = {}, {}, {}
    for name, candidates in settings.items():
        seconds = _TRIAL_SECONDS if len(candidates) > 1 else _TURN_SECONDS
        tried = [(setting, turn(name, setting, seconds)) for setting in candidates]
        chosen[name], epoch = max(tried, key=lambda pair: pair[1].rate)
        trials[name], epochs[name] = [(setting, each.rate) for setting, each in tried], [epoch]
    for _ in range(rounds - 1):
        warm(workload.files.paths())
        fastest = max((best(epochs[name]) for name in epochs if name in PEERS), default=0)
        for name, done in epochs.items():
            if name not in PEERS or best(done) >= _CONTENDER * fastest:
                done.append(turn(name, chosen[name], _TURN_SECONDS))
    return {
        name: Result(best(done), min(e.first_batch for e in done), chosen[name], trials[name])
        for name, done in epochs.items()
    }


def _described(setting: Setting) -> str:
    return " ".join(f"{key}={value}" for key, value in setting.items())


def measure(
    workloads: Sequence[str], names: Sequence[str] = EVERYONE, rounds: int = _ROUNDS
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each workload with its results by contestant, which are also printed."""
    with _processes(names, [WORKLOADS[name] for name in workloads]) as processes:
        for workload in workloads:
            found = _race(processes, workload, rounds)
            rows = [
                [
                    name,
                    f"{result.rate:,.0f}",
                    f"{result.first_batch * 1000:,.0f}",
                    "; ".join(f"{_described(each)} {rate:,.0f}" for each, rate in result.trials),
                ]
                for name, result in found.items()
            ]
            print_table([workload, "Samples/s", "First batch, ms", "Trials"], rows)
            yield workload, {name: result._asdict() for name, result in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contestants", nargs="+", choices=EVERYONE, default=EVERYONE)
    parser.add_argument("--rounds", type=int, default=_ROUNDS)
    options = parser.parse_args()
    print_machine("tensorflow", "h5py", "numpy", "torch", "grain")
    for _ in measure(options.workloads, options.contestants, options.rounds):
        pass


if __name__ == "__main__":
    main()
