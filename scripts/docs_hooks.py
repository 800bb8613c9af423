"""MkDocs hooks that turn pages written as plain Markdown into the site."""

import re
from pathlib import Path

from mkdocs.structure.files import File

EXAMPLES = Path(__file__).parent.parent / "examples"
_NAME = re.compile(r"`([\w.]+)`")
_TABLE = re.compile(r"(?m)^\| Name \|.*\n(?:\|.*\n?)+")
_INTERNAL_METHODS = "Field", "Patches"
_INTERNAL_CONSTRUCTOR = "Source", "DrawnSource", "ImageSet", "Preprocessing", "ZCA"
_OPTIONS = {
    "Batches": "inherited_members: true",  # It shows what all loaders have.
    **dict.fromkeys(_INTERNAL_METHODS, "members: false"),
    **dict.fromkeys(_INTERNAL_CONSTRUCTOR, "merge_init_into_class: false"),
}


def on_files(files, config):
    """Adds a page for each example, since those lie outside docs/."""
    for path in sorted(EXAMPLES.glob("*.py")):
        content = f"# examples/{path.name}\n\n```python\n{path.read_text()}```\n"
        files.append(File.generated(config, f"examples/{path.stem}.md", content=content))
    return files


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri == "api.md":
        markdown = _TABLE.sub(_with_docstrings, markdown)
    return re.sub(r"\.\./(examples/\w+)\.py\)", r"\1.md)", markdown)


def _with_docstrings(table):
    """Links the names in a table's first column to their docstrings, which follow the table."""
    rows, entries = [], []
    for row in table[0].splitlines():
        first, bar, rest = row.partition(" |")
        rows.append(_NAME.sub(r"[`\1`](#crossfeed.\1)", first) + bar + rest)
        for name in _NAME.findall(first):
            options = f"heading: {name}, toc_label: {name}, {_OPTIONS.get(name, '')}"
            entries.append(f"::: crossfeed.{name}\n    options: {{{options}}}\n")
    return "\n".join([*rows, "", *entries])
