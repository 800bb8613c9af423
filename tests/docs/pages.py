"""The pages of the manual, and their code blocks."""

import re
from typing import NamedTuple

from tests.support import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])
FENCED = re.compile(r"(?ms)(<!-- not run: [^\n]+ -->\n+)?^```(\w*)\n(.*?)^```$")

_NEEDS = {
    name: re.compile(rf'import {name}|from {name}|\b{name}\.|Loader\(.*"{name}"')
    for name in ("jax", "torch")
}


class Block(NamedTuple):
    language: str
    text: str
    line: int

    @property
    def framework(self):
        """The one that it needs besides TensorFlow, if any."""
        code = re.sub("#.*", "", self.text) if self.language == "python" else ""
        return next((name for name, regex in _NEEDS.items() if regex.search(code)), None)


def blocks_of(page):
    """Those that are not marked as unable to run."""
    text = page.read_text()
    found = (match for match in FENCED.finditer(text) if not match[1])
    return [Block(match[2], match[3], text.count("\n", 0, match.start(3))) for match in found]


def name_of(page):
    return str(page.relative_to(ROOT))
