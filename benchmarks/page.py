"""Run the benchmarks, and rewrite the tables of figures in docs/ and the chart of them.

The part "chart" measures nothing: it only draws the chart again.
"""

import argparse
import json
import subprocess
import sys
from typing import Any

from benchmarks import chart, loading
from benchmarks.contestants import BACKENDS, OTHER_WAYS, OURS, PEERS
from benchmarks.harness import ROOT, machine, table
from benchmarks.marked import rewrite
from benchmarks.turns import LIMIT
from benchmarks.workloads import WORKLOADS

_RESULTS = ROOT / "benchmarks" / "results.json"  # So that some workloads can be run again alone.
_SHOWN = "crossfeed-numpy"

PROGRAMS = {
    **{name: [name] for name in ("training", "startup", "footprint", "zca", "steps", "resume")},
    "cells": ["cells"],
    "npy": ["npy"],
    "zarr": ["zarr_stores"],
    "image_folder": ["image_folder"],
    **{
        part: [name, "--parts", part]
        for name, parts in {
            "hdf5_scale": ("reopening", "index", "growth", "blocks", "mixing"),
            "tfrecord": ("tiny", "memory"),
            "sources": ("chosen", "python", "orders"),
            "adapters": ("batches", "fit", "waiting"),
            "fields": ("demonstrations", "simulations", "weather", "volumes"),
        }.items()
        for part in parts
    },
}
"""The parts of the page that are what a benchmark prints, each with its command."""

Results = dict[str, dict[str, Any]]
"""For each workload, each contestant's `loading.Result`."""


def _fastest_peer(found: dict[str, Any]) -> str:
    return max(PEERS.keys() & found.keys(), key=lambda name: found[name]["rate"])


def _rounded(rate: float) -> str:
    return f"{float(f'{rate:.3g}'):,.0f}"


def summary(results: Results) -> str:
    rows = []
    for workload, found in results.items():
        best, rate = found[_fastest_peer(found)]["rate"], found[_SHOWN]["rate"]
        ways = [found.get(name) for name in (*OURS, *OTHER_WAYS)]
        leads = [f"{way['rate'] / best:.1f}" if way else "" for way in ways]
        firsts = [found[name]["first_batch"] for name in (_SHOWN, "Batches") if name in found]
        first = " / ".join(f"{1000 * seconds:.0f}" for seconds in firsts)
        share = f"{rate / found[LIMIT]['rate']:.0%}"
        rows.append([workload, _rounded(rate), *leads, share, first])
    multiples = [f"× {name}" for name in (*BACKENDS, *OTHER_WAYS)]
    return table(["Workload", "Samples/s", *multiples, "Of limit", "First batch, ms"], rows)


def peers(results: Results) -> str:
    def cell(found: dict[str, Any], name: str) -> str:
        if name not in found:
            return ""
        text = _rounded(found[name]["rate"])
        if "cache_bytes" in found[name]["setting"]:
            plain = [rate for each, rate in found[name]["trials"] if "cache_bytes" not in each]
            text += f" ({_rounded(max(plain))})" if plain else ""
        return f"**{text}**" if name == _fastest_peer(found) else text

    rows = [[name, *(cell(found, peer) for peer in PEERS)] for name, found in results.items()]
    return table(["Samples/s", *PEERS], rows)


def rewrite_workloads(names: list[str]) -> None:
    saved = json.loads(_RESULTS.read_text()) if _RESULTS.exists() else {}
    for name, found in loading.measure(names):
        saved[name] = found
        results = {name: saved[name] for name in WORKLOADS if name in saved}
        rows = ",\n".join(f"{json.dumps(key)}: {json.dumps(row)}" for key, row in results.items())
        _RESULTS.write_text(f"{{\n{rows}\n}}\n")
        rewrite("summary", summary(results))
        rewrite("peers", peers(results))


def measure(parts: list[str]) -> None:
    rewrite("machine", machine("tensorflow", "keras", "jax", "torch", "h5py", "numpy", "grain"))
    rewrite_workloads([part for part in parts if part in WORKLOADS])
    for part in parts:
        if part in PROGRAMS:
            name, *arguments = PROGRAMS[part]
            command = [sys.executable, "-m", f"benchmarks.{name}", *arguments]
            rewrite(part, subprocess.check_output(command, cwd=ROOT, text=True))


def main() -> None:
    known = [*WORKLOADS, *PROGRAMS, "chart"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(known))
    parts = parser.parse_args().parts or known
    if unknown := set(parts) - set(known):
        parser.error(f"there is no part {min(unknown)!r}")
    try:
        if measured := [part for part in parts if part != "chart"]:
            measure(measured)
    finally:  # A run that stops early has rewritten some tables.
        chart.draw()


if __name__ == "__main__":
    main()
