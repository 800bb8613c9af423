"""Run the benchmarks, and rewrite the chart and the tables of figures in docs/."""

import argparse
import json
import re
import subprocess
import sys
from typing import Any

from benchmarks import loading
from benchmarks.contestants import BACKENDS, OTHER_WAYS, OURS, PEERS
from benchmarks.harness import ROOT, machine, table
from benchmarks.turns import LIMIT
from benchmarks.workloads import WORKLOADS

PAGE = ROOT / "docs" / "performance.md"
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
            "fields": ("episodes", "simulations", "weather", "volumes"),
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


def draw(results: Results) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    def shares(contestant: Any) -> list[float]:
        return [100 * f[contestant(f)]["rate"] / f[LIMIT]["rate"] for f in results.values()]

    ours, theirs = shares(lambda _: _SHOWN), shares(_fastest_peer)
    figure = Figure(figsize=(7.5, 0.38 * len(results) + 1.1), layout="constrained")
    axes, rows = figure.subplots(), range(len(results))
    bars = axes.barh([row - 0.2 for row in rows], ours, 0.4, color="#1f6fb2", label="crossfeed")
    axes.barh([row + 0.2 for row in rows], theirs, 0.4, color="#b8bec4", label="fastest peer")
    axes.bar_label(bars, [f"{a / b:.1f}×" for a, b in zip(ours, theirs, strict=True)], padding=3)
    axes.set_yticks(rows, list(results))
    axes.set(xlim=(0, max(100, *ours) + 8), xlabel="Samples per second, in % of the limit")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "crossfeed"}):
        figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


def rewrite(part: str, text: str) -> None:
    """Replace what stands between the two comments of this part."""
    text = f"{text.strip()}\n\n"
    marked = re.compile(rf"(<!-- {part} -->\n).*?(<!-- end -->)", re.DOTALL)
    pages = [page for page in PAGE.parent.rglob("*.md") for _ in marked.finditer(page.read_text())]
    if len(pages) != 1:
        raise RuntimeError(f"The docs must hold one <!-- {part} -->, and an <!-- end --> after it.")
    (page,) = pages
    page.write_text(marked.sub(lambda found: f"{found[1]}{text}{found[2]}", page.read_text()))


def rewrite_workloads(names: list[str]) -> None:
    saved = json.loads(_RESULTS.read_text()) if _RESULTS.exists() else {}
    for name, found in loading.measure(names):
        saved[name] = found
        results = {name: saved[name] for name in WORKLOADS if name in saved}
        rows = ",\n".join(f"{json.dumps(key)}: {json.dumps(row)}" for key, row in results.items())
        _RESULTS.write_text(f"{{\n{rows}\n}}\n")
        rewrite("summary", summary(results))
        rewrite("peers", peers(results))
        draw(results)


def main() -> None:
    known = [*WORKLOADS, *PROGRAMS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(known))
    parts = parser.parse_args().parts or known
    if unknown := set(parts) - set(known):
        parser.error(f"there is no part {min(unknown)!r}")
    rewrite("machine", machine("tensorflow", "keras", "jax", "torch", "h5py", "numpy", "grain"))
    rewrite_workloads([part for part in parts if part in WORKLOADS])
    for part in parts:
        if part in PROGRAMS:
            name, *arguments = PROGRAMS[part]
            command = [sys.executable, "-m", f"benchmarks.{name}", *arguments]
            rewrite(part, subprocess.check_output(command, cwd=ROOT, text=True))


if __name__ == "__main__":
    main()
