"""Write the fixtures: `python -m tests.released.record`.

Run this only from a checkout of the release, commit 0be1739, with this package copied into it. Run
anywhere else, it would pin whatever the code does by then, so it refuses.

It adds what is missing and keeps what is there, since unseeded states and the data files' bytes
would come out differently. To record something anew, delete its entry or its file first.
"""

import json
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

os.environ.setdefault("KERAS_BACKEND", "tensorflow")

import numpy as np
import optree

import crossfeed as cf
from tests.released import files, pickled
from tests.released.pipelines import PIPELINES, RESHARDED, UNSEEDED, advance, epochs
from tests.support import ROOT

RELEASE = "0be1739"
# A float32 near 1 that another CPU computes is off by a few times 1e-7.
_LEAST_MARGIN = 5e-6


def main():
    _check_that_this_is_the_release()
    if not files.DATA.exists():
        files.write()
    pinned = json.loads(files.PINNED.read_text()) if files.PINNED.exists() else {}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["CROSSFEED_CACHE_DIR"] = str(Path(scratch, "cache"))
        folder = files.unpack(Path(scratch))
        for table, record in (PIPELINES, _seeded), (UNSEEDED, _unseeded), (RESHARDED, _resharded):
            for name in [name for name in table if name not in pinned]:
                print(name)
                pinned[name] = record(table[name], folder)
        files.PICKLES.mkdir(exist_ok=True)
        for name, value in pickled.everything(folder).items():
            if not (path := files.PICKLES / f"{name}.pickle").exists():
                path.write_bytes(pickle.dumps(value, protocol=4))
    lines = (f"{json.dumps(name)}: {json.dumps(pinned[name])}" for name in sorted(pinned))
    files.PINNED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def _check_that_this_is_the_release():
    command = "git", "diff", "--quiet", RELEASE, "--", "crossfeed", "adapters", "loaders"
    is_here = Path(cf.__file__).resolve().is_relative_to(ROOT.resolve())
    if not is_here or subprocess.run(command, cwd=ROOT).returncode:
        sys.exit(f"The fixtures can be recorded only with the source of commit {RELEASE}.")


def _seeded(pipeline, folder):
    loader = pipeline.loader(folder)
    found = {"epochs": epochs(pipeline, loader, folder), **_midway(pipeline, loader, folder)}
    if pipeline.grid:
        _check_margins(pipeline, folder)
    return found


def _unseeded(pipeline, folder):
    return _midway(pipeline, _in_a_later_epoch(pipeline, folder), folder)


def _resharded(stages, folder):
    state, _ = advance(_in_a_later_epoch(stages[0], folder))
    found = []
    for pipeline in stages[1:]:
        loader = pipeline.loader(folder)
        loader.load_state_dict(state)
        rest, following = pipeline.digest(loader, folder), pipeline.digest(loader, folder)
        loader.load_state_dict(state)
        later, _ = advance(loader, 1)
        loader.load_state_dict(later)
        later_rest = pipeline.digest(loader, folder)
        found.append(
            {
                "state": state,
                "rest": rest,
                "next": following,
                "a batch later": {"state": later, "rest": later_rest},
            }
        )
        state = later
    return found


def _in_a_later_epoch(pipeline, folder):
    """Return a loader whose deal and epoch differ from each other and from 0."""
    loader = pipeline.loader(folder)
    loader.set_epoch(2)
    pipeline.digest(loader, folder)
    return loader


def _midway(pipeline, loader, folder):
    """Save a state, and go on without a break, so that the answer owes nothing to restoring."""
    state, iterator = advance(loader)
    rest = pipeline.digest(iterator, folder)
    assert not rest.startswith("0 "), "The state must lie in the middle of an epoch."
    return {"state": state, "rest": rest, "next": pipeline.digest(loader, folder)}


def _check_margins(pipeline, folder):
    """Refuse a float so near the middle between two grid points that it could round either way."""
    loader = pipeline.loader(folder)
    batches = [batch for _ in range(2) for batch in loader]
    loader.set_epoch(5)
    batches += [batch for _ in range(3) for batch in loader]
    for leaf in optree.tree_leaves(batches):
        if leaf.dtype.kind == "f":
            margin = np.abs(leaf.astype("float64") / pipeline.grid % 1 - 0.5).min() * pipeline.grid
            assert margin > _LEAST_MARGIN, f"A margin is {margin}. Choose another seed or grid."


if __name__ == "__main__":
    main()
