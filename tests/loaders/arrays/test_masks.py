"""The classes of a mask that is stored as a PNG."""

import io

import h5py
import numpy as np
import pytest
from PIL import Image

import crossfeed as cf
from tests.support import assert_same

pytestmark = pytest.mark.one_backend
CLASSES = np.uint8([[0, 1], [2, 255]])


def with_palette(classes):
    image = Image.fromarray(classes)
    image.putpalette(np.random.default_rng(0).bytes(768))
    return image


def read(folder, image, saving=(), **options):
    stream = io.BytesIO()
    image.save(stream, "PNG", **dict(saving))
    with h5py.File(folder / "a.h5", "w") as file:
        file["mask"] = np.frombuffer(stream.getvalue() * 2, "u1").reshape(2, -1)
    return cf.open_hdf5(folder, "mask", decode=True, **options).read([0, 1])[1]


@pytest.mark.parametrize(
    ("image", "saving", "classes"),
    [
        (with_palette(CLASSES), {}, CLASSES),
        (with_palette(CLASSES), {"transparency": 0}, CLASSES),
        (with_palette(CLASSES % 4), {"bits": 2}, CLASSES % 4),
        (Image.fromarray(CLASSES), {}, CLASSES),
        (Image.fromarray(CLASSES > 1), {}, np.uint8(CLASSES > 1)),
        (Image.fromarray(CLASSES * np.uint16(200)), {}, CLASSES * np.uint16(200)),
    ],
)
def test_indices(tmp_path, image, saving, classes):
    assert_same(read(tmp_path, image, saving, channels="index"), classes[..., None])


def test_colours_have_no_indices(tmp_path):
    with pytest.raises(cf.DataError, match="RGB, and so has no indices"):
        read(tmp_path, with_palette(CLASSES).convert("RGB"), channels="index")


def test_only_the_brightness_of_a_palette_gets_a_warning(tmp_path):
    image = with_palette(CLASSES)
    with pytest.warns(cf.DataWarning, match="channels='index'") as caught:
        assert_same(read(tmp_path, image, channels=1)[..., 0], np.asarray(image.convert("L")))
    assert len(caught) == 1
    read(tmp_path, image, channels=1, conventions=False)
    read(tmp_path, image.convert("RGB"), channels=1)
    assert_same(read(tmp_path, image), np.asarray(image.convert("RGB")))
