"""Grids of patches beside MONAI's `dense_patch_slices`."""

import numpy as np
import pytest
from monai.data.utils import dense_patch_slices

import crossfeed as cf
from tests.fields.common import assert_same_samples
from tests.support import counting, write_h5


def compare(folder, shapes, size, stride, **storage):
    theirs, corners = [], []
    for number, shape in enumerate(shapes):
        image, label = counting(2, *shape, start=number), counting(*shape, dtype="int32")
        write_h5(folder / f"{number}.h5", {"image": image, "label": label}, **storage)
        for box in dense_patch_slices(shape, size, stride):
            theirs.append((label[box], image[:, *box]))
            corners.append([part.start for part in box])
    options = {"axis": None, "patches": cf.Patches(size, stride=stride)}
    assert_same_samples(cf.open_hdf5(folder, ("label", "image"), **options), theirs)
    located = cf.open_hdf5(folder, ("label", cf.Origin(position=True)), **options)
    assert located.read(range(len(located)))[1]["position"].tolist() == corners
    return corners


def test_the_last_patch_is_flush_with_the_edge(tmp_path):
    assert compare(tmp_path, [(100,)], (64,), (32,)) == [[0], [32], [36]]


@pytest.mark.parametrize("seed", range(30))
def test_volumes_of_different_shapes(tmp_path, seed):
    rng = np.random.default_rng(seed)
    size = rng.integers(1, 9, 1 + seed % 3)
    shapes = size + rng.integers(0, 9, (3, len(size)))
    stride = rng.integers(1, size + 1)
    storage = {"compression": "gzip"} if seed % 2 else {}
    compare(tmp_path, shapes.tolist(), tuple(size.tolist()), tuple(stride.tolist()), **storage)
