"""Run by the `build` session, outside the checkout: the wheel holds the source and nothing else."""

import sys
from importlib import metadata
from pathlib import Path

import crossfeed

root = Path(sys.argv[1])
assert not Path(crossfeed.__file__).is_relative_to(root / "crossfeed")

expected = {"crossfeed/py.typed", *(f"crossfeed/{p.name}" for p in root.glob("crossfeed/*.py"))}
for folder in ("cli", "image_sets", "zca", "zea"):
    expected |= {str(p.relative_to(root)) for p in (root / "crossfeed" / folder).rglob("*.py")}
for folder in ("adapters", "loaders"):
    expected |= {f"crossfeed/{p.relative_to(root)}" for p in (root / folder).rglob("*.py")}
installed = {
    str(path)
    for path in metadata.files("crossfeed")
    if path.suffix != ".pyc" and not path.parts[0].endswith((".dist-info", ".."))
}
assert installed == expected, installed ^ expected
assert crossfeed.__version__ == metadata.version("crossfeed")
for name in crossfeed.__all__:
    getattr(crossfeed, name)
