"""Files past `limit_n_samples` are never read, so they decide nothing."""

import numpy as np
import pytest

import crossfeed as cf
from tests.support import assert_same, counting, write_h5

pytestmark = pytest.mark.one_backend

FIRST = counting(5, 4, 4, dtype="uint8")
LATER = {
    "floats": {"data/image": counting(3, 4, 4, dtype="float64")},
    "wider integers": {"data/image": counting(3, 4, 4, dtype="int16")},
    "complex": {"data/image": counting(3, 4, 4, dtype="complex64")},
    "another size": {"data/image": counting(3, 6, 6, dtype="uint8")},
    "another rank": {"data/image": counting(3, 4, 4, 2, dtype="uint8")},
    "no key": {"other": FIRST},
    "a wrong scan": {"data/image": FIRST, "scan/n_frames": 9},
    "damaged": None,
}


def write(path, datasets):
    return write_h5(path, datasets) if datasets else path.write_bytes(b"no HDF5")


def load(folder, limit, **options):
    options = {"shuffle": False, "limit_n_samples": limit, "wrap_in_keras": False, **options}
    return next(cf.make_dataloader(folder, 99, **options).as_numpy_iterator())


@pytest.mark.parametrize("later", LATER)
def test_a_later_file_changes_nothing(tmp_path, later):
    for name in "12":
        write_h5(tmp_path / f"{name}.h5", {"data/image": FIRST})
    write(tmp_path / "3.h5", LATER[later])
    expected = np.concatenate([FIRST, FIRST])[..., None]
    assert_same(load(tmp_path, 10), expected)
    assert_same(load(tmp_path, 7, image_size=(4, 4)), expected[:7].astype("float32"))


@pytest.mark.parametrize("unfit", ["another size", "no key", "a wrong scan", "damaged"])
def test_an_unfit_file_within_the_limit_is_still_named(tmp_path, unfit):
    for name in "134":
        write_h5(tmp_path / f"{name}.h5", {"data/image": FIRST})
    write(tmp_path / "2.h5", LATER[unfit])
    with pytest.raises(cf.DataError, match=r"2\.h5"):
        load(tmp_path, 6)


def test_a_file_within_the_limit_still_widens_the_type(tmp_path):
    write_h5(tmp_path / "1.h5", {"data/image": FIRST})
    write_h5(tmp_path / "2.h5", LATER["wider integers"])
    write_h5(tmp_path / "3.h5", LATER["floats"])
    assert load(tmp_path, 6).dtype == np.int16
