"""`crossfeed inspect`: describe the files and the call that loads them, as text or JSON."""

from typing import Any

from crossfeed.cli import terminal
from crossfeed.cli.data import Data, Report, splits_among
from crossfeed.cli.terminal import counted, say, section
from crossfeed.errors import listing

REPORT_VERSION = 1
_MAX_KEYS, _MAX_LINES, _MAX_CHARACTERS = 200, 20, 100


def inspect(data: Data, as_json: bool) -> None:
    report: Report = {"version": REPORT_VERSION, "format": data.format.name, "bytes": data.size}
    report["files"] = [file.name for file in data.files]
    report |= data.guarded(lambda sound: sound.report())
    report.setdefault("program", report["call"])
    loaded = report.pop("loaded", report["files"])
    if report["call"] and len(splits := splits_among(loaded)) > 1:
        report["notes"].append(
            f"The names of the files tell of several splits ({listing(splits)}), and the call "
            "reads them all. Give it those of one."
        )
    if as_json:
        terminal.say_json(report)
        return
    records = f", {counted(report['records'], 'record')}" if "records" in report else ""
    say(f"{data}{records}", bold=True)
    if keys := report["keys"]:
        terminal.table([data.row(key) for key in keys[:_MAX_KEYS]])
        if len(keys) > _MAX_KEYS:
            say(f"and {len(keys) - _MAX_KEYS} more, which --json lists")
    attributes = [f"{name}: {_cut(value)}" for name, value in report.get("attributes", {}).items()]
    whose = " of the first file" * (len(data.files) > 1)
    section(f"Attributes{whose}", attributes, _MAX_LINES)
    classes = enumerate(report.get("classes", {}).items())
    section("Classes", [f"{n}: {name} ({count:,})" for n, (name, count) in classes], _MAX_LINES)
    section("Differences", report["differences"], _MAX_LINES)
    section("Problems", report["problems"], _MAX_LINES)
    section("Notes", report["notes"])
    if report["program"]:  # Not indented, so that it can be pasted.
        section("To load it", report["program"].rstrip("\n").split("\n"), indent="")


def shape_and_type(key: Report) -> dict[str, str]:
    """Returns the two cells of a key's row that all formats have."""
    shape, kind = key["sample_shape"], key["dtype"]
    if images := key["images"]:
        size = "{}x{}".format(*images["size"]) if images["size"] else "of any size"
        kind = f"{images['format']} {size}, {'colour' if images['channels'] == 3 else 'grey'}"
    return {"shape": "mixed" if shape is None else str(shape), "type": kind}


def _cut(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= _MAX_CHARACTERS else text[: _MAX_CHARACTERS - 3] + "..."
