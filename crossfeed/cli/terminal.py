"""Print the commands' output, escaping any control characters that come from files."""

import importlib
import json
import os
import sys
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, TextIO

import click

from crossfeed.errors import printable

_STDERR = 2


class RefusalError(Exception):
    """The command cannot do what was asked. The message says what to do instead."""


def say(text: str = "", *, bold: bool = False) -> None:
    _write(sys.stdout, text, {"bold": True} if bold else {})


def complain(kind: str, message: object) -> None:
    """Prints an error, a warning or a note as one line on stderr."""
    text = " ".join(line.strip() for line in str(message).split("\n"))
    _write(sys.stderr, f"{kind}: {text}", {"fg": "red" if kind == "error" else "yellow"})


def say_json(content: Any) -> None:
    click.echo(json.dumps(content, indent=2, allow_nan=False))


def section(title: str, lines: Sequence[str], most: int | None = None, indent: str = "  ") -> None:
    if lines:
        say()
        say(title, bold=True)
        for line in lines[:most]:
            say(f"{indent}{line}".rstrip())
        if most is not None and len(lines) > most:
            say(f"  and {len(lines) - most} more")


def table(rows: Sequence[Mapping[str, str]]) -> None:
    """Prints rows under their keys. None is wrapped or cut, so each can be searched for."""
    say()
    lines = [[*rows[0]], *([*map(printable, row.values())] for row in rows)]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
    for number, line in enumerate(lines):
        cells = (
            cell + " " * (size - _width(cell)) for cell, size in zip(line, widths, strict=True)
        )
        say("  ".join(cells).rstrip(), bold=not number)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.5 or unit == "TB":
            break
        size /= 1000
    return f"{size:,.{int(size < 9.95 and unit != 'B')}f} {unit}"


def short_path(name: str) -> str:
    """Returns the path relative to the current folder, if it lies in that folder."""
    return name.removeprefix(os.path.join(os.getcwd(), ""))


def import_tensorflow() -> None:
    """Imports TensorFlow without its log lines, unless `TF_CPP_MIN_LOG_LEVEL` is set."""
    if "tensorflow" in sys.modules or "TF_CPP_MIN_LOG_LEVEL" in os.environ:
        importlib.import_module("tensorflow")
        return
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    # Some come from C++ before its logging is set up, and so heed no setting.
    sys.stderr.flush()
    saved = os.dup(_STDERR)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), _STDERR)
        importlib.import_module("tensorflow").config.list_physical_devices()
    finally:
        sys.stderr.flush()
        os.dup2(saved, _STDERR)
        os.close(saved)


def _width(text: str) -> int:
    wide = sum(unicodedata.east_asian_width(char) in "WF" for char in text)
    return len(text) + wide - sum(map(bool, map(unicodedata.combining, text)))


def _write(stream: TextIO, text: str, style: dict[str, Any]) -> None:
    encoding = stream.encoding or "utf-8"
    text = printable(text).encode(encoding, "backslashreplace").decode(encoding)
    plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb" or not stream.isatty()
    print(text if plain or not style else click.style(text, **style), file=stream, flush=True)
