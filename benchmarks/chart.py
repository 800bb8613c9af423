"""Draw crossfeed's rate over the best peer's, from the measured tables in the docs."""

import itertools
import math
from typing import Any

from benchmarks import marked

CHART = marked.DOCS / "performance.svg"

# For each part of the docs: its heading here, and its table's column of ratios.
PARTS = {
    "summary": ("HDF5 and TFRecord", "× numpy"),
    "training": ("Whole training steps", "× the best peer"),
    "python": ("A Dataset in Python", "× the best peer"),
    "zarr": ("Zarr", "× the best peer"),
    "npy": ("NumPy files", "× the best peer"),
    "cells": ("Single cells", "× the best peer"),
    "image_folder": ("Image folders", "× the peer"),
    "demonstrations": ("Robot episodes", "× the peer"),
    "simulations": ("Simulations", "× the peer"),
    "weather": ("Weather", "× the peer"),
    "volumes": ("Patches of volumes", "× the peer"),
}
# What a newcomer calls the workloads that the first table names by one word.
_LABELS = {
    "small": "Small images",
    "raw": "Frames, uncompressed",
    "gzip": "Frames, gzip",
    "auto": "Frames, gzip in h5py's chunks",
    "blosc": "Frames, Blosc",
    "clips": "Clips, resized",
    "crops": "Crops, uncompressed",
    "crops-tiled": "Crops, gzip in tiles",
    "episodes": "Windows over episodes",
    "wormpose": "GZIP TFRecord, in order",
    "wormpose-train": "GZIP TFRecord, shuffled",
    "gzip-gil": "Frames, gzip, busy GIL",
    "gzip-cold": "Frames, gzip, cold disk",
    "gzip-5ms": "Frames, gzip, 5 ms a read",
}
# The background is transparent, and each of these stands out from white and from black.
_INK, _AHEAD, _BEHIND = "#737c87", "#2f81d6", "#d9690f"
_STYLE = {
    "font.size": 10,
    "svg.fonttype": "none",
    "svg.hashsalt": "crossfeed",
    **dict.fromkeys(("text.color", "axes.edgecolor", "xtick.color", "ytick.color"), _INK),
}

Group = tuple[str, dict[str, str]]
"""A heading, and each workload's ratio as its table spells it."""


def groups() -> list[Group]:
    """Leaves out what has not been measured. Where each peer has a row, the best one counts."""
    found = []
    for part, (heading, column) in PARTS.items():
        ratios: dict[str, str] = {}
        for row in marked.rows(part):
            workload = next(iter(row.values())).replace("`", "")
            workload = _LABELS.get(workload, workload) if part == "summary" else workload
            ratios[workload] = min(row[column], ratios.get(workload, "inf"), key=float)
        if ratios:
            found.append((heading, ratios))
    return found


def _height(panel: list[Group]) -> int:
    return sum(1 + len(ratios) for _, ratios in panel)


def _draw_panel(axes: Any, panel: list[Group]) -> None:
    lines = itertools.count()
    place = {"transform": axes.get_yaxis_transform(), "ha": "right", "va": "center"}
    for heading, ratios in panel:
        axes.text(-0.02, next(lines) + 0.1, heading, weight="bold", **place)
        for (workload, shown), line in zip(ratios.items(), lines, strict=False):
            ratio = float(shown)
            axes.text(-0.02, line, workload, **place)
            axes.barh(line, ratio - 1, 0.7, left=1, color=_AHEAD if ratio >= 1 else _BEHIND)
            axes.text(1.06 * max(ratio, 1), line, f"{shown}×", va="center")
    axes.axvline(1, color=_INK, linewidth=0.8)
    axes.spines[["top", "left", "right"]].set_visible(False)


def draw() -> None:
    import matplotlib
    from matplotlib.figure import Figure

    found = groups()
    divisions = [(found[:cut], found[cut:]) for cut in range(1, len(found))]
    panels = min(divisions, key=lambda division: max(map(_height, division)))
    height = max(map(_height, panels))
    ratios = [float(shown) for _, group in found for shown in group.values()]
    low, high = min(1, *ratios) / 1.2, max(ratios) * 2.2  # The longest bar's label needs room.
    ticks = [4.0**n for n in range(math.ceil(math.log(low, 4)), math.ceil(math.log(high, 4)))]
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(10, 0.21 * height + 0.7), layout="constrained")
        both = figure.subplots(1, 2, sharex=True, sharey=True)
        both[0].set(xscale="log", xlim=(low, high), ylim=(height - 0.3, -0.5), yticks=[])
        both[0].set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
        both[0].minorticks_off()
        for axes, panel in zip(both, panels, strict=True):
            _draw_panel(axes, panel)
        figure.suptitle("crossfeed's samples per second, over those of the best peer", size=11)
        figure.savefig(CHART, transparent=True, metadata={"Date": None, "Creator": None})
