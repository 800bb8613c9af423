"""Frames that were never written do not pass for black ones."""

import h5py
import pytest

import crossfeed as cf
from tests.support import joined


def test_it_warns_of_those_that_it_would_read(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (6, 2, 2), "f4", chunks=(1, 2, 2))[:4] = 1

    def frames(**options):
        options |= {"key": "x", "shuffle": False, "validate": False, "wrap_in_keras": False}
        return joined(cf.make_dataloader(tmp_path, 2, **options))[:, 0, 0, 0].tolist()

    with pytest.warns(cf.DataWarning, match="never written.*limit_n_frames") as caught:
        assert frames() == [1, 1, 1, 1, 0, 0]
    assert len(caught) == 1
    assert frames(missing_chunks="fill") == [1, 1, 1, 1, 0, 0]
    assert frames(limit_n_frames=4) == frames(limit_n_samples=4) == [1] * 4
    with pytest.raises(cf.DataError, match="never written"):
        frames(missing_chunks="error", limit_n_samples=5)
