"""Read and rewrite the measured parts of the docs, each of which stands between two comments."""

import re
from pathlib import Path

from benchmarks.harness import ROOT

DOCS = ROOT / "docs"


def _find(part: str) -> tuple[Path, re.Match[str]]:
    marked = re.compile(rf"<!-- {part} -->\n(.*?)<!-- end -->", re.DOTALL)
    found = [(page, m) for page in DOCS.rglob("*.md") for m in marked.finditer(page.read_text())]
    if len(found) != 1:
        raise RuntimeError(f"The docs must hold one <!-- {part} -->, and an <!-- end --> after it.")
    return found[0]


def rewrite(part: str, text: str) -> None:
    page, match = _find(part)
    before, after = match.string[: match.start(1)], match.string[match.end(1) :]
    page.write_text(f"{before}{text.strip()}\n\n{after}")


def rows(part: str) -> list[dict[str, str]]:
    """Returns the rows of a part's table, by column. There are none until it is measured."""
    lines = re.findall(r"(?m)^\|(.*)\|$", _find(part)[1][1])
    cells = [[cell.strip() for cell in line.split("|")] for line in lines]
    return [dict(zip(cells[0], row, strict=True)) for row in cells[2:]]
