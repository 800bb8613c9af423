"""Files and layouts that could pass for something else without an error."""

import io
import struct

import imagecodecs
import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image, ImageOps

import crossfeed as cf
from tests.loaders.images.common import noise, save, write_folder

pytestmark = pytest.mark.one_backend


def png_with_late_exif(pixels, exif):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG", exif=exif)
    data = file.getvalue()
    start = data.index(b"eXIf") - 4
    stop = start + 12 + int.from_bytes(data[start : start + 4])
    return data[:start] + data[stop:-12] + data[start:stop] + data[-12:]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_at_every_depth(tmp_path, orientation):
    grey, exif, folder = noise(4, 6), Image.Exif(), tmp_path / "train/a"
    exif[0x0112] = orientation
    with Image.open(save(folder / "plain.png", grey, exif=exif)) as image:
        expected = np.asarray(ImageOps.exif_transpose(image)) / 255
    save(folder / "plain.webp", grey, exif=exif, lossless=True)
    save(folder / "plain.tif", np.dstack([grey] * 3), exif=exif)
    save(folder / "deep.png", grey.astype(np.uint16) * 257, exif=exif)
    (folder / "late.png").write_bytes(png_with_late_exif(grey, exif))
    images, _ = cf.load_images(tmp_path, channels=1, cache=False).arrays()
    assert_allclose(images[..., 0], [expected] * 5, atol=1e-6)


def test_a_deep_png_keeps_its_colours(tmp_path):
    rgb, folder = noise(4, 6, 3).astype(np.uint16) * 251, tmp_path / "train/a"
    folder.mkdir(parents=True)
    (folder / "a.png").write_bytes(imagecodecs.png_encode(rgb))
    images, _ = cf.load_images(tmp_path, preprocess=None, cache=False).arrays()
    assert_allclose(images, [rgb / 65535], atol=1e-6)


def test_deep_tiffs(tmp_path):
    rgb, folder = noise(4, 6, 3).astype(np.uint16) * 15, tmp_path / "train/a"
    grey = rgb[..., :1]
    save(folder / "a.tif", ~grey[..., 0], tiffinfo={262: 0})
    (folder / "b.tif").write_bytes(imagecodecs.tiff_encode(rgb, photometric="rgb"))
    planes = np.moveaxis(rgb, -1, 0).copy()
    planar = imagecodecs.tiff_encode(planes, photometric="rgb", planarconfig="separate")
    (folder / "c.tif").write_bytes(planar)
    packed = bytes.fromhex("".join(f"{value:03x}" for value in grey.ravel()))
    tags = {256: 6, 257: 4, 258: 12, 262: 1, 273: 86, 279: len(packed)}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    (folder / "d.tif").write_bytes(b"II*\0\x08\0\0\0\x06\0" + entries + bytes(4) + packed)
    expected = np.broadcast_arrays(grey / 65535, rgb / 65535, rgb / 65535, grey / 4095)
    assert_allclose(cf.load_images(tmp_path).arrays()[0], expected, atol=1e-5)


@pytest.mark.parametrize("link", ["train/bird", "train/cat/more", "val/bird", "test"])
def test_a_broken_link_to_a_folder_is_named(tmp_path, link):
    write_folder(tmp_path)
    (tmp_path / link).symlink_to("unmounted")
    with pytest.raises(cf.DataError, match=f"{link}' is a broken link"):
        cf.load_images(tmp_path)


def test_validation_does_not_replace_a_misnamed_test_split(tmp_path):
    write_folder(tmp_path)
    save(tmp_path / "test/unknown/1.png", noise(4, 4, 3))
    assert cf.load_images(tmp_path).info.test_size == 4
    (tmp_path / "test/unknown").rename(tmp_path / "test/cats")
    save(tmp_path / "test/dogs/1.png", noise(4, 4, 3))
    with pytest.raises(cf.DataError, match="lacks: 'cats', 'dogs'"):
        cf.load_images(tmp_path)


def test_other_image_formats_are_no_stray_files(tmp_path):
    write_folder(tmp_path)
    save(tmp_path / "train/cat/more.pnm", noise(4, 4, 3))
    assert cf.load_images(tmp_path).info.train_size == 13
    save(tmp_path / "train/cat/more.tga", noise(4, 4, 3))
    with pytest.raises(cf.DataError, match=r"more.tga' cannot be decoded"):
        cf.load_images(tmp_path)
