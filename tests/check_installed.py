"""Run by the `build` session, outside the checkout: the wheel holds the source and nothing else.

It prints a digest of some batches, which must not depend on the read path.
"""

import hashlib
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import h5py
import numpy as np

import crossfeed
from crossfeed.loaders.arrays.compiled import loop

root = Path(sys.argv[1])
assert not Path(crossfeed.__file__).is_relative_to(root / "crossfeed")

expected = {"crossfeed/py.typed", *(f"crossfeed/{p.name}" for p in root.glob("crossfeed/*.py"))}
for folder in ("cli", "image_sets", "zca", "zea"):
    expected |= {str(p.relative_to(root)) for p in (root / "crossfeed" / folder).rglob("*.py")}
for folder in ("adapters", "loaders"):
    expected |= {f"crossfeed/{p.relative_to(root)}" for p in (root / folder).rglob("*.py")}
assert loop.is_on == (sys.argv[2] == "compiled")
expected.add("crossfeed/loaders/arrays/compiled/_loop.pyi")
if loop.is_on:
    expected.add("crossfeed/loaders/arrays/compiled/_loop.abi3.so")
installed = {
    str(path)
    for path in metadata.files("crossfeed")
    if path.suffix != ".pyc" and not path.parts[0].endswith((".dist-info", ".."))
}
assert installed == expected, installed ^ expected
assert crossfeed.__version__ == metadata.version("crossfeed")
for name in crossfeed.__all__:
    getattr(crossfeed, name)

with tempfile.NamedTemporaryFile(suffix=".h5") as saved:
    with h5py.File(saved.name, "w") as file:
        file.create_dataset(
            "x", data=np.sin(np.arange(9000.0)).reshape(90, 100), compression="gzip"
        )
    source = crossfeed.open_hdf5(saved.name, "x").rescale((-1, 1), (0.1, 7))
    batches = crossfeed.Batches(source, "numpy", batch_size=8, shuffle=True, seed=0)
    print(hashlib.sha256(b"".join(batch.tobytes() for batch in batches)).hexdigest())
