"""Our samples beside those of each field's own class. Opt-in: `scripts/test --session fields`."""

import numpy as np
import optree

import crossfeed as cf
from tests.support import assert_same


def assert_same_samples(source, theirs):
    """Holds for single samples and for batches, which are read in another way."""
    theirs = [optree.tree_map(np.asarray, sample) for sample in theirs]
    assert len(source) == len(theirs) > 0
    for number in (0, len(theirs) // 2, len(theirs) - 1):
        assert_same(source[number], theirs[number])
    with cf.Batches(source, "numpy", batch_size=7) as batches:
        ours = optree.tree_map(lambda *leaves: np.concatenate(leaves), *batches)
    assert_same(ours, optree.tree_map(lambda *leaves: np.stack(leaves), *theirs))
